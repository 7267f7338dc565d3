"""Speculation with the drafter of the tiny file that is built like the published Gemma 4."""

import json
import logging

import numpy as np
import pytest

import litert_lm as lm
from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import ExecutorOptions, Pick, Span
from litert_lm.backends.webgpu import executor as webgpu_executor
from litert_lm.loading import GraphOptions, open_model
from litert_lm.loading.litertlm.container import DRAFTER
from litert_lm.loading.tflite.lifting import unlifted_ops
from litert_lm.runtime import DecodeOptions, mtp
from litert_lm.runtime.speculation import SpeculationStats, Speculator
from litert_lm.runtime.startup import create_executor
from tests.support import mobile_gemma
from tests.support import tflite as tf
from tests.support.engines import BACKENDS, decode, prefilled, random_ids, settings_of
from tests.support.executors import StrictExecutor, executor_of

Mode = lm.SpeculativeDecodingMode
ON, OFF = lm.SpeculativeDecodingConfig(Mode.ON), lm.SpeculativeDecodingConfig(Mode.OFF)
SHAPES = mobile_gemma.Shapes()
# With three tokens to choose from, even a random drafter is often right.
ALLOWED = [100, 101, 102]
FEW_TOKENS = {
    "suppress_tokens_config": lm.SuppressTokensConfig(set(range(SHAPES.vocabulary)) - set(ALLOWED)),
    "repetition_penalty_config": lm.RepetitionPenaltyConfig(frequency_penalty=1.0),
}
# The interpreter rounds the head's input to 8 bits, and a difference in arithmetic can tip an activation's code.
TOLERANCE = 0.06


@pytest.fixture(scope="module")
def path(tmp_path_factory, tiny_models):
    return mobile_gemma.write(tmp_path_factory.mktemp("mobile"), tiny_models)


@pytest.fixture(scope="module")
def engine(path, backend):
    # A ring then holds 28 positions, so that replies wrap around it.
    fields = {"activation_data_type": lm.ActivationDataType.FLOAT32, "prefill_batch_sizes": {16}}
    with lm.Engine(settings_of(path, backend=BACKENDS[backend], enable_speculative_decoding=True, **fields)) as engine:
        yield engine


def side_by_side(engine, prompts, configs, count):
    """Contexts that have each decoded so many tokens, read in turn."""
    contexts = [
        engine._runtime.open(lm.SessionConfig(stop_token_ids=[], speculative_decoding_config=c)) for c in configs
    ]
    options = DecodeOptions(count, **FEW_TOKENS)
    list(zip(*(c.generate(ids, options).pieces() for c, ids in zip(contexts, prompts, strict=True)), strict=True))
    return contexts


def run_drafter(executor, drafter, position, activations, token):
    given = np.array([[*activations, token]], np.float32)
    executor.forward([Span(0, position, [0], given)], logits=True, variant=drafter, activations=True)
    return executor.read_logits()[0], executor.read_activations()[0]


def activations_after(executor, tokens):
    for position, token in enumerate(tokens):
        executor.forward([Span(0, position, [token])], logits=True, activations=True)
    return executor.read_activations()[0]


@pytest.mark.parametrize("host_tables", [False, True])
def test_the_drafter_gives_what_the_tflite_interpreter_does(path, backend, host_tables, monkeypatch):
    if host_tables:
        monkeypatch.setattr(webgpu_executor, "_LARGE_TABLE_BYTES", 0)
    model, reference = open_model(path), json.loads(mobile_gemma.DRAFTER_REFERENCE.read_text(encoding="utf-8"))
    executor = create_executor(backend, model.load_graph(GraphOptions()), ExecutorOptions(256, (16,), exact=True))
    drafter = model.load_drafter(executor.graph)
    assert unlifted_ops(drafter) == {"Concat": 1} and not drafter.caches
    for case in reference["rounds"]:
        position, activations = case["position"], case["activations"]
        found = activations_after(executor, reference["tokens"][: position + 1])
        np.testing.assert_allclose(found, activations, atol=TOLERANCE)
        for step in case["steps"]:
            logits, projected = run_drafter(executor, drafter, position, activations, step["token"])
            np.testing.assert_allclose(logits[:: reference["logit_stride"]], step["logits"], atol=TOLERANCE)
            np.testing.assert_allclose(projected, step["projected"], atol=TOLERANCE)
            activations = step["projected"]
    executor.close()


@pytest.mark.parametrize("sampler", [None, lm.SamplerConfig(temperature=0.7, seed=3)])
def test_it_gives_the_tokens_of_plain_decoding(engine, sampler):
    plain = prefilled(engine, random_ids(9), sampler_config=sampler, speculative_decoding_config=OFF)
    fast = prefilled(engine, random_ids(9), sampler_config=sampler)
    assert decode(fast, 60, **FEW_TOKENS) == decode(plain, 60, **FEW_TOKENS)
    stats = fast.speculation_stats
    assert 5 < stats.accepted < stats.drafted and stats.drafted > 2.5 * stats.steps


def test_it_shares_steps_with_other_sessions(engine, monkeypatch):
    prompts = [random_ids(5 + 4 * at, at) for at in range(4)]
    expected = [decode(prefilled(engine, ids, speculative_decoding_config=OFF), 24, **FEW_TOKENS) for ids in prompts]
    configs = ON, OFF, lm.SpeculativeDecodingConfig(num_draft_tokens=2), ON
    executor, steps = executor_of(engine), set()
    forward = executor.forward

    def noting(spans, **keywords):
        steps.add((keywords["variant"] is not None, *sorted(len(span.tokens) for span in spans)))
        forward(spans, **keywords)

    monkeypatch.setattr(executor, "forward", noting)
    sessions = side_by_side(engine, prompts, configs, 24)
    assert [session.tokens[-24:] for session in sessions] == expected
    assert {(True, 1, 1, 1), (False, 1, 3, 4, 4)} <= steps
    assert [session.speculation_stats.accepted > 0 for session in sessions] == [True, False, True, True]


