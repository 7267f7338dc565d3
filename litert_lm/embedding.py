"""Text as vectors, with Google's embedding API."""

import enum
import itertools
import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from litert_lm.errors import ContextLengthError, InvalidArgumentError, UnsupportedError
from litert_lm.media.sentences import SentenceEncoder
from litert_lm.messages import Content, Text
from litert_lm.runtime import options as resolve
from litert_lm.runtime import startup
from litert_lm.runtime.closing import UntilClosed, release
from litert_lm.runtime.encoders import Encoders, check_finite
from litert_lm.settings import ActivationDataType, Backend, EngineSettings, LlmExecutorSettings, ModelAssets
from litert_lm.settings.checks import check_integer, check_type
from litert_lm.text.tokenizer import MOST_CHARACTERS_IN_A_TOKEN

Input: TypeAlias = str | Content | Sequence[str | Content]

_GROUP = 128  # inputs that are tokenised at once: about a step of sentences


class InputOverflowStrategy(enum.IntEnum):
    CHUNK_AND_AVERAGE = 0
    TRUNCATE = 1
    ERROR = 2


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions:
    normalize: bool | None = None  # None is the model's own choice
    insert_special_tokens: bool | None = None  # None is True
    input_overflow_strategy: InputOverflowStrategy | None = None  # None is ERROR
    output_size: int | None = None
    vision_tokens_per_image: int | None = None

    def __post_init__(self) -> None:
        check_type("normalize", self.normalize, bool)
        check_type("insert_special_tokens", self.insert_special_tokens, bool)
        check_type("input_overflow_strategy", self.input_overflow_strategy, InputOverflowStrategy)
        check_integer("output_size", self.output_size, 1)
        _refuse_media(vision_tokens_per_image=self.vision_tokens_per_image)


@dataclass(frozen=True)
class EmbeddingResponse:
    embedding: list[float]


