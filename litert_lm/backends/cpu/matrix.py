"""Products with weight matrices, in numpy. `multiply` takes [tokens, columns] and gives x @ weight.T."""

import numpy as np

from litert_lm.backends.cpu.workers import Workers, slices
from litert_lm.graph import Weight
from litert_lm.graph.weight import release_pages

_FEW_TOKENS = 4
_CACHED_ELEMENTS = 2**18
_BLAS_ROWS = 256  # fewer would not repay BLAS for packing the input again


class DenseMatrix:
    """A float32 copy, or the weight itself where it is that already."""

    def __init__(self, weight: Weight, release_file_pages: bool) -> None:
        self._floats = np.require(weight.to_float32(), requirements=["C", "A"])
        if release_file_pages and not np.may_share_memory(self._floats, weight.data):
            release_pages(weight.data)

    def multiply(self, x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x) @ self._floats.T


class BlockMatrix:
    """Leaves the weight as it is stored. Each thread expands a block of its rows at a time."""

    def __init__(self, weight: Weight, workers: Workers) -> None:
        self.weight, self.workers = weight, workers

    def expand(self, rows: slice) -> np.ndarray:
        return self.weight.take(rows).to_float32()

    def multiply(self, x: np.ndarray) -> np.ndarray:
        weight, x = self.weight, np.ascontiguousarray(x)
        output = np.empty((len(x), weight.rows), np.float32)
        group = min(weight.group_size, weight.columns)
        if len(x) <= _FEW_TOKENS and weight.scales is not None and weight.columns % group == group % 4 == 0:
            grouped = x.reshape(len(x), -1, group // (8 // weight.bits), 8 // weight.bits).transpose(3, 1, 2, 0).copy()
            blocks = slices(weight.rows, max(1, _CACHED_ELEMENTS * (8 // weight.bits) // weight.columns))
            self.workers.each(lambda rows: _scale_last(weight.take(rows), grouped, output[:, rows]), blocks)
        else:
            cached = max(1, _CACHED_ELEMENTS // weight.columns)
            most = max(cached, min(_BLAS_ROWS, 2 * len(x)))
            blocks = slices(weight.rows, min(most, max(cached // 4, -(-weight.rows // self.workers.count))))
            self.workers.each(lambda rows: np.matmul(x, self.expand(rows).T, out=output[:, rows]), blocks)
        return output


def _scale_last(weight: Weight, x: np.ndarray, output: np.ndarray) -> None:
    """Scales each group's sum rather than each code. `x` is [code of a byte, group, byte of the group, token]."""
    assert weight.scales is not None
    top, sums = 256 - 2 ** (8 - weight.bits), np.zeros((), np.float32)
    for index, part in enumerate(x):
        # Each code moves to the top of its byte, to have the byte's sign. numpy multiplies faster than it shifts.
        codes = weight.data if weight.bits == 8 else weight.data * np.uint8(2 ** (8 - weight.bits * (index + 1))) & top
        sums = sums + codes.view(np.int8).astype(np.float32).reshape(weight.rows, len(part), -1).swapaxes(0, 1) @ part
    output[:] = np.einsum("grt,rg->tr", sums, weight.scales.astype(np.float32)) / 2 ** (8 - weight.bits)
    if weight.offsets is not None:
        output += x.sum((0, 2)).T @ weight.offsets.astype(np.float32).T
