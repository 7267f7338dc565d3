"""Back ends run a graph. They know no model family and no file format."""
