"""Tiny files from Google's converter, against Google's runtime and transformers."""

import mmap

import numpy as np
import pytest
from safetensors.numpy import load_file

from litert_lm.graph import ops
from litert_lm.loading import GraphOptions, open_model
from litert_lm.loading.tflite.lifting import unlifted_ops
from tests.support.engines import decode, prefilled
from tests.support.models import golden, tiny_names
from tests.support.scoring import THOROUGH, assert_answers, open_engine
from tests.support.tflite import log_probabilities

NAMES = tiny_names(".litertlm")
HYBRIDS = ("lfm2", "qwen3_5")
ON_THE_GPU = (
    "gemma3_int4b32_gpu", "gemma3n_int8", "gemma4_int4b32_gpu", "lfm2_int4b32_gpu", "llama_int2c", "phi3_int8",
    "qwen2_int4c", "qwen3_5_int8",
)  # fmt: skip
START = 2
# Google's CPU kernels round activations to 8 bits, which moves a log-probability by about 0.1.
ACTIVATION_NOISE = 0.25


def load(tiny_models, name, **options):
    return open_model(tiny_models / f"{name}.litertlm").load_graph(GraphOptions(**options))


def scores(engine, prompt, target):
    with prefilled(engine, prompt) as session:
        return session.run_text_scoring([target]).token_scores[0]


@pytest.mark.parametrize("name", [name for name in NAMES if "f32" in name])
def test_float_files_give_googles_text_and_transformers_scores(tiny_models, name, backend):
    with open_engine(tiny_models / f"{name}.litertlm", backend) as engine:
        for row in golden(tiny_models, name)["prompts"]:
            assert engine.tokenize(row["prompt"]) == row["prompt_ids"]
            reference = {"scores": row["transformers_f32"]["token_scores"], "greedy": row["greedy_ids"]}
            assert_answers(engine, [START, *row["prompt_ids"]], row["scoring"]["target_ids"], reference)


@pytest.mark.parametrize("name", [name for name in NAMES if "f32" not in name])
def test_quantised_files_agree_with_googles_runtime(tiny_models, name, backend):
    if backend == "gpu" and name not in ON_THE_GPU and not THOROUGH:
        pytest.skip("Another file lifts to the same kernels. LITERT_LM_THOROUGH runs them all.")
    row = golden(tiny_models, name)["prompts"][-1]  # several prefill chunks, and far past any window
    prompt = [START, *row["prompt_ids"]]
    with open_engine(tiny_models / f"{name}.litertlm", backend, "default") as engine:
        if not name.startswith(HYBRIDS):  # whose recorded scores are unusable
            # The runtime that made the references scored as if the prompt's second-to-last token were absent.
            found = scores(engine, prompt[:-2] + prompt[-1:], row["scoring"]["target_ids"])
            np.testing.assert_allclose(found, row["scoring"]["token_scores"], rtol=0, atol=ACTIVATION_NOISE)
        # Each of Google's greedy tokens is ours too, or so close that noise on the two could swap them.
        found = scores(engine, prompt, row["greedy_ids"])
    best = log_probabilities(load(tiny_models, name), prompt + row["greedy_ids"][:-1])[len(prompt) - 1 :].max(axis=1)
    gaps = np.zeros(len(found))
    if name == "lfm2_int8":
        gaps[16] = 0.35  # here Google's token is not the unquantised checkpoint's either, which puts it this far behind
    np.testing.assert_allclose(best - found, gaps, rtol=0, atol=ACTIVATION_NOISE)


@pytest.mark.parametrize("name", NAMES)
def test_lifting_changes_no_result_and_leaves_no_cache_behind(tiny_models, name):
    tokens = [START, *golden(tiny_models, name)["prompts"][-1]["prompt_ids"][:40]]
    lifted, faithful = load(tiny_models, name), load(tiny_models, name, lift=False, max_num_tokens=len(tokens))
    np.testing.assert_allclose(log_probabilities(lifted, tokens), log_probabilities(faithful, tokens), atol=1e-4)
    assert not faithful.caches and lifted.caches
    assert len(lifted.states) == len(faithful.states) - 2 * len(lifted.caches) == 2 * name.startswith(HYBRIDS)
    assert {cache.window for cache in lifted.caches} == ({16, None} if name.startswith("gemma") else {None})
    assert bool(unlifted_ops(lifted)) == name.startswith((*HYBRIDS, "gemma3n"))


