"""Helpers for patterns. A reshape keeps the order of the elements, so patterns look through every one."""

import math

import numpy as np

from litert_lm.graph import DType, Value, ops

# Patterns follow no chain of ops further than this, and make no array larger than this.
MAX_DEPTH = 32
MAX_ELEMENTS = 2**17


def unshaped(x: Value) -> Value:
    while type(x.op) is ops.Reshape:
        x = x.inputs[0]
    return x


def unrepeated(x: Value) -> Value:
    """What `x` repeats or reshapes."""
    for _ in range(MAX_DEPTH):
        if type(x.op) not in (ops.Reshape, ops.Broadcast):
            break
        x = x.inputs[0]
    return x


def operands(x: Value, function: str) -> tuple[Value, ...]:
    """The operands of `x` if it is this elementwise function or reduction, else nothing."""
    x = unshaped(x)
    return x.inputs if getattr(x.op, "function", None) == function else ()


def either_order(x: Value, function: str) -> tuple[tuple[Value, ...], ...]:
    pair = operands(x, function)
    return (pair, pair[::-1]) if len(pair) == 2 else ()


def scalar(x: Value) -> float | None:
    """The one finite number that a constant holds."""
    op = unrepeated(x).op
    if not isinstance(op, ops.Constant) or op.array.size > MAX_ELEMENTS:
        return None
    first = float(op.array.flat[0])
    is_uniform = op.array.size == 1 or (op.array.flat[-1] == first and (op.array == first).all())
    return first if is_uniform and math.isfinite(first) else None


def constant(x: Value, depth: int = 0) -> np.ndarray | None:
    if isinstance(x.op, ops.Constant):
        return x.op.array
    if type(x.op) not in (ops.Reshape, ops.Broadcast) or x.size > MAX_ELEMENTS or depth > MAX_DEPTH:
        return None
    source = constant(x.inputs[0], depth + 1)
    return None if source is None else rearranged(x, [source])


def rearranged(x: Value, arrays: list[np.ndarray]) -> np.ndarray:
    """Does to arrays what the Reshape, Broadcast, Slice or Concat `x` does to its inputs."""
    if isinstance(x.op, ops.Concat):
        return np.concatenate(arrays, x.op.axis)
    if isinstance(x.op, ops.Slice):
        return arrays[0][tuple(slice(at, at + length) for at, length in zip(x.op.starts, x.shape, strict=True))]
    return arrays[0].reshape(x.shape) if type(x.op) is ops.Reshape else np.broadcast_to(arrays[0], x.shape)


def common_row(array: np.ndarray, length: int) -> np.ndarray | None:
    """The row of this length that the array repeats."""
    rows = array.reshape(-1, length)
    return rows[0] if len(rows) == 1 or (rows == rows[0]).all() else None


def scaled(x: Value) -> tuple[Value, float]:
    """(y, c) with x = c * y, for the earliest such y."""
    factor = 1.0
    for _ in range(MAX_DEPTH):
        x = unshaped(x)
        if x.dtype is not DType.F32 or not (step := _scaled_once(x)):
            break
        x, factor = step[0], factor * step[1]
    return unshaped(x), factor


def _scaled_once(x: Value) -> tuple[Value, float] | None:
    match getattr(x.op, "function", None):
        case "neg":
            return x.inputs[0], -1.0
        case "div" if divisor := scalar(x.inputs[1]):
            return x.inputs[0], 1 / divisor
        case "mul":
            for y, other in (x.inputs, x.inputs[::-1]):
                if factor := scalar(other):
                    return y, factor
    return None


def row_statistic(x: Value, length: int) -> Value | None:
    """The value with one element for each row, if `x` repeats each of those along a row of this length."""
    x = unshaped(x)
    if type(x.op) is ops.Broadcast and x.shape[-1] == length and x.inputs[0].shape == (*x.shape[:-1], 1):
        return unshaped(x.inputs[0])
    return None


def reduced_rows(x: Value, function: str, length: int) -> Value | None:
    """The value whose rows of this length `x` reduces."""
    x = unshaped(x)
    if not isinstance(x.op, ops.Reduce) or x.op.function != function:
        return None
    source = x.inputs[0]
    return unshaped(source) if source.shape[x.op.axis] == length == math.prod(source.shape[x.op.axis :]) else None
