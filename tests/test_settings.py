"""Each setting is seen to act: in the runtime, or in the options that reach the loader and the back end."""

import dataclasses
import logging
import pickle

import numpy as np
import pytest

import litert_lm as lm
from litert_lm import ActivationDataType, Backend, CpuConfig, GpuArtisanConfig, GpuConfig, RuntimeConfig, loading
from litert_lm.backends.executor import PICKED
from tests.support.engines import cold_run, decode, prefilled, random_ids, settings_of
from tests.support.executors import executor_of

PROMPT = random_ids(11)


def test_settings_print_compare_and_pickle():
    settings = settings_of("model", lm.BenchmarkParams(1, 2), backend=Backend.GPU(), backend_config=GpuConfig(40))
    assert pickle.loads(pickle.dumps(settings)) == settings != settings_of("model")
    assert "max_top_k=40" in str(settings)
    with pytest.raises(AttributeError):
        settings.main_executor_settings.max_tokens = 3


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (lm.SamplerConfig, "top_k", 0),
        (lm.SamplerConfig, "top_k", 1.5),
        (lm.SamplerConfig, "top_p", 1.1),
        (lm.SamplerConfig, "temperature", float("nan")),
        (lm.SamplerConfig, "min_p", "high"),
        (lm.RepetitionPenaltyConfig, "repetition_penalty", 0.9),
        (lm.NoRepeatNgramConfig, "window_size", -1),
        (lm.SuppressTokensConfig, "suppress_tokens", [-1]),
        (lm.SessionConfig, "max_output_tokens", 0),
        (lm.SessionConfig, "stop_token_ids", [1]),
        (lm.SpeculativeDecodingConfig, "mode", "on"),
        (lm.SpeculativeDecodingConfig, "lenience", 0.5),
        (lm.LoraConfig, "audio_lora_path", "adapter"),
        (lm.AdvancedSettings, "num_threads_to_upload", 0),
        (GpuArtisanConfig, "use_submodel", True),
        (CpuConfig, "prefill_chunk_size", -2),
    ],
)
def test_a_bad_value_is_named(kind, name, value):
    with pytest.raises(lm.LiteRtLmError, match=name):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_num_tokens": 0}, "max_num_tokens"),
        ({"num_output_candidates": 0}, "num_output_candidates"),
        ({"quantization": "int3"}, "int8"),
        ({"activation_data_type": ActivationDataType.INT16}, "16-bit"),
        ({"backend": Backend.CPU(), "backend_config": GpuConfig()}, "disagree"),
        ({"backend": Backend.CPU(), "sampler_backend": Backend.GPU()}, "disagree"),
        ({"backend": Backend.CPU(), "preferred_device_substr": "nvidia"}, "disagree"),
        ({"activation_data_type": ActivationDataType.FLOAT32, "allow_src_quantized_fc_conv_ops": True}, "disagree"),
        ({"num_output_candidates": 2, "runtime_config": RuntimeConfig(output_heads=3)}, "disagree"),
        ({"lora_rank": 4, "backend_config": GpuArtisanConfig(supported_lora_ranks=[8])}, "lora_rank"),
    ],
)
def test_assigned_fields_are_checked_when_the_engine_is_made(strict_engine, fields, message):
    with pytest.raises(lm.LiteRtLmError, match=message):
        strict_engine(**fields)


def test_there_is_no_npu():
    with pytest.raises(lm.UnsupportedError, match="NPU"):
        Backend.NPU()


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({"max_num_tokens": 100}, {"capacity": 100}),
        ({"activation_data_type": ActivationDataType.FLOAT32}, {"exact": True, "int8_activations": False}),
        ({"activation_data_type": ActivationDataType.INT8}, {"int8_activations": True}),
        ({"allow_src_quantized_fc_conv_ops": False}, {"int8_activations": False}),
        ({"cache_dir": ":nocache"}, {"cache_dir": None}),
        ({"use_ringbuffers_local_attention": False}, {"ring_caches": False}),
        ({"backend": Backend.CPU(thread_count=1)}, {"threads": 1}),
        ({"backend_config": CpuConfig(5, 7, 1)}, {"cache_increment": 5, "prefill_rows": (7,), "threads": 1}),
        ({"backend_config": GpuArtisanConfig(wait_for_weight_uploads=True)}, {"wait_for_uploads": True}),
        ({"backend_config": GpuArtisanConfig(sequence_batch_size=7)}, {"prefill_rows": (7,)}),
        ({"prefill_batch_sizes": {32, 8}}, {"prefill_rows": (8, 32)}),
        ({"gpu_madvise_original_shared_tensors": False}, {"release_file_pages": False}),
        ({"is_benchmark": True}, {"wait_for_uploads": True}),
        ({"is_benchmark": True, "wait_for_weights_conversion_complete_in_benchmark": False}, {}),
        ({"preferred_device_substr": "Test"}, {"adapter_name": "Test"}),
        ({"num_threads_to_upload": 2, "num_threads_to_compile": 3}, {"upload_threads": 2, "compile_threads": 3}),
        ({"optimize_shader_compilation": False}, {"tuned": False}),
        ({"cache_compiled_shaders_only": True}, {"cache_tuning": False}),
        ({"share_constant_tensors": False}, {"share_weights": False}),
        ({"hint_waiting_for_completion": True}, {"wait_after_submit": True}),
        ({"gpu_context_low_priority": True}, {"short_submissions": True}),
        ({"disable_delegate_clustering": True}, {"fuse": False}),
        ({"convert_weights_on_gpu": False, "backend_config": GpuConfig(external_tensor_mode=True)}, {}),
    ],
    ids=str,
)
def test_a_field_changes_its_executor_options_and_no_others(strict_engine, fields, changes):
    engine = strict_engine(**fields)
    assert executor_of(engine).options == dataclasses.replace(executor_of(strict_engine()).options, **changes)
    assert decode(prefilled(engine, PROMPT), 3) == cold_run(engine, PROMPT, 3)


