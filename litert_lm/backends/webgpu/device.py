"""A WebGPU device: its limits, and its buffers, pipelines and submissions, with typed errors."""

import contextlib
import functools
import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from litert_lm.backends.executor import DeviceInfo
from litert_lm.backends.webgpu.driver import Command, Driver
from litert_lm.backends.webgpu.shaders import Kernel
from litert_lm.errors import DeviceError, LiteRtLmError, OutOfMemoryError

# What every WebGPU device offers.
BASELINE_LIMITS = {
    "max-buffer-size": 2**28,
    "max-storage-buffer-binding-size": 2**27,
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 2**14,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
}


@dataclass(frozen=True)
class Capabilities:
    """What the choice of kernels depends on."""

    kind: str  # "DiscreteGPU", "IntegratedGPU", "CPU" or "Unknown"
    shared_bytes: int
    max_threads: int
    max_buffers: int
    max_buffer_bytes: int
    fast_int8: bool
    fast_math: bool  # the shader compiler may rearrange float arithmetic
    matrix: tuple[int, int] | None  # see Driver.matrix_shape


class Device:
    def __init__(self, driver: Driver, adapter: Any, *, baseline: bool = False) -> None:
        """`baseline` holds the device to WebGPU's default limits, with no optional feature."""
        self.driver = driver
        features = [] if baseline else [name for name in driver.features if name in adapter.features]
        limits = BASELINE_LIMITS if baseline else {name: adapter.limits[name] for name in BASELINE_LIMITS}
        with self.typed_errors():
            self.gpu = adapter.request_device_sync(required_features=features, required_limits=limits)
        info = adapter.info
        metal = info["backend_type"] == "Metal"
        threads = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
        shared_bytes = limits["max-compute-workgroup-storage-size"]
        # Metal's true limit falls with a kernel's use of registers, and WebGPU does not report it.
        max_threads = min(threads, 256) if metal else threads
        matrix = None if baseline else driver.matrix_shape(adapter)
        self.capabilities = Capabilities(
            kind=info["adapter_type"],
            shared_bytes=shared_bytes,
            max_threads=max_threads,
            max_buffers=limits["max-storage-buffers-per-shader-stage"],
            # Kernels index with 32 bits, and some drivers take those as signed.
            max_buffer_bytes=min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"], 2**31 - 16),
            # Metal and FXC, wgpu's compiler for Direct3D, have no int8 dot product, and so emulate it.
            fast_int8=info["backend_type"] == "Vulkan",
            fast_math=metal,
            # Their kernels take up to eight subgroups, and more shared memory than the baseline's.
            matrix=matrix if matrix and 8 * matrix[1] <= max_threads and shared_bytes >= 2**15 else None,
        )
        api = f"{info['backend_type']} through {driver.name}"
        self.info = DeviceInfo(info["device"], "gpu", api, info["adapter_type"] == "CPU", tuple(features))
        self.identity = f"{self.info} {info['description']}"  # the description has the driver's version
        self.failed = False
        self._pipelines: dict[str, tuple[Any, Any]] = {}
        self._compiling = threading.Lock()
        self._marker = self.buffer(4)

    @contextlib.contextmanager
    def typed_errors(self) -> Iterator[None]:
        try:
            yield
        except LiteRtLmError:
            raise
        except (self.driver.api.GPUError, self.driver.api.GPUPipelineError, RuntimeError) as error:
            raise self.typed(error) from error

    def typed(self, error: Exception) -> DeviceError:
        if isinstance(error, self.driver.api.GPUOutOfMemoryError) or "memory" in str(error).lower():
            return OutOfMemoryError(f"The GPU is out of memory: {error}")
        self.failed = True  # so that a new engine opens a new device
        return DeviceError(f"The GPU failed. A new Engine will open it again. {error}")

    def buffer(self, nbytes: int, *, uniform: bool = False) -> Any:
        usage = self.driver.api.BufferUsage
        if nbytes > self.capabilities.max_buffer_bytes:
            raise OutOfMemoryError(
                f"One buffer needs {nbytes:,} bytes, and {self.info.name} allows "
                f"{self.capabilities.max_buffer_bytes:,}. Lower max_num_tokens or prefill_batch_sizes, "
                "or use Backend.CPU()."
            )
        binding = usage.UNIFORM if uniform else usage.STORAGE
        with self.typed_errors():
            return self.gpu.create_buffer(size=nbytes + -nbytes % 16, usage=binding | usage.COPY_SRC | usage.COPY_DST)

    def staging_buffer(self, nbytes: int, *, write: bool = False) -> Any:
        usage = self.driver.api.BufferUsage
        uses = usage.MAP_WRITE | usage.COPY_SRC if write else usage.MAP_READ | usage.COPY_DST
        with self.typed_errors():
            return self.gpu.create_buffer(size=nbytes, usage=uses)

    def write(self, buffer: Any, data: Any, offset: int = 0) -> None:
        """Takes effect before the next submission."""
        try:
            self.gpu.queue.write_buffer(buffer, offset, data)
        except BaseException as error:
            # Dawn's frames hold a memoryview and a pointer into it, and Python can crash if it collects such a pair.
            traceback.clear_frames(error.__traceback__)
            raise

    def write_through(self, staging: Any, buffer: Any, data: np.ndarray, offset: int) -> None:
        """For many large writes of bytes. With `write`, Dawn would spend most of the time making memory for each."""
        self.driver.write_staging(self.gpu, staging, data)
        encoder = self.gpu.create_command_encoder()
        encoder.copy_buffer_to_buffer(staging, 0, buffer, offset, data.size)
        self.submit(encoder)()

    def encode(self, commands: Iterable[Command]) -> Any:
        encoder = self.gpu.create_command_encoder()
        compute_pass = encoder.begin_compute_pass()
        self.driver.record(compute_pass, commands)
        compute_pass.end()
        return encoder

    def submit(self, encoder: Any) -> Callable[[], object]:
        return self.driver.submit(self.gpu, encoder.finish())

    def submit_and_read(self, encoder: Any, source: Any, staging: Any) -> Callable[[], np.ndarray]:
        """Returns a call that waits for this submission, and gives as many bytes of `source` as `staging` holds."""
        encoder.copy_buffer_to_buffer(source, 0, staging, 0, staging.size)
        return functools.partial(self.read_staged, staging, self.submit(encoder))

    def read_staged(self, staging: Any, wait: Callable[[], object]) -> np.ndarray:
        """`wait` comes from the submission that fills it."""
        wait()
        return self.driver.read_staging(self.gpu, staging)

    def fence(self) -> Callable[[], object]:
        """Submits pending writes, and returns a call that waits for all work so far."""
        return self.submit_and_read(self.gpu.create_command_encoder(), self._marker, self.staging_buffer(4))

    def read(self, buffer: Any, nbytes: int) -> np.ndarray:
        return self.submit_and_read(self.gpu.create_command_encoder(), buffer, self.staging_buffer(nbytes))()

    def pipelines(self, kernels: Sequence[Kernel], threads: int | None = None) -> list[tuple[Any, Any]]:
        """Each kernel's pipeline and bind group layout. They are compiled once for the device."""
        with self._compiling, self.typed_errors():
            missing = {kernel.source: kernel for kernel in kernels if kernel.source not in self._pipelines}
            if missing:
                with ThreadPoolExecutor(threads or os.cpu_count(), "litert-lm compile") as pool:
                    self._pipelines.update(zip(missing, pool.map(self._compile, missing.values()), strict=True))
        return [self._pipelines[kernel.source] for kernel in kernels]

    def _compile(self, kernel: Kernel) -> tuple[Any, Any]:
        compute = self.driver.api.ShaderStage.COMPUTE
        entries = [
            {"binding": index, "visibility": compute, "buffer": {"type": kind}}
            for index, kind in enumerate(kernel.bindings.values())
        ]
        layout = self.gpu.create_bind_group_layout(entries=entries)
        pipeline = self.gpu.create_compute_pipeline(
            layout=self.gpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.driver.shader_module(self.gpu, kernel.source)},
        )
        return pipeline, layout

    def bind_group(self, layout: Any, buffers: Iterable[Any]) -> Any:
        return self.driver.bind_group(self.gpu, layout, buffers)
