"""The parts that encoders share."""

import numpy as np

from litert_lm.graph import DType, Graph, Value
from litert_lm.graph import build as b
from litert_lm.graph.ops import BinaryFunction
from litert_lm.loading.families import layers
from litert_lm.loading.families.checkpoint import Module
from litert_lm.media.stage import Stage, sharing_caches


def stage(output: Value, given: Value | None, *row_counts: int, causal: bool = False) -> Stage:
    return Stage(sharing_caches(Graph(output, given)), tuple(sorted(set(row_counts))), causal)


def whole_number(given: Value, index: int) -> Value:
    """An id or a position that comes among a row's floats."""
    return b.cast(b.reshape(b.narrow(given, index, 1), ()), DType.I32)


def layer_norm(module: Module, x: Value, epsilon: float) -> Value:
    return b.layer_norm(x, module.array(), module.array("bias"), epsilon)


def attend(x: Value, projections: list[Module], heads: int) -> Value:
    """Plain attention, from the modules that make queries, keys and values."""
    q, k, v = (b.reshape(module.linear(x, bias=True), (heads, x.size // heads)) for module in projections)
    return layers.attend(q, k, v, None)


def stored(module: Module, name: str = "weight") -> np.ndarray:
    """A tensor in the file's own type."""
    tensor = module.checkpoint.take(module[name].path)
    assert isinstance(tensor, np.ndarray)
    return tensor


def clipped_linear(module: Module, x: Value) -> Value:
    """Gemma 4's linear layer, which may keep the ranges that it was trained to be quantised with."""

    def clip(x: Value, side: str) -> Value:
        bounds: tuple[tuple[BinaryFunction, str], ...] = (("max", f"{side}_min"), ("min", f"{side}_max"))
        for function, name in bounds:
            if module.has(name) and np.isfinite(bound := module.array(name).item()):
                x = b.binary(function, x, bound)
        return x

    return clip(module["linear"].linear(clip(x, "input")), "output")
