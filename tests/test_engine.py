import dataclasses
import gc
import logging
import multiprocessing
import pickle
import threading
import weakref

import pytest

import litert_lm as lm
from litert_lm import loading
from litert_lm.backends import webgpu
from tests.support.engines import BACKENDS, answer_in_worker, prefilled, random_ids, settings_of
from tests.support.executors import executor_of, use_strict_executor

GOOGLES_NAMES = """
AbstractBenchmark AbstractConversation AbstractEngine AbstractSession ActivationDataType Backend Benchmark BenchmarkInfo
ConstrainedDecodingConfig Content Contents Conversation EmbeddingCapability EmbeddingEngine EmbeddingOptions
EmbeddingResponse Engine InputOverflowStrategy LiteRtLmBackendType LiteRtLmConstraintProviderType LiteRtLmModality
LiteRtLmModelType LiteRtLmNpuBrand LlmCapability LogSeverity LoraConfig LoraRankConfig Message ModelInfo ModelType
NoRepeatNgramConfig RepetitionPenaltyConfig ResponseFormat Responses Role SamplerConfig Session
SpeculativeDecodingConfig SpeculativeDecodingMode SupportedModalities SuppressTokensConfig ThinkingConfig Tool ToolCall
ToolEventHandler set_min_log_severity tool_from_function
"""


def change_model(monkeypatch, change):
    real = loading.open_model
    monkeypatch.setattr(loading, "open_model", lambda path: change(real(path)))


def test_every_name_of_googles_is_exported():
    assert set(GOOGLES_NAMES.split()) <= set(lm.__all__)
    assert all(getattr(lm, name) for name in lm.__all__) and lm.AbstractEngine is lm.Engine


def test_a_real_model_answers(smollm2):
    with lm.Engine(smollm2, lm.Backend.CPU(thread_count=1)) as engine:
        reply = engine.generate("What is the capital of France?", max_output_tokens=30)
    assert "Paris" in reply and reply.finish_reason == "stop"


def test_generate_is_a_conversation_of_one_turn(checkpoints, backend):
    with lm.Engine(checkpoints["llama"], BACKENDS[backend], 128) as engine:
        assert engine.device_info.backend == backend
        reply = engine.generate("Hello", max_output_tokens=8)
        assert reply == str(engine.create_conversation(max_output_tokens=8).send_message("Hello"))
        assert reply == "".join(engine.generate_async("Hello", max_output_tokens=8))
    assert vars(pickle.loads(pickle.dumps(reply))) == vars(reply) and len(reply.token_scores) == 8


def test_a_batch_with_one_bad_prompt_is_refused_before_any_work(strict_engine):
    engine = strict_engine()
    assert engine.generate([]) == []
    with pytest.raises(lm.ContextLengthError):
        engine.generate(["fine", "long " * 300])
    for bad in (["fine", None], None, b"bytes", {"role": "user", "content": "Hello"}):
        with pytest.raises(lm.InvalidArgumentError, match="must be text"):
            engine.generate(bad)
    with pytest.raises(lm.InvalidArgumentError, match="Only text"):
        engine.tokenize(["fine"])
    assert executor_of(engine).rows("prefill") == []


def test_tokens(strict_engine):
    engine = strict_engine()
    assert engine.bos_token_id == 2 and [1] in engine.eos_token_ids and engine.unlifted_ops == {}
    assert engine.tokenize("<eos>é")[0] == 1 and engine.detokenize(engine.tokenize("<eos>é")) == "<eos>é"


def test_keywords_build_the_same_settings(checkpoints, monkeypatch):
    use_strict_executor(monkeypatch)
    drafts = lm.SpeculativeDecodingConfig(lm.SpeculativeDecodingMode.ON)
    same = {"max_num_tokens": 64, "max_num_images": 2, "cache_dir": ":nocache", "quantization": "int8"}
    same |= {"activation_data_type": lm.ActivationDataType.FLOAT32, "use_ringbuffers_local_attention": False}
    with pytest.deprecated_call():
        engine = lm.Engine(
            checkpoints["llama"],
            lm.Backend.GPU,
            lora_rank_config=lm.LoraRankConfig(4),
            enable_benchmark=True,
            selected_signatures=["prefill_16", "decode"],
            enable_speculative_decoding=True,
            **same,
        )
    same |= {"lora_rank": 4, "prefill_batch_sizes": {16}, "speculative_decoding_config": drafts}
    assert engine.settings == lm.Engine(settings_of(checkpoints["llama"], lm.BenchmarkParams(), **same)).settings
    assert {weight.bits for weight in engine._runtime.graph.weights} == {8}
    with pytest.raises(lm.InvalidArgumentError, match="not both"):
        lm.Engine(engine.settings, max_num_tokens=3)
    with pytest.raises(lm.InvalidArgumentError, match="not both"):
        engine.create_session(lm.SessionConfig(), max_output_tokens=3)


