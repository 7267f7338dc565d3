"""Weights on the GPU. They keep the layout that files have, so an upload is a copy from the mapped file."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from litert_lm.backends.executor import ExecutorOptions
from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.dispatch import Storage
from litert_lm.backends.webgpu.shaders import ceil_div
from litert_lm.graph import Weight
from litert_lm.graph.weight import release_pages
from litert_lm.progress import with_progress

# The driver holds a copy of all that is on its way, so uploads go in pieces, with few in flight.
_PIECE_BYTES = 8 * 2**20


class Format(NamedTuple):
    """What weight.wgsl needs to know. Matrices of one format can be stacked."""

    columns: int
    bits: int
    element: str
    scales: str | None
    offsets: str | None
    group_size: int

    @classmethod
    def of(cls, weight: Weight) -> Self:
        scales, offsets = (None if plane is None else plane.dtype.name for plane in (weight.scales, weight.offsets))
        per_row = weight.scales is None or weight.scales.shape[1] == 1
        group_size = ceil_div(weight.columns, 32) * 32 if per_row else weight.group_size
        return cls(weight.columns, weight.bits, weight.data.dtype.name, scales, offsets, group_size)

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
    def row_bytes(self) -> int:
        return self.blocks * self.bits * 4


@dataclass(frozen=True, eq=False)
class Shard:
    """The rows of a stack of matrices that share a buffer."""

    format: Format
    first_row: int
    rows: int
    planes: dict[str, Storage]

    @property
    def nbytes(self) -> int:
        return sum(plane.buffer.size for plane in self.planes.values())


class WeightStore:
    """Allocates at once and uploads in the background, so that shaders compile meanwhile."""

    def __init__(self, device: Device, options: ExecutorOptions) -> None:
        self._device = device
        self._options = options
        self._stacks: dict[tuple[object, ...], list[Shard]] = {}
        self._pool = ThreadPoolExecutor(options.upload_threads or 2, "litert-lm upload")
        self._uploads: list[Future[None]] = []

    def rows_that_fit(self, format: Format) -> int:
        return self._device.capabilities.max_buffer_bytes // format.row_bytes

    def place(self, weights: Sequence[Weight], *, table: bool = False) -> list[Shard]:
        """The matrices, stacked in this order."""
        key = (*weights, table and not self._options.share_weights)
        if key not in self._stacks:
            format, rows = Format.of(weights[0]), sum(weight.rows for weight in weights)
            shard_rows = ceil_div(rows, ceil_div(rows, self.rows_that_fit(format)))
            firsts = range(0, rows, shard_rows)
            self._stacks[key] = [self._shard(weights, format, at, min(shard_rows, rows - at)) for at in firsts]
        return self._stacks[key]

    def _shard(self, weights: Sequence[Weight], format: Format, first_row: int, rows: int) -> Shard:
        starts = itertools.accumulate((weight.rows for weight in weights), initial=0)
        parts = [
            weight.take(slice(max(first_row - start, 0), max(first_row + rows - start, 0)))
            for weight, start in zip(weights, starts, strict=False)
        ]
        planes = {"weights": self._plane([part.data for part in parts], format.row_bytes)}
        for name in ("scales", "offsets"):
            if getattr(format, name):
                arrays = [getattr(part, name) for part in parts]
                planes[name] = self._plane(arrays, format.groups * arrays[0].itemsize)
        return Shard(format, first_row, rows, planes)

    def _plane(self, arrays: list[np.ndarray], row_bytes: int) -> Storage:
        buffer = self._device.buffer(sum(map(len, arrays)) * row_bytes)
        if row_bytes % 4:  # writes must be aligned, and joined rows are, two at a time
            arrays = [np.concatenate(arrays)]
        offset = 0
        for piece in _pieces(arrays, max(2, _PIECE_BYTES // row_bytes // 2 * 2)):
            self._uploads.append(self._pool.submit(self._upload, buffer, offset, piece, row_bytes))
            offset += len(piece) * row_bytes
        return Storage(buffer)

    def _upload(self, buffer: Any, offset: int, piece: np.ndarray, row_bytes: int) -> None:
        data = np.ascontiguousarray(piece).view(np.uint8)
        if data.shape[1] < row_bytes:
            data = np.pad(data, ((0, 0), (0, row_bytes - data.shape[1])))
        with self._device.typed_errors():
            self._device.write(buffer, np.pad(data.ravel(), (0, -data.size % 4)) if data.size % 4 else data, offset)
            if data.size > _PIECE_BYTES // 16:
                self._device.fence()()
        if self._options.release_file_pages:
            release_pages(piece)

    def finish_uploads(self) -> None:
        if self._uploads:
            for upload in with_progress(self._uploads, "Uploading weights"):
                upload.result()
            self._uploads = []

    def release(self, unwanted: set[Weight]) -> None:
        self._stacks = {key: shards for key, shards in self._stacks.items() if unwanted.isdisjoint(key)}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._uploads.clear()
        self._stacks.clear()


def _pieces(arrays: list[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    return (array[at : at + rows] for array in arrays for at in range(0, len(array), rows))
