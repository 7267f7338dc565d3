"""Decides how a model's weights are held, and which threads multiply them."""

import contextlib
import functools
import importlib.util
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from threadpoolctl import ThreadpoolController

from litert_lm.backends.cpu.matrix import BlockMatrix, DenseMatrix
from litert_lm.backends.cpu.workers import Workers
from litert_lm.backends.executor import ExecutorOptions
from litert_lm.graph import Graph, Weight, ops
from litert_lm.graph.ggml import SuperblockWeight
from litert_lm.graph.quantize import convert_rows

if TYPE_CHECKING:
    from litert_lm.backends.cpu.compiled import Target

_logger = logging.getLogger(__name__)

# In elements. Nothing is gained by compiling for so little.
_SMALL_MODEL = 2**22
_SMALL_MATRIX = 2**15
_MOST_EXPANDED = 2**29  # of 16-bit floats, which numpy is slow to expand at every step
_MOST_THREADS = 16  # by default; they take turns at the interpreter's lock


class Matrices:
    def __init__(self, graph: Graph, options: ExecutorOptions) -> None:
        self._options = options
        self._made: dict[Weight, DenseMatrix | BlockMatrix] = {}
        weights = {value.op.weight for value in graph.values if isinstance(value.op, ops.Linear)}
        elements = sum(weight.rows * weight.columns for weight in weights)
        self._target = _compiled_target() if elements > _SMALL_MODEL else None
        self._all_dense = elements <= _SMALL_MODEL or (
            not self._target
            and all(weight.bits == 32 or (weight.bits == 16 and elements <= _MOST_EXPANDED) for weight in weights)
        )
        self.api = "numpy and compiled kernels" if self._target else "numpy"
        # Either BLAS has the threads or the workers do. BLAS's would spin, and take the workers' cores.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.workers = Workers(1 if self._all_dense else options.threads or min(cores, _MOST_THREADS))
        packed = [weight for weight in weights if isinstance(weight, SuperblockWeight)]
        unpacked = convert_rows([weight.unpacking for weight in packed], "Unpacking weights")
        self._made |= zip(packed, map(self._make, unpacked), strict=True)

    def __getitem__(self, weight: Weight) -> DenseMatrix | BlockMatrix:
        if weight not in self._made:
            self._made[weight] = self._make(weight)
        return self._made[weight]

    def _make(self, weight: Weight) -> DenseMatrix | BlockMatrix:
        options = self._options
        if self._all_dense or weight.rows * weight.columns <= _SMALL_MATRIX:
            return DenseMatrix(weight, options.release_file_pages)
        if self._target:
            from litert_lm.backends.cpu.compiled import CompiledMatrix

            if CompiledMatrix.supports(weight, self._target):
                may_round = not options.exact and options.int8_activations is not False
                return CompiledMatrix(weight, self.workers, self._target, may_round=may_round)
        return BlockMatrix(weight, self.workers)

    def blas_threads(self) -> contextlib.AbstractContextManager[None]:
        count = self._options.threads if self._all_dense else 1
        return _blas().limited(count) if count else contextlib.nullcontext()

    def forget(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            self._made.pop(weight, None)

    def close(self) -> None:
        self._made.clear()
        self.workers.close()


def _compiled_target() -> "Target | None":
    if not importlib.util.find_spec("llvmlite"):
        _logger.info("The `cpu` extra is not installed. With it, the CPU back end is several times faster.")
        return None
    from litert_lm.backends.cpu.compiled import host

    return host()


class _Blas:
    """Its thread count belongs to the whole process, so the last step to end restores what the first one found."""

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(user_api="blas")
        self._lock = threading.Lock()
        self._limits: list[Any] = []
        self._steps = 0

    @contextlib.contextmanager
    def limited(self, count: int) -> Iterator[None]:
        with self._lock:
            self._limits = [*self._limits, self._libraries.limit(limits=count)][:1]
            self._steps += 1
        try:
            yield
        finally:
            with self._lock:
                self._steps -= 1
                if not self._steps:
                    self._limits.pop().restore_original_limits()


_blas = functools.cache(_Blas)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_blas.cache_clear)  # a thread that the child lacks may have held the lock
