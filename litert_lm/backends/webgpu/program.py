"""Dispatches made ready to run: compiled, given memory, and bound."""

from collections.abc import Iterable, Sequence
from typing import Any

from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.dispatch import Constants, Dispatch, Scratch, Storage
from litert_lm.backends.webgpu.driver import Command
from litert_lm.errors import UnsupportedModelError

_MAX_WORKGROUPS = 65535


class Arena:
    """The buffers that an executor's programs share. Steps run one after another, so all can use the same scratch."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._scratch: list[Any] = []
        self._constants: dict[bytes, Any] = {}

    def constants(self, data: bytes) -> Any:
        if data not in self._constants:
            buffer = self.device.buffer(len(data))
            self.device.write(buffer, data)
            self._constants[data] = buffer
        return self._constants[data]

    def plan(self, dispatches: Sequence[Dispatch], rows: int, own: Iterable[Scratch]) -> dict[Scratch, Any]:
        """Gives each scratch the smallest buffer that is free for its lifetime. Those in `own` get a new one."""
        placed = {scratch: self.device.buffer(4 * rows * scratch.words_per_row) for scratch in own}
        last_use = {memory: dispatch for dispatch in dispatches for memory in dispatch.bound if memory not in placed}
        free = list(self._scratch)
        for dispatch in dispatches:
            used = [memory for memory in dict.fromkeys(dispatch.bound) if isinstance(memory, Scratch)]
            for scratch in used:
                if scratch not in placed:
                    placed[scratch] = self._take(free, 4 * rows * scratch.words_per_row)
            free += [placed[scratch] for scratch in used if last_use.get(scratch) is dispatch]
        return placed

    def _take(self, free: list[Any], nbytes: int) -> Any:
        buffer = min((buffer for buffer in free if buffer.size >= nbytes), key=lambda buffer: buffer.size, default=None)
        if buffer is None:
            self._scratch.append(self.device.buffer(nbytes))
            return self._scratch[-1]
        free.remove(buffer)
        return buffer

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
        padded = max([rows] + [rows + -rows % dispatch.rows_per_group for dispatch in dispatches])
        self._scratch = arena.plan(dispatches, padded, own)
        self._operations = sum(dispatch.operations_per_row for dispatch in dispatches)
        self._bind_groups: list[Any] = []
        self._commands: tuple[int, list[Command]] = 0, []

    def buffer(self, memory: Storage | Scratch | Constants) -> Any:
        if isinstance(memory, Constants):
            return self._arena.constants(memory.data)
        return memory.buffer if isinstance(memory, Storage) else self._scratch[memory]

    def cuts(self, operations_per_row: float) -> list[int]:
        """Where to cut the commands, so that no piece has much more work than this."""
        pieces = min(len(self.dispatches), int(self._operations / operations_per_row) + 1)
        return [len(self.dispatches) * piece // pieces for piece in range(1, pieces)]

    def unbind(self) -> None:
        """Lets go of storage whose buffer has been replaced."""
        self._bind_groups, self._commands = [], (0, [])

    def commands(self, rows: int) -> list[Command]:
        if self._commands[0] != rows:
            device = self._arena.device
            parts = list(zip(self.dispatches, self._pipelines, strict=True))
            if not self._bind_groups:
                self._bind_groups = [
                    device.bind_group(layout, map(self.buffer, part.bound)) for part, (_, layout) in parts
                ]
            bound = zip(parts, self._bind_groups, strict=True)
            commands = [
                device.driver.command(pipeline, group, part.workgroups(rows)) for (part, (pipeline, _)), group in bound
            ]
            self._commands = rows, commands
        return self._commands[1]
