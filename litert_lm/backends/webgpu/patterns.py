"""Finds what can fuse. It looks at the whole graph, so that every kind of step stacks its weights the same way."""

import collections
import math
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from litert_lm.backends.webgpu.formats import Format
from litert_lm.graph import DType, Graph, Value, Weight, ops

# Values, each a function of the one before and of numbers alone, such as an activation or a static quantisation.
Chain: TypeAlias = tuple[Value, ...]


def unreshaped(value: Value) -> Value:
    """Rows are stored flat, so a reshape moves nothing."""
    while isinstance(value.op, ops.Reshape):
        value = value.inputs[0]
    return value


def operands(value: Value) -> list[Value]:
    return [unreshaped(source) for source in value.inputs]


def run_offset(value: Value) -> int | None:
    """If the value is one unbroken run of its input's elements, where that begins."""
    if not isinstance(value.op, ops.Slice):
        return None
    whole = value.inputs[0].shape
    first_long = next((axis for axis, length in enumerate(value.shape) if length > 1), len(whole))
    if value.shape[first_long + 1 :] != whole[first_long + 1 :]:
        return None
    return sum(start * math.prod(whole[axis + 1 :]) for axis, start in enumerate(value.op.starts))


def origin(value: Value) -> tuple[Value, int]:
    """The value that this one is a run of, through any reshapes and slices, and where the run begins."""
    value, offset = unreshaped(value), 0
    while (start := run_offset(value)) is not None:
        value, offset = operands(value)[0], offset + start
    return value, offset


def as_number(value: Value) -> float | None:
    while isinstance(value.op, ops.Broadcast | ops.Reshape):
        (value,) = value.inputs
    return value.op.array.item() if isinstance(value.op, ops.Constant) and value.size == 1 else None


def _chained_input(value: Value) -> Value | None:
    """The one input that is not a number, if the value can be a link of a chain."""
    if not (isinstance(value.op, ops.Unary | ops.Binary) and value.dtype is DType.F32):
        return None
    varying = [source for source in operands(value) if as_number(source) is None]
    return varying[0] if len(varying) == 1 else None


def weight_of(linear: Value) -> Weight:
    assert isinstance(linear.op, ops.Linear)
    return linear.op.weight


def token_tables(graph: Graph) -> frozenset[Weight]:
    """The weights whose only use is a lookup of the row's token, which the host could do."""
    tables = {value.op.table for value in graph.values if isinstance(value.op, ops.Embed)}
    for value in graph.values:
        if isinstance(value.op, ops.Linear):
            tables.discard(value.op.weight)
        elif isinstance(value.op, ops.Embed) and not isinstance(operands(value)[0].op, ops.Token):
            tables.discard(value.op.table)
    return frozenset(tables)


class Gate(NamedTuple):
    """The product of a matrix's two halves, each after a chain, and then a third chain."""

    halves: tuple[Chain, Chain]
    after: Chain
    result: Value


@dataclass(frozen=True, eq=False)
class Product:
    """Linears of one input that run as one matrix."""

    linears: tuple[Value, ...]
    gate: Gate | None = None


class Patterns:
    def __init__(
        self, graph: Graph, activations: bool, *, fuse: bool, base: Graph, rows_that_fit: Callable[[Format], int]
    ) -> None:
        """`base` is the graph that this one is a variant of, or the same. `activations` says if those are read."""
        self.fuse = fuse
        self.users: dict[Value, list[Value | None]] = collections.defaultdict(list)  # None is the caller
        for result in graph.results(output=True, activations=activations):
            self.users[unreshaped(result)].append(None)
        for value in graph.values:
            if not isinstance(value.op, ops.Reshape):
                for source in operands(value):
                    self.users[source].append(value)
        self._rows_that_fit = rows_that_fit
        self.products: dict[Value, Product] = {}
        if fuse:
            for value in graph.values:
                self._find_gate(value)
        self._stack_the_rest(graph, set(base.weights))

    def only_user(self, value: Value) -> bool:
        return self.fuse and len(self.users[value]) == 1

    def chain_to(self, value: Value, computed: Container[Value] = ()) -> tuple[Value, Chain]:
        """The longest chain that ends in `value`, with no other user of a link before it, and the chain's input."""
        chain: Chain = ()
        while self.fuse and value not in computed and (not chain or self.only_user(value)):
            if not (source := _chained_input(value)):
                break
            value, chain = source, (value, *chain)
        return value, chain

    def _readers(self, value: Value) -> list[Value | None]:
        """The users, looking through slices that are runs."""
        users = self.users[value]
        return [r for user in users for r in (self._readers(user) if user and run_offset(user) is not None else [user])]

    def _find_gate(self, product: Value) -> None:
        """The halves are two linears, or the halves of one, that nothing else reads."""
        if not (isinstance(product.op, ops.Binary) and product.op.function == "mul"):
            return
        found = [self.chain_to(operand) if self.only_user(operand) else (operand, ()) for operand in operands(product)]
        halves = sorted(
            ((*origin(source), chain) for source, chain in found), key=lambda half: (half[0].serial, half[1])
        )
        (first, first_at, first_chain), (second, second_at, second_chain) = halves
        linears = tuple(dict.fromkeys([first, second]))
        if not all(isinstance(linear.op, ops.Linear) and linear.size == linear.shape[-1] for linear in linears):
            return
        readers = collections.Counter(reader for linear in linears for reader in self._readers(linear))
        if (
            len({_stacking_key(linear) for linear in linears}) == 1
            and sum(linear.size for linear in linears) == 2 * product.size
            and (first_at, second_at) == (0, 0 if len(linears) == 2 else product.size)
            and readers == collections.Counter((*chain, product)[0] for chain in (first_chain, second_chain))
            and 2 * product.size <= self._rows_that_fit(Format.of(weight_of(first)))
        ):
            after = [product]
            while self.only_user(after[-1]) and (user := self.users[after[-1]][0]) and _chained_input(user):
                after.append(user)
            gate = Gate((first_chain, second_chain), tuple(after[1:]), after[-1])
            self.products |= dict.fromkeys(linears, Product(linears, gate))

    def _stack_the_rest(self, graph: Graph, base_weights: set[Weight]) -> None:
        stacks: dict[Hashable, list[Value]] = collections.defaultdict(list)
        for value in graph.values:
            if isinstance(value.op, ops.Linear) and value not in self.products:
                stackable = self.fuse and value.size == value.shape[-1]
                # A variant's own weights stay apart, so that it shares the base's stacks.
                stacks[(_stacking_key(value), value.op.weight in base_weights) if stackable else value].append(value)
        for linears in stacks.values():
            self.products |= dict.fromkeys(linears, Product(tuple(linears)))


def _stacking_key(linear: Value) -> Hashable:
    return operands(linear)[0], Format.of(weight_of(linear))
