"""Finds what can fuse. It looks at the whole graph, so that every kind of step stacks its weights the same way."""

import collections
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from litert_lm.backends.webgpu.weights import Format
from litert_lm.graph import Graph, Value, Weight, ops

_GATES = ("silu", "gelu", "gelu_tanh", "relu", "sigmoid")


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
    result: Value
    activation: str
    half: int  # which half of the stacked matrix goes through the activation


@dataclass(frozen=True, eq=False)
class Product:
    """Linears of one input that run as one matrix."""

    linears: tuple[Value, ...]
    gate: Gate | None = None


class Patterns:
    def __init__(self, graph: Graph, *, fuse: bool, base: Graph, rows_that_fit: Callable[[Format], int]) -> None:
        """`base` is the graph that this one is a variant of, or the same."""
        self.fuse = fuse
        self.users: dict[Value, list[Value | None]] = collections.defaultdict(list)  # None is the caller
        self.users[unreshaped(graph.output)].append(None)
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

    def _readers(self, value: Value) -> list[Value | None]:
        """The users, looking through slices that are runs."""
        users = self.users[value]
        return [r for user in users for r in (self._readers(user) if user and run_offset(user) is not None else [user])]

    def _find_gate(self, result: Value) -> None:
        """activation(a) * b, where a and b are two linears, or the halves of one, that nothing else reads."""
        if not (isinstance(result.op, ops.Binary) and result.op.function == "mul"):
            return
        for activated, other in (operands(result), operands(result)[::-1]):
            if not (
                isinstance(activated.op, ops.Unary) and activated.op.function in _GATES and self.only_user(activated)
            ):
                continue
            (gate, gate_at), (up, up_at) = origin(activated.inputs[0]), origin(other)
            linears = tuple(dict.fromkeys([gate, up]))
            if not all(isinstance(linear.op, ops.Linear) and linear.size == linear.shape[-1] for linear in linears):
                continue
            readers = [reader for linear in linears for reader in self._readers(linear)]
            if (
                len({_stacking_key(linear) for linear in linears}) == 1
                and sum(linear.size for linear in linears) == 2 * result.size
                and {gate_at, up_at} == ({0} if len(linears) == 2 else {0, result.size})
                and collections.Counter(readers) == collections.Counter([activated, result])
                and 2 * result.size <= self._rows_that_fit(Format.of(weight_of(gate)))
            ):
                product = Product(linears, Gate(result, activated.op.function, int(gate_at > 0)))
                self.products |= dict.fromkeys(linears, product)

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
