"""Weights on the GPU. They stay row-major, as files have them, so they are uploaded from the mapped file in pieces."""

import itertools
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from litert_lm.backends.executor import ExecutorOptions
from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.dispatch import Storage
from litert_lm.backends.webgpu.formats import Format, as_uploaded
from litert_lm.backends.webgpu.shaders import ceil_div
from litert_lm.graph import Weight
from litert_lm.graph.weight import release_pages
from litert_lm.progress import with_progress

# Uploads go in pieces, through one staging buffer for each thread.
_PIECE_BYTES = 8 * 2**20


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
        self._staging: dict[int, Any] = {}  # by thread

    def rows_that_fit(self, format: Format) -> int:
        return self._device.capabilities.max_buffer_bytes // format.row_bytes

    def place(self, weights: Sequence[Weight], *, table: bool = False) -> list[Shard]:
        """The matrices, stacked in this order."""
        key = (*weights, table and not self._options.share_weights)
        if key not in self._stacks:
            rows = sum(weight.rows for weight in weights)
            shard_rows = ceil_div(rows, ceil_div(rows, self.rows_that_fit(Format.of(weights[0]))))
            firsts = range(0, rows, shard_rows)
            self._stacks[key] = [self._shard(weights, at, min(shard_rows, rows - at)) for at in firsts]
        return self._stacks[key]

    def _shard(self, weights: Sequence[Weight], first_row: int, rows: int) -> Shard:
        starts = itertools.accumulate((weight.rows for weight in weights), initial=0)
        parts = [
            weight.take(slice(max(first_row - start, 0), max(first_row + rows - start, 0)))
            for weight, start in zip(weights, starts, strict=False)
        ]
        parts = [part for part in parts if part.rows]
        format = Format.of_stack(parts)
        row_bytes = {run.bits: run.row_bytes for run in format.runs}
        planes = {"weights": self._plane([(part.data, row_bytes.get(part.bits, format.row_bytes)) for part in parts])}
        for name in ("scales", "offsets"):
            if getattr(parts[0], name) is not None:
                arrays = [getattr(part, name) for part in parts]
                if arrays[0][0].nbytes % 4:  # writes must be aligned, and joined rows are, two at a time
                    arrays = [np.concatenate(arrays)]
                planes[name] = self._plane([(array, array[0].nbytes) for array in arrays])
        return Shard(format, first_row, rows, planes)

    def _plane(self, arrays: list[tuple[np.ndarray, int]]) -> Storage:
        """Each array comes with the bytes that a row of it takes."""
        buffer, offset = self._device.buffer(sum(len(array) * row_bytes for array, row_bytes in arrays)), 0
        for array, row_bytes in arrays:
            rows = max(2, _PIECE_BYTES // row_bytes // 2 * 2)
            for piece in (array[at : at + rows] for at in range(0, len(array), rows)):
                self._uploads.append(self._pool.submit(self._upload, buffer, offset, piece, row_bytes))
                offset += len(piece) * row_bytes
        return Storage(buffer)

    def _upload(self, buffer: Any, offset: int, piece: np.ndarray, row_bytes: int) -> None:
        data = as_uploaded(piece)
        if data.shape[1] < row_bytes:
            data = np.pad(data, ((0, 0), (0, row_bytes - data.shape[1])))
        data = np.pad(data.ravel(), (0, -data.size % 4)) if data.size % 4 else data.ravel()
        with self._device.typed_errors():
            if _PIECE_BYTES // 16 < data.size <= _PIECE_BYTES:
                if (thread := threading.get_ident()) not in self._staging:
                    self._staging[thread] = self._device.staging_buffer(_PIECE_BYTES, write=True)
                self._device.write_through(self._staging[thread], buffer, data, offset)
            else:
                self._device.write(buffer, data, offset)
        if self._options.release_file_pages:
            release_pages(piece)

    def finish_uploads(self) -> None:
        if self._uploads:
            for upload in with_progress(self._uploads, "Uploading weights"):
                upload.result()
            self._uploads, self._staging = [], {}

    def release(self, unwanted: set[Weight]) -> None:
        self._stacks = {key: shards for key, shards in self._stacks.items() if unwanted.isdisjoint(key)}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._uploads, self._staging = [], {}
        self._stacks.clear()
