"""A loaded model."""

import copy
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from litert_lm.backends.executor import DeviceInfo
from litert_lm.completion import Completion, Config, complete, complete_in_pieces
from litert_lm.errors import InvalidArgumentError, UnsupportedError
from litert_lm.runtime import Runtime
from litert_lm.runtime.attachments import AudioExecutorProperties, VisionExecutorProperties
from litert_lm.runtime.chunks import Chunks
from litert_lm.session import ReplyOptions, Session
from litert_lm.settings import (
    ActivationDataType,
    AdvancedSettings,
    AudioExecutorSettings,
    Backend,
    BenchmarkParams,
    EngineSettings,
    LlmExecutorSettings,
    LoraConfig,
    LoraRankConfig,
    ModelAssets,
    SamplerConfig,
    SessionConfig,
    SpeculativeDecodingConfig,
    VisionExecutorSettings,
)
from litert_lm.settings.checks import as_flag, check_type
from litert_lm.settings.decoding import with_speculation_flag
from litert_lm.text.stops import spec_ids
from litert_lm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from litert_lm.conversation import Conversation


class Engine:
    """Loads a model from `EngineSettings`, or from a path or hub id and keywords. Any thread may use it."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | EngineSettings,
        backend: Backend | type[Backend] | None = None,
        max_num_tokens: int | None = None,
        max_num_images: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        vision_backend: Backend | type[Backend] | None = None,
        audio_backend: Backend | type[Backend] | None = None,
        lora_rank_config: LoraRankConfig | None = None,
        activation_data_type: ActivationDataType | None = None,
        enable_benchmark: bool = False,
        use_ringbuffers_local_attention: bool | None = None,
        enable_ynnpack: bool | None = None,
        max_vision_tokens_per_image: int | None = None,
        selected_signatures: Sequence[str] | None = None,
        enable_debugger: bool | None = None,
        *,
        enable_speculative_decoding: bool | None = None,
        speculative_decoding_config: SpeculativeDecodingConfig | None = None,
        quantization: str | None = None,
        max_cache_slots: int | None = None,
        input_prompt_as_hint: str = "",
    ) -> None:
        _refuse("YNNPACK is part of Google's CPU runtime", enable_ynnpack=enable_ynnpack)
        _refuse("This library has no debugger", enable_debugger=enable_debugger)
        check_type("lora_rank_config", lora_rank_config, LoraRankConfig)
        check_type("input_prompt_as_hint", input_prompt_as_hint, str)
        rings = as_flag("use_ringbuffers_local_attention", use_ringbuffers_local_attention)
        assets = ModelAssets("" if isinstance(model_path, EngineSettings) else model_path)
        main = LlmExecutorSettings(
            assets,
            _instance(backend),
            max_num_tokens=None if max_num_tokens in (0, -1) else max_num_tokens,  # Google's spellings of unset
            max_num_images=max_num_images,
            lora_rank=(lora_rank_config and lora_rank_config.lora_rank) or 0,
            activation_data_type=activation_data_type,
            cache_dir=cache_dir,
            quantization=quantization,
            use_ringbuffers_local_attention=rings is not False,
            max_cache_slots=max_cache_slots,
            advanced_settings=AdvancedSettings(prefill_batch_sizes=_prefill_sizes(selected_signatures)),
            speculative_decoding_config=with_speculation_flag(speculative_decoding_config, enable_speculative_decoding),
        )
        settings = EngineSettings(main, BenchmarkParams() if as_flag("enable_benchmark", enable_benchmark) else None)
        if vision_backend is not None or max_vision_tokens_per_image is not None:
            vision = VisionExecutorSettings(_instance(vision_backend), max_tokens_per_image=max_vision_tokens_per_image)
            settings.vision_executor_settings = vision
        if audio_backend is not None:
            settings.audio_executor_settings = AudioExecutorSettings(_instance(audio_backend))
        if isinstance(model_path, EngineSettings):
            if settings != EngineSettings.create_default(assets):
                raise InvalidArgumentError("Give an Engine either EngineSettings or keywords, not both.")
            settings = model_path
        self._runtime = Runtime(settings, input_prompt_as_hint)

        # The attributes of Google's Engine, with the values that were chosen for those left unset.
        main = self._runtime.settings.main_executor_settings
        self.model_path = main.model_assets.path
        self.backend = main.backend
        self.max_num_tokens = self._runtime.capacity
        self.max_num_images = main.max_num_images
        self.cache_dir = main.cache_dir
        self.activation_data_type = main.activation_data_type
        self.use_ringbuffers_local_attention = main.use_ringbuffers_local_attention
        self.speculative_decoding_config = main.speculative_decoding_config
        self.enable_speculative_decoding = enable_speculative_decoding
        self.lora_rank_config = lora_rank_config
        self.selected_signatures = selected_signatures
        self.enable_ynnpack, self.enable_debugger = enable_ynnpack, enable_debugger
        vision = settings.vision_executor_settings or VisionExecutorSettings()
        self.vision_backend, self.max_vision_tokens_per_image = vision.encoder_backend, vision.max_tokens_per_image
        self.audio_backend = (settings.audio_executor_settings or AudioExecutorSettings()).backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise InvalidArgumentError("An Engine cannot be pickled. Send engine.settings, and create one in each process.")

    @property
    def settings(self) -> EngineSettings:
        """A copy, completed from the model and the device."""
        return copy.deepcopy(self._runtime.settings)

    @property
    def device_info(self) -> DeviceInfo:
        return self._runtime.device_info

    @property
    def unlifted_ops(self) -> dict[str, int]:
        """How many of each op run as generic kernels, which are slow. Empty for a plain decoder."""
        from litert_lm.loading.tflite.lifting import unlifted_ops

        return dict(unlifted_ops(self._runtime.graph))

    @property
    def vision_executor_properties(self) -> VisionExecutorProperties | None:
        """None if the model takes no images."""
        return self._runtime.attachments.vision_properties()

    @property
    def audio_executor_properties(self) -> AudioExecutorProperties | None:
        """None if the model takes no audio."""
        return self._runtime.attachments.audio_properties()

    @property
    def tokenizer(self) -> Tokenizer:
        return self._runtime.tokenizer

    @property
    def bos_token_id(self) -> int | None:
        return next(iter(self._runtime.start_ids), None)

    @property
    def eos_token_ids(self) -> list[list[int]]:
        sequences = (tuple(spec_ids(spec, self.tokenizer)) for spec in self._runtime.model.text.stop_tokens)
        return list(map(list, dict.fromkeys(sequences)))

    def tokenize(self, text: str) -> list[int]:
        """Adds no start token."""
        self._runtime.check_open()
        if not isinstance(text, str):
            raise InvalidArgumentError(f"Only text can be tokenised, not {text!r:.80}.")
        return self.tokenizer.encode(text)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Keeps special tokens."""
        self._runtime.check_open()
        return self.tokenizer.decode(token_ids)

    def create_session(
        self,
        config: SessionConfig | None = None,
        *,
        apply_prompt_template: bool = True,
        sampler_config: SamplerConfig | None = None,
        max_output_tokens: int | None = None,
        lora_config: LoraConfig | None = None,
        enable_speculative_decoding: bool | None = None,
        speculative_decoding_config: SpeculativeDecodingConfig | None = None,
        num_output_candidates: int | None = None,
        stop_token_ids: Sequence[Sequence[int]] | None = None,
    ) -> Session:
        check_type("config", config, SessionConfig)
        from_keywords = SessionConfig(
            sampler_config,
            max_output_tokens,
            apply_prompt_template,
            lora_config,
            with_speculation_flag(speculative_decoding_config, enable_speculative_decoding),
            num_output_candidates,
            stop_token_ids,
        )
        if config and from_keywords != SessionConfig():
            raise InvalidArgumentError("Give create_session either a SessionConfig or keywords, not both.")
        return Session(self._runtime.open(config or from_keywords))

    def create_conversation(
        self,
        *,
        enable_speculative_decoding: bool | None = None,
        speculative_decoding_config: SpeculativeDecodingConfig | None = None,
        **keywords: Any,
    ) -> "Conversation":
        """Takes the keywords of `Conversation`."""
        from litert_lm.conversation import Conversation

        speculation = with_speculation_flag(speculative_decoding_config, enable_speculative_decoding)
        return Conversation(self._runtime, speculative_decoding_config=speculation, **keywords)

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: str, config: Config = None, **options: Unpack[ReplyOptions]
    ) -> Completion: ...

    @overload
    def generate(
        self, prompt: Sequence[str], config: Config = None, **options: Unpack[ReplyOptions]
    ) -> list[Completion]: ...

    def generate(
        self, prompt: str | Sequence[str], config: Config = None, **options: Unpack[ReplyOptions]
    ) -> Completion | list[Completion]:
        """Answers a user's message, or each of several as a batch, through the model's chat template."""
        # A message is a mapping, whose keys are no prompts.
        if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | Mapping):
            return complete(self._runtime, prompt, config, options)
        return complete(self._runtime, [prompt], config, options)[0]

    def generate_async(self, prompt: str, config: Config = None, **options: Unpack[ReplyOptions]) -> Chunks[str]:
        """The same answer, in pieces as they are read. Dropping the iterator ends it."""
        return complete_in_pieces(self._runtime, prompt, config, options)

    def wait_until_done(self, timeout: float | None = None) -> None:
        """Waits for every call in progress and for the device. Raises TimeoutError after `timeout` seconds."""
        self._runtime.wait_until_done(timeout)

    def close(self) -> None:
        """Frees the model. Its sessions and their streams then raise ClosedError."""
        self._runtime.close()


def _instance(backend: Backend | type[Backend] | None) -> Backend | None:
    if not isinstance(backend, type):
        return backend
    warnings.warn(f"Pass an instance, Backend.{backend.__name__}(), not the class.", DeprecationWarning, 3)
    return backend()


def _refuse(reason: str, **keyword: object) -> None:
    for name, value in keyword.items():
        if value:
            raise UnsupportedError(f"{reason}, so leave {name} unset.")


def _prefill_sizes(signatures: Sequence[str] | None) -> frozenset[int]:
    """One graph serves every signature, so a selection only says which row counts to compile for."""
    if signatures is None:
        return frozenset()
    if isinstance(signatures, str):
        raise TypeError("selected_signatures must be a sequence of names, not one str.")
    matches = [re.fullmatch(r"prefill(?:_(\d+))?", name) for name in set(signatures) - {"decode", "verify"}]
    if "decode" not in signatures or not matches or not all(matches):
        raise InvalidArgumentError(f'selected_signatures must be like ["prefill_128", "decode"], not {signatures!r}.')
    return frozenset(int(match[1]) for match in matches if match and match[1])
