"""What `EmbeddingEngine` asks of a model."""

import abc
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from litert_lm.media.stage import Run
from litert_lm.text.tokenizer import Tokenizer


class SentenceEncoder(abc.ABC):
    tokenizer: Tokenizer
    start_ids: list[int]
    end_ids: list[int]
    size: int  # of a vector
    default_size: int | None = None  # how much of it is kept, unless the caller says
    max_length: int  # in tokens, the special ones included
    normalizes: bool  # unless the caller says
    wraps_each_chunk: bool  # of a long text, in the special tokens; or else the text as a whole
    prompts: Mapping[str, str]  # by task, the text that the model's author puts before an input
    backends: tuple[str, ...] = ()  # empty allows any

    def prepare(self, text: str) -> str:
        return text

    @abc.abstractmethod
    def pooled(self, inputs: Iterable[list[int]], run: Run) -> Iterator[np.ndarray]:
        """A vector for each input, lazily."""

    def project(self, pooled: np.ndarray) -> np.ndarray:
        """Several of those vectors as [count, size], not normalised."""
        return pooled
