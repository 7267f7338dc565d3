"""Runs many token lists on one executor: scheduling, cache slots, speculation, and tokens as a stream of text."""

from litert_lm.runtime.benchmark_info import BenchmarkInfo
from litert_lm.runtime.context import Context, DecodeOptions
from litert_lm.runtime.core import Runtime
from litert_lm.runtime.stream import TextStream

__all__ = ["BenchmarkInfo", "Context", "DecodeOptions", "Runtime", "TextStream"]
