"""The low-level way to run a model: prefill, decode and score."""

import copy
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias, TypedDict, Unpack

import numpy as np

from litert_lm.errors import InvalidArgumentError
from litert_lm.messages import Content, Media, Text
from litert_lm.runtime import BenchmarkInfo, Context, DecodeOptions, TextStream
from litert_lm.runtime.chunks import Chunks
from litert_lm.runtime.request import Embedded
from litert_lm.runtime.speculation import SpeculationStats
from litert_lm.runtime.stream import interleave
from litert_lm.settings import (
    FinishReason,
    NoRepeatNgramConfig,
    RepetitionPenaltyConfig,
    ResponseFormat,
    SuppressTokensConfig,
)
from litert_lm.settings.checks import check_integer, check_type
from litert_lm.text.attachment import encode_tagged

# Text, an image or a sound, a token id, several ids, or [positions, width] embeddings.
Input: TypeAlias = str | Content | int | Sequence[int] | np.ndarray


class ReplyOptions(TypedDict, total=False):
    """The keywords of every call that generates."""

    max_output_tokens: int | None
    stop_strings: Sequence[str] | str | None
    repetition_penalty_config: RepetitionPenaltyConfig | None
    no_repeat_ngram_config: NoRepeatNgramConfig | None
    suppress_tokens_config: SuppressTokensConfig | None
    response_format: ResponseFormat | None


def decode_options(context: Context, options: ReplyOptions) -> DecodeOptions:
    """For one sequence: a constraint has state, so it cannot be shared."""
    if unknown := options.keys() - ReplyOptions.__optional_keys__:
        raise TypeError(f"Unexpected keyword {min(unknown)!r}; use {', '.join(ReplyOptions.__annotations__)}.")
    rest: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    response_format = rest.pop("response_format", None)
    check_type("response_format", response_format, ResponseFormat)
    decoding = DecodeOptions(**rest)
    if response_format is None or response_format.type == ResponseFormat.Type.NONE:
        return decoding
    # A grammar ends with one of the model's stop tokens, whichever the session has.
    runtime = context.runtime
    constraint = runtime.grammars.constraint(response_format)
    return replace(decoding, constraint=constraint, is_formatted=True, stop_tokens=runtime.stops.tokens)


@dataclass(slots=True)
class Responses:
    """Each list has an entry for each candidate or scored target. A chunk of a stream has only `texts`."""

    texts: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # the sums of `token_scores`
    token_lengths: list[int] = field(default_factory=list)
    token_scores: list[list[float]] = field(default_factory=list)  # log-probabilities
    token_ids: list[list[int]] = field(default_factory=list)
    finish_reasons: list[FinishReason] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list, compare=False)  # with enable_decode_logits