def test_cache_dir(strict_engine, isolated_cache, tmp_path):
    assert executor_of(strict_engine()).options.cache_dir == isolated_cache
    assert executor_of(strict_engine(cache_dir=str(tmp_path))).options.cache_dir == tmp_path


def test_magic_number_settings_reach_the_loader(strict_engine, checkpoints, monkeypatch):
    model, seen = loading.open_model(checkpoints["llama"]), []
    watched = dataclasses.replace(model, load_graph=lambda options: seen.append(options) or model.load_graph(options))
    monkeypatch.setattr(loading, "open_model", lambda path: watched)
    strict_engine(configure_magic_numbers=False, verify_magic_numbers=True)
    assert seen == [loading.GraphOptions(max_num_tokens=256, configure_magic_numbers=False, verify_magic_numbers=True)]


@pytest.mark.parametrize(
    ("fields", "depth"),
    [
        ({"backend": Backend.GPU(gpu_decode_steps_per_sync=3)}, 3),
        ({"backend_config": GpuArtisanConfig(num_decode_steps_per_sync=4)}, 4),
        ({"runtime_config": RuntimeConfig(tokens_per_decode=2)}, 2),
        ({"sampler_handles_input": False}, 1),
    ],
)
def test_run_ahead_depth(strict_engine, fields, depth):
    engine = strict_engine(**fields)
    assert decode(prefilled(engine, PROMPT), 12) == cold_run(engine, PROMPT, 12)
    assert executor_of(engine).most_unread == depth
    assert any(PICKED in span.tokens for (span,) in executor_of(engine).details("decode")) == (depth > 1)


def test_sampling_on_the_host_gives_the_same_tokens(strict_engine):
    sampler = lm.SamplerConfig(top_k=30, seed=1)
    on_device, on_host = strict_engine(), strict_engine(sampler_backend=Backend.CPU())
    replies = [decode(prefilled(engine, PROMPT, sampler_config=sampler), 9) for engine in (on_device, on_host)]
    assert replies[0] == replies[1]
    assert executor_of(on_host).details("pick") == executor_of(on_device).details("read_logits") == []


@pytest.mark.parametrize("kind", [GpuConfig, GpuArtisanConfig])
def test_max_top_k(strict_engine, kind):
    engine = strict_engine(backend_config=kind(max_top_k=5))
    with pytest.raises(lm.InvalidArgumentError, match="max_top_k is 5"):
        engine.create_session(sampler_config=lm.SamplerConfig(top_k=6))
    decode(prefilled(engine, PROMPT, sampler_config=lm.SamplerConfig(temperature=1)), 1)
    assert executor_of(engine).details("pick")[0][0].top_k == 5


@pytest.mark.parametrize(
    "fields",
    [
        {"num_output_candidates": 3},
        {"backend_config": GpuArtisanConfig(num_output_candidates=3)},
        {"runtime_config": RuntimeConfig(output_heads=3)},
    ],
)
def test_output_candidates(strict_engine, fields):
    assert len(prefilled(strict_engine(**fields), PROMPT).run_decode(max_output_tokens=2).texts) == 3


@pytest.mark.parametrize("clear", [True, False])
def test_clearing_the_cache_changes_no_result(strict_engine, clear):
    engine = strict_engine(clear_kv_cache_before_prefill=clear)
    prefilled(engine, random_ids(30, seed=1)).close()
    assert decode(prefilled(engine, PROMPT), 4) == cold_run(engine, PROMPT, 4)
    assert len(executor_of(engine).details("clear_slot")) == clear


