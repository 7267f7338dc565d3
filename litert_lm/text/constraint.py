"""Limits on which token may come next."""

from collections.abc import Collection
from typing import Protocol

import numpy as np


class Constraint(Protocol):
    """The state of one generated sequence. Calls alternate: `mask`, then `consume` with the token picked under it."""

    def mask(self) -> np.ndarray | None:
        """uint32 [ceil(vocabulary / 32)], where a set bit allows a token; None allows all. Never changed afterwards."""

    def consume(self, token: int) -> None: ...


def mask_of(tokens: Collection[int], width: int) -> np.ndarray:
    allowed = np.zeros(width + -width % 32, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)
