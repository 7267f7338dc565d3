"""An encoder is one or more graphs, with numpy between them for whatever regroups rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from litert_lm.graph import Graph, KvCache, Value, ops

STEP_ROWS = 4096  # the most that the GPU runs at once


@dataclass(frozen=True, eq=False)
class Stage:
    """A graph with a row for each patch, frame or token. One input's rows attend to each other and to no others."""

    graph: Graph
    row_counts: tuple[int, ...]  # the sizes of step to compile. The last is the limit for one input
    causal: bool = False  # a row attends only to those up to itself


# Runs a stage on each input, which is token ids or [rows, width] floats, and gives each one's [rows, width] output.
Run: TypeAlias = Callable[[Stage, Sequence[np.ndarray]], list[np.ndarray]]


def sharing_caches(graph: Graph) -> Graph:
    """An input takes one step, so keys need not outlive their layer. Each attention must follow its own write."""
    shared: dict[tuple[int, int, int | None], KvCache] = {}

    def share(value: Value) -> Value:
        if not isinstance(op := value.op, ops.CacheWrite | ops.Attention):
            return value
        cache = shared.setdefault((op.cache.heads, op.cache.head_size, op.cache.window), op.cache)
        return replace(value, op=replace(op, cache=cache))

    return graph.rewrite(share)
