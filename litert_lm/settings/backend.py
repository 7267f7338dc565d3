"""Where a model runs."""

from dataclasses import dataclass
from typing import ClassVar

from litert_lm.errors import UnsupportedError
from litert_lm.settings.checks import check_integer


class Backend:
    """Use `Backend.CPU()` or `Backend.GPU()`."""

    CPU: ClassVar[type["CPU"]]
    GPU: ClassVar[type["GPU"]]
    NPU: ClassVar[type["NPU"]]

    def get_name(self) -> str:
        return type(self).__name__.lower()


@dataclass(frozen=True, kw_only=True)
class CPU(Backend):
    thread_count: int | None = None

    def __post_init__(self) -> None:
        check_integer("thread_count", self.thread_count, 1)


@dataclass(frozen=True, kw_only=True)
class GPU(Backend):
    gpu_decode_steps_per_sync: int | None = None

    def __post_init__(self) -> None:
        check_integer("gpu_decode_steps_per_sync", self.gpu_decode_steps_per_sync, 1)


@dataclass(frozen=True, kw_only=True)
class NPU(Backend):
    litert_dispatch_lib_dir: str | None = None

    def __post_init__(self) -> None:
        raise UnsupportedError("WebGPU cannot reach an NPU; use Backend.GPU() or Backend.CPU().")


Backend.CPU, Backend.GPU, Backend.NPU = CPU, GPU, NPU