@pytest.mark.parametrize("name", ["gemma3_int4b32_gpu_ring", "phi3_int8"])
def test_an_unlifted_graph_runs_on_the_gpu(tiny_models, name, gpu_adapter):
    from litert_lm.backends.executor import ExecutorOptions
    from litert_lm.backends.webgpu.executor import WebGpuExecutor

    tokens = list(range(20, 60))
    executor = WebGpuExecutor(load(tiny_models, name, lift=False), ExecutorOptions(64, exact=True))
    found = log_probabilities(executor.graph, tokens, executor)
    executor.close()
    np.testing.assert_allclose(found, log_probabilities(load(tiny_models, name), tokens), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("llama_f32", "llama_f32"),
        ("gemma3_f32_sp", "gemma3_f32_sp"),
        ("gemma3_int4b32_gpu", "gemma3_f32_sp"),
        ("gemma3_int4b32_gpu_ring", "gemma3_f32_sp"),
        ("gemma3_int8_extemb", "gemma3_f32_sp"),
    ],
)
def test_a_file_takes_as_many_dispatches_as_its_checkpoint(tiny_models, name, source, gpu_adapter):
    from litert_lm.backends.executor import ExecutorOptions
    from litert_lm.backends.webgpu.executor import WebGpuExecutor

    def dispatches(graph):
        executor = WebGpuExecutor(graph, ExecutorOptions(256))
        counts = executor.dispatch_count(1, logits=True), executor.dispatch_count(64, logits=False)
        executor.close()
        return counts

    options = GraphOptions(quantization=next((scheme for scheme in ("int4", "int8") if scheme in name), None))
    assert dispatches(load(tiny_models, name)) == dispatches(
        open_model(tiny_models / f"{source}.hf").load_graph(options)
    )


@pytest.mark.parametrize("name", ["gemma3_f32_sp", "gemma3_int4b32_gpu", "qwen2_int4c", "llama_int2c"])
def test_weights_are_views_of_the_file_and_tied_ones_are_one(tiny_models, name):
    graph = load(tiny_models, name)
    for weight in graph.weights:
        owner = weight.data
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        assert isinstance(owner, mmap.mmap) and not weight.data.flags.writeable
    head = [value.op.weight for value in graph.values if isinstance(value.op, ops.Linear)][-1]
    assert (head is graph.weights[0]) == (name != "llama_int2c")


@pytest.mark.parametrize("name", ["llama_f32", "gemma3_f32_sp"])
def test_each_projection_has_its_checkpoints_name(tiny_models, name):
    stored = load_file(tiny_models / f"{name}.hf" / "model.safetensors")
    named = {value.op.name: value.op for value in load(tiny_models, name).values if getattr(value.op, "name", "")}
    assert {f"{path}.weight" for path in named} == {key for key in stored if key.endswith("_proj.weight")}
    for path, op in named.items():
        np.testing.assert_array_equal(op.weight.data, stored[f"{path}.weight"])


def test_rotated_projections_have_no_name(tiny_models):
    assert not any(getattr(value.op, "name", "") for value in load(tiny_models, "llama_int4c_hadamard").values)


@pytest.mark.parametrize("name", ["llama_f32", "gemma3_f32_sp"])
def test_embeddings_enter_where_they_do_in_the_checkpoint(tiny_models, name):
    from litert_lm.backends.cpu import CpuExecutor
    from litert_lm.backends.executor import ExecutorOptions, Span

    rows, logits = np.random.default_rng(0).normal(size=(3, 64)), []
    for suffix in (".litertlm", ".hf"):
        executor = CpuExecutor(
            open_model(tiny_models / f"{name}{suffix}").load_graph(GraphOptions()), ExecutorOptions(8)
        )
        executor.forward([Span(0, 0, [0, 0, 0], rows)], logits=True)
        logits.append(executor.read_logits())
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_the_whole_context_is_usable(tiny_models):
    with open_engine(tiny_models / "gemma3_int4b32_gpu_ring.litertlm", "cpu") as engine:
        assert engine.settings.main_executor_settings.max_num_tokens == 256  # stored as the magic 257
        assert len(decode(prefilled(engine, [START, *range(20, 269)]), 6)) == 6
