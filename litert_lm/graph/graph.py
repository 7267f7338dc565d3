"""Values, and the graph that they form."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from litert_lm.graph import ops
from litert_lm.graph.ops import DType, KvCache, Shape, State
from litert_lm.graph.weight import Weight

_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """The result of one op, for one row. Make these with `litert_lm.graph.build`."""

    op: ops.Op
    inputs: tuple["Value", ...]
    shape: Shape
    dtype: DType = DType.F32
    # Inputs exist before their users, so the order of creation is an order of execution.
    serial: int = field(default_factory=_serials.__next__, init=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"%{self.serial}:{type(self.op).__name__}{list(self.shape)}"


def ancestors(roots: Iterable[Value], given: Value | None = None) -> list[Value]:
    """The roots and all that they need, in an order of execution. Nothing is needed for `given`."""
    seen = set(roots)
    waiting = list(seen)
    while waiting:
        value = waiting.pop()
        if value is not given:
            fresh = set(value.inputs) - seen
            seen |= fresh
            waiting += fresh
    return sorted(seen, key=lambda value: value.serial)


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's step.

    `output` is the logits. `embeddings`, if set, is the value that a caller may give in place of a token.
    `state_writes` are listed because, unlike cache writes, the output does not depend on them.
    `activations`, if set, is what a drafter goes on from. A step computes it only on request.
    """

    output: Value
    embeddings: Value | None = None
    state_writes: tuple[Value, ...] = ()
    activations: Value | None = None

    @cached_property
    def values(self) -> list[Value]:
        return ancestors([*self.results(output=True, activations=True), *self.state_writes])

    @cached_property
    def caches(self) -> list[KvCache]:
        return [value.op.cache for value in self.values if isinstance(value.op, ops.CacheWrite)]

    @cached_property
    def states(self) -> list[State]:
        stateful = ops.Scan | ops.StateRead | ops.StateWrite
        return list(dict.fromkeys(value.op.state for value in self.values if isinstance(value.op, stateful)))

    @property
    def goes_row_by_row(self) -> bool:
        """Whether a step can have only one row of a slot, because generic ops carry a state."""
        return bool(self.state_writes)

    @cached_property
    def weights(self) -> list[Weight]:
        tables = [value.op.table for value in self.values if isinstance(value.op, ops.Embed)]
        matrices = [value.op.weight for value in self.values if isinstance(value.op, ops.Linear)]
        return list(dict.fromkeys(tables + matrices))

    @property
    def needs_input(self) -> bool:
        """Whether each row must come with its `embeddings`, as an encoder's do."""
        return self.embeddings is not None and not self.embeddings.inputs

    def results(self, *, output: bool, activations: bool) -> list[Value]:
        return [value for value, wanted in ((self.output, output), (self.activations, activations)) if value and wanted]

    def schedule(self, *, output: bool, embeddings_given: bool = False, activations: bool = False) -> list[Value]:
        """What one step computes. Without the output, it stops at the last write."""
        writes = [value for value in self.values if isinstance(value.op, ops.CacheWrite | ops.Scan | ops.StateWrite)]
        roots = writes + self.results(output=output, activations=activations)
        return ancestors(roots, self.embeddings if embeddings_given else None)

    def rewrite(self, rule: Callable[[Value], Value]) -> "Graph":
        """A new graph with `rule` applied to each value, whose inputs have been rewritten already."""
        new: dict[Value, Value] = {}
        for value in self.values:
            new[value] = rule(replace(value, inputs=tuple(new[source] for source in value.inputs)))
        embeddings = new.get(self.embeddings) if self.embeddings else None
        writes = tuple(new[write] for write in self.state_writes)
        return Graph(new[self.output], embeddings, writes, self.activations and new[self.activations])
