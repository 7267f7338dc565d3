"""One TFLite op, as the functions in `arithmetic` and `movement` see it.

A quantised activation is held as floats: its codes, less the zero point. Ops that only move elements work on those. The
others take real values, and their results are rounded and saturated again.
"""

import struct
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from litert_lm.errors import ModelFormatError, UnsupportedModelError
from litert_lm.graph import DType, Value, Weight, build
from litert_lm.graph.ops import Shape
from litert_lm.loading.tflite import constants
from litert_lm.loading.tflite.flatbuffer import require
from litert_lm.loading.tflite.modules import ModuleNames
from litert_lm.loading.tflite.schema import MAX_RANK, Operator, Quantization, Subgraph, Tensor

# A constant stays a Tensor until an op says whether it wants a weight or an array.
Operand: TypeAlias = Value | Tensor

MISFIT = "an op's operands do not fit together"
_DTYPES = {
    **dict.fromkeys([*constants.FLOAT_TYPES, "INT8", "INT16"], DType.F32),
    **dict.fromkeys(["INT32", "INT64"], DType.I32),
    "BOOL": DType.BOOL,
}
_CODE_LIMITS = {"INT8": 128, "INT16": 32768}
_MAX_VALUE_ELEMENTS = 2**30
_MAX_COPIED_ELEMENTS = 2**28


def dtype_of(tensor: Tensor) -> DType:
    if tensor.type not in _DTYPES:
        raise UnsupportedModelError(f"it computes with tensors of type {tensor.type}")
    return _DTYPES[tensor.type]


def activation_scale(tensor: Tensor) -> tuple[float, int] | None:
    """The scale and zero point of a quantised activation."""
    quantization = tensor.quantization
    if tensor.type not in _CODE_LIMITS or quantization is None:
        return None
    if not isinstance(quantization, Quantization) or len(quantization.scales) != 1:
        raise UnsupportedModelError("it has activations with more than one scale")
    scale = float(quantization.scales[0])
    require(1e-30 < scale < 1e30, "an activation has an impossible scale")
    return scale, int(quantization.zero_points[:1].sum())


def quantise(x: Value, tensor: Tensor) -> Value:
    """Real values in the form in which `tensor` is held."""
    if not (parameters := activation_scale(tensor)):
        return x
    (scale, zero_point), limit = parameters, _CODE_LIMITS[tensor.type]
    require(x.dtype is DType.F32, "an op's result has the wrong type")
    codes = build.unary("round", build.mul(x, 1 / scale))
    return build.binary("min", build.binary("max", codes, -limit - zero_point), limit - 1 - zero_point)


class Context:
    """What the ops of one import share: weights, limits, and the length that replaces a magic one."""

    def __init__(self, resize: tuple[int, int] | None = None) -> None:
        self.modules = ModuleNames()
        self._resize = resize
        self._weights: dict[tuple[int, Shape, str], Weight] = {}
        self._dequantised: dict[tuple[Value, float], Value] = {}
        self._copied = 0

    def shape(self, tensor: Tensor) -> Shape:
        if tensor.is_dynamic:
            raise UnsupportedModelError("it was exported with dynamic shapes")
        require(0 < tensor.size <= _MAX_VALUE_ELEMENTS, "a tensor has an impossible shape")
        if self._resize is None:
            return tensor.shape
        magic, length = self._resize
        return tuple(old if old % magic else old // magic * length for old in tensor.shape)

    def spend(self, elements: int) -> None:
        """Many tensors can name one buffer, so the file's size does not bound what is made from it."""
        self._copied += elements
        if self._copied > _MAX_COPIED_ELEMENTS:
            raise UnsupportedModelError(f"its constants, weights aside, exceed {_MAX_COPIED_ELEMENTS} elements")

    def value(self, operand: Operand) -> Value:
        """Constants give their real values."""
        if isinstance(operand, Value):
            return operand
        self.spend(operand.size)
        array = constants.real_array(operand)
        dtype = DType.F32 if array.dtype == np.float32 else dtype_of(operand)
        if operand.type == "INT64":
            array = array.clip(-(2**31), 2**31 - 1)
        if self._resize:  # a constant of a magic length is a range of positions, or one value repeated
            array = array[tuple(map(slice, self.shape(operand)))]
        return build.constant(array, dtype)

    def dequantised(self, codes: Value, scale: float) -> Value:
        """Made once, so that products of one input still share it, and can run as one."""
        if (codes, scale) not in self._dequantised:
            self._dequantised[codes, scale] = build.mul(codes, scale)
        return self._dequantised[codes, scale]

    def weight(self, tensor: Tensor) -> Weight:
        """One object for a buffer, however many tensors name it."""
        weight = constants.to_weight(tensor)
        copies = (plane for plane in (weight.data, weight.offsets) if plane is not None and plane.flags.writeable)
        self.spend(weight.rows + sum(plane.size for plane in copies))
        known = self._weights.setdefault((weight.data.ctypes.data, tensor.shape[-2:], tensor.type), weight)
        return known if _same(known.scales, weight.scales) and _same(known.offsets, weight.offsets) else weight


def _same(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    if a is None or b is None or a is b:
        return a is b
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b)


@dataclass(slots=True)
class Node:
    context: Context
    subgraph: Subgraph
    operator: Operator
    known: dict[int, Operand]  # by tensor index: the subgraph's inputs, and the results so far

    def has(self, index: int) -> bool:
        return index < len(self.operator.inputs) and self.operator.inputs[index] >= 0

    def _tensor_index(self, index: int) -> int:
        if not self.has(index):
            raise ModelFormatError(f"a {self.operator.name} op lacks an operand")
        return self.operator.inputs[index]

    def declared(self, index: int) -> Tensor:
        return self.subgraph.tensor(self._tensor_index(index))

    def operand(self, index: int) -> Operand:
        return self.known.get(self._tensor_index(index)) or self.declared(index)

    def held(self, index: int) -> Value:
        """An operand as it is held, for an op that only moves elements."""
        operand = self.operand(index)
        value = self.context.value(operand)
        return value if value is operand else quantise(value, self.declared(index))

    def all_held(self) -> list[Value]:
        return [self.held(index) for index in range(max(1, len(self.operator.inputs)))]

    def real(self, index: int) -> Value:
        operand = self.operand(index)
        if not isinstance(operand, Value):
            return self.context.value(operand)
        parameters = activation_scale(self.declared(index))
        return self.context.dequantised(operand, parameters[0]) if parameters else operand

    def array(self, index: int) -> np.ndarray:
        """An operand that has to be a constant."""
        operand = self.operand(index)
        if isinstance(operand, Value):
            raise self.unsupported("an operand that is computed at run time")
        self.context.spend(operand.size)
        return constants.real_array(operand)

    def ints(self, index: int) -> list[int]:
        array = self.array(index)
        require(array.dtype.kind == "i" and array.size <= 2 * MAX_RANK, "an op has impossible axes")
        return array.ravel().tolist()

    def matrix(self, index: int) -> Weight | None:
        operand = self.operand(index)
        return self.context.weight(operand) if isinstance(operand, Tensor) and constants.is_matrix(operand) else None

    def option(self, field: int, layout: struct.Struct, default: Any = 0) -> Any:
        return self.operator.options.scalar(field, layout, default) if self.operator.options else default

    @property
    def output(self) -> Tensor:
        return self.subgraph.tensor(self.operator.outputs[0])

    @property
    def shape(self) -> Shape:
        """Of the result. Shapes are static, so this stands in for the operands that give one."""
        return self.context.shape(self.output)

    def unsupported(self, what: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"it uses the op {self.operator.name} with {what}")