def test_logits_are_exposed_and_printed(strict_engine, caplog):
    assert prefilled(strict_engine(), PROMPT).run_decode(max_output_tokens=2).logits == []
    engine = strict_engine(
        backend_config=GpuArtisanConfig(enable_decode_logits=True), num_logits_to_print_after_decode=2
    )
    reply = prefilled(engine, PROMPT).run_decode(max_output_tokens=3)
    assert reply.logits[0].argmax(axis=1).tolist() == reply.token_ids[0]
    assert caplog.messages == [f"Logits: {row[:2]} ... {row[159:161]} ... {row[-2:]}" for row in reply.logits[0]]


def test_embeddings_stand_for_their_tokens(strict_engine):
    engine = strict_engine(backend_config=GpuArtisanConfig(enable_external_embeddings=True))
    rows = engine._runtime.graph.embeddings.op.table.to_float32()[PROMPT]
    session = engine.create_session(stop_token_ids=[], num_output_candidates=2)
    session.run_prefill([PROMPT[:3], rows[3:6], PROMPT[6:8], rows[8:]])
    assert session.run_decode(max_output_tokens=5).token_ids == [cold_run(engine, PROMPT, 5)] * 2
    assert session.token_ids[2:4] == [PROMPT[2], -1]
    with pytest.raises(lm.InvalidArgumentError, match="64 wide"):
        session.run_prefill([np.zeros((1, 3))])


def test_log_severity():
    logger = logging.getLogger("litert_lm")
    try:
        lm.set_min_log_severity(lm.LogSeverity.SILENT)
        assert not logger.isEnabledFor(logging.CRITICAL)
        lm.set_min_log_severity(lm.LogSeverity.INFO)
        assert logger.isEnabledFor(logging.INFO) and not logger.isEnabledFor(logging.DEBUG)
    finally:
        logger.setLevel(logging.NOTSET)


@pytest.mark.usefixtures("gpu_adapter")
def test_gpu_settings_change_how_it_runs_and_not_what_it_gives(checkpoints):
    def run(**fields):
        exact = {"backend": Backend.GPU(), "activation_data_type": ActivationDataType.FLOAT32, "max_num_tokens": 32}
        with lm.Engine(settings_of(checkpoints["gemma3"], **exact, **fields)) as engine:
            assert decode(prefilled(engine, PROMPT), 4) == cold_run(engine, PROMPT, 4)
            executor = executor_of(engine)
            return executor.dispatch_count(1, logits=True), executor.max_rows, executor.device_info.name

    dispatches, rows, name = run()
    changed = run(
        disable_delegate_clustering=True,
        prefill_batch_sizes={5},
        preferred_device_substr=name[:4].swapcase(),
        optimize_shader_compilation=False,
        share_constant_tensors=False,
        gpu_context_low_priority=True,
        num_threads_to_upload=1,
        num_threads_to_compile=1,
        sampler_backend=Backend.CPU(),
    )
    assert changed[0] > dispatches and changed[1:] == (5, name) and rows > 5
    with pytest.raises(lm.NoAdapterError, match=name[:4]):
        run(preferred_device_substr="no such adapter")


def test_none_is_the_default_of_every_field(checkpoints):
    def resolved(blank):
        settings = settings_of(checkpoints["llama"], lm.BenchmarkParams(), backend_config=CpuConfig())
        main = settings.main_executor_settings
        parts = settings.benchmark_params, main.backend_config, main.advanced_settings
        for part in parts if blank else ():
            for field in dataclasses.fields(part):
                setattr(part, field.name, None)
        with lm.Engine(settings) as engine:
            return engine.settings

    assert resolved(blank=True) == resolved(blank=False)


@pytest.mark.parametrize("false", [False, 0, np.False_])
def test_a_flag_may_be_any_false(checkpoints, false):
    with lm.Engine(checkpoints["llama"], Backend.CPU(), use_ringbuffers_local_attention=false) as engine:
        assert engine.use_ringbuffers_local_attention is False


@pytest.mark.parametrize(
    ("named", "slip"),
    [
        ("apply_prompt_template", lambda engine: engine.create_session(apply_prompt_template="False")),
        ("stop_token_ids", lambda engine: engine.create_session(stop_token_ids=[["a"]])),
        ("token_count", lambda engine: engine.create_session().rewind_to_step(0.0)),
        ("lora_path", lambda _: lm.LoraConfig("")),
        ("prefill_batch_sizes", lambda _: lm.AdvancedSettings(prefill_batch_sizes=128)),
        ("input_prompt_as_hint", lambda engine: lm.Engine(engine.model_path, input_prompt_as_hint=5)),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(strict_engine, named, slip):
    with pytest.raises(lm.InvalidArgumentError, match=named):
        slip(strict_engine())


def test_stop_token_ids_may_be_an_iterator(strict_engine):
    engine = strict_engine()
    (first,) = cold_run(engine, PROMPT, 1)
    assert decode(prefilled(engine, PROMPT, stop_token_ids=iter([[first]])), 9) == [first]
