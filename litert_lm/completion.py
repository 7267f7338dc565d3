"""Answers to single messages, alone or as a batch: what `Engine.generate` does."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Self

from litert_lm.errors import InvalidArgumentError
from litert_lm.runtime import Context, Runtime, TextStream
from litert_lm.runtime.chunks import Chunks
from litert_lm.runtime.stream import interleave
from litert_lm.session import ReplyOptions, decode_options
from litert_lm.settings import FinishReason, SamplerConfig, SessionConfig
from litert_lm.settings.checks import check_type
from litert_lm.text.prefixes import starting_with

Config = SessionConfig | SamplerConfig | None


class Completion(str):
    """The text of a reply, with how it came about."""

    finish_reason: FinishReason | None
    prompt_token_count: int
    token_ids: list[int]
    token_scores: list[float]  # log-probabilities

    @classmethod
    def of(cls, stream: TextStream) -> Self:
        text = cls(stream.text)
        text.finish_reason, text.prompt_token_count = stream.finish_reason, stream.request.start
        text.token_ids, text.token_scores = stream.tokens, stream.log_probabilities
        return text


def complete(runtime: Runtime, prompts: Iterable[object], config: Config, options: ReplyOptions) -> list[Completion]:
    template = _open(runtime, config)
    encoded = [_encode(template, prompt) for prompt in prompts]
    places: dict[TextStream, tuple[int, Context]] = {}
    completions: dict[int, Completion] = {}

    def streams() -> Iterator[TextStream]:
        for index, tokens in enumerate(encoded):
            context = template.clone()
            stream = _reply(context, tokens, options)
            places[stream] = index, context
            yield stream

    try:
        for deltas in interleave(runtime.scheduler, streams(), runtime.options.max_slots):
            for stream, _ in deltas:
                if stream.finish_reason:
                    index, context = places.pop(stream)
                    completions[index] = Completion.of(stream)
                    context.abandon()
    finally:
        for _, context in places.values():
            context.abandon()
        template.close()
    return [completions[index] for index in range(len(encoded))]


def complete_in_pieces(runtime: Runtime, prompt: object, config: Config, options: ReplyOptions) -> Chunks[str]:
    context = _open(runtime, config)
    stream = _reply(context, _encode(context, prompt), options)

    def deltas() -> Iterator[str]:
        yield from stream
        context.close()

    return Chunks(deltas(), [stream])


def _open(runtime: Runtime, config: Config) -> Context:
    check_type("config", config, SessionConfig, SamplerConfig)
    config = config if isinstance(config, SessionConfig) else SessionConfig(config)
    if (config.num_output_candidates or runtime.options.candidates) > 1:
        raise InvalidArgumentError("generate gives one reply a prompt. For several candidates, use a session.")
    return runtime.open(config)


def _encode(context: Context, prompt: object) -> list[int]:
    if not isinstance(prompt, str):
        raise InvalidArgumentError(f"A prompt must be text, not {prompt!r:.80}.")
    runtime = context.runtime
    if context.config.apply_prompt_template:
        tokens = runtime.chat_format.encode_prompt(prompt)
    else:
        tokens = starting_with(runtime.start_ids, runtime.tokenizer.encode(prompt))
    context.check_fits(len(tokens))
    return tokens


def _reply(context: Context, prompt: list[int], options: ReplyOptions) -> TextStream:
    decoding = decode_options(context, options)
    if context.config.apply_prompt_template and context.config.stop_token_ids is None:
        decoding = replace(decoding, stop_tokens={*decoding.stop_tokens, *context.runtime.chat_format.stop_tokens})
    return context.generate(prompt, decoding)
