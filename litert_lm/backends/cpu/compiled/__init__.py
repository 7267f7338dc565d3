"""Products that read weights as they are stored. This package needs the `cpu` extra.

It uses llvmlite, and not numba on top of it, because numba cannot name a vector instruction. Its best loop for many
tokens ran at a sixth of the speed of `many_tokens.product`, and it took 40 MB more.
"""

from litert_lm.backends.cpu.compiled.jit import Target, host
from litert_lm.backends.cpu.compiled.matrix import CompiledMatrix

__all__ = ["CompiledMatrix", "Target", "host"]
