"""The numpy back end. It runs the graph unfused, so it also checks the WebGPU back end's fusion.

executor (slots and picks) -> plan (a call for each value) -> generic, attention, and matrices (how weights are held)
"""

from litert_lm.backends.cpu.executor import CpuExecutor

__all__ = ["CpuExecutor"]
