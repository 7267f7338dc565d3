"""Products with weight matrices."""

import numpy as np

from litert_lm.backends.executor import ExecutorOptions
from litert_lm.graph import Weight
from litert_lm.graph.weight import release_pages


class Matrix:
    """A weight made ready for BLAS."""

    def __init__(self, weight: Weight, options: ExecutorOptions) -> None:
        self._floats = np.require(weight.to_float32(), requirements=["C", "A"])
        if options.release_file_pages and not np.may_share_memory(self._floats, weight.data):
            release_pages(weight.data)

    def multiply(self, x: np.ndarray) -> np.ndarray:
        """[rows, columns] -> x @ weight.T."""
        return np.ascontiguousarray(x) @ self._floats.T
