"""How a weight matrix lies in its buffers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from litert_lm.backends.webgpu.shaders import ceil_div
from litert_lm.graph import Weight
from litert_lm.graph.ggml import LAYOUTS, SUPERBLOCK, SuperblockWeight

_CACHED_BYTES = 2**18  # regrouped at a time, so that the temporary arrays stay in a core's cache


class Run(NamedTuple):
    """Adjacent rows of one K type."""

    bits: int
    rows: int
    row_bytes: int


class Format(NamedTuple):
    """What weight.wgsl needs to know. Superblocks are described by what superblocks.wgsl unpacks them to."""

    columns: int
    bits: int
    element: str
    scales: str | None
    offsets: str | None
    group_size: int
    runs: tuple[Run, ...] = ()

    @classmethod
    def of(cls, weight: Weight) -> Self:
        """Matrices that are equal in this can be stacked. Any K types can, since files mix them within a layer."""
        if isinstance(weight, SuperblockWeight):
            return cls(weight.columns, 8, "superblocks", "float32", "float32", 16)
        scales, offsets = (None if plane is None else plane.dtype.name for plane in (weight.scales, weight.offsets))
        per_row = weight.scales is None or weight.scales.shape[1] == 1
        group_size = ceil_div(weight.columns, 32) * 32 if per_row else weight.group_size
        return cls(weight.columns, weight.bits, weight.data.dtype.name, scales, offsets, group_size)

    @classmethod
    def of_stack(cls, weights: Sequence[Weight]) -> Self:
        format = cls.of(weights[0])
        if not format.has_superblocks:
            return format
        runs = tuple(
            Run(bits, sum(weight.rows for weight in run), _superblock_row_bytes(format.columns, bits))
            for bits, run in itertools.groupby(weights, lambda weight: weight.bits)
        )
        # Q6_K has a scale for each 16 elements. The others have a scale and an offset for each 32.
        is_q6 = [run.bits == 6 for run in runs]
        return format._replace(
            runs=runs, offsets=None if all(is_q6) else "float32", group_size=16 if any(is_q6) else 32
        )

    @property
    def has_superblocks(self) -> bool:
        return self.element == "superblocks"

    @property
    def blocks(self) -> int:
        return ceil_div(self.columns, 32)

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group_size)

    @property
    def splits_blocks(self) -> bool:
        return self.group_size % 32 != 0

    @property
    def splits_offsets(self) -> bool:
        return self.splits_blocks and bool(self.offsets) and not self.has_superblocks

    @property
    def row_bytes(self) -> int:
        """At most, for superblocks."""
        return _superblock_row_bytes(self.columns, 6) if self.has_superblocks else self.blocks * self.bits * 4


def _superblock_row_bytes(columns: int, bits: int) -> int:
    return ceil_div(columns // SUPERBLOCK * LAYOUTS[f"Q{bits}_K"].fields.itemsize, 16) * 16


def as_uploaded(rows: np.ndarray) -> np.ndarray:
    """Rows of a plane as the GPU holds them, but for padding.

    Superblocks are regrouped as superblocks.wgsl describes.
    """
    stored = np.ascontiguousarray(rows).view(np.uint8)
    if not rows.dtype.names:
        return stored
    uploaded = np.empty_like(stored)
    step = ceil_div(_CACHED_BYTES, stored.shape[1])
    for at in range(0, len(rows), step):
        uploaded[at : at + step] = _regrouped(stored[at : at + step].copy().view(rows.dtype))
    return uploaded


def _regrouped(blocks: np.ndarray) -> np.ndarray:
    """The rows' bytes. It changes `blocks`."""
    blocks["codes"] = _regroup(blocks["codes"], 4)
    if "high" in (blocks.dtype.names or ()):
        blocks["high"] = _regroup(blocks["high"], blocks.dtype["high"].itemsize // 32)
    if not (spare := blocks.itemsize % 16):
        return blocks.view(np.uint8)
    parts = np.split(blocks.view(np.uint8).reshape(*blocks.shape, -1), [-spare], axis=2)
    return np.concatenate([part.reshape(len(blocks), -1) for part in parts], axis=1)


def _regroup(codes: np.ndarray, bits: int) -> np.ndarray:
    """GGML spreads a block over 32 bytes, as one field of each. This gives each block whole bytes of those instead.

    It is a transposition: field F of the Gth part of the 32 bytes becomes field G of the Fth part.
    """
    words = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, 8).T.copy()  # long rows, which numpy is fast on
    for shift, mask in [(4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)]:
        if shift >= bits:
            first, second = words.reshape(-1, 2, shift, words.shape[1]).swapaxes(0, 1)
            difference = (first >> shift ^ second) & mask
            second ^= difference
            first ^= difference << shift
    return words.T.copy().view(np.uint8).reshape(codes.shape)
