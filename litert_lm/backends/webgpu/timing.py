"""Submits commands and reads both clocks. `litert_lm.benchmark.timer` decides which to believe."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.driver import Command


class Reading(NamedTuple):
    """Seconds."""

    wall: float  # from submitting to having read back
    submitting: float  # the part of that which the host spent inside the driver's call
    gpu: float | None  # between the timestamps


class Stopwatch:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.features = device.info.features
        usage = device.driver.api.BufferUsage
        with device.typed_errors():
            self._ticks = device.gpu.create_buffer(size=16, usage=usage.QUERY_RESOLVE | usage.COPY_SRC)
            self._staging = device.staging_buffer(16)
            if "timestamp-query" in self.features:
                self._queries = device.gpu.create_query_set(type="timestamp", count=2)
                self._tick_seconds = 1e-9 * device.driver.timestamp_nanoseconds(device.gpu)

    def run(self, commands: Sequence[Command], *, timestamps: bool) -> Reading:
        """One pass in one submission."""
        device = self._device
        with device.typed_errors():
            encoder = device.gpu.create_command_encoder()
            ends = {"beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
            writes = {"query_set": self._queries, **ends} if timestamps else None
            compute_pass = encoder.begin_compute_pass(timestamp_writes=writes)
            device.driver.record(compute_pass, commands)
            compute_pass.end()
            if timestamps:
                encoder.resolve_query_set(self._queries, 0, 2, self._ticks, 0)
            encoder.copy_buffer_to_buffer(self._ticks, 0, self._staging, 0, 16)
            finished = encoder.finish()

            began = time.perf_counter()
            wait = device.driver.submit(device.gpu, finished)
            submitting = time.perf_counter() - began
            first, last = device.read_staged(self._staging, wait).view(np.uint64).tolist()
            wall = time.perf_counter() - began
        return Reading(wall, submitting, (last - first) * self._tick_seconds if timestamps else None)
