"""The TFLite ops that compute. They take and return real values, whatever the tensors' quantisation."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from litert_lm.graph import DType, Value, build, ops
from litert_lm.loading.tflite.flatbuffer import F32, I32, U8, require
from litert_lm.loading.tflite.lifting.matching import unshaped
from litert_lm.loading.tflite.movement import element
from litert_lm.loading.tflite.node import MISFIT, Node

_FLOAT_UNARY: dict[str, ops.UnaryFunction] = {
    "COS": "cos", "EXP": "exp", "FLOOR": "floor", "LOG": "log", "LOGISTIC": "sigmoid", "RELU": "relu",
    "ROUND": "round", "RSQRT": "rsqrt", "SIN": "sin", "SQRT": "sqrt", "TANH": "tanh",
}  # fmt: skip
_NUMBER_UNARY: dict[str, ops.UnaryFunction] = {"ABS": "abs", "NEG": "neg", "SIGN": "sign"}
_WITH_ACTIVATION: dict[str, ops.BinaryFunction] = {"ADD": "add", "SUB": "sub", "MUL": "mul"}
_NUMBER_BINARY: dict[str, ops.BinaryFunction] = {
    "FLOOR_DIV": "floor_div", "FLOOR_MOD": "floor_mod", "MAXIMUM": "max", "MINIMUM": "min",
    "GREATER": "gt", "GREATER_EQUAL": "ge", "LESS": "lt", "LESS_EQUAL": "le",
}  # fmt: skip
_CLAMPS = {2: (-1, 1), 3: (0, 6)}  # by fused activation
_FLOATS, _NUMBERS, _TRUTHS, _ANY = (DType.F32,), (DType.F32, DType.I32), (DType.BOOL,), tuple(DType)


def typed(node: Node, index: int, dtypes: tuple[DType, ...] = _FLOATS) -> Value:
    x = node.real(index)
    if x.dtype not in dtypes:
        raise node.unsupported(f"operands of type {x.dtype.value}")
    return x


def activate(node: Node, x: Value, field: int) -> Value:
    code = node.option(field, U8)
    if code == 0:
        return x
    if code == 1:
        return build.binary("max", x, 0)
    if code not in _CLAMPS:
        raise node.unsupported(f"fused activation {code}")
    return build.binary("min", build.binary("max", x, _CLAMPS[code][0]), _CLAMPS[code][1])


def _unary(function: ops.UnaryFunction, dtypes: tuple[DType, ...], node: Node) -> Value:
    return build.unary(function, typed(node, 0, dtypes))


def _binary(function: ops.BinaryFunction, dtypes: tuple[DType, ...], node: Node) -> Value:
    return build.binary(function, typed(node, 0, dtypes), node.real(1))


def _activated_binary(function: ops.BinaryFunction, node: Node) -> Value:
    return activate(node, _binary(function, _NUMBERS, node), 0)


def _divide(node: Node) -> Value:
    a, b = typed(node, 0, _NUMBERS), node.real(1)
    if a.dtype is DType.F32:
        return activate(node, build.binary("div", a, b), 0)
    size = build.binary("floor_div", build.unary("abs", a), build.unary("abs", b))  # integers round towards zero
    return activate(node, build.mul(size, build.mul(build.unary("sign", a), build.unary("sign", b))), 0)


def _square(x: Value) -> Value:
    return build.mul(x, x)


def _select(node: Node) -> Value:
    condition, if_true = node.real(0), node.real(1)
    if node.operator.name == "SELECT" and len(condition.shape) == 1:  # a vector chooses along the first axis
        condition = build.reshape(condition, condition.shape + (1,) * (len(if_true.shape) - 1))
    return build.select(condition, if_true, node.real(2))


def _reduce(reduce: Callable[[Value, int], Value], dtypes: tuple[DType, ...], node: Node) -> Value:
    x = typed(node, 0, dtypes)
    dtype = x.dtype
    x = build.cast(x, DType.I32) if dtype is DType.BOOL else x
    for axis in node.ints(1):
        require(-len(x.shape) <= axis < len(x.shape), MISFIT)
        x = reduce(x, axis)
    return build.cast(x, dtype)


def _softmax(node: Node) -> Value:
    x, beta = typed(node, 0), node.option(0, F32)
    return build.softmax(x if beta == 1 else build.mul(x, beta))


def _count_up(node: Node, length: int) -> Value:
    node.context.spend(length)
    return build.constant(np.arange(length, dtype=np.int32), DType.I32)


def _one_hot(node: Node) -> Value:
    ids, shape = node.real(0), node.shape
    require(len(shape) == len(ids.shape) + 1, MISFIT)
    axis = node.option(0, I32) % len(shape)
    classes = build.reshape(_count_up(node, shape[axis]), (shape[axis],) + (1,) * (len(ids.shape) - axis))
    hit = build.binary("eq", build.reshape(ids, (*ids.shape[:axis], 1, *ids.shape[axis:])), classes)
    return build.select(hit, node.real(2), node.real(3))


def _range(node: Node) -> Value:
    start = typed(node, 0, _NUMBERS)
    return build.add(build.mul(build.cast(_count_up(node, math.prod(node.shape)), start.dtype), node.real(2)), start)


def _swap_last_axes(x: Value) -> Value:
    rank = len(x.shape)
    return build.transpose(x, [*range(rank - 2), rank - 1, rank - 2])


def _fully_connected(node: Node) -> Value:
    if node.option(1, U8):
        raise node.unsupported("shuffled weights")
    x, weight = typed(node, 0), node.matrix(1)
    require(len(node.declared(1).shape) == 2, MISFIT)
    columns = weight.columns if weight else node.context.shape(node.declared(1))[1]
    x = build.reshape(x, [columns] if weight and x.size == columns else [x.size // columns, columns])
    if weight and not (node.has(2) and isinstance(node.operand(2), Value)):
        is_rotated = isinstance(unshaped(x).op, ops.Linear)  # by a Hadamard matrix, so it is not the module's input
        name = "" if is_rotated else node.context.modules.claim(node.declared(1), node.output)
        return activate(node, build.linear(x, weight, node.array(2).ravel() if node.has(2) else None, name), 0)
    product = build.linear(x, weight) if weight else times_transposed(x, typed(node, 1))
    return activate(node, build.add(product, node.real(2)) if node.has(2) else product, 0)


def times_transposed(a: Value, b: Value) -> Value:
    return build.matmul(a, _swap_last_axes(b))


def _batch_matmul(node: Node) -> Value:
    a = _swap_last_axes(typed(node, 0)) if node.option(0, U8) else typed(node, 0)
    if not node.option(1, U8):
        return build.matmul(a, typed(node, 1))
    weight = node.matrix(1)
    return build.linear(a, weight) if weight else times_transposed(a, typed(node, 1))


def _gather(node: Node, source: int, ids: Value, axis: int) -> Value:
    require(ids.dtype is DType.I32, MISFIT)
    if axis == 0 and len(node.declared(source).shape) == 2 and (table := node.matrix(source)):
        return build.embed(table, ids)
    x = node.real(source)
    if ids.size > 256:
        raise node.unsupported("more than 256 indices")
    node.context.spend(ids.size * 4096)  # each index costs several ops
    return build.concat([build.dynamic_slice(x, element(ids, index), 1, axis) for index in range(ids.size)], axis)


def _gather_along(node: Node) -> Value:
    if node.option(1, I32):
        raise node.unsupported("batch axes")
    return _gather(node, 0, node.real(1), node.option(0, I32))


def _gather_nd(node: Node) -> Value:
    ids = node.real(1)
    if ids.shape[-1:] != (1,):
        raise node.unsupported("indices into several axes")
    return _gather(node, 0, ids, 0)


def _gated_delta_update(node: Node) -> list[Value]:
    """One step of Qwen3.5's linear attention. The state is [1, heads, key size, value size]."""
    queries, keys, values, rate, log_decay, state = (typed(node, index) for index in range(6))
    require(len(state.shape) == 4, MISFIT)
    _, heads, key_size, value_size = state.shape

    def as_columns(x: Value) -> Value:
        key_heads = max(1, x.size // key_size)
        repeated = build.broadcast(
            build.reshape(x, (key_heads, 1, key_size)), (key_heads, heads // key_heads, key_size)
        )
        return build.reshape(repeated, (1, heads, key_size, 1))

    def recall(state: Value, columns: Value) -> Value:
        return build.reduce("sum", build.mul(state, columns), 2)

    rate, log_decay = (build.reshape(x, (1, heads, 1, 1)) for x in (rate, log_decay))
    keys = as_columns(keys)
    state = build.mul(state, build.unary("exp", log_decay))
    error = build.binary("sub", build.reshape(values, (1, heads, 1, value_size)), recall(state, keys))
    state = build.add(state, build.mul(keys, build.mul(error, rate)))
    return [recall(state, as_columns(queries)), state]


OPERATORS: dict[str, Callable[[Node], Value | list[Value]]] = {
    **{name: partial(_unary, function, _FLOATS) for name, function in _FLOAT_UNARY.items()},
    **{name: partial(_unary, function, _NUMBERS) for name, function in _NUMBER_UNARY.items()},
    **{name: partial(_activated_binary, function) for name, function in _WITH_ACTIVATION.items()},
    **{name: partial(_binary, function, _NUMBERS) for name, function in _NUMBER_BINARY.items()},
    **dict.fromkeys(["QUANTIZE", "DEQUANTIZE"], lambda node: typed(node, 0)),
    **dict.fromkeys(["SELECT", "SELECT_V2"], _select),
    "BATCH_MATMUL": _batch_matmul,
    "CUSTOM:gated_delta_update": _gated_delta_update,
    "DIV": _divide,
    "EMBEDDING_LOOKUP": lambda node: _gather(node, 1, node.real(0), 0),
    "EQUAL": partial(_binary, "eq", _ANY),
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": _gather_along,
    "GATHER_ND": _gather_nd,
    "GELU": lambda node: _unary("gelu_tanh" if node.option(0, U8) else "gelu", _FLOATS, node),
    "LOGICAL_AND": partial(_binary, "and", _TRUTHS),
    "LOGICAL_NOT": partial(_unary, "not", _TRUTHS),
    "LOGICAL_OR": partial(_binary, "or", _TRUTHS),
    "MEAN": partial(_reduce, build.mean, _FLOATS),
    "NOT_EQUAL": partial(_binary, "ne", _ANY),
    "ONE_HOT": _one_hot,
    "POW": partial(_binary, "pow", _FLOATS),
    "RANGE": _range,
    "REDUCE_ALL": partial(_reduce, partial(build.reduce, "min"), _TRUTHS),
    "REDUCE_ANY": partial(_reduce, partial(build.reduce, "max"), _TRUTHS),
    "REDUCE_MAX": partial(_reduce, partial(build.reduce, "max"), _NUMBERS),
    "REDUCE_MIN": partial(_reduce, partial(build.reduce, "min"), _NUMBERS),
    "SOFTMAX": _softmax,
    "SQUARE": lambda node: _square(typed(node, 0, _NUMBERS)),
    "SQUARED_DIFFERENCE": lambda node: _square(_binary("sub", _NUMBERS, node)),
    "SUM": partial(_reduce, partial(build.reduce, "sum"), _NUMBERS),
}
