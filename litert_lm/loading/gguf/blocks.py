"""GGML's block formats, repacked as `Weight`s that hold the same values.

GGML's codes are unsigned and a `Weight`'s are signed, so an offset takes up the difference. Codes of 5 and 6 bits are
widened to 8, and a K type's two levels of scales are multiplied out in float32, where the product is exact.
"""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from litert_lm.errors import UnsupportedModelError
from litert_lm.graph import Weight
from litert_lm.graph.quantize import RowSource, convert_rows
from litert_lm.loading import files
from litert_lm.loading.families.checkpoint import Tensor
from litert_lm.loading.gguf.container import Stored

_log = logging.getLogger(__name__)
_FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}


class Layout(NamedTuple):
    fields: np.dtype
    convert: Callable[[np.ndarray], Weight]  # from [rows, blocks]


def _weight(codes: np.ndarray, bits: int, scales: np.ndarray, offsets: np.ndarray | None = None) -> Weight:
    rows = len(codes)
    data, scales = codes.view(np.uint8).reshape(rows, -1), scales.reshape(rows, -1)
    columns = data.shape[1] * 8 // bits
    offsets = None if offsets is None else offsets.reshape(rows, -1)
    return Weight(data, columns, bits, scales, offsets, columns // scales.shape[1])


def _signed_nibbles(codes: np.ndarray, run: int) -> np.ndarray:
    """Each `run` bytes hold that many elements in their low halves, and the next as many in their high halves."""
    pairs = np.ascontiguousarray(codes).view("<u2") ^ 0x8888
    low, high = pairs & 0x0F0F, pairs >> 4 & 0x0F0F
    runs = [(half | half >> 4).astype(np.uint8).view(f"V{run // 2}") for half in (low, high)]
    return np.stack(runs, axis=-1)


def _fields(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """One element to a byte, as [rows, elements]. Each `run` bytes give all their lowest fields first."""
    runs = np.ascontiguousarray(codes).reshape(len(codes), -1)
    fields = [(runs >> shift & 2**bits - 1).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).view(np.uint8).reshape(len(codes), -1)


def _five_bits(blocks: np.ndarray) -> np.ndarray:
    high = np.unpackbits(blocks["high"].reshape(len(blocks), -1), axis=1, bitorder="little")
    return _fields(blocks["codes"], 4, 16) | high * 16


def _q4_0(blocks: np.ndarray) -> Weight:
    return _weight(_signed_nibbles(blocks["codes"], 16), 4, blocks["scale"])


def _q4_1(blocks: np.ndarray) -> Weight:
    scales = blocks["scale"].astype(np.float32)
    return _weight(_signed_nibbles(blocks["codes"], 16), 4, scales, blocks["min"] + 8 * scales)


def _q5_0(blocks: np.ndarray) -> Weight:
    return _weight(_five_bits(blocks) - 16, 8, blocks["scale"])


def _q5_1(blocks: np.ndarray) -> Weight:
    return _weight(_five_bits(blocks), 8, blocks["scale"], blocks["min"])


def _q8_0(blocks: np.ndarray) -> Weight:
    return _weight(blocks["codes"], 8, blocks["scale"])


def _k_scales(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Twelve bytes hold a 6-bit scale and minimum for each of eight groups. The last four groups' are split in two."""
    scales, mins, low = (np.ascontiguousarray(word) for word in np.moveaxis(blocks["groups"], -1, 0))

    def unpack(first: np.ndarray, low: np.ndarray, unit: np.ndarray) -> np.ndarray:
        words = np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=-1)
        return words.view(np.uint8) * unit.astype(np.float32)[..., None]

    return unpack(scales, low, blocks["scale"]), unpack(mins, low >> 4, blocks["min"])


def _q4_k(blocks: np.ndarray) -> Weight:
    scales, mins = _k_scales(blocks)
    return _weight(_signed_nibbles(blocks["codes"], 32), 4, scales, 8 * scales - mins)


def _q5_k(blocks: np.ndarray) -> Weight:
    scales, mins = _k_scales(blocks)
    return _weight(_fields(blocks["codes"], 4, 32) | _fields(blocks["high"], 1, 32) * 16, 8, scales, -mins)


def _q6_k(blocks: np.ndarray) -> Weight:
    codes = _fields(blocks["codes"], 4, 64) | _fields(blocks["high"], 2, 32) * 16
    return _weight(codes - 32, 8, blocks["groups"] * blocks["scale"].astype(np.float32)[..., None])


def _layout(convert: Callable[[np.ndarray], Weight], **fields: str) -> Layout:
    return Layout(np.dtype(list(fields.items())), convert)


LAYOUTS = {
    Type.Q4_0: _layout(_q4_0, scale="f2", codes="(16,)u1"),
    Type.Q4_1: _layout(_q4_1, scale="f2", min="f2", codes="(16,)u1"),
    Type.Q5_0: _layout(_q5_0, scale="f2", high="(4,)u1", codes="(16,)u1"),
    Type.Q5_1: _layout(_q5_1, scale="f2", min="f2", high="(4,)u1", codes="(16,)u1"),
    Type.Q8_0: _layout(_q8_0, scale="f2", codes="(32,)u1"),
    Type.Q4_K: _layout(_q4_k, scale="f2", min="f2", groups="(3,)u4", codes="(128,)u1"),
    Type.Q5_K: _layout(_q5_k, scale="f2", min="f2", groups="(3,)u4", high="(32,)u1", codes="(128,)u1"),
    Type.Q6_K: _layout(_q6_k, codes="(128,)u1", high="(64,)u1", groups="(16,)i1", scale="f2"),
}


def _expand(kind: Type, rows: np.ndarray) -> Weight:
    return Weight.of_floats(gguf.dequantize(rows, kind).astype(np.float16))


def floats(tensor: Stored) -> np.ndarray:
    return tensor.data.view(files.numpy_type(_FLOATS[tensor.type])).reshape(tensor.shape)


def repack(stored: Mapping[str, Stored], path: Path) -> dict[str, Tensor]:
    """Floats stay views of the file. A quantised tensor becomes a matrix of all its rows."""
    sources, expanded = {}, []
    for name, tensor in stored.items():
        if layout := LAYOUTS.get(tensor.type):
            sources[name] = RowSource(tensor.data.view(layout.fields), layout.convert)
        elif tensor.type not in _FLOATS:
            sources[name] = RowSource(tensor.data, partial(_expand, tensor.type))
            expanded.append(tensor)
            try:
                _expand(tensor.type, tensor.data[:1])
            except NotImplementedError:
                raise UnsupportedModelError(f"{path} stores {name} as {tensor.type.name}; use a Q4_K_M file.") from None
    if expanded:
        _log.warning(
            "%s has tensors of type %s, which are expanded from %d MB to %d MB of float16. A Q4_K_M file runs faster.",
            path,
            ", ".join(sorted({tensor.type.name for tensor in expanded})),
            sum(tensor.data.size for tensor in expanded) // 10**6,
            sum(2 * len(tensor.data) * tensor.shape[-1] for tensor in expanded) // 10**6,
        )
    weights = dict(zip(sources, convert_rows(list(sources.values()), f"Reading {path.name}"), strict=True))
    return {name: weights[name] if name in weights else floats(tensor) for name, tensor in stored.items()}
