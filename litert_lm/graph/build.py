"""Functions that make values. They work out each shape, and refuse operands that do not fit."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from litert_lm.errors import ModelFormatError
from litert_lm.graph import ops
from litert_lm.graph.graph import Value
from litert_lm.graph.ops import DType, KvCache, Shape, State
from litert_lm.graph.weight import Weight

Operand: TypeAlias = Value | float | np.ndarray


def _require(holds: object, what: str, *operands: object) -> None:
    if not holds:
        raise ModelFormatError(f"The model's shapes do not fit together: {what} got {', '.join(map(str, operands))}.")


def _floats(array: ArrayLike) -> np.ndarray:
    return np.asarray(array, np.float32)


def token() -> Value:
    return Value(ops.Token(), (), (), DType.I32)


def position() -> Value:
    return Value(ops.Position(), (), (), DType.I32)


def given(shape: Shape) -> Value:
    """Floats that come with each row. Name the value as the graph's `embeddings`."""
    return Value(ops.Input(), (), shape)


def constant(array: ArrayLike, dtype: DType = DType.F32) -> Value:
    array = np.asarray(array, dtype.value)
    return Value(ops.Constant(array), (), array.shape, dtype)


def embed(table: Weight, ids: Value) -> Value:
    _require(ids.dtype is DType.I32, "embed", ids.dtype)
    _require(table.is_consistent, "a table's storage", table.data.dtype, table.data.shape)
    return Value(ops.Embed(table), (ids,), (*ids.shape, table.columns))


def linear(x: Value, weight: Weight, bias: np.ndarray | None = None, name: str = "") -> Value:
    _require(weight.is_consistent, "a matrix's storage", weight.data.dtype, weight.data.shape)
    _require(x.shape[-1:] == (weight.columns,), "linear", x.shape, (weight.rows, weight.columns))
    _require(bias is None or bias.shape == (weight.rows,), "a bias", np.shape(bias), weight.rows)  # type: ignore[arg-type]
    op = ops.Linear(weight, None if bias is None else _floats(bias), name)
    return Value(op, (x,), (*x.shape[:-1], weight.rows))


def rms_norm(x: Value, gain: np.ndarray | None, epsilon: float) -> Value:
    gain = np.ones(x.shape[-1:], np.float32) if gain is None else _floats(gain)
    _require(x.shape and gain.shape == x.shape[-1:], "rms_norm", x.shape, gain.shape)
    return Value(ops.RmsNorm(gain, epsilon), (x,), x.shape)


def layer_norm(x: Value, gain: np.ndarray, bias: np.ndarray, epsilon: float) -> Value:
    _require(x.shape and gain.shape == bias.shape == x.shape[-1:], "layer_norm", x.shape, gain.shape, bias.shape)
    return Value(ops.LayerNorm(_floats(gain), epsilon, _floats(bias)), (x,), x.shape)


def rope(x: Value, frequencies: np.ndarray, magnitude: float = 1.0) -> Value:
    _require(len(x.shape) == 2 and 0 < 2 * len(frequencies) <= x.shape[1], "rope", x.shape, frequencies.shape)
    _require(np.isfinite([*frequencies, magnitude]).all(), "rope", "numbers that are not finite")
    return Value(ops.Rope(_floats(frequencies), magnitude), (x,), x.shape)


def cache_write(cache: KvCache, keys: Value, values: Value) -> Value:
    _require(keys.shape == values.shape == (cache.heads, cache.head_size), "a cache", keys.shape, values.shape)
    return Value(ops.CacheWrite(cache), (keys, values), ())


def attention(queries: Value, written: Value, scale: float, soft_cap: float | None = None) -> Value:
    assert isinstance(written.op, ops.CacheWrite)
    cache = written.op.cache
    fits = queries.shape[1:] == (cache.head_size,) and queries.shape[0] % cache.heads == 0
    _require(fits, "attention", queries.shape, (cache.heads, cache.head_size))
    return Value(ops.Attention(cache, scale, soft_cap), (queries, written), queries.shape)


def convolution(x: Value, taps: np.ndarray) -> Value:
    _require(taps.shape[1:] == x.shape and 2 <= len(taps) <= 64, "convolution", x.shape, taps.shape)
    return Value(ops.Convolution(State((len(taps) - 1, x.size)), _floats(taps)), (x,), x.shape)


def delta_rule(q: Value, k: Value, v: Value, log_decay: Value, strength: Value) -> Value:
    fits = len(k.shape) == len(v.shape) == 2 and q.shape == k.shape and k.shape[1] <= 1024
    _require(fits and k.shape[:1] == v.shape[:1] == log_decay.shape == strength.shape, "delta_rule", k.shape, v.shape)
    return Value(ops.DeltaRule(State((*k.shape, v.shape[1]))), (q, k, v, log_decay, strength), v.shape)


def state_read(state: State) -> Value:
    return Value(ops.StateRead(state), (), state.shape)


def state_write(state: State, x: Value) -> Value:
    _require(x.shape == state.shape and x.dtype is DType.F32, "a state", x.shape, state.shape)
    return Value(ops.StateWrite(state), (x,), ())


def unary(function: ops.UnaryFunction, x: Value) -> Value:
    return Value(ops.Unary(function), (x,), x.shape, x.dtype)


def binary(function: ops.BinaryFunction, a: Operand, b: Operand) -> Value:
    """Broadcasts as numpy does. A number or an array takes the type of the other operand."""
    left, right = _broadcast_together(_same_type(a, b))
    return Value(
        ops.Binary(function), (left, right), left.shape, DType.BOOL if function in ops.COMPARISONS else left.dtype
    )


