"""The numpy back end. It runs the graph unfused, so it also checks the WebGPU back end's fusion."""

from litert_lm.backends.cpu.executor import CpuExecutor

__all__ = ["CpuExecutor"]
