"""The WebGPU back end.

graph -> patterns (what can fuse) -> lowering (dispatches) -> program (pipelines, buffers, bind groups) -> executor
"""

from litert_lm.backends.webgpu.adapters import find_adapter, import_driver
from litert_lm.backends.webgpu.executor import WebGpuExecutor

__all__ = ["WebGpuExecutor", "find_adapter", "import_driver"]
