"""The ops that need only their inputs. Axis 0 of each array is the rows, and has length 1 for a constant."""

import math
from collections.abc import Callable

import numpy as np

from litert_lm.graph import Value, ops

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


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
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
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


def evaluate(value: Value, inputs: list[np.ndarray]) -> np.ndarray:
    return _evaluate(value, inputs).astype(value.dtype.value, copy=False)


def _evaluate(value: Value, inputs: list[np.ndarray]) -> np.ndarray:
    if isinstance(value.op, ops.Constant):
        return value.op.array[None]
    x = inputs[0]
    match value.op:
        case ops.Embed(table):
            rows = table.take(x.clip(0, table.rows - 1).ravel())
            return rows.to_float32().reshape(-1, *value.shape)
        case ops.RmsNorm(gain, epsilon):
            return _rms_norm(x, gain, epsilon)
        case ops.LayerNorm(gain, epsilon, bias):
            return _rms_norm(x - x.mean(-1, keepdims=True), gain, epsilon) + bias
        case ops.Unary(function):
            return _UNARY[function](x)
        case ops.Binary(function):
            return _BINARY[function](x, inputs[1])
        case ops.Select():
            return np.where(x, inputs[1], inputs[2])
        case ops.Cast():
            return x
        case ops.Reshape():
            return x.reshape(-1, *value.shape)
        case ops.Broadcast():
            return np.broadcast_to(x, (len(x), *value.shape))
        case ops.Transpose(axes):
            return x.transpose(0, *(axis + 1 for axis in axes))
        case ops.Slice(starts):
            return x[:, *(slice(start, start + length) for start, length in zip(starts, value.shape, strict=True))]
        case ops.DynamicSlice(axis):
            x, start = _same_rows(inputs)
            return np.take_along_axis(x, _window(x, start, value.shape[axis], axis + 1), axis + 1)
        case ops.UpdateSlice(axis):
            x, update, start = _same_rows(inputs)
            result = x.copy()
            np.put_along_axis(result, _window(x, start, update.shape[axis + 1], axis + 1), update, axis + 1)
            return result
        case ops.Concat(axis):
            return np.concatenate(_same_rows(inputs), axis + 1)
        case ops.Reduce(function, axis):
            return getattr(x, function)(axis + 1, keepdims=True)
        case ops.MatMul():
            return x @ inputs[1]
    raise AssertionError(f"{value} needs more than its inputs")


def _rms_norm(x: np.ndarray, gain: np.ndarray, epsilon: float) -> np.ndarray:
    return x * (1 / np.sqrt(np.vecdot(x, x) / len(gain) + epsilon))[..., None] * gain


def _same_rows(arrays: list[np.ndarray]) -> list[np.ndarray]:
    rows = max(map(len, arrays))
    return [np.broadcast_to(array, (rows, *array.shape[1:])) for array in arrays]


def _window(x: np.ndarray, start: np.ndarray, length: int, axis: int) -> np.ndarray:
    """For each row, the indices of `length` elements along `axis`."""
    indices = start.clip(0, x.shape[axis] - length)[:, None] + np.arange(length)
    return np.expand_dims(indices, [other for other in range(1, x.ndim) if other != axis])
