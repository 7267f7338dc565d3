"""The ops that need only their inputs. Axis 0 of each array is the rows, and has length 1 for a constant."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from litert_lm.graph import Value, ops

# Abramowitz and Stegun's 7.1.26, which gives erfc within 1.5e-7.
_ERFC_RATE, _ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gelu(x: np.ndarray) -> np.ndarray:
    size = np.minimum(np.abs(x), 12)  # the tail is nothing from there, and infinity must not meet zero
    t = 1 / (1 + size * (_ERFC_RATE / math.sqrt(2)))
    tail = np.zeros_like(t)
    for term in _ERFC_TERMS:
        tail += term / 2
        tail *= t
    return np.maximum(x, 0) - size * tail * np.exp(size * size * -0.5)


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    rate, y = math.sqrt(2 / math.pi), np.square(x, dtype=np.float32)
    y *= 0.044715 * rate
    y += rate
    y *= x
    np.tanh(y, out=y)
    y += 1
    y *= x
    y *= 0.5
    return y


_UNARY: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "round": np.rint,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "not": np.logical_not,
}
_BINARY: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "min": np.minimum,
    "max": np.maximum,
    "floor_div": np.floor_divide,
    "floor_mod": np.mod,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.logical_and,
    "or": np.logical_or,
}


def function_for(value: Value) -> Callable[..., np.ndarray]:
    """It takes the inputs' arrays. The caller casts its result to the value's type."""
    shape = -1, *value.shape
    match value.op:
        case ops.Constant(array):
            return lambda: array[None]
        case ops.Embed(table):
            return lambda ids: table.take(ids.clip(0, table.rows - 1).ravel()).to_float32().reshape(shape)
        case ops.RmsNorm(gain, epsilon):
            return lambda x: _rms_norm(x, gain, epsilon)
        case ops.LayerNorm(gain, epsilon, bias):
            return lambda x: _rms_norm(x - x.mean(-1, keepdims=True), gain, epsilon) + bias
        case ops.Unary(function):
            return _UNARY[function]
        case ops.Binary(function):
            return _BINARY[function]
        case ops.Select():
            return np.where
        case ops.Cast():
            return np.asarray
        case ops.Reshape():
            return operator.methodcaller("reshape", shape)
        case ops.Broadcast():
            return lambda x: np.broadcast_to(x, (len(x), *value.shape))
        case ops.Transpose(axes):
            return operator.methodcaller("transpose", 0, *(axis + 1 for axis in axes))
        case ops.Slice(starts):
            block = (slice(start, start + length) for start, length in zip(starts, value.shape, strict=True))
            return operator.itemgetter((slice(None), *block))
        case ops.DynamicSlice(axis):
            return lambda *inputs: _dynamic_slice(value.shape[axis], axis + 1, *_same_rows(inputs))
        case ops.UpdateSlice(axis):
            return lambda *inputs: _update_slice(axis + 1, *_same_rows(inputs))
        case ops.Concat(axis):
            return lambda *inputs: np.concatenate(_same_rows(inputs), axis + 1)
        case ops.Reduce(function, axis):
            return operator.methodcaller(function, axis + 1, keepdims=True)
        case ops.MatMul():
            return np.matmul
    raise AssertionError(f"{value} needs more than its inputs")


def _rms_norm(x: np.ndarray, gain: np.ndarray, epsilon: float) -> np.ndarray:
    if x.size == len(gain):  # decoding, where arithmetic on arrays of one element would take most of the time
        normal = x * (np.float32(np.vdot(x, x)) / len(gain) + epsilon) ** -0.5
    else:
        normal = x * ((np.vecdot(x, x) / len(gain) + epsilon) ** -0.5)[..., None]
    normal *= gain
    return normal


def _dynamic_slice(length: int, axis: int, x: np.ndarray, start: np.ndarray) -> np.ndarray:
    return np.take_along_axis(x, _window(x, start, length, axis), axis)


def _update_slice(axis: int, x: np.ndarray, update: np.ndarray, start: np.ndarray) -> np.ndarray:
    result = x.copy()
    np.put_along_axis(result, _window(x, start, update.shape[axis], axis), update, axis)
    return result


def _same_rows(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    rows = max(map(len, arrays))
    return [np.broadcast_to(array, (rows, *array.shape[1:])) for array in arrays]


def _window(x: np.ndarray, start: np.ndarray, length: int, axis: int) -> np.ndarray:
    """For each row, the indices of `length` elements along `axis`."""
    indices = start.clip(0, x.shape[axis] - length)[:, None] + np.arange(length)
    return np.expand_dims(indices, [other for other in range(1, x.ndim) if other != axis])