class EmbeddingEngine:
    """Loads a sentence-transformers model or a .litertlm embedding file. Any thread may use it."""

    _model = UntilClosed[SentenceEncoder]()

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        backend: Backend | None = None,
        vision_backend: Backend | None = None,
        audio_backend: Backend | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        min_input_length: int | None = None,
        max_input_length: int | None = None,
        vision_tokens_per_image: int | None = None,
        *,
        activation_data_type: ActivationDataType | None = None,
    ) -> None:
        from litert_lm.loading.locate import open_sentence_encoder

        _refuse_media(
            vision_backend=vision_backend, audio_backend=audio_backend, vision_tokens_per_image=vision_tokens_per_image
        )
        check_integer("min_input_length", min_input_length, 1)
        check_integer("max_input_length", max_input_length, min_input_length or 1)
        main = LlmExecutorSettings(
            ModelAssets(model_path), backend, activation_data_type=activation_data_type, cache_dir=cache_dir
        )
        self._model = model = open_sentence_encoder(
            model_path, min_input_length or 1, max_input_length and int(max_input_length)
        )
        if model.max_length <= len(model.start_ids + model.end_ids):
            raise InvalidArgumentError(f"A max_input_length of {model.max_length} leaves no room for text.")
        main.max_num_tokens = model.max_length
        name = startup.encoder_backend(backend, model.backends)
        self._encoders = Encoders(name, resolve.executor_options(EngineSettings(main)))

        # The attributes of Google's EmbeddingEngine, with the values that were chosen for those left unset.
        self.model_path, self.cache_dir = model_path, cache_dir
        self.backend = backend or (Backend.GPU() if name == "gpu" else Backend.CPU())
        self.min_input_length, self.max_input_length = min_input_length, model.max_length
        self.vision_backend = self.audio_backend = self.vision_tokens_per_image = None
        self.prompts: Mapping[str, str] = dict(model.prompts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgumentError("An EmbeddingEngine cannot be pickled. Create one in each process.")

    def compute_embedding(self, contents: Input, options: EmbeddingOptions | None = None) -> EmbeddingResponse:
        """One vector. The items of a list are parts of one text."""
        return self.compute_embedding_batch([contents], options)[0]

    def compute_embedding_batch(
        self, contents_batch: Sequence[Input], options: EmbeddingOptions | None = None
    ) -> list[EmbeddingResponse]:
        """A vector for each input. Inputs share steps, so this is much faster than a call for each."""
        self._encoders.check_open()
        check_type("options", options, EmbeddingOptions)
        if isinstance(contents_batch, str | Content):
            raise TypeError("compute_embedding_batch takes a list of inputs. For one, call compute_embedding.")
        if isinstance(contents_batch, Mapping | Set):
            raise TypeError(f"compute_embedding_batch takes a list of inputs, not a {type(contents_batch).__name__}.")
        options = options or EmbeddingOptions()
        if (options.output_size or 0) > self._model.size:
            raise InvalidArgumentError(f"output_size is {options.output_size}, but the model gives {self._model.size}.")
        texts = [self._model.prepare(_text(contents, index)) for index, contents in enumerate(contents_batch)]
        # One stream runs through all the groups, so that the device works while the host tokenises and finishes.
        groups, ahead = itertools.tee(self._tokenised(texts, at, options) for at in range(0, len(texts), _GROUP))
        inputs = (chunk for group in ahead for chunks in group for chunk in chunks)
        pooled = self._model.pooled(inputs, self._encoders.run)
        responses: list[EmbeddingResponse] = []
        for group in groups:
            counts = np.array([len(chunks) for chunks in group])
            vectors = self._finished(np.array(list(itertools.islice(pooled, counts.sum()))), counts, options)
            responses += map(EmbeddingResponse, vectors.tolist())
        return responses

    def close(self) -> None:
        self._encoders.close()
        release(self)

    def _tokenised(self, texts: list[str], first: int, options: EmbeddingOptions) -> list[list[list[int]]]:
        """The chunks of each text in the group that begins at `first`."""
        texts = texts[first : first + _GROUP]
        most = None
        if options.input_overflow_strategy is not InputOverflowStrategy.CHUNK_AND_AVERAGE:
            # What lies beyond would take long to tokenise, only to be dropped or refused.
            most = self._model.max_length * MOST_CHARACTERS_IN_A_TOKEN
        ids = self._model.tokenizer.encode_batch([text[:most] for text in texts])
        for at, text in enumerate(texts):
            if most and len(text) > most:
                if options.input_overflow_strategy is not InputOverflowStrategy.TRUNCATE:
                    raise self._too_long(first + at, f"{len(text)} characters")
                if len(ids[at]) <= self._model.max_length:  # its start was mostly what the tokenizer drops
                    ids[at] = self._model.tokenizer.encode(text)
        return [self._chunks(each, index, options) for index, each in enumerate(ids, first)]

    def _finished(self, pooled: np.ndarray, counts: np.ndarray, options: EmbeddingOptions) -> np.ndarray:
        check_finite(pooled)
        vectors = self._model.project(pooled)
        if len(vectors) > len(counts):
            vectors = np.add.reduceat(vectors, counts.cumsum() - counts) / counts[:, None].astype(np.float32)
        vectors = vectors[:, : options.output_size or self._model.default_size]
        if self._model.normalizes if options.normalize is None else options.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _chunks(self, ids: list[int], index: int, options: EmbeddingOptions) -> list[list[int]]:
        model = self._model
        start, end = ([], []) if options.insert_special_tokens is False else (model.start_ids, model.end_ids)
        whole, room = start + ids + end, model.max_length - len(start) - len(end)
        if not whole:
            raise InvalidArgumentError(f"Input {index} has no tokens, so it has no embedding.")
        if len(ids) <= room:
            return [whole]
        if options.input_overflow_strategy is InputOverflowStrategy.TRUNCATE:
            return [start + ids[:room] + end]
        if options.input_overflow_strategy is not InputOverflowStrategy.CHUNK_AND_AVERAGE:
            raise self._too_long(index, f"{len(whole)} tokens")
        if model.wraps_each_chunk:
            return [start + ids[at : at + room] + end for at in range(0, len(ids), room)]
        return [whole[at : at + model.max_length] for at in range(0, len(whole), model.max_length)]

    def _too_long(self, index: int, length: str) -> ContextLengthError:
        return ContextLengthError(
            f"Input {index} has {length}, but max_input_length is {self._model.max_length} tokens. "
            "Shorten it, or set input_overflow_strategy to TRUNCATE or CHUNK_AND_AVERAGE."
        )


def _text(contents: Input, index: int) -> str:
    if isinstance(contents, str):
        return contents
    parts = contents if isinstance(contents, list | tuple) else [contents]
    for part in parts:
        if not isinstance(part, str | Text):
            error = UnsupportedError if isinstance(part, Content) else TypeError
            raise error(f"Only text can be embedded, but input {index} holds a {type(part).__name__}.")
    return "".join(map(str, parts))


def _refuse_media(**keywords: object) -> None:
    for name, value in keywords.items():
        if value is not None:
            raise UnsupportedError(f"Only text can be embedded, so leave {name} unset.")
