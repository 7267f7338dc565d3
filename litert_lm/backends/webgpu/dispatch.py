"""What lowering produces: kernel launches, and the memory that they name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from litert_lm.backends.webgpu.shaders import Kernel, ceil_div


@dataclass(eq=False)
class Storage:
    """Memory that outlives a step. If its buffer is replaced, programs must bind again."""

    buffer: Any


@dataclass(frozen=True, eq=False)
class Scratch:
    """Memory that a step writes before it reads, so that a program can use it for other things too."""

    words_per_row: int


class Constants:
    """A dispatch's small arrays, in one buffer because a kernel may bind only eight."""

    def __init__(self) -> None:
        self.data = b""

    def add(self, array: np.ndarray) -> int:
        """Appends 32-bit elements, padded with zeros to whole quads, and returns the index of the first."""
        start = len(self.data) // 4
        self.data += array.tobytes() + bytes(-array.nbytes % 16)
        return start


Memory: TypeAlias = Storage | Scratch | Constants


class View(NamedTuple):
    """Where a value's elements are: row r begins at `r * stride + offset`."""

    memory: Storage | Scratch
    stride: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Dispatch:
    """The grid's x runs over rows, `rows_per_group` to a workgroup; `grid` is its y and z."""

    label: str
    kernel: Kernel
    memory: Mapping[str, Memory]
    grid: tuple[int, int]
    rows_per_group: int = 1
    rows_per_row: int = 1  # where a value has several vectors, and the kernel takes each as a row
    weight_bytes: int = 0
    operations_per_row: int = 0
    operations_per_position: int = 0  # attention's, for each row and each position in its `window`
    window: int | None = None
    bound: list[Memory] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "bound", [self.memory[name] for name in self.kernel.bindings])

    def workgroups(self, rows: int) -> tuple[int, int, int]:
        return ceil_div(rows * self.rows_per_row, self.rows_per_group), *self.grid

    def rows_touched(self, rows: int) -> int:
        return ceil_div(self.workgroups(rows)[0] * self.rows_per_group, self.rows_per_row)
