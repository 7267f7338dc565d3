"""Elementwise functions as WGSL, and chains of them that large kernels apply on the way in or out."""

import numpy as np

from litert_lm.backends.webgpu.dispatch import Constants
from litert_lm.backends.webgpu.patterns import Chain, as_number
from litert_lm.graph import ops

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
