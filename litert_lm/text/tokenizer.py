"""Tokenizers."""

import abc
from collections.abc import Sequence


class Tokenizer(abc.ABC):
    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """Recognises the text of special tokens, and adds no start token."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Keeps special tokens."""


def from_json(text: str) -> Tokenizer:
    """From the contents of a tokenizer.json."""
    raise NotImplementedError


def from_sentencepiece(proto: bytes) -> Tokenizer:
    """From the contents of a tokenizer.model."""
    raise NotImplementedError
