"""What the runtime asks of a model's vision or audio encoder."""

import abc
from collections.abc import Collection
from typing import TypeAlias

import numpy as np

from litert_lm.errors import InvalidArgumentError
from litert_lm.media.stage import Run, Stage

# Part of what stands for an image or a sound in the prompt: the model's own markup, or [rows, width] embeddings.
Piece: TypeAlias = str | np.ndarray


class Tower(abc.ABC):
    """Making one reads no weights."""

    marker: str  # what a chat template writes for an input
    max_tokens: int  # embeddings for one input, unless the caller sets a budget
    mutual = False  # whether the rows of a piece attend to each other in the decoder
    adapters: Collection[Stage] = ()  # the stages that turn the encoder's output into the decoder's input
    backends: tuple[str, ...] = ()  # empty allows any

    @abc.abstractmethod
    def encode(self, data: bytes, run: Run, budget: int | None) -> list[Piece]:
        """From a file's bytes, in at most `budget` embeddings."""

    def check_budget(self, budget: int) -> None:
        if budget < self.min_tokens:
            raise InvalidArgumentError(
                f"This model needs {self.min_tokens} tokens for an image, so its budget cannot be {budget}."
            )

    def tokens_within(self, budget: int | None) -> int:
        return min(budget or self.max_tokens, self.max_tokens)

    @property
    def min_tokens(self) -> int:
        return self.max_tokens
