"""The two WebGPU implementations, wgpu and Dawn, and all that differs between them.

Both have wgpu-py's API over the C API of webgpu.h. Decoding is bound by the host, so the calls that happen for each
dispatch go to the C layer directly. This is the only file that does, and the reason for the version pins.

Both compile without their own index checks, which cost a tenth of prefill on wgpu and a quarter on Dawn. Kernels need
none: shapes are checked when the graph is built, and every index that comes from data is clamped.
"""

import abc
import contextlib
import copy
import importlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

_LONGEST_POLL_SECONDS = 0.002
_NO_RESULT = "It did not return a result, and may have been lost."


class Command(NamedTuple):
    """One dispatch, as C handles. Whoever made it keeps the pipeline and the bind group alive."""

    pipeline: Any
    bind_group: Any
    x: int
    y: int
    z: int


class Driver(abc.ABC):
    name: str
    features: tuple[str, ...] = ("timestamp-query",)

    def __init__(self, package: str, backend: str) -> None:
        self.api = importlib.import_module(package)
        self._extras = importlib.import_module(f"{package}.backends.{backend}.extras")
        self._backend = importlib.import_module(f"{package}.backends.{backend}._api")
        c_layer = importlib.import_module(f"{package}.backends.{backend}._ffi")
        self._ffi, self._lib = c_layer.ffi, c_layer.lib
        self._callbacks: set[Any] = set()  # kept alive until they have been called

    def adapters(self) -> list[Any]:
        if sys.platform == "linux" and "XDG_RUNTIME_DIR" not in os.environ:
            # With no desktop, Mesa's layer that orders the adapters only prints errors.
            os.environ.setdefault("NODEVICE_SELECT", "1")
        return self.api.gpu.enumerate_adapters_sync()

    def matrix_shape(self, adapter: Any) -> tuple[int, int] | None:
        """(side, subgroup size) of the square f16 matrices, with f32 sums, that a subgroup can multiply."""
        return None

    def timestamp_nanoseconds(self, device: Any) -> float:
        """How long one tick of a timestamp query is."""
        return 1.0

    def bind_group(self, device: Any, layout: Any, buffers: Iterable[Any]) -> Any:
        """Binds whole buffers, in order."""
        fields = [{"binding": at, "buffer": each._internal, "size": each.size} for at, each in enumerate(buffers)]
        entries = self._ffi.new("WGPUBindGroupEntry[]", fields)
        descriptor = self._ffi.new(
            "WGPUBindGroupDescriptor *", {"layout": layout._internal, "entries": entries, "entryCount": len(fields)}
        )
        handle = self._backend.libf.wgpuDeviceCreateBindGroup(device._internal, descriptor)
        return self._backend.GPUBindGroup("", handle, device)

    @staticmethod
    def command(pipeline: Any, bind_group: Any, grid: tuple[int, int, int]) -> Command:
        return Command(pipeline._internal, bind_group._internal, *grid)

    def record(self, compute_pass: Any, commands: Iterable[Command]) -> None:
        """Any error shows when the encoder is finished."""
        handle, null, lib = compute_pass._internal, self._ffi.NULL, self._lib
        set_pipeline, set_bind_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        for pipeline, bind_group, x, y, z in commands:
            set_pipeline(handle, pipeline)
            set_bind_group(handle, 0, bind_group, 0, null)
            dispatch(handle, x, y, z)

    def shader_module(self, device: Any, source: str) -> Any:
        return device.create_shader_module(code=source)

    @abc.abstractmethod
    def submit(self, device: Any, command_buffer: Any) -> Callable[[], object]:
        """Returns what to call before mapping a buffer that this submission uses."""

    @abc.abstractmethod
    def _process_events(self, device: Any) -> None: ...

    def read_staging(self, device: Any, staging: Any) -> np.ndarray:
        with self._mapped(device, staging, self._lib.WGPUMapMode_Read):
            return self._view(self._lib.wgpuBufferGetConstMappedRange, staging).copy()

    def write_staging(self, device: Any, staging: Any, data: np.ndarray) -> None:
        with self._mapped(device, staging, self._lib.WGPUMapMode_Write):
            self._view(self._lib.wgpuBufferGetMappedRange, staging)[: data.size] = data

    def _view(self, get_range: Callable[..., Any], staging: Any) -> np.ndarray:
        """Never give it a name: a traceback would keep it past the unmapping, and printing it would then crash."""
        if not (address := get_range(staging._internal, 0, staging.size)):
            raise self.api.GPUInternalError(_NO_RESULT)
        return np.frombuffer(self._ffi.buffer(address, staging.size), np.uint8)

    @contextlib.contextmanager
    def _mapped(self, device: Any, staging: Any, mode: int) -> Iterator[None]:
        """Polls, ever more seldom. Dawn's blocking wait would deadlock if the device were lost meanwhile."""
        ffi, lib, began = self._ffi, self._lib, time.perf_counter()
        # Ctrl-C inside a Python callback would be lost, along with the result. An exception's constructor is C code
        # that keeps its arguments.
        outcome = Exception()
        self._callbacks.add(on_mapped := ffi.callback("WGPUBufferMapCallback", outcome.__init__))  # type: ignore[misc]
        callback = [ffi.NULL, lib.WGPUCallbackMode_AllowProcessEvents, on_mapped, ffi.NULL, ffi.NULL]
        lib.wgpuBufferMapAsync(staging._internal, mode, 0, staging.size, callback)
        self._process_events(device)
        while not outcome.args:
            time.sleep(min((time.perf_counter() - began) / 64, _LONGEST_POLL_SECONDS))
            self._process_events(device)
        self._callbacks.remove(on_mapped)
        if outcome.args[0] != lib.WGPUMapAsyncStatus_Success:
            raise self.api.GPUInternalError(_NO_RESULT)
        try:
            yield
        finally:
            lib.wgpuBufferUnmap(staging._internal)


