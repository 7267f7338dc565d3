"""Resolves `EngineSettings` into plain options for the loader, the executor and the runtime."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from litert_lm.backends.executor import ExecutorOptions
from litert_lm.errors import InvalidArgumentError
from litert_lm.graph import Graph
from litert_lm.loading.model import GraphOptions
from litert_lm.settings import (
    ActivationDataType,
    Backend,
    CpuConfig,
    EngineSettings,
    GpuArtisanConfig,
    GpuConfig,
    LlmExecutorSettings,
)

_logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_DEFAULT_MAX_TOKENS = 4096
_DEFAULT_MAX_SLOTS = 32
_DEFAULT_CACHE_BYTES = 4 << 30


@dataclass(frozen=True)
class RuntimeOptions:
    max_slots: int = _DEFAULT_MAX_SLOTS
    run_ahead: int | None = None  # None is the executor's choice
    feed_picks: bool = True
    sample_on_host: bool = False
    keep_logits: bool = False
    logits_to_print: int = 0
    clear_slots: bool = False
    is_benchmark: bool = False
    candidates: int = 1
    max_top_k: int | None = None
    takes_embeddings: bool = False
    lora_ranks: tuple[int, ...] = ()  # empty allows any


def named_backend(main: LlmExecutorSettings) -> str | None:
    """The name of the back end that the settings need, if they need one."""
    config = main.backend_config
    return _agreed(
        backend=main.backend.get_name() if main.backend else None,
        backend_config=("cpu" if isinstance(config, CpuConfig) else "gpu") if config else None,
        sampler_backend="gpu" if isinstance(main.sampler_backend, Backend.GPU) else None,
        preferred_device_substr="gpu" if main.advanced_settings.preferred_device_substr else None,
    )


def capacity(main: LlmExecutorSettings, max_context: int | None) -> int:
    if main.max_num_tokens and max_context and main.max_num_tokens > max_context:
        # Not an error, because programs written for Google's package ask for 4,096 whatever the model.
        _logger.warning("max_num_tokens is lowered from %d to the model's limit, %d.", main.max_num_tokens, max_context)
        return max_context
    return main.max_num_tokens or min(max_context or _DEFAULT_MAX_TOKENS, _DEFAULT_MAX_TOKENS)


def graph_options(main: LlmExecutorSettings) -> GraphOptions:
    advanced = main.advanced_settings
    return GraphOptions(
        quantization=main.quantization,
        max_num_tokens=main.max_num_tokens,
        configure_magic_numbers=advanced.configure_magic_numbers,
        verify_magic_numbers=advanced.verify_magic_numbers,
    )


def executor_options(settings: EngineSettings) -> ExecutorOptions:
    """`max_num_tokens` must be set."""
    main = settings.main_executor_settings
    advanced, artisan = main.advanced_settings, _artisan(main)
    cpu = main.backend_config if isinstance(main.backend_config, CpuConfig) else CpuConfig()
    chunk = _agreed(
        prefill_batch_sizes=max(advanced.prefill_batch_sizes, default=None),
        sequence_batch_size=artisan.sequence_batch_size or None,
        prefill_chunk_size=_unless_automatic(cpu.prefill_chunk_size),
    )
    int8 = {ActivationDataType.FLOAT32: False, ActivationDataType.INT8: True, None: None}
    assert main.max_num_tokens
    return ExecutorOptions(
        capacity=main.max_num_tokens,
        prefill_rows=tuple(sorted({*advanced.prefill_batch_sizes, chunk})) if chunk else (),
        exact=main.activation_data_type is ActivationDataType.FLOAT32,
        ring_caches=main.use_ringbuffers_local_attention,
        release_file_pages=advanced.gpu_madvise_original_shared_tensors,
        threads=_agreed(
            thread_count=getattr(main.backend, "thread_count", None), number_of_threads=cpu.number_of_threads
        ),
        cache_increment=cpu.kv_increment_size,
        adapter_name=advanced.preferred_device_substr,
        fuse=not advanced.disable_delegate_clustering,
        int8_activations=_agreed(
            activation_data_type=int8.get(main.activation_data_type),
            allow_src_quantized_fc_conv_ops=advanced.allow_src_quantized_fc_conv_ops,
        ),
        tuned=advanced.optimize_shader_compilation,
        share_weights=advanced.share_constant_tensors,
        wait_for_uploads=artisan.wait_for_weight_uploads
        or (_is_benchmark(settings) and advanced.wait_for_weights_conversion_complete_in_benchmark),
        upload_threads=_unless_automatic(advanced.num_threads_to_upload),
        compile_threads=_unless_automatic(advanced.num_threads_to_compile),
        wait_after_submit=bool(advanced.hint_waiting_for_completion),
        short_submissions=bool(advanced.gpu_context_low_priority),
        cache_dir=_cache_dir(main),
        cache_tuning=not advanced.cache_compiled_shaders_only,
    )


def runtime_options(settings: EngineSettings) -> RuntimeOptions:
    main = settings.main_executor_settings
    advanced, artisan = main.advanced_settings, _artisan(main)
    if main.lora_rank and main.lora_rank not in (artisan.supported_lora_ranks or [main.lora_rank]):
        raise InvalidArgumentError(f"lora_rank is {main.lora_rank}, which supported_lora_ranks does not list.")
    candidates = _agreed(
        num_output_candidates=advanced.num_output_candidates if advanced.num_output_candidates > 1 else None,
        backend_config=artisan.num_output_candidates if artisan.num_output_candidates > 1 else None,
        output_heads=main.runtime_config.output_heads,
    )
    return RuntimeOptions(
        max_slots=main.max_cache_slots or _DEFAULT_MAX_SLOTS,
        run_ahead=_agreed(
            gpu_decode_steps_per_sync=getattr(main.backend, "gpu_decode_steps_per_sync", None),
            num_decode_steps_per_sync=artisan.num_decode_steps_per_sync,
            tokens_per_decode=main.runtime_config.tokens_per_decode,
        ),
        feed_picks=advanced.sampler_handles_input,
        sample_on_host=isinstance(main.sampler_backend, Backend.CPU),
        keep_logits=artisan.enable_decode_logits,
        logits_to_print=advanced.num_logits_to_print_after_decode,
        clear_slots=advanced.clear_kv_cache_before_prefill,
        is_benchmark=_is_benchmark(settings),
        candidates=candidates or 1,
        max_top_k=(main.backend_config if isinstance(main.backend_config, GpuConfig) else artisan).max_top_k,
        takes_embeddings=artisan.enable_external_embeddings,
        lora_ranks=(main.lora_rank,) if main.lora_rank else tuple(artisan.supported_lora_ranks),
    )


def default_max_slots(graph: Graph, options: ExecutorOptions) -> int:
    """Bounded in bytes too: where the GPU shares the host's memory, a huge allocation succeeds and then swaps."""
    elements = sum(2 * cache.heads * cache.head_size * options.capacity for cache in graph.caches)
    return max(2, min(_DEFAULT_MAX_SLOTS, _DEFAULT_CACHE_BYTES // max(1, elements * (4 if options.exact else 2))))


def _artisan(main: LlmExecutorSettings) -> GpuArtisanConfig:
    return main.backend_config if isinstance(main.backend_config, GpuArtisanConfig) else GpuArtisanConfig()


def _is_benchmark(settings: EngineSettings) -> bool:
    return settings.benchmark_params is not None or settings.main_executor_settings.advanced_settings.is_benchmark


def _unless_automatic(count: int) -> int | None:
    return None if count == -1 else count


def _cache_dir(main: LlmExecutorSettings) -> Path | None:
    if main.cache_dir in (":nocache", ":memory"):
        return None
    if folder := main.cache_dir or os.environ.get("LITERT_LM_CACHE_DIR"):
        return Path(folder).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("litert-lm-webgpu")


def _agreed(**settings: _T | None) -> _T | None:
    """The one value of settings that mean the same thing."""
    given = {name: value for name, value in settings.items() if value is not None}
    if len(set(given.values())) > 1:
        listed = ", ".join(f"{name} asks for {value}" for name, value in given.items())
        raise InvalidArgumentError(f"The settings disagree: {listed}. Leave all but one unset.")
    return next(iter(given.values()), None)
