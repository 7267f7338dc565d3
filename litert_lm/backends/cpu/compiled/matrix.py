"""Chooses a kernel for each product, and runs it on the workers."""

import time
from collections.abc import Callable

import numpy as np

from litert_lm.backends.cpu.compiled import few_tokens, int8, many_tokens
from litert_lm.backends.cpu.compiled.jit import Target, compile_kernel
from litert_lm.backends.cpu.compiled.stored import FLOAT_BYTES, HEADER_BYTES, Format, describe, planes
from litert_lm.backends.cpu.matrix import BlockMatrix
from litert_lm.backends.cpu.workers import Workers
from litert_lm.graph import Weight

# Up to these counts of tokens, the kernel for a few beats that for many, and beats expanding for BLAS.
_FEWER_THAN_MANY, _FEWER_THAN_BLAS = 16, 32
_TOGETHER = 4
_LINE_BYTES = 64
_WORK_FOR_A_THREAD = 2**19  # products; less is done before a sleeping thread wakes


class CompiledMatrix(BlockMatrix):
    def __init__(self, weight: Weight, workers: Workers, target: Target, *, may_round: bool) -> None:
        if not self.supports(weight, target):
            raise ValueError("The kernels would misread this weight.")
        super().__init__(weight, workers)
        self._target, self._format = target, Format.of(weight)
        self._rounds = may_round and int8.supports(self._format, target)
        self._description = describe(weight)
        self._address = self._description.ctypes.data
        steps = -(-weight.columns // few_tokens.step_columns(self._format, target))
        self._one, self._several = (few_tokens.Shape(self._format, count, self._rounds) for count in (1, _TOGETHER))
        self._token_bytes = steps * self._one.step_bytes(target)
        self._few_kernels(self._one)

    @staticmethod
    def supports(weight: Weight, target: Target) -> bool:
        """Kernels check no bounds, so this holds every plane to the shape that they assume."""
        format, rows, columns = Format.of(weight), weight.rows, weight.columns
        width, group = few_tokens.step_columns(format, target), format.group or columns
        if rows < 4 or columns < width or columns % format.block or columns % group:
            return False
        if format.group and width % group and group % width:
            return False
        data, *scalings = (plane for plane in planes(weight) if plane is not None)
        return (
            (format.data == "uint8" if format.scales else 8 * FLOAT_BYTES.get(format.data, 0) == format.bits)
            and data.shape[1] * data.itemsize * 8 >= columns * format.bits
            and all(plane.shape == (rows, columns // group) and plane.dtype.name in FLOAT_BYTES for plane in scalings)
            and all(plane.dtype.isnative for plane in (data, *scalings))
            and all(plane.shape[1] == 1 or plane.strides[1] == plane.itemsize for plane in (data, *scalings))
        )

    def multiply(self, x: np.ndarray) -> np.ndarray:
        format, target = self._format, self._target
        if len(x) <= (_FEWER_THAN_MANY if self._rounds else _FEWER_THAN_BLAS):
            shape = self._one if len(x) == 1 else self._several
            return self._run(*self._few_kernels(shape), x, shape.together, self._token_bytes, 0)
        if not self._rounds:
            return super().multiply(x)
        arrange, product = (compile_kernel(each, target, format) for each in (many_tokens.arrange, many_tokens.product))
        size = self.weight.columns // format.block * 4 * many_tokens.block_words(format)
        return self._run(arrange, product, x, many_tokens.tile_tokens(target), size, many_tokens.CLAIMED_ROWS * size)

    def expand(self, rows: slice) -> np.ndarray:
        if self._format.data == "float32":
            return super().expand(rows)
        first, end, _ = rows.indices(self.weight.rows)
        block = np.empty((end - first, self.weight.columns), np.float32)
        kernel = compile_kernel(many_tokens.expand, self._target, self._format)
        kernel(self._address, first, end, block.ctypes.data)
        return block

    def _few_kernels(self, shape: few_tokens.Shape) -> tuple[Callable[..., int], Callable[..., int]]:
        target = self._target
        return compile_kernel(few_tokens.arrange, target, shape), compile_kernel(few_tokens.product, target, shape)

    def _run(
        self,
        arrange: Callable[..., int],
        product: Callable[..., int],
        x: np.ndarray,
        tile: int,
        token_bytes: int,
        scratch_bytes: int,
    ) -> np.ndarray:
        tokens, columns = len(x), self.weight.columns
        x = np.ascontiguousarray(x, np.float32).reshape(tokens, columns)  # raises unless it has just that many
        padded = tokens + -tokens % tile
        output = np.empty((padded, self.weight.rows), np.float32)
        arranged = np.empty(_LINE_BYTES + HEADER_BYTES + padded * token_bytes, np.uint8)
        start, destination = -(-arranged.ctypes.data // _LINE_BYTES) * _LINE_BYTES, output.ctypes.data
        arrange(x.ctypes.data, tokens, columns, start)

        # A helper may come to this after the caller has moved on, so it keeps alive all that the kernel touches.
        def take_part(waits: bool = False, kept: object = (arranged, output)) -> int:
            scratch = np.empty(scratch_bytes, np.uint8)
            return product(self._address, start, tokens, destination, scratch_bytes and scratch.ctypes.data, waits)

        self.workers.offer(take_part, output.size * columns // _WORK_FOR_A_THREAD)
        while take_part(True):  # a helper has rows, but has lost its core
            time.sleep(5e-5)
        return output[:tokens]
