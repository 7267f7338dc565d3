"""Products that read weights as they are stored. This package needs the `cpu` extra."""

from litert_lm.backends.cpu.compiled.jit import Target, host
from litert_lm.backends.cpu.compiled.matrix import CompiledMatrix

__all__ = ["CompiledMatrix", "Target", "host"]
