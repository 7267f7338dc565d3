"""Settings of one session, conversation or reply. A field left None is unset."""

import json
import math
import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from litert_lm.errors import InvalidArgumentError, UnsupportedError
from litert_lm.settings.checks import as_flag, check_integer, check_integers, check_number, check_type
from litert_lm.settings.enums import LiteRtLmConstraintProviderType, SpeculativeDecodingMode

_MAX_PENALTY = 1e20  # so that a penalised logit stays within float32


@dataclass(slots=True)
class SamplerConfig:
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    seed: int | None = None
    min_p: float | None = None

    def __post_init__(self) -> None:
        check_integer("top_k", self.top_k, 1)
        check_number("top_p", self.top_p, 0, 1)
        check_number("temperature", self.temperature, 0)
        check_integer("seed", self.seed, -math.inf)
        check_number("min_p", self.min_p, 0, 1)


@dataclass(slots=True)
class RepetitionPenaltyConfig:
    """Counts the last `window_size` tokens of the reply; 0 is the whole reply."""

    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    window_size: int | None = None

    def __post_init__(self) -> None:
        check_number("repetition_penalty", self.repetition_penalty, 1, _MAX_PENALTY)
        check_number("presence_penalty", self.presence_penalty, -_MAX_PENALTY, _MAX_PENALTY)
        check_number("frequency_penalty", self.frequency_penalty, -_MAX_PENALTY, _MAX_PENALTY)
        check_integer("window_size", self.window_size)


@dataclass(slots=True)
class NoRepeatNgramConfig:
    """Looks at the last `window_size` tokens of the reply; 0 is the whole reply."""

    no_repeat_ngram_size: int | None = None
    window_size: int | None = None

    def __post_init__(self) -> None:
        check_integer("no_repeat_ngram_size", self.no_repeat_ngram_size)
        check_integer("window_size", self.window_size)


@dataclass(slots=True)
class SuppressTokensConfig:
    suppress_tokens: Collection[int] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.suppress_tokens, Iterator):
            self.suppress_tokens = list(self.suppress_tokens)
        check_integers("suppress_tokens", self.suppress_tokens)


@dataclass(slots=True)
class ThinkingConfig:
    enable_thinking: bool = True
    thinking_token_budget: int = -1  # -1 is no limit

    def __post_init__(self) -> None:
        check_integer("thinking_token_budget", self.thinking_token_budget, -1)


@dataclass(slots=True)
class ConstrainedDecodingConfig:
    enable: bool = True
    provider: LiteRtLmConstraintProviderType | None = None


@dataclass(slots=True)
class ResponseFormat:
    """Make one with `json` or `regex`."""

    class Type:
        NONE = 0
        REGEX = 1
        JSON_OBJECT = 2

    type: int
    schema_or_pattern: str

    @classmethod
    def json(cls, schema: dict[str, Any] | str) -> Self:
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema)
            json.loads(text)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"The schema is not valid JSON: {error}.") from None
        return cls(cls.Type.JSON_OBJECT, text)

    @classmethod
    def regex(cls, pattern: str) -> Self:
        return cls(cls.Type.REGEX, pattern)


@dataclass(slots=True)
class LoraConfig:
    """`lora_path` is a PEFT folder or a LiteRT adapter file."""

    lora_path: str | os.PathLike[str] | None = None
    audio_lora_path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_type("lora_path", self.lora_path, str, os.PathLike)
        if self.lora_path == "":
            raise InvalidArgumentError("lora_path is empty. For no adapter, leave it None.")
        if self.audio_lora_path:
            raise UnsupportedError("An audio encoder takes no LoRA adapter, so leave audio_lora_path unset.")


@dataclass(frozen=True, slots=True)
class SpeculativeDecodingConfig:
    """Drafts come from `draft_model`, which only an engine's config can name, the file's drafter, or n-grams."""

    mode: SpeculativeDecodingMode | None = None
    lenience: float | None = None
    draft_model: str | os.PathLike[str] | None = None
    num_draft_tokens: int | None = None

    def __post_init__(self) -> None:
        check_type("mode", self.mode, SpeculativeDecodingMode)
        check_number("lenience", self.lenience, 0, 1)
        check_type("draft_model", self.draft_model, str, os.PathLike)
        check_integer("num_draft_tokens", self.num_draft_tokens, 1)
        if self.lenience:
            raise UnsupportedError("Speculation here is always lossless, so leave lenience unset or 0.")


def with_speculation_flag(
    config: SpeculativeDecodingConfig | None, enable: bool | None
) -> SpeculativeDecodingConfig | None:
    """Folds in the deprecated keyword `enable_speculative_decoding`. Call it straight from the public method."""
    if (enable := as_flag("enable_speculative_decoding", enable)) is None:
        return config
    warnings.warn("enable_speculative_decoding is deprecated; use speculative_decoding_config.", DeprecationWarning, 3)
    config = config or SpeculativeDecodingConfig()
    return config if config.mode is not None else replace(config, mode=SpeculativeDecodingMode(enable))


@dataclass(slots=True)
class SessionConfig:
    sampler_config: SamplerConfig | None = None
    max_output_tokens: int | None = None
    apply_prompt_template: bool = True
    lora_config: LoraConfig | None = None
    speculative_decoding_config: SpeculativeDecodingConfig | None = None
    num_output_candidates: int | None = None
    stop_token_ids: Sequence[Sequence[int]] | None = None  # in place of the model's; empty never stops

    def __post_init__(self) -> None:
        check_type("sampler_config", self.sampler_config, SamplerConfig)
        check_integer("max_output_tokens", self.max_output_tokens, 1)
        check_type("lora_config", self.lora_config, LoraConfig)
        check_type("speculative_decoding_config", self.speculative_decoding_config, SpeculativeDecodingConfig)
        check_integer("num_output_candidates", self.num_output_candidates, 1)
        if isinstance(self.stop_token_ids, Iterator):
            self.stop_token_ids = list(self.stop_token_ids)
        check_type("stop_token_ids", self.stop_token_ids, Collection)
        for ids in self.stop_token_ids or ():
            if not (isinstance(ids, list | tuple) and ids):
                raise InvalidArgumentError(f"stop_token_ids must be lists of ids, not {self.stop_token_ids!r}.")
            check_integers("stop_token_ids", ids)
