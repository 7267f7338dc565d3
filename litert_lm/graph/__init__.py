"""The one description of a model that loaders produce and back ends run."""

from litert_lm.graph.graph import Graph, Value
from litert_lm.graph.ops import DType, KvCache, State
from litert_lm.graph.weight import Weight

__all__ = ["DType", "Graph", "KvCache", "State", "Value", "Weight"]