def add(a: Operand, b: Operand) -> Value:
    return binary("add", a, b)


def mul(a: Operand, b: Operand) -> Value:
    return binary("mul", a, b)


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    _require(condition.dtype is DType.BOOL, "select", condition.dtype)
    inputs = _broadcast_together([condition, *_same_type(if_true, if_false)])
    return Value(ops.Select(), tuple(inputs), inputs[1].shape, inputs[1].dtype)


def _same_type(*operands: Operand) -> list[Value]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Value)} or {DType.F32}
    _require(len(dtypes) == 1, "an elementwise op", *dtypes)
    (dtype,) = dtypes
    return [operand if isinstance(operand, Value) else constant(operand, dtype) for operand in operands]


def _broadcast_together(values: list[Value]) -> list[Value]:
    shape = _common_shape([value.shape for value in values])
    return [broadcast(value, shape) for value in values]


def _common_shape(shapes: list[Shape]) -> Shape:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)))


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else Value(ops.Cast(), (x,), x.shape, dtype)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    _require(math.prod(shape) == x.size and all(length > 0 for length in shape), "reshape", x.shape, shape)
    source = x.inputs[0] if isinstance(x.op, ops.Reshape) else x
    if shape == x.shape:
        return x
    return source if shape == source.shape else Value(ops.Reshape(), (source,), shape, x.dtype)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    shape = tuple(shape)
    padded = (1,) * (len(shape) - len(x.shape)) + x.shape
    fits = len(padded) == len(shape) and all(have in (1, want) for have, want in zip(padded, shape, strict=True))
    _require(fits, "broadcast", x.shape, shape)
    x = reshape(x, padded)
    return x if padded == shape else Value(ops.Broadcast(), (x,), shape, x.dtype)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    _require(sorted(axes) == list(range(len(x.shape))), "transpose", x.shape, axes)
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    return reshape(x, shape) if moved == sorted(moved) else Value(ops.Transpose(tuple(axes)), (x,), shape, x.dtype)


def block(x: Value, starts: Sequence[int], shape: Sequence[int]) -> Value:
    """The part of `x` that has this shape and begins at `starts`."""
    fits = len(starts) == len(shape) == len(x.shape) and all(
        0 <= start < start + length <= whole for start, length, whole in zip(starts, shape, x.shape, strict=True)
    )
    _require(fits, "slice", x.shape, starts, shape)
    return x if tuple(shape) == x.shape else Value(ops.Slice(tuple(starts)), (x,), tuple(shape), x.dtype)


def narrow(x: Value, start: int, length: int, axis: int = -1) -> Value:
    axis = _axis(x, axis)
    return block(x, _with((0,) * len(x.shape), axis, start), _with(x.shape, axis, length))


def dynamic_slice(x: Value, start: Value, length: int, axis: int) -> Value:
    axis = _axis(x, axis)
    _require(start.dtype is DType.I32 and 0 < length <= x.shape[axis], "dynamic_slice", x.shape, length)
    return Value(ops.DynamicSlice(axis), (x, reshape(start, ())), _with(x.shape, axis, length), x.dtype)


def update_slice(x: Value, update: Value, start: Value, axis: int) -> Value:
    axis = _axis(x, axis)
    fits = _with(update.shape, axis, 0) == _with(x.shape, axis, 0) and update.size <= x.size
    _require(fits and update.dtype is x.dtype and start.dtype is DType.I32, "update_slice", x.shape, update.shape)
    return Value(ops.UpdateSlice(axis), (x, update, reshape(start, ())), x.shape, x.dtype)


def concat(parts: Sequence[Value], axis: int = -1) -> Value:
    first = parts[0]
    axis = _axis(first, axis)
    kinds = {(len(part.shape), _with(part.shape, axis, 0), part.dtype) for part in parts}
    _require(len(kinds) == 1, "concat", *(part.shape for part in parts))
    shape = _with(first.shape, axis, sum(part.shape[axis] for part in parts))
    return first if len(parts) == 1 else Value(ops.Concat(axis), tuple(parts), shape, first.dtype)


def reduce(function: ops.Reduction, x: Value, axis: int = -1) -> Value:
    axis = _axis(x, axis)
    return x if x.shape[axis] == 1 else Value(ops.Reduce(function, axis), (x,), _with(x.shape, axis, 1), x.dtype)


def mean(x: Value, axis: int = -1) -> Value:
    return binary("div", reduce("sum", x, axis), x.shape[axis])


def softmax(x: Value) -> Value:
    weights = unary("exp", binary("sub", x, reduce("max", x)))
    return binary("div", weights, reduce("sum", weights))


def soft_cap(x: Value, cap: float) -> Value:
    return mul(unary("tanh", binary("div", x, cap)), cap)


def matmul(a: Value, b: Value) -> Value:
    _require(min(len(a.shape), len(b.shape)) >= 2 and a.shape[-1] == b.shape[-2], "matmul", a.shape, b.shape)
    batch = _common_shape([a.shape[:-2], b.shape[:-2]])
    a, b = (broadcast(operand, batch + operand.shape[-2:]) for operand in (a, b))
    return Value(ops.MatMul(), (a, b), (*batch, a.shape[-2], b.shape[-1]))


def _axis(x: Value, axis: int) -> int:
    _require(-len(x.shape) <= axis < len(x.shape), "an axis", x.shape, axis)
    return axis % len(x.shape)


def _with(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
