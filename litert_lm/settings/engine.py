"""Settings of an engine. docs/settings.md gives each field's effect. A field left None is automatic."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

from litert_lm.errors import InvalidArgumentError, UnsupportedError
from litert_lm.settings.backend import CPU, GPU, Backend
from litert_lm.settings.checks import check_integer, check_integers, check_type
from litert_lm.settings.decoding import SpeculativeDecodingConfig
from litert_lm.settings.enums import ActivationDataType


@dataclass(slots=True)
class ModelAssets:
    """A .litertlm file, a GGUF file, a Hugging Face folder or a hub id."""

    path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise InvalidArgumentError(f"A model must be a path or a hub id, not {self.path!r}.")


@dataclass(slots=True)
class GpuConfig:
    max_top_k: int | None = None
    external_tensor_mode: bool = False

    def __post_init__(self) -> None:
        check_integer("max_top_k", self.max_top_k, 1)


@dataclass(slots=True)
class GpuArtisanConfig:
    num_output_candidates: int = 1
    wait_for_weight_uploads: bool = False
    num_decode_steps_per_sync: int | None = None
    sequence_batch_size: int = 0
    supported_lora_ranks: Sequence[int] = ()
    max_top_k: int | None = None
    enable_decode_logits: bool = False
    enable_external_embeddings: bool = False
    use_submodel: bool = False

    def __post_init__(self) -> None:
        check_integer("num_output_candidates", self.num_output_candidates, 1)
        check_integer("num_decode_steps_per_sync", self.num_decode_steps_per_sync, 1)
        check_integer("sequence_batch_size", self.sequence_batch_size)
        check_integer("max_top_k", self.max_top_k, 1)
        check_integers("supported_lora_ranks", self.supported_lora_ranks, 1)
        if self.use_submodel:
            raise UnsupportedError("No supported model file has a submodel, so leave use_submodel False.")


@dataclass(slots=True)
class CpuConfig:
    kv_increment_size: int = 16
    prefill_chunk_size: int = -1
    number_of_threads: int | None = None

    def __post_init__(self) -> None:
        check_integer("kv_increment_size", self.kv_increment_size, 1)
        _check_count_or_automatic("prefill_chunk_size", self.prefill_chunk_size)
        check_integer("number_of_threads", self.number_of_threads, 1)


@dataclass(slots=True)
class AdvancedSettings:
    prefill_batch_sizes: Collection[int] = frozenset()
    num_output_candidates: int = 1
    configure_magic_numbers: bool = True
    verify_magic_numbers: bool = False
    clear_kv_cache_before_prefill: bool = True
    num_logits_to_print_after_decode: int = 0
    gpu_madvise_original_shared_tensors: bool = True
    is_benchmark: bool = False
    preferred_device_substr: str = ""
    num_threads_to_upload: int = -1
    num_threads_to_compile: int = -1
    convert_weights_on_gpu: bool = True
    wait_for_weights_conversion_complete_in_benchmark: bool = True
    optimize_shader_compilation: bool = True
    cache_compiled_shaders_only: bool = False
    share_constant_tensors: bool = True
    sampler_handles_input: bool = True
    allow_src_quantized_fc_conv_ops: bool | None = None
    hint_waiting_for_completion: bool | None = None
    gpu_context_low_priority: bool | None = None
    enable_speculative_decoding: bool = False
    disable_delegate_clustering: bool = False

    def __post_init__(self) -> None:
        check_integers("prefill_batch_sizes", self.prefill_batch_sizes, 1)
        check_integer("num_output_candidates", self.num_output_candidates, 1)
        check_integer("num_logits_to_print_after_decode", self.num_logits_to_print_after_decode)
        check_type("preferred_device_substr", self.preferred_device_substr, str)
        _check_count_or_automatic("num_threads_to_upload", self.num_threads_to_upload)
        _check_count_or_automatic("num_threads_to_compile", self.num_threads_to_compile)


@dataclass(slots=True)
class RuntimeConfig:
    output_heads: int | None = None
    tokens_per_decode: int | None = None

    def __post_init__(self) -> None:
        check_integer("output_heads", self.output_heads, 1)
        check_integer("tokens_per_decode", self.tokens_per_decode, 1)


@dataclass(slots=True)
class LoraRankConfig:
    lora_rank: int | None = None
    audio_lora_rank: int | None = None

    def __post_init__(self) -> None:
        check_integer("lora_rank", self.lora_rank)
        if self.audio_lora_rank:
            raise UnsupportedError("An audio encoder takes no LoRA adapter, so leave audio_lora_rank unset.")


@dataclass(slots=True)
class LlmExecutorSettings:
    model_assets: ModelAssets
    backend: Backend | None = None
    sampler_backend: Backend | None = None
    max_num_tokens: int | None = None
    max_num_images: int | None = None
    lora_rank: int = 0
    activation_data_type: ActivationDataType | None = None
    cache_dir: str | os.PathLike[str] | None = None
    quantization: str | None = None
    use_ringbuffers_local_attention: bool = True
    max_cache_slots: int | None = None
    backend_config: GpuConfig | GpuArtisanConfig | CpuConfig | None = None
    advanced_settings: AdvancedSettings = field(default_factory=AdvancedSettings)
    runtime_config: RuntimeConfig = field(default_factory=RuntimeConfig)
    speculative_decoding_config: SpeculativeDecodingConfig | None = None

    @classmethod
    def create_default(
        cls, model_assets: ModelAssets, backend: Backend | None = None, sampler_backend: Backend | None = None
    ) -> Self:
        return cls(model_assets, backend, sampler_backend)

    def __post_init__(self) -> None:
        check_type("model_assets", self.model_assets, ModelAssets)
        check_type("backend", self.backend, CPU, GPU)
        check_type("sampler_backend", self.sampler_backend, CPU, GPU)
        check_integer("max_num_tokens", self.max_num_tokens, 1)
        check_integer("max_num_images", self.max_num_images)
        check_integer("lora_rank", self.lora_rank)
        check_type("activation_data_type", self.activation_data_type, ActivationDataType)
        check_type("cache_dir", self.cache_dir, str, os.PathLike)
        check_integer("max_cache_slots", self.max_cache_slots, 1)
        check_type("backend_config", self.backend_config, GpuConfig, GpuArtisanConfig, CpuConfig)
        check_type("advanced_settings", self.advanced_settings, AdvancedSettings)
        check_type("runtime_config", self.runtime_config, RuntimeConfig)
        check_type("speculative_decoding_config", self.speculative_decoding_config, SpeculativeDecodingConfig)
        self.advanced_settings = self.advanced_settings or AdvancedSettings()
        self.runtime_config = self.runtime_config or RuntimeConfig()
        if self.quantization not in (None, "int8", "int4"):
            raise InvalidArgumentError(f'quantization must be "int8", "int4" or None, not {self.quantization!r}.')
        if self.activation_data_type is ActivationDataType.INT16:
            raise UnsupportedError("WebGPU has no 16-bit integers; use FLOAT32, FLOAT16 or INT8 activations.")


@dataclass(slots=True)
class VisionExecutorSettings:
    encoder_backend: Backend | None = None  # None is the decoder's
    adapter_backend: Backend | None = None  # None is the encoder's
    max_tokens_per_image: int | None = None

    def __post_init__(self) -> None:
        check_type("encoder_backend", self.encoder_backend, CPU, GPU)
        check_type("adapter_backend", self.adapter_backend, CPU, GPU)
        check_integer("max_tokens_per_image", self.max_tokens_per_image, 1)


@dataclass(slots=True)
class AudioExecutorSettings:
    backend: Backend | None = None  # None is the decoder's

    def __post_init__(self) -> None:
        check_type("backend", self.backend, CPU, GPU)


@dataclass(slots=True)
class BenchmarkParams:
    """A count above 0 pads or cuts each prefill to that length, or decodes that many tokens whatever they are."""

    num_prefill_tokens: int = 0
    num_decode_tokens: int = 0

    def __post_init__(self) -> None:
        check_integer("num_prefill_tokens", self.num_prefill_tokens)
        check_integer("num_decode_tokens", self.num_decode_tokens)


@dataclass(slots=True)
class EngineSettings:
    main_executor_settings: LlmExecutorSettings
    benchmark_params: BenchmarkParams | None = None
    parallel_file_section_loading: bool = True
    vision_executor_settings: VisionExecutorSettings | None = None
    audio_executor_settings: AudioExecutorSettings | None = None

    @classmethod
    def create_default(
        cls, model_assets: ModelAssets, backend: Backend | None = None, sampler_backend: Backend | None = None
    ) -> Self:
        return cls(LlmExecutorSettings(model_assets, backend, sampler_backend))

    def __post_init__(self) -> None:
        check_type("main_executor_settings", self.main_executor_settings, LlmExecutorSettings)
        check_type("benchmark_params", self.benchmark_params, BenchmarkParams)
        check_type("vision_executor_settings", self.vision_executor_settings, VisionExecutorSettings)
        check_type("audio_executor_settings", self.audio_executor_settings, AudioExecutorSettings)


def _check_count_or_automatic(name: str, value: int) -> None:
    if value != -1:
        check_integer(f"{name}, unless it is -1 for automatic,", value, 1)
