"""Turns a graph into the dispatches of one kind of step.

Lowering is on demand. Matrix products and attention are lowered in the graph's order, and each takes in as much of
what comes before it as its kernel can. Whatever is asked for and was not taken in gets a dispatch of its own.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from litert_lm.backends.webgpu.disk_cache import DiskCache
from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Scratch, Storage, View
from litert_lm.backends.webgpu.lower import attention, generic, pointwise, products, rows, scans
from litert_lm.backends.webgpu.patterns import Patterns, operands, run_offset, unreshaped
from litert_lm.backends.webgpu.shaders import Kernel, kernel
from litert_lm.backends.webgpu.slots import Slots
from litert_lm.backends.webgpu.tiling import ProductShape, Tiler
from litert_lm.backends.webgpu.weights import WeightStore
from litert_lm.graph import Graph, Value, Weight, ops


class StepKind(NamedTuple):
    """What a program is compiled for."""

    graph: Graph
    rows: int  # at most
    reach: int  # positions at most, roughly: it sets how attention is split
    logits: bool
    one_span: bool
    embeddings_given: bool
    activations: bool


@dataclass(frozen=True)
class Resources:
    """What an executor's programs share."""

    tiler: Tiler
    weights: WeightStore
    slots: Slots
    step_rows: Storage
    cache: DiskCache | None
    host_tables: frozenset[Weight]  # looked up by the host, in the mapped file

    def kernel(self, name: str, **parameters: Hashable) -> Kernel:
        return kernel(name, self.cache, fast_math=self.tiler.device.fast_math, **parameters)


class Lowering:
    def __init__(self, kind: StepKind, patterns: Patterns, resources: Resources) -> None:
        self.kind = kind
        self.patterns = patterns
        self.resources = resources
        self.dispatches: list[Dispatch] = []
        self.products: dict[ProductShape, list[list[Dispatch]]] = {}  # the dispatches of each, for tuning
        self.views: dict[Value, View] = {}
        # Attention that has run, but whose splits are not merged: (the partial results, how many splits).
        self.unmerged: dict[Value, tuple[Scratch, int]] = {}
        # Values that exist only packed for the one int8 product that reads them.
        self.packed: dict[Value, dict[str, Scratch]] = {}
        self.written: set[Value] = set()
        self.embeddings: Scratch | None = None
        self.gathered: dict[Weight, Scratch] = {}  # the host fills these with each row's token's entry
        self.output: Storage | Scratch | None = None
        self.activations: Storage | Scratch | None = None

        graph = kind.graph
        if kind.embeddings_given:
            assert graph.embeddings
            self.embeddings = self.allocate(unreshaped(graph.embeddings))
        values = graph.schedule(
            output=kind.logits, embeddings_given=kind.embeddings_given, activations=kind.activations
        )
        lowered = set()
        for value in values:
            if isinstance(value.op, ops.Linear):
                if (product := patterns.products[value]) not in lowered:
                    first = len(self.dispatches)
                    self.products.setdefault(products.lower(self, product), []).append(self.dispatches[first:])
                    lowered.add(product)
            elif isinstance(value.op, ops.Attention):
                attention.lower(self, value)
            elif isinstance(value.op, ops.Scan):
                scans.lower(self, value)
        for value in values:
            if isinstance(value.op, ops.CacheWrite) and value not in self.written:
                attention.lower_write(self, value)
        if kind.logits:
            self.output = self.dense(graph.output)
        if kind.activations and graph.activations:
            self.activations = self.dense(graph.activations)
        # Every read of a state comes before any write.
        for write in graph.state_writes:
            self.view(write.inputs[0])
        for write in graph.state_writes:
            generic.lower_state_write(self, write)

    def emit(self, dispatch: Dispatch) -> None:
        self.dispatches.append(dispatch)

    def allocate(self, value: Value) -> Scratch:
        """Gives a value its own memory. The caller emits what fills it."""
        scratch = Scratch(value.size)
        self.views[value] = View(scratch, value.size)
        return scratch

    def can_absorb(self, value: Value, kind: type[ops.Op]) -> bool:
        """Whether the value is such an op, is still to be computed, and is needed by one user alone."""
        return isinstance(value.op, kind) and value not in self.views and self.patterns.only_user(value)

    def absorb_chain(self, value: Value, constants: Constants, *, owned: bool = False) -> tuple[Value, str]:
        """The input of the chain that ends in `value`, and its WGSL. The value must be `owned`, or have one user."""
        source, chain = (
            self.patterns.chain_to(value, self.views) if owned or self.patterns.only_user(value) else (value, ())
        )
        return source, pointwise.statements(chain, constants)

    def view(self, value: Value) -> View:
        value = unreshaped(value)
        if value in self.views:
            return self.views[value]
        if (offset := run_offset(value)) is not None:
            whole = self.view(operands(value)[0])
            self.views[value] = whole._replace(offset=whole.offset + offset)
        elif isinstance(value.op, ops.RmsNorm | ops.LayerNorm | ops.Attention):
            rows.lower(self, value)
        elif not products.lower_embedding(self, value):
            self.views[value] = View(generic.lower(self, value), value.size)
        return self.views[value]

    def dense(self, value: Value) -> Storage | Scratch:
        """The value in memory that holds nothing else."""
        value = unreshaped(value)
        if self.view(value).stride != value.size:
            self.views[value] = View(generic.lower(self, value), value.size)
        return self.views[value].memory
