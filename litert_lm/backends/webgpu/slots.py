"""Each slot's memory: its KV caches, its recurrent states and its tokens. Every buffer is [slot][...]."""

import math
from typing import NamedTuple

from litert_lm.backends.executor import ExecutorOptions
from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.dispatch import Storage
from litert_lm.backends.webgpu.shaders import ceil_div
from litert_lm.graph import Graph, KvCache


class CacheLayout(NamedTuple):
    """What cache.wgsl needs to know."""

    heads: int
    head_size: int
    window: int | None
    capacity: int  # less than the context for a ring
    halves: bool

    @property
    def quads(self) -> int:
        return ceil_div(self.head_size, 4)

    @property
    def position_bytes(self) -> int:
        return 2 * self.heads * self.quads * (8 if self.halves else 16)


class Slots:
    def __init__(self, device: Device, graph: Graph, options: ExecutorOptions, max_rows: int) -> None:
        self._device = device
        self.capacity = options.capacity
        self.count = 0
        self.history_stride = options.capacity + 1  # the last position's pick needs a place too
        self.layouts = {cache: self._layout(cache, options, max_rows) for cache in graph.caches}
        self.history = Storage(None)
        self.caches = {cache: Storage(None) for cache in graph.caches}
        self.states = {state: Storage(None) for state in graph.states}
        # Each buffer's entries: (bytes in one, how many a slot has).
        self._entries = {self.history: (4, self.history_stride)}
        self._entries |= {self.caches[cache]: (at.position_bytes, at.capacity) for cache, at in self.layouts.items()}
        self._entries |= {storage: (4 * math.prod(state.shape), 1) for state, storage in self.states.items()}
        self.storage = self._entries.keys()
        self.slot_bytes = sum(size * count for size, count in self._entries.values())

    @staticmethod
    def _layout(cache: KvCache, options: ExecutorOptions, max_rows: int) -> CacheLayout:
        # A step writes all its rows before any attends, so a ring holds a window and a step.
        ring = cache.window + max_rows if cache.window and options.ring_caches else options.capacity
        window = cache.window if cache.window and cache.window < options.capacity else None
        return CacheLayout(cache.heads, cache.head_size, window, min(ring, options.capacity), not options.exact)

    def rings_hold(self, start: int, high_water: int) -> bool:
        """Whether every position that `start` can see is still there."""
        return start == 0 or all(
            max(0, start + 1 - layout.window) >= high_water - layout.capacity
            for layout in self.layouts.values()
            if layout.window
        )

    def resize(self, count: int) -> None:
        buffers = [self._device.buffer(count * size * entries) for size, entries in self._entries.values()]
        encoder = self._device.gpu.create_command_encoder()
        for (storage, (size, entries)), buffer in zip(self._entries.items(), buffers, strict=True):
            if self.count:
                encoder.copy_buffer_to_buffer(storage.buffer, 0, buffer, 0, min(count, self.count) * size * entries)
        self._device.submit(encoder)
        self.count = min(count, self.count)  # true of every buffer, wherever an interrupt stops the loop
        for storage, buffer in zip(self._entries, buffers, strict=True):
            storage.buffer = buffer
        self.count = count

    def copy(self, source: int, target: int, length: int) -> None:
        """A ring's first `length` entries hold those positions too, or `length` exceeds it and all is copied."""
        if not length:
            return
        # WebGPU cannot copy within a buffer.
        between = self._device.buffer(max(size * min(length, entries) for size, entries in self._entries.values()))
        encoder = self._device.gpu.create_command_encoder()
        for storage, (size, entries) in self._entries.items():
            nbytes = size * min(length, entries)
            encoder.copy_buffer_to_buffer(storage.buffer, source * size * entries, between, 0, nbytes)
            encoder.copy_buffer_to_buffer(between, 0, storage.buffer, target * size * entries, nbytes)
        self._device.submit(encoder)

    def clear(self, slot: int) -> None:
        encoder = self._device.gpu.create_command_encoder()
        for storage, (size, entries) in self._entries.items():
            encoder.clear_buffer(storage.buffer, slot * size * entries, size * entries)
        self._device.submit(encoder)

    def close(self) -> None:
        for storage in self._entries:
            storage.buffer = None
