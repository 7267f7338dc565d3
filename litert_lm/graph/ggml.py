"""GGML's block formats, and how each unpacks to a plain `Weight` that holds the same values.

GGML's codes are unsigned and a `Weight`'s are signed, so an offset takes up the difference. Codes of 5 and 6 bits are
widened to 8, and a K type's two levels of scales are multiplied out in float32, where the product is exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from litert_lm.graph.quantize import RowSource
from litert_lm.graph.weight import Weight

SUPERBLOCK = 256  # elements
SUPERBLOCK_BITS = {"Q4_K": 4, "Q5_K": 5, "Q6_K": 6}


class SuperblockWeight(Weight):
    """A matrix of a K type as its file has it, because unpacking makes it at least a third larger.

    `data` is [rows, superblocks] of that type's fields, which hold the scales too.
    """

    @property
    def layout(self) -> "Layout":
        return LAYOUTS[f"Q{self.bits}_K"]

    @property
    def unpacking(self) -> RowSource:
        return RowSource(self.data, self.layout.convert)

    @property
    def is_consistent(self) -> bool:
        shape = len(self.data), self.columns / SUPERBLOCK
        return self.data.size > 0 and (self.data.dtype, self.data.shape) == (self.layout.fields, shape)

    def to_float32(self) -> np.ndarray:
        return self.layout.convert(self.data).to_float32()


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
    "Q4_0": _layout(_q4_0, scale="f2", codes="(16,)u1"),
    "Q4_1": _layout(_q4_1, scale="f2", min="f2", codes="(16,)u1"),
    "Q5_0": _layout(_q5_0, scale="f2", high="(4,)u1", codes="(16,)u1"),
    "Q5_1": _layout(_q5_1, scale="f2", min="f2", high="(4,)u1", codes="(16,)u1"),
    "Q8_0": _layout(_q8_0, scale="f2", codes="(32,)u1"),
    "Q4_K": _layout(_q4_k, scale="f2", min="f2", groups="(3,)u4", codes="(128,)u1"),
    "Q5_K": _layout(_q5_k, scale="f2", min="f2", groups="(3,)u4", high="(32,)u1", codes="(128,)u1"),
    "Q6_K": _layout(_q6_k, codes="(128,)u1", high="(64,)u1", groups="(16,)i1", scale="f2"),
}
