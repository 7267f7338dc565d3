"""Stored tensors, as arrays and as weights."""

import numpy as np

from litert_lm.errors import UnsupportedModelError
from litert_lm.graph import Weight
from litert_lm.loading.tflite.flatbuffer import require
from litert_lm.loading.tflite.schema import BlockQuantization, Quantization, Tensor

FLOAT_TYPES = {"FLOAT32": "float32", "FLOAT16": "float16", "BFLOAT16": "bfloat16"}
_PLAIN_TYPES = {**FLOAT_TYPES, "INT8": "int8", "INT16": "int16", "INT32": "int32", "INT64": "int64", "BOOL": "uint8"}
_CODE_BITS = {"INT8": 8, "INT4": 4, "INT2": 2}
_SCALES_DO_NOT_FIT = "a tensor's scales do not fit its shape"


def _bytes(tensor: Tensor, bits: int) -> np.ndarray:
    count = -(-tensor.size * bits // 8)
    require(tensor.data is not None and 0 < count <= len(tensor.data), "a tensor's data does not fill its shape")
    assert tensor.data is not None
    return np.frombuffer(tensor.data, np.uint8, count)


def stored_array(tensor: Tensor) -> np.ndarray:
    """The elements as they are stored: codes, if the tensor is quantised."""
    if tensor.type in _PLAIN_TYPES:
        if tensor.type == "BFLOAT16":
            import ml_dtypes  # noqa: F401  (teaches numpy the name)
        dtype = np.dtype(_PLAIN_TYPES[tensor.type])
        return _bytes(tensor, dtype.itemsize * 8).view(dtype).reshape(tensor.shape)
    if bits := _CODE_BITS.get(tensor.type):
        return Weight(_bytes(tensor, bits)[None], tensor.size, bits).codes().reshape(tensor.shape)
    raise UnsupportedModelError(f"it has tensors of type {tensor.type}")


def real_array(tensor: Tensor) -> np.ndarray:
    match tensor.quantization:
        case BlockQuantization():
            return to_weight(tensor).to_float32().reshape(tensor.shape)
        case Quantization(scales, zero_points, axis) if tensor.type not in FLOAT_TYPES:
            shape = [1] * len(tensor.shape)
            if len(scales) > 1:
                require(0 <= axis < len(shape) and tensor.shape[axis] == len(scales), _SCALES_DO_NOT_FIT)
                shape[axis] = len(scales)
            codes = stored_array(tensor).astype(np.float32)
            if zero_points.any():
                require(len(zero_points) == len(scales), _SCALES_DO_NOT_FIT)
                codes -= zero_points.reshape(shape)
            return codes * scales.reshape(shape)
    return stored_array(tensor)


def is_matrix(tensor: Tensor) -> bool:
    """Whether `to_weight` takes it."""
    if tensor.data is None or len(tensor.shape) < 2 or tensor.size != tensor.shape[-2] * tensor.shape[-1]:
        return False
    if isinstance(tensor.quantization, Quantization) and tensor.type in _CODE_BITS:
        return len(tensor.quantization.scales) == 1 or tensor.quantization.axis == len(tensor.shape) - 2
    return tensor.type in (_CODE_BITS if isinstance(tensor.quantization, BlockQuantization) else FLOAT_TYPES)


def to_weight(tensor: Tensor) -> Weight:
    """A view of the file, unless rows of codes end in the middle of a byte. It reads no element."""
    require(is_matrix(tensor), "a weight is no matrix")
    rows, columns = tensor.shape[-2:]
    if tensor.type in FLOAT_TYPES:
        return Weight.of_floats(stored_array(tensor).reshape(rows, columns))
    bits = _CODE_BITS[tensor.type]
    data = _bytes(tensor, bits)
    scales, zero_points, group_size = _scales(tensor, rows, columns)
    offsets = None
    if zero_points is not None and zero_points.any():
        require(zero_points.size in (1, scales.size), _SCALES_DO_NOT_FIT)
        offsets = (-zero_points.astype(np.float32).ravel() * scales.ravel()).reshape(scales.shape)
    if columns * bits % 8:
        return Weight.of_codes(stored_array(tensor).reshape(rows, columns), bits, scales, group_size, offsets)
    return Weight(data.reshape(rows, -1), columns, bits, scales, offsets, group_size)


def _scales(tensor: Tensor, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray | None, int]:
    """Scales as [rows, groups], zero points, and the group size."""
    if isinstance(tensor.quantization, Quantization):
        scales = tensor.quantization.scales
        require(len(scales) in (1, rows), _SCALES_DO_NOT_FIT)
        return (
            (scales if len(scales) == rows else scales.repeat(rows))[:, None],
            tensor.quantization.zero_points,
            columns,
        )
    assert tensor.quantization is not None
    stored, zero_points, block_size = tensor.quantization
    fits = block_size > 0 and columns % block_size == 0 and stored.size * block_size == tensor.size
    require(fits and stored.type in FLOAT_TYPES, _SCALES_DO_NOT_FIT)
    scales = stored_array(stored).reshape(rows, -1)
    scales = scales.astype(np.float32) if stored.type == "BFLOAT16" else scales
    return scales, None if zero_points is None else stored_array(zero_points), block_size
