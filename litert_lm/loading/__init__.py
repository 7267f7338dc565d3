"""From a path or a hub id to a `Model`."""

from litert_lm.loading.locate import open_model
from litert_lm.loading.model import GraphOptions, Model

__all__ = ["GraphOptions", "Model", "open_model"]