@pytest.mark.parametrize(
    "keywords",
    [
        {"vision_backend": lm.Backend.CPU()},
        {"audio_backend": lm.Backend.CPU()},
        {"max_vision_tokens_per_image": 70},
        {"enable_ynnpack": True},
        {"enable_debugger": True},
        {"selected_signatures": ["prefill_16"]},
        {"max_num_tokens": -2},
        {"backend": "gpu"},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_that_cannot_be_honoured_is_named(checkpoints, keywords):
    with pytest.raises(lm.LiteRtLmError, match=next(iter(keywords))):
        lm.Engine(checkpoints["llama"], **{"backend": lm.Backend.CPU()} | keywords)


def test_a_software_adapter_is_used_only_when_asked_for(checkpoints, monkeypatch, caplog):
    use_strict_executor(monkeypatch, lm.DeviceInfo("llvmpipe", "gpu", "none", is_software=True))
    assert lm.Engine(checkpoints["llama"]).backend == lm.Backend.CPU() and not caplog.records
    assert lm.Engine(checkpoints["llama"], lm.Backend.GPU()).backend == lm.Backend.GPU()
    assert [(record.levelno, "llvmpipe" in record.message) for record in caplog.records] == [(logging.WARNING, True)]


def test_without_an_adapter_the_default_is_the_cpu(checkpoints, monkeypatch):
    def find_none(name):
        raise lm.NoAdapterError("There is none.")

    monkeypatch.setattr(webgpu, "find_adapter", find_none)
    assert lm.Engine(checkpoints["llama"]).device_info.backend == "cpu"
    with pytest.raises(lm.NoAdapterError):
        lm.Engine(checkpoints["llama"], lm.Backend.GPU())


def test_the_models_back_end_constraint_holds(strict_engine, monkeypatch):
    assert strict_engine().backend == lm.Backend.GPU()
    change_model(monkeypatch, lambda model: dataclasses.replace(model, backends=("cpu",)))
    assert strict_engine().backend == lm.Backend.CPU()
    with pytest.raises(lm.InvalidArgumentError, match="made for cpu"):
        strict_engine(backend=lm.Backend.GPU())


@pytest.mark.parametrize("parallel", [True, False])
def test_the_tokenizer_loads_beside_the_executor(checkpoints, monkeypatch, parallel):
    threads = []

    def watch(model):
        return dataclasses.replace(
            model, load_tokenizer=lambda: threads.append(threading.current_thread()) or model.load_tokenizer()
        )

    change_model(monkeypatch, watch)
    settings = settings_of(checkpoints["llama"], backend=lm.Backend.CPU())
    settings.parallel_file_section_loading = parallel
    lm.Engine(settings)
    assert (threads != [threading.current_thread()]) == parallel


def test_a_prompt_hint_compiles_its_prefill(checkpoints, monkeypatch):
    use_strict_executor(monkeypatch)
    engine = lm.Engine(checkpoints["llama"], input_prompt_as_hint="Hello there")
    assert (len(engine.tokenize("Hello there")), False) in executor_of(engine).details("prepare")


def test_settings_travel_to_workers_and_engines_do_not(checkpoints):
    engine = lm.Engine(checkpoints["llama"], lm.Backend.CPU())
    with pytest.raises(lm.InvalidArgumentError, match=r"engine\.settings"):
        pickle.dumps(engine)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        replies = pool.starmap(answer_in_worker, [(engine.settings, "a"), (engine.settings, "b")])
    assert replies == engine.generate(["a", "b"], max_output_tokens=6)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_closing_frees_the_weights_while_the_engine_is_still_held(checkpoints, backend, quantization):
    with lm.Engine(checkpoints["llama"], BACKENDS[backend], 32, quantization=quantization) as engine:
        session, chat = prefilled(engine, random_ids(5)), engine.create_conversation(max_output_tokens=2)
        chat.send_message("q")
        next(stream := session.run_decode_async())
        arrays = [weakref.ref(weight.data) for weight in engine._runtime.graph.weights]
    gc.collect()
    assert not any(array() is not None for array in arrays)
    assert engine.device_info.backend == backend and len(chat.history) == 2
    for use in (lambda: list(stream), session.run_decode, lambda: chat.send_message("r"), lambda: engine.unlifted_ops):
        with pytest.raises(lm.ClosedError):
            use()
    for each in (session, chat, engine):
        each.close()
