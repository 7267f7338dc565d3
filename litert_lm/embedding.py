"""The names of Google's embedding API. Embedding models are not supported, so the engine refuses to load."""

import enum
from dataclasses import dataclass

from litert_lm.errors import UnsupportedError


class InputOverflowStrategy(enum.IntEnum):
    CHUNK_AND_AVERAGE = 0
    TRUNCATE = 1
    ERROR = 2


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions:
    normalize: bool | None = None
    insert_special_tokens: bool | None = None
    input_overflow_strategy: InputOverflowStrategy | None = None
    output_size: int | None = None
    vision_tokens_per_image: int | None = None


@dataclass(frozen=True)
class EmbeddingResponse:
    embedding: list[float]


class EmbeddingEngine:
    def __init__(self, *args: object, **keywords: object) -> None:
        raise UnsupportedError("Embedding models are not supported; this library only generates and scores text.")