class Session:
    """A sequence of tokens. Make one with `Engine.create_session`, and use it from one thread at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._affixes = context.runtime.model.text.role_affixes if context.config.apply_prompt_template else {}
        self._in_user_turn = False
        self._checkpoints: dict[Hashable, tuple[list[int], bool]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgumentError("A Session cannot be copied or pickled. Use its clone(), or save its token_ids.")

    @property
    def token_ids(self) -> list[int]:
        """The start token, the prompts and the replies with their stop tokens. An embedding shows as -1."""
        self._context.check_open()
        return [max(token, -1) for token in self._context.tokens]

    @property
    def token_count(self) -> int:
        self._context.check_open()
        return len(self._context.tokens)

    @property
    def speculation_stats(self) -> SpeculationStats:
        return copy.copy(self._context.speculation_stats)

    def run_prefill(self, contents: str | Content | Sequence[Input] | np.ndarray) -> None:
        """Appends each item, tokenised alone. It may return before the device has done the work."""
        context, start_ids = self._context, self._context.runtime.start_ids
        context.check_open()
        items = [contents] if isinstance(contents, str | bytes | Mapping | Content | np.ndarray) else list(contents)
        if images := sum(isinstance(item, Media) and item.kind == "image" for item in items):
            earlier = sum(isinstance(token, Embedded) and token.opens_image for token in context.tokens)
            context.runtime.attachments.check_image_count(earlier + images)
        with context.tokenizing():
            tokens = [token for item in items for token in self._ids(item)]
            if not context.tokens and tokens[: len(start_ids)] == start_ids:
                del tokens[: len(start_ids)]
            if "user" in self._affixes and not self._in_user_turn:
                tokens[:0] = self._ids(self._affixes["user"][0])
            if not context.tokens:
                tokens[:0] = start_ids
        if count := context.benchmark_params.num_prefill_tokens:
            tokens = (tokens + [0] * count)[:count]
        context.prefill(context.tokens + tokens)
        self._in_user_turn = True

    def run_decode(self, **options: Unpack[ReplyOptions]) -> Responses:
        """Generates a reply. With several candidates, the session goes on from the first."""
        streams = self._start(options)
        for _ in self._chunks(streams):
            pass
        return Responses(
            texts=[stream.text for stream in streams],
            scores=[sum(stream.log_probabilities, 0.0) for stream in streams],
            token_lengths=[len(stream.tokens) for stream in streams],
            token_scores=[stream.log_probabilities for stream in streams],
            token_ids=[stream.tokens for stream in streams],
            finish_reasons=[stream.finish_reason for stream in streams if stream.finish_reason],
            logits=[stream.logits for stream in streams if stream.request.logits is not None],
        )

    def run_decode_async(self, **options: Unpack[ReplyOptions]) -> Chunks[Responses]:
        """The same reply, in chunks as they are read. Dropping the iterator ends the reply there."""
        streams = self._start(options)
        return Chunks(self._chunks(streams), streams)

    def run_text_scoring(
        self, target_text: Sequence[str | Sequence[int]], store_token_lengths: bool = False
    ) -> Responses:
        """The log-probability of each target as what comes next. The session is unchanged."""
        context = self._context
        context.check_open()
        targets = [target_text] if isinstance(target_text, str | bytes | Mapping) else list(target_text)
        ids = [self._ids(target) for target in targets]
        if any(token < 0 for target in ids for token in target):
            raise InvalidArgumentError("An embedding has no probability; score text or token ids.")
        token_scores = context.score(self._before_reply() or context.runtime.start_ids, ids)
        decode = context.runtime.tokenizer.decode
        return Responses(
            texts=[text if isinstance(text, str) else decode(each) for text, each in zip(targets, ids, strict=True)],
            scores=[sum(scores, 0.0) for scores in token_scores],
            token_lengths=list(map(len, ids)) if store_token_lengths else [],
            token_scores=token_scores,
            token_ids=ids,
        )

    def clone(self) -> Self:
        """An independent session with the same tokens, settings and checkpoints."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _context=self._context.clone(), _checkpoints=dict(self._checkpoints))
        return clone

    def save_checkpoint(self, label: Hashable) -> None:
        self._context.check_open()
        self._checkpoints[label] = list(self._context.tokens), self._in_user_turn

    def rewind_to_checkpoint(self, label: Hashable) -> None:
        """A checkpoint stays valid whatever the session has done since."""
        if label not in self._checkpoints:
            raise InvalidArgumentError(f"There is no checkpoint {label!r}; there are {list(self._checkpoints)}.")
        self._restore(*self._checkpoints[label])

    def rewind_to_step(self, token_count: int) -> None:
        """Keeps the first `token_count` tokens."""
        check_integer("token_count", token_count)
        if token_count > self.token_count:
            raise InvalidArgumentError(f"Cannot rewind to {token_count} tokens: the session has {self.token_count}.")
        tokens = self._context.tokens[:token_count]
        if tokens and isinstance(tokens[-1], Embedded) and tokens[-1].ahead:
            raise InvalidArgumentError(f"Cannot rewind to {token_count} tokens: that is inside an image.")
        self._restore(tokens, False)

    def cancel_process(self) -> None:
        """Ends the call in progress, from any thread. The session keeps the tokens that were read."""
        self._context.cancel()

    def wait_until_done(self, timeout: float | None = None) -> None:
        self._context.wait_until_done(timeout)

    def get_benchmark_info(self) -> BenchmarkInfo:
        return self._context.get_benchmark_info()

    def get_debug_artifacts(self) -> None:
        self._context.get_debug_artifacts()

    def close(self) -> None:
        self._context.close()

    def _restore(self, tokens: list[int], in_user_turn: bool) -> None:
        self._context.check_open()
        self._context.cancel()
        self._context.tokens, self._in_user_turn = list(tokens), in_user_turn

    def _start(self, options: ReplyOptions) -> list[TextStream]:
        context = self._context
        context.check_open()
        if not context.tokens:
            raise InvalidArgumentError("The session is empty. Call run_prefill first.")
        prompt = self._before_reply()
        count = context.config.num_output_candidates or context.runtime.options.candidates
        streams = context.generate_candidates(prompt, [decode_options(context, options) for _ in range(count)])
        self._in_user_turn = False
        return streams

    def _before_reply(self) -> list[int]:
        """The tokens, with any open turn of the user's closed."""
        context = self._context
        if self._in_user_turn and "user" in self._affixes and not context.benchmark_params.num_prefill_tokens:
            return context.tokens + self._ids(self._affixes["user"][1] + self._affixes.get("assistant", ("", ""))[0])
        return context.tokens

    def _chunks(self, streams: list[TextStream]) -> Iterator[Responses]:
        if len(streams) == 1:
            return (Responses([delta]) for _, delta in streams[0].pieces() if delta)
        rounds = map(dict, interleave(self._context.runtime.scheduler, streams, len(streams)))
        return (Responses([deltas.get(stream, "") for stream in streams]) for deltas in rounds if any(deltas.values()))

    def _ids(self, item: Any) -> list[int]:
        runtime = self._context.runtime
        if isinstance(item, str | Text):
            return runtime.tokenizer.encode(str(item))
        if isinstance(item, Media):
            attachment = runtime.attachments.attach(item)
            return encode_tagged(runtime.tokenizer, attachment.text, attachment.rows, continuation=True)
        if isinstance(item, np.ndarray) and item.ndim == 2 and item.dtype.kind == "f":
            return self._embedded(item)
        try:
            ids = list(map(operator.index, item if isinstance(item, list | tuple | range | np.ndarray) else [item]))
        except TypeError:
            raise InvalidArgumentError(
                f"A session takes text, media, token ids or embeddings, not {item!r:.80}."
            ) from None
        runtime.check_ids(ids)
        return ids

    def _embedded(self, rows: np.ndarray) -> list[int]:
        runtime = self._context.runtime
        if not runtime.options.takes_embeddings or not runtime.graph.embeddings:
            raise InvalidArgumentError("To prefill embeddings, set GpuArtisanConfig.enable_external_embeddings.")
        if rows.shape[1] != runtime.graph.embeddings.size:
            raise InvalidArgumentError(f"Embeddings must be {runtime.graph.embeddings.size} wide, not {rows.shape[1]}.")
        return [Embedded.of(row) for row in rows.astype(np.float32)]
