"""Gathers commands into submissions. The GPU idles for about 25 µs between two, which shows in a short step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from litert_lm.backends.executor import PendingPicks, Picked
from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.driver import Command
from litert_lm.backends.webgpu.sampler import Sampler


@dataclass
class _Picks:
    """A step that ends in a pick."""

    commands: list[Command]
    sampler: Sampler
    read: Callable[[], np.ndarray] | None = None  # once it is submitted
    put_aside: bool = False  # whether the next step is in the same submission


class Submissions:
    """A write to a buffer comes before all that is not yet submitted, so call `flush` first."""

    def __init__(self, device: Device, *, waits: bool) -> None:
        self._device = device
        self._waits = waits
        self.commands: list[Command] = []
        self.unread = 0  # picks
        self._held: _Picks | None = None  # comes before `commands`
        self._newest_read: object = None

    def flush(self) -> None:
        self.release_held()
        commands, self.commands = self.commands, []
        if commands:
            self._device.submit(self._device.encode(commands))
            if self._waits:
                self._device.fence()()

    def flush_and_read(self, source: Any, staging: Any) -> Callable[[], np.ndarray]:
        self.release_held()
        commands, self.commands = self.commands, []
        return self._device.submit_and_read(self._device.encode(commands), source, staging)

    def release_held(self) -> None:
        held, self._held = self._held, None
        if held:
            self._submit_picks(held)

    def pick(self, sampler: Sampler, rows: int, *, may_hold: bool) -> PendingPicks:
        """Ends a step whose commands include the sampler's.

        With `may_hold`, it can wait to share the next one's submission. That must begin with `Sampler.advance`.
        """
        picks, self.commands = _Picks(self.commands, sampler), []
        held, self._held = self._held, None
        if held:
            held.put_aside = True
            self._submit_picks(held, picks)
        elif may_hold:
            self._held = picks
        else:
            self._submit_picks(picks)
        self.unread += 1

        def result() -> list[Picked]:
            self.unread -= 1
            with self._device.typed_errors():
                # The GPU must have work for when this wait ends.
                if self.commands or picks.read in (None, self._newest_read):
                    self.flush()
                assert picks.read
                return sampler.parse(picks.read(), rows, put_aside=picks.put_aside)

        return result

    def _submit_picks(self, *steps: _Picks) -> None:
        device, sampler = self._device, steps[0].sampler
        staging = sampler.staging.pop() if sampler.staging else device.staging_buffer(sampler.results.size)
        encoder = device.encode(command for step in steps for command in step.commands)
        read_staging = device.submit_and_read(encoder, sampler.results, staging)
        results: list[np.ndarray] = []

        def read() -> np.ndarray:
            if not results:
                results.append(read_staging())
                sampler.staging.append(staging)
            return results[0]

        for step in steps:
            step.read = self._newest_read = read
