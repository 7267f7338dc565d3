"""The op set.

A graph describes what happens to one row: one token, at one position, in one cache slot. Shapes and axes leave the rows
out, and a back end runs any number of rows at once. Rows meet only in a `KvCache` or a `State`.
"""

import enum
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from litert_lm.graph.weight import Weight

Shape: TypeAlias = tuple[int, ...]
UnaryFunction: TypeAlias = Literal[
    "neg", "abs", "sign", "floor", "round", "exp", "log", "sqrt", "rsqrt", "sin", "cos",
    "tanh", "sigmoid", "softplus", "relu", "silu", "gelu", "gelu_tanh", "not",
]  # fmt: skip
BinaryFunction: TypeAlias = Literal[
    "add", "sub", "mul", "div", "pow", "min", "max", "floor_div", "floor_mod",
    "eq", "ne", "lt", "le", "gt", "ge", "and", "or",
]  # fmt: skip
Reduction: TypeAlias = Literal["sum", "min", "max"]
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class DType(enum.Enum):
    """The value is numpy's name for the type."""

    F32 = "float32"
    I32 = "int32"
    BOOL = "bool"


@dataclass(frozen=True, eq=False)
class KvCache:
    """One layer's keys and values. With a `window`, a row sees only that many positions, its own included."""

    heads: int
    head_size: int
    window: int | None = None
    names: tuple[str, ...] = ()  # of the states that it was lifted from, by which a drafter finds it


@dataclass(frozen=True, eq=False)
class State:
    """A float tensor that each row of a slot hands to the next. It reads as zeros at position 0."""

    shape: Shape
    name: str = ""


@dataclass(frozen=True, eq=False)
class Op:
    """An operation's fixed attributes. Each docstring lists the inputs first."""


# Sources.


class Token(Op):
    """() -> the row's token id."""


class Position(Op):
    """() -> the row's position."""


class Input(Op):
    """() -> floats that the caller gives with each row."""


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """() -> the same array for every row."""

    array: np.ndarray


# Large ops, which get tuned and fused kernels.


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """(ids [...]) -> [..., columns]: rows of the table. Ids are clamped to it."""

    table: Weight


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """(x [..., columns]) -> x @ weight.T + bias."""

    weight: Weight
    bias: np.ndarray | None
    name: str = ""  # the module's path in a checkpoint, by which a LoRA adapter finds it


@dataclass(frozen=True, eq=False)
class RmsNorm(Op):
    """(x) -> x / sqrt(mean(x * x) + epsilon) * gain, along the last axis."""

    gain: np.ndarray
    epsilon: float


@dataclass(frozen=True, eq=False)
class LayerNorm(Op):
    """(x) -> the RmsNorm of x less its mean, plus `bias`."""

    gain: np.ndarray
    epsilon: float
    bias: np.ndarray


@dataclass(frozen=True, eq=False)
class Rope(Op):
    """(x [heads, size]) -> x with elements i and i + n turned by position * frequencies[i], and times `magnitude`.

    n is len(frequencies). Elements from 2n on pass through unchanged.
    """

    frequencies: np.ndarray
    magnitude: float


@dataclass(frozen=True, eq=False)
class CacheWrite(Op):
    """(keys, values [heads, size]) -> a value with no data, which orders each `Attention` after the write."""

    cache: KvCache


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """(queries [heads, size], a CacheWrite) -> causal attention over that cache. Adjacent heads share a cache head.

    A score is `s = scale * q . k`, or `soft_cap * tanh(s / soft_cap)`. A drafter's has no CacheWrite: it reads what
    the model wrote, the row's own position included.
    """

    cache: KvCache
    scale: float
    soft_cap: float | None


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """An op that takes a state through a slot's rows in order."""

    state: State


@dataclass(frozen=True, eq=False)
class Convolution(Scan):
    """(x [channels]) -> the sum of taps [n, channels] times x of the last n rows. The state is the n - 1 before."""

    taps: np.ndarray


class DeltaRule(Scan):
    """(q, k [heads, key size], v [heads, size], log decay, strength [heads]) -> q @ memory, after for each head:

    memory *= exp(log decay);  memory += outer(k, strength * (v - k @ memory))
    """


# Generic ops, with numpy's meaning. Operands of Binary and Select are already broadcast to one shape.


@dataclass(frozen=True, eq=False)
class Unary(Op):
    """(x). `round` goes to even at a tie."""

    function: UnaryFunction


@dataclass(frozen=True, eq=False)
class Binary(Op):
    """(a, b)."""

    function: BinaryFunction


class Select(Op):
    """(condition, if true, if false)."""


class Cast(Op):
    """(x) -> x in the value's type."""


class Reshape(Op):
    """(x) -> x in the value's shape."""


class Broadcast(Op):
    """(x of the value's rank) -> x repeated along its axes of length 1."""


@dataclass(frozen=True, eq=False)
class Transpose(Op):
    """(x)."""

    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Slice(Op):
    """(x) -> the block of the value's shape that begins at `starts`."""

    starts: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class DynamicSlice(Op):
    """(x, start) -> the value's length along `axis`, from `start`, which is clamped so that it fits."""

    axis: int


@dataclass(frozen=True, eq=False)
class UpdateSlice(Op):
    """(x, update, start) -> x with `update` laid along `axis` from `start`, which is clamped so that it fits."""

    axis: int


@dataclass(frozen=True, eq=False)
class Concat(Op):
    """(parts...)."""

    axis: int


@dataclass(frozen=True, eq=False)
class Reduce(Op):
    """(x) -> x with `axis` reduced to length 1."""

    function: Reduction
    axis: int


class MatMul(Op):
    """(a [..., m, k], b [..., k, n]) with equal leading axes."""


@dataclass(frozen=True, eq=False)
class StateRead(Op):
    """() -> what the slot's previous row wrote."""

    state: State


@dataclass(frozen=True, eq=False)
class StateWrite(Op):
    """(x) -> a value with no data. The write takes effect after the step."""

    state: State
