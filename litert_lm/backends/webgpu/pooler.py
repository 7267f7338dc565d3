"""Pooling on the GPU: see kernels/pool.wgsl."""

import struct
from collections.abc import Sequence
from typing import Any

from litert_lm.backends.webgpu.dispatch import Dispatch, Memory, Scratch, Storage
from litert_lm.backends.webgpu.driver import Command
from litert_lm.backends.webgpu.lowering import Resources
from litert_lm.backends.webgpu.program import Arena, Program
from litert_lm.backends.webgpu.shaders import ceil_div
from litert_lm.graph.pool import Pool

_POOL = struct.Struct("IIffI")
_THREADS = 32


class Pooler:
    """Pools the output rows of one program."""

    def __init__(self, arena: Arena, resources: Resources, rows: Any, width: int) -> None:
        self._arena = arena
        self._resources = resources
        self._rows = Storage(rows)
        self._width = width
        self._room = 0  # pools

    def prepare(self, pools: Sequence[Pool]) -> tuple[list[Command], Any]:
        """Uploads the pools, and returns their commands and the buffer that those write."""
        if len(pools) > self._room:
            self._make_room(1 << len(pools).bit_length())
        self._arena.device.write(self._pools.buffer, b"".join(_POOL.pack(*pool) for pool in pools))
        return self._program.commands(len(pools)), self._program.buffer(self._output)

    def _make_room(self, room: int) -> None:
        self._room = 0  # until all is in place
        self._pools, self._output = Storage(self._arena.device.buffer(room * _POOL.size)), Scratch(self._width)
        memory: dict[str, Memory] = {"pools": self._pools, "rows": self._rows, "output": self._output}
        kernel = self._resources.kernel("pool", width=self._width, threads=_THREADS)
        dispatch = Dispatch("pool", kernel, memory, (ceil_div(self._width, 4 * _THREADS), 1))
        self._program = Program(self._arena, [dispatch], room, own=[self._output])
        self._room = room
