"""Norms, activations and other patterns that do not involve the position. Each returns None if it does not apply."""

import math

import numpy as np

from litert_lm.graph import DType, Value, build, ops
from litert_lm.loading.tflite.lifting.matching import (
    MAX_ELEMENTS,
    common_row,
    constant,
    either_order,
    operands,
    reduced_rows,
    row_statistic,
    scalar,
    scaled,
    unshaped,
)


def single_reshape(value: Value) -> Value | None:
    return build.reshape(unshaped(value), value.shape) if type(value.inputs[0].op) is ops.Reshape else None


def clamped_ids(value: Value) -> Value | None:
    """Embed clamps its ids already."""
    assert isinstance(value.op, ops.Embed)
    for ids, floor in either_order(value.inputs[0], "max"):
        if scalar(floor) == 0:
            return build.embed(value.op.table, build.reshape(ids, value.inputs[0].shape))
    return None


def silu(value: Value) -> Value | None:
    for x, gate in either_order(value, "mul"):
        if (inner := operands(gate, "sigmoid")) and unshaped(inner[0]) is unshaped(x):
            return build.unary("silu", x)
    return None


def norm(value: Value) -> Value | None:
    """x / sqrt(c * sum(x * x) + epsilon). With c = 1 that is an L2 norm, which differs only by a gain."""
    if value.dtype is not DType.F32 or not value.shape or (length := value.shape[-1]) > MAX_ELEMENTS:
        return None
    candidates = [(x, factor, "rsqrt", -0.5) for x, factor in either_order(value, "mul")]
    if quotient := operands(value, "div"):
        candidates = [(quotient[0], quotient[1], "sqrt", 0.5)]
    for x, factor, root, exponent in candidates:
        if not (statistic := row_statistic(factor, length)) or not (radicand := _power(statistic, root, exponent)):
            continue
        for mean_square, offset in either_order(radicand, "add"):
            total, weight = scaled(mean_square)
            squares, epsilon = reduced_rows(total, "sum", length), scalar(offset)
            if squares and epsilon is not None and 1e-30 < weight < 1e30 and _is_square_of(squares, unshaped(x)):
                ratio = 1.0 if math.isclose(weight * length, 1, rel_tol=1e-6) else weight * length
                return _rms_norm(x, np.full(length, ratio**-0.5, np.float32), epsilon / ratio, value)
    return None


def _power(x: Value, function: str, exponent: float) -> Value | None:
    if (pair := operands(x, "pow")) and scalar(pair[1]) == exponent:
        return pair[0]
    return next(iter(operands(x, function)), None)


def _is_square_of(squares: Value, x: Value) -> bool:
    if (pair := operands(squares, "pow")) and scalar(pair[1]) == 2:
        return unshaped(pair[0]) is x
    return [unshaped(operand) for operand in operands(squares, "mul")] == [x, x]


def norm_gain(value: Value) -> Value | None:
    """A norm that has no gain of its own yet, times a constant."""
    for x, factor in either_order(value, "mul"):
        x = unshaped(x)
        if isinstance(x.op, ops.RmsNorm) and (x.op.gain == x.op.gain[0]).all():
            array = constant(factor)
            if array is not None and (gain := common_row(array, len(x.op.gain))) is not None:
                return _rms_norm(x.inputs[0], gain * x.op.gain, x.op.epsilon, value)
    return None


def _rms_norm(x: Value, gain: np.ndarray, epsilon: float, like: Value) -> Value:
    rows = x.size // len(gain)
    x = build.reshape(x, gain.shape if rows == 1 else (rows, len(gain)))
    return build.reshape(build.rms_norm(x, gain, epsilon), like.shape)
