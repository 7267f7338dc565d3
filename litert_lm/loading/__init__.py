"""From a path or a hub id to a `Model`."""
