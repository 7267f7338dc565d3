"""Decides when commands go to the GPU. Encoding a step can take as long as running it, so the two must overlap."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from litert_lm.backends.executor import ExecutorOptions
from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.driver import Command
from litert_lm.backends.webgpu.program import Program

_PIECES_WHEN_IDLE = 3
# A submission cannot be interrupted, and a long one trips the system's watchdog. These last tens of milliseconds.
_OPERATIONS = {"DiscreteGPU": 1e11, "CPU": float("inf")}
_SHORT_OPERATIONS = 2e10


class Submissions:
    """A write to a buffer comes before all that is not yet submitted, so call `flush` first."""

    def __init__(self, device: Device, options: ExecutorOptions) -> None:
        self._device = device
        self.waits = options.wait_after_submit or options.short_submissions
        usual = _OPERATIONS.get(device.capabilities.kind, _SHORT_OPERATIONS)
        self._most_operations = _SHORT_OPERATIONS / 4 if options.short_submissions else usual
        self.reset()

    def reset(self) -> None:
        self._unsubmitted: list[Command] = []
        self._unread = 0
        self.forget_last_step()

    def forget_last_step(self) -> None:
        """Call it when buffers or programs go: commands do not keep them alive, and an encoder does."""
        self._last_commands: list[Command] = []
        self._last_end = 0
        self._expected: list[list[Command]] = []  # the pieces that the next step is likely to have
        # Their encoders, left unfinished: wgpu never frees a command buffer that is not submitted.
        self._encoded: list[Any] = []

    def add_step(self, program: Program, rows: int, end: int) -> None:
        """Its last piece may stay unsubmitted, so that what reads its results can join it."""
        commands = program.commands(rows)
        repeats = commands is self._last_commands and end == self._last_end + 1 and not self.waits
        encoded = self._encoded if repeats else []
        # An idle GPU starts on the first part of a step while the host encodes the rest.
        least_pieces = 1 if self._unread or self.waits else _PIECES_WHEN_IDLE
        cuts = program.cuts(self._most_operations / rows, end, least_pieces)
        pieces = [commands[start:stop] for start, stop in itertools.pairwise([0, *cuts, None])]
        self._last_commands, self._last_end, self._encoded = commands, end, []
        self._expected = pieces if repeats else []
        if encoded:
            for encoder in encoded:
                self._device.submit(encoder)
        else:
            for piece in pieces:
                self.flush()
                self._unsubmitted = piece

    def flush(self) -> None:
        commands, self._unsubmitted = self._unsubmitted, []
        if commands:
            self._device.submit(self._device.encode(commands))
            if self.waits:
                self._device.fence()()

    def read(self, commands: Iterable[Command], source: Any, staging: Any) -> Callable[[], np.ndarray]:
        """Submits all that is left, and `commands`. Returns a call that waits, and gives the start of `source`."""
        earlier, self._unsubmitted = self._unsubmitted, []
        read = self._device.submit_and_read(self._device.encode([*earlier, *commands]), source, staging)
        self._unread += 1

        def result() -> np.ndarray:
            self._unread -= 1
            with self._device.typed_errors():
                if self._unsubmitted:  # the GPU must have work for when this wait ends
                    self.flush()
                elif not (self._unread or self._encoded):
                    # The next step cannot be queued until this result is known, but positions and tokens are buffer
                    # data, so it can be encoded.
                    self._encoded = [self._device.encode(piece) for piece in self._expected]
                return read()

        return result
