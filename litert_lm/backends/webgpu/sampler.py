"""Token choice on the GPU: see kernels/sample.wgsl."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from litert_lm.backends.executor import Pick, Picked
from litert_lm.backends.webgpu.dispatch import Dispatch, Memory, Scratch, Storage
from litert_lm.backends.webgpu.lowering import Resources
from litert_lm.backends.webgpu.program import Arena, Program
from litert_lm.backends.webgpu.shaders import ceil_div
from litert_lm.backends.webgpu.tiling import THREADS

_PICK = struct.Struct("fIffI fffI III i")
_PICKED = struct.Struct("if")
_CHUNK_WORDS = 7
_CHUNK_THREADS = 64
_MAX_CHUNKS = 1024


class Sampler:
    """Picks from the logits of one program."""

    def __init__(self, arena: Arena, resources: Resources, logits: Any, rows: int, vocabulary: int) -> None:
        self._arena = arena
        self._resources = resources
        self._device = arena.device
        self._rows = rows
        self._vocabulary = vocabulary
        self._history_stride = resources.slots.history_stride
        self._mask_bytes = 4 * ceil_div(vocabulary, 32)
        self._storage = {
            "step_rows": resources.step_rows,
            "history": resources.slots.history,
            "logits": Storage(logits),
            "picks": Storage(self._device.buffer(rows * _PICK.size)),
            "results": Storage(self._device.buffer(rows * _PICKED.size)),
        }
        self.results = self._storage["results"].buffer
        self.programs: dict[tuple[bool, bool, bool], Program] = {}
        self.staging: list[Any] = []  # free buffers to read results through
        self._uploaded = b""
        self._masks: dict[int, np.ndarray] = {}

    def prepare(self, picks: Sequence[Pick]) -> Program:
        """Uploads what has changed, and returns the simplest program that serves these picks."""
        marks = adjusts = filters = False
        packed = b""
        for pick in picks:
            marks |= pick.penalises or pick.ngram_size > 0
            adjusts |= pick.mask is not None
            filters |= pick.temperature > 0 and (pick.top_k > 0 or pick.top_p < 1 or pick.min_p > 0)
            packed += _PICK.pack(*self._fields(pick))
        key = marks, marks or adjusts, filters
        if key not in self.programs:
            self.programs[key] = Program(self._arena, self._dispatches(*key), self._rows)
        if packed != self._uploaded:
            self._device.write(self._storage["picks"].buffer, packed)
            self._uploaded = packed
        for row, pick in enumerate(picks if adjusts else ()):
            if pick.mask is not None and self._masks.get(row) is not pick.mask:
                self._device.write(
                    self._storage["masks"].buffer, pick.mask[: self._mask_bytes // 4], row * self._mask_bytes
                )
                self._masks[row] = pick.mask
        return self.programs[key]

    def forget_uploads(self) -> None:
        self._uploaded, self._masks = b"", {}

    def _fields(self, pick: Pick) -> tuple[float, ...]:
        return (
            # Past this temperature every token is as likely as any other, and scores would overflow.
            min(pick.temperature, 1e30),
            pick.top_k if pick.top_k < self._vocabulary else 0,
            pick.top_p,
            pick.min_p,
            pick.seed,
            pick.repetition_penalty,
            pick.presence_penalty,
            pick.frequency_penalty,
            pick.penalty_start if pick.penalises else self._history_stride,
            min(pick.ngram_size, self._history_stride),
            pick.ngram_start,
            pick.mask is not None,
            -1 if pick.forced is None else pick.forced,
        )

    def _dispatches(self, marks: bool, adjusts: bool, filters: bool) -> list[Dispatch]:
        if adjusts and "marks" not in self._storage:
            self._storage["masks"] = Storage(self._device.buffer(self._rows * self._mask_bytes))
            self._storage["marks"] = Storage(self._device.buffer(self._rows * self._vocabulary * 4))
        chunk_size = ceil_div(self._vocabulary, _MAX_CHUNKS * 4 * _CHUNK_THREADS) * 4 * _CHUNK_THREADS
        chunks = ceil_div(self._vocabulary, chunk_size)
        memory: dict[str, Memory] = {**self._storage, "chunks": Scratch(chunks * _CHUNK_WORDS)}
        memory["adjusted"] = Scratch(self._vocabulary) if adjusts else memory["logits"]

        def stage(name: str, threads: int, groups: int, **parameters: int) -> Dispatch:
            program = self._resources.kernel(
                name, vocabulary=self._vocabulary, chunk_size=chunk_size, threads=threads, **parameters
            )
            return Dispatch(name, program, memory, (groups, 1))

        return [
            *([stage("sample_marks", THREADS, 1, history_stride=self._history_stride)] if marks else []),
            stage("sample_chunks", _CHUNK_THREADS, chunks, adjusts=adjusts),
            stage("sample_pick", THREADS, 1, history_stride=self._history_stride, filters=filters),
        ]

    @staticmethod
    def parse(results: np.ndarray, rows: int) -> list[Picked]:
        return [Picked(*fields) for fields in _PICKED.iter_unpack(results[: rows * _PICKED.size].tobytes())]
