"""Elementwise functions as WGSL, and chains of them that large kernels apply on the way in or out."""

import numpy as np

from litert_lm.backends.webgpu.dispatch import Constants
from litert_lm.backends.webgpu.patterns import Chain, as_number, operands
from litert_lm.graph import Value, ops

_UNARY = {"neg": "-({})", "rsqrt": "inverseSqrt({})", "not": "1 - {}", "relu": "max({}, 0)"}
_UNARY |= {name: name + "({})" for name in ("abs", "sign", "floor", "round", "exp", "log", "sqrt")}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def unary(function: str, x: str) -> str:
    return _UNARY.get(function, f"apply_{function}({{}})").format(x)


def binary(function: str, a: str, b: str, type: str) -> str:
    if function in _COMPARISONS:
        return f"i32({a} {_COMPARISONS[function]} {b})"
    if function in _OPERATORS:
        return f"{a} {_OPERATORS[function]} {b}"
    quotient = f"floor_div_{type}({a}, {b})"
    named = {"floor_div": quotient, "floor_mod": f"{a} - {b} * {quotient}", "pow": f"{type}(power(f32({a}), f32({b})))"}
    return named.get(function, f"{function}({a}, {b})")


def int8_step(value: Value, constants: Constants) -> int | None:
    """If the value is int8 codes times a number, as a static quantisation makes it, that number's index."""
    numbers = []
    for function in ("mul", "min", "max"):
        number = (
            as_number(value.inputs[1]) if isinstance(value.op, ops.Binary) and value.op.function == function else None
        )
        if number is None:
            return None
        numbers.append(number)
        value = operands(value)[0]
    step, highest, lowest = numbers
    is_rounded = isinstance(value.op, ops.Unary) and value.op.function == "round"
    fits = step > 0 and {lowest, highest} <= set(range(-128, 128))
    return constants.add(np.array([step], np.float32)) if is_rounded and fits else None


def statements(chain: Chain, constants: Constants) -> str:
    """For `chain` in common.wgsl. Numbers go in the constants, so that layers which differ in them share a pipeline."""
    lines = []
    for value in chain:
        if isinstance(value.op, ops.Unary):
            lines.append(f"x = {unary(value.op.function, 'x')};")
        elif isinstance(value.op, ops.Binary):
            numbers = map(as_number, value.inputs)
            a, b = ("x" if n is None else f"constant({constants.add(np.array([n], np.float32))}u)" for n in numbers)
            lines.append(f"x = {binary(value.op.function, a, b, 'f32')};")
    return " ".join(lines)
