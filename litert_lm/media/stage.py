"""An encoder is one or more graphs, with numpy between them for whatever regroups rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from litert_lm.graph import Graph, KvCache, Value, ops
from litert_lm.graph.pool import Pool

STEP_ROWS = 4096  # the most that the GPU runs at once


@dataclass(frozen=True, eq=False)
class Stage:
    """A graph with a row for each patch, frame or token. One input's rows attend to each other and to no others."""

    graph: Graph
    row_counts: tuple[int, ...]  # the sizes of step to compile. The last is the limit for one input
    causal: bool = False  # a row attends only to those up to itself
    # Each takes an input's first row and its length. With any, an input's output has a row for each.
    poolings: tuple[Callable[[int, int], Pool], ...] = ()


# [rows, width] floats, or token ids. With ids, a graph's `embeddings` is each token's position in its own input.
Input: TypeAlias = np.ndarray | list[int]
# Runs a stage on each input, lazily, and gives each one's [rows, width] output.
Run: TypeAlias = Callable[[Stage, Iterable[Input]], Iterator[np.ndarray]]


def sharing_caches(graph: Graph) -> Graph:
    """An input takes one step, so keys need not outlive their layer. Each attention must follow its own write."""
    shared: dict[tuple[int, int, int | None], KvCache] = {}

    def share(value: Value) -> Value:
        if not isinstance(op := value.op, ops.CacheWrite | ops.Attention):
            return value
        cache = shared.setdefault((op.cache.heads, op.cache.head_size, op.cache.window), op.cache)
        return replace(value, op=replace(op, cache=cache))

    return graph.rewrite(share)
