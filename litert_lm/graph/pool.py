"""Pooling joins rows, which no op of a graph does. An executor applies it to a step's output."""

from typing import NamedTuple

import numpy as np


class Pool(NamedTuple):
    """Makes one vector of `length` rows from `first`: the sum, or the largest, of each row times its weight."""

    first: int
    length: int
    weight: float = 1.0  # of the first row
    slope: float = 0.0  # what each further row adds to the weight
    largest: bool = False

    def of(self, rows: np.ndarray) -> np.ndarray:
        weights = self.weight + self.slope * np.arange(self.length, dtype=np.float32)
        weighted = rows[self.first : self.first + self.length] * weights[:, None]
        return weighted.max(axis=0) if self.largest else weighted.sum(axis=0)