def _parse_types_quickly(parser: Any) -> None:
    """For each new name of a C type, cffi parses all 400 of the header's typedefs again. It needs only those named."""

    def parse_type(text: str) -> Any:
        words, narrow = set(re.findall(r"\w+", text)), copy.copy(parser)
        narrow._declarations = {key: each for key, each in parser._declarations.items() if key.split()[-1] in words}
        return type(parser).parse_type(narrow, text)

    parser.parse_type = parse_type


class Wgpu(Driver):
    name = "wgpu"

    def __init__(self) -> None:
        super().__init__("wgpu", "wgpu_native")
        _parse_types_quickly(self._ffi._parser)
        # The OpenGL back end is slow to list, and can crash at exit. A program that used wgpu first keeps its choice.
        with contextlib.suppress(RuntimeError):
            self._extras.set_instance_extras(backends=["Primary"])

    def timestamp_nanoseconds(self, device: Any) -> float:
        return self._lib.wgpuQueueGetTimestampPeriod(device.queue._internal)

    def shader_module(self, device: Any, source: str) -> Any:
        ffi, text = self._ffi, source.encode()
        characters = ffi.from_buffer(text)
        code = ffi.new(
            "WGPUShaderSourceWGSL *", [[ffi.NULL, self._lib.WGPUSType_ShaderSourceWGSL], [characters, len(text)]]
        )
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(code, "chain")])
        checks = self._lib.WGPUShaderRuntimeChecks_None
        handle = self._backend.libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, checks)
        return self._backend.GPUShaderModule("", handle, device)

    def submit(self, device: Any, command_buffer: Any) -> Callable[[], object]:
        lib = self._lib
        index = lib.wgpuQueueSubmitForIndex(device.queue._internal, 1, [command_buffer._internal])
        # The public map call waits for everything that is queued, which would stop the host from running ahead.
        return lambda: lib.wgpuDevicePoll(device._internal, True, [index])

    def _process_events(self, device: Any) -> None:
        self._lib.wgpuDevicePoll(device._internal, False, self._ffi.NULL)


class Dawn(Driver):
    name = "Dawn"
    MATRIX_FEATURES = ("chromium-experimental-subgroup-matrix", "shader-f16", "subgroups")
    features = (*Driver.features, "implicit-device-synchronization", *MATRIX_FEATURES)

    def __init__(self) -> None:
        super().__init__("wgpudawn", "dawn")
        with contextlib.suppress(RuntimeError):
            self._extras.set_instance_extras(
                backends=["Primary"],
                # The first three unlock subgroup matrices. No kernel reads shared memory that it has not written.
                enable_toggles=[
                    "allow_unsafe_apis",
                    "vulkan_enable_f16_on_nvidia",
                    "use_vulkan_memory_model",
                    "disable_workgroup_init",
                    "disable_robustness",
                    "disable_polyfills_on_integer_div_and_mod",
                ],
                disable_toggles=["timestamp_quantization"],
            )

    def matrix_shape(self, adapter: Any) -> tuple[int, int] | None:
        if not set(self.MATRIX_FEATURES) <= set(adapter.features):
            return None
        shapes = [
            (config["m"], config["max_subgroup_size"])
            for config in self._extras.get_adapter_properties(adapter)["subgroup_matrix_configs"]
            if (config["component_type"], config["result_component_type"]) == ("f16", "f32")
            and config["m"] == config["n"] == config["k"] <= 16
            and config["min_subgroup_size"] == config["max_subgroup_size"]
        ]
        return max(shapes, default=None)

    def submit(self, device: Any, command_buffer: Any) -> Callable[[], object]:
        device.queue.submit([command_buffer])
        return lambda: None  # mapping a buffer waits for just the last submission that used it

    def _process_events(self, device: Any) -> None:
        self._backend.process_events()