def test_each_round_goes_on_from_the_last_accepted_row(strict_engine, path):
    engine, prompts = strict_engine(path, enable_speculative_decoding=True), [random_ids(9), random_ids(14, 1)]
    sessions = side_by_side(engine, prompts, [ON, ON], 30)
    checked = [span for spans in executor_of(engine).details("decode") for span in spans if len(span.tokens) == 4]
    assert len(checked) > 20
    alone = CpuExecutor(engine._runtime.graph, ExecutorOptions(256))
    drafter = engine._runtime.model.load_drafter(alone.graph)
    for span in checked:
        tokens = sessions[span.slot].tokens
        activations, expected = activations_after(alone, tokens[: span.start]), [tokens[span.start]]
        for _ in range(3):
            logits, activations = run_drafter(alone, drafter, span.start - 1, activations, expected[-1])
            expected.append(ALLOWED[logits[ALLOWED].argmax()])
        assert span.tokens == expected


def test_it_is_not_read_until_a_session_speculates(strict_engine, path, monkeypatch):
    loads, load = [], mtp.load
    monkeypatch.setattr(mtp, "load", lambda *arguments: loads.append(1) or load(*arguments))
    engine = strict_engine(path)
    expected = decode(prefilled(engine, random_ids(9)), 12)
    assert not loads
    for _ in range(2):
        session = prefilled(engine, random_ids(9), speculative_decoding_config=ON)
        assert decode(session, 12) == expected and session.speculation_stats.drafted
    assert len(loads) == 1
    named = lm.SpeculativeDecodingConfig(draft_model=path)
    assert decode(prefilled(strict_engine(path, speculative_decoding_config=named), random_ids(9)), 12) == expected
    assert len(loads) == 1


def with_drafter(path, folder, data):
    sections = [section for section in tf.sections_of(path) if section.role != DRAFTER]
    return tf.write_litertlm(folder / "other.litertlm", sections + [tf.graph_section(data, DRAFTER)] * bool(data))


def test_plain_decoding_has_the_same_dispatches_without_it(path, tmp_path, gpu_adapter):
    graphs = [open_model(each).load_graph(GraphOptions()) for each in (path, with_drafter(path, tmp_path, b""))]
    executors = [create_executor("gpu", graph, ExecutorOptions(256, (16,), exact=True)) for graph in graphs]
    first, second = ([d.kernel.source for d in e.compiler.step(1, logits=True).program.dispatches] for e in executors)
    assert first == second


def drafter_of(**changes):
    return tf.tflite({"mtp_drafter": mobile_gemma.drafter(SHAPES._replace(**changes))})


def hiding_the_newest_position():
    graph = mobile_gemma.drafter(SHAPES)
    graph.operators = [("GREATER" if name == "GREATER_EQUAL" else name, *rest) for name, *rest in graph.operators]
    return tf.tflite({"mtp_drafter": graph})


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"not a graph at all", "TFLite"),
        (lambda: drafter_of(vocabulary=256), "512 floats as logits"),
        (lambda: drafter_of(width=32), "shapes do not fit"),
        (lambda: drafter_of(cache_heads=1), "caches are not those of the decoder"),
        (
            lambda: drafter_of(layers=(mobile_gemma.Layer(32, True, 2),) * 2 + (mobile_gemma.Layer(32, True, 0),)),
            "kv_cache_k_2",
        ),
        (hiding_the_newest_position, "does not lift"),
        (None, "no room"),
    ],
)
def test_a_drafter_that_cannot_run_leaves_ngrams(strict_engine, path, tmp_path, monkeypatch, caplog, make, reason):
    def prepare(self, rows, *, variant=None, **keywords):
        if variant and not make:
            raise lm.OutOfMemoryError("There is no room.")

    monkeypatch.setattr(StrictExecutor, "prepare", prepare)
    engine = strict_engine(with_drafter(path, tmp_path, make()) if make else path, enable_speculative_decoding=True)
    fast, plain = (prefilled(engine, random_ids(9), speculative_decoding_config=config) for config in (ON, OFF))
    assert decode(fast, 40, **FEW_TOKENS) == decode(plain, 40, **FEW_TOKENS) and fast.speculation_stats.drafted
    (warning,) = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    assert "uses n-grams" in warning and reason in warning


def test_adaptive_tries_the_drafts_that_it_fetched_activations_for():
    now, tokens, drafter = 1.0, [2], mtp.MtpDrafter(3, Pick())
    speculator = Speculator(drafter, 3, SpeculationStats(), adaptive=True, clock=lambda: now)
    while not speculator.wanted:
        now += 1
        speculator.observe(tokens, 0, 0)
    drafter.last_step = Span(0, 0, [2]), np.zeros((1, 4))
    now += 2
    speculator.observe([2, 5], 0, 0)
    assert speculator.wanted
    drafter.last_step = Span(0, 1, [5, 6, 7, 8]), np.zeros((4, 4))
    now += 2
    speculator.observe([2, 5, 9], 3, 0)
    assert not speculator.wanted
