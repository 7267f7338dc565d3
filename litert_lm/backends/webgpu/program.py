"""Dispatches made ready to run: compiled, given memory, and bound."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from typing import Any

from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Scratch, Storage
from litert_lm.backends.webgpu.driver import Command
from litert_lm.errors import UnsupportedModelError

_MAX_WORKGROUPS = 65535
_DISPATCHES_WORTH_A_SUBMISSION = 40


class Arena:
    """The buffers that an executor's programs share. Steps run one after another, so all can use the same scratch."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._scratch: list[Any] = []
        self._constants: dict[bytes, Any] = {}

    def constants(self, data: bytes) -> Any:
        if data not in self._constants:
            buffer = self.device.buffer(len(data) or 16)
            self.device.write(buffer, data or bytes(16))
            self._constants[data] = buffer
        return self._constants[data]

    def plan(self, dispatches: Sequence[Dispatch], rows: int, own: Iterable[Scratch]) -> dict[Scratch, Any]:
        """Largest first, gives each scratch a buffer that is free for its lifetime. Those in `own` get a new one."""
        placed = {scratch: self.device.buffer(4 * rows * scratch.words_per_row) for scratch in own}
        first_uses: dict[Scratch, int] = {}
        lifetimes: dict[Scratch, int] = {}  # a bit for each dispatch
        for index, dispatch in enumerate(dispatches):
            for memory in dispatch.bound:
                if isinstance(memory, Scratch) and memory not in placed:
                    lifetimes[memory] = (2 << index) - (1 << first_uses.setdefault(memory, index))
        busy = dict.fromkeys(sorted(self._scratch, key=lambda buffer: buffer.size), 0)
        for scratch in sorted(lifetimes, key=lambda scratch: -scratch.words_per_row):
            nbytes, lifetime = 4 * rows * scratch.words_per_row, lifetimes[scratch]
            buffer = next((free for free, used in busy.items() if not used & lifetime and free.size >= nbytes), None)
            if buffer is None:
                self._scratch.append(buffer := self.device.buffer(nbytes))
            busy[buffer] = busy.get(buffer, 0) | lifetime
            placed[scratch] = buffer
        return placed

    def close(self) -> None:
        self._scratch.clear()
        self._constants.clear()


class Program:
    def __init__(
        self,
        arena: Arena,
        dispatches: Sequence[Dispatch],
        rows: int,
        own: Iterable[Scratch] = (),
        threads: int | None = None,
    ) -> None:
        """`own` is scratch that is read or written outside the program."""
        if any(max(dispatch.workgroups(rows)) > _MAX_WORKGROUPS for dispatch in dispatches):
            raise UnsupportedModelError("A tensor of this model is too long for the GPU; use Backend.CPU().")
        self.dispatches = dispatches
        self._arena = arena
        self._pipelines = arena.device.pipelines([dispatch.kernel for dispatch in dispatches], threads)
        # Tiles compute their spare rows too, rather than test for them.
        padded = max([rows] + [dispatch.rows_touched(rows) for dispatch in dispatches])
        self._scratch = arena.plan(dispatches, padded, own)
        self._operations = sum(dispatch.operations_per_row for dispatch in dispatches)
        self._attention: Counter[int | None] = Counter()
        for dispatch in dispatches:
            self._attention[dispatch.window] += dispatch.operations_per_position
        self._bind_groups: dict[Dispatch, Any] = {}
        self._commands: tuple[int, list[Command]] = 0, []

    def buffer(self, memory: Storage | Scratch | Constants) -> Any:
        if isinstance(memory, Constants):
            return self._arena.constants(memory.data)
        return memory.buffer if isinstance(memory, Storage) else self._scratch[memory]

    def cuts(self, operations_per_row: float, end: int, least_pieces: int) -> list[int]:
        """Where to cut the commands, so that no piece has much more work than this at positions up to `end`."""
        attention = sum(operations * min(end, window or end) for window, operations in self._attention.items())
        needed = int((self._operations + attention) / operations_per_row) + 1
        pieces = min(
            len(self.dispatches), max(needed, min(least_pieces, len(self.dispatches) // _DISPATCHES_WORTH_A_SUBMISSION))
        )
        return [len(self.dispatches) * piece // pieces for piece in range(1, pieces)]

    def unbind(self, replaced: Set[Storage]) -> None:
        """Lets go of storage whose buffer has been replaced."""
        self._bind_groups = {
            each: group for each, group in self._bind_groups.items() if replaced.isdisjoint(each.bound)
        }
        self._commands = 0, []

    def commands(self, rows: int) -> list[Command]:
        if self._commands[0] != rows:
            device, groups, commands = self._arena.device, self._bind_groups, []
            for dispatch, (pipeline, layout) in zip(self.dispatches, self._pipelines, strict=True):
                if dispatch not in groups:
                    groups[dispatch] = device.bind_group(layout, map(self.buffer, dispatch.bound))
                commands.append(device.driver.command(pipeline, groups[dispatch], dispatch.workgroups(rows)))
            self._commands = rows, commands
        return self._commands[1]
