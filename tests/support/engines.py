"""Engines on tiny models, and the plainest way to get the answers that they should give."""

import numpy as np
import pytest

import litert_lm as lm
from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import ExecutorOptions, Pick, Span
from tests.support.checkpoints import tiny_checkpoint
from tests.support.executors import use_strict_executor

VOCABULARY = 320
BACKENDS = {"cpu": lm.Backend.CPU(), "gpu": lm.Backend.GPU()}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Models with full attention, sliding windows and recurrent layers."""
    return {name: tiny_checkpoint(tmp_path_factory.mktemp(name), name) for name in ("llama", "gemma3", "lfm2")}


@pytest.fixture
def strict_engine(checkpoints, monkeypatch):
    """Makes engines that run on a StrictExecutor. Keywords are fields of the executor's or the advanced settings."""
    use_strict_executor(monkeypatch)
    return lambda model="llama", **fields: lm.Engine(settings_of(checkpoints.get(model, model), **fields))


def settings_of(path, benchmark_params=None, **fields):
    settings = lm.EngineSettings.create_default(lm.ModelAssets(path))
    settings.benchmark_params = benchmark_params
    main = settings.main_executor_settings
    for name, value in ({"max_num_tokens": 256} | fields).items():
        setattr(main if hasattr(main, name) else main.advanced_settings, name, value)
    return settings


def gpu_engine(path, **fields):
    """In float32, so that its tokens equal the CPU's, and with few kernels to compile."""
    usual = {"activation_data_type": lm.ActivationDataType.FLOAT32, "max_num_tokens": 64, "prefill_batch_sizes": {4}}
    return lm.Engine(settings_of(path, backend=lm.Backend.GPU(), **usual | fields))


def random_ids(count, seed=0):
    """With the start token first."""
    return [2, *np.random.default_rng(seed).integers(20, VOCABULARY, count - 1).tolist()]


def prefilled(engine, ids, **config):
    """A session that never stops by itself."""
    session = engine.create_session(**{"stop_token_ids": []} | config)
    session.run_prefill([ids])
    return session


def decode(session, count, **options):
    return session.run_decode(max_output_tokens=count, **options).token_ids[0]


def cold_run(engine, prompt, count, pick=Pick(), variant=None):  # noqa: B008
    """What follows a prompt on a new CPU executor, with no scheduler involved."""
    graph, tokens = variant or engine._runtime.graph, list(prompt)
    executor = CpuExecutor(graph, ExecutorOptions(capacity=len(prompt) + count, release_file_pages=False))
    step = 1 if graph.states else len(prompt)
    for start in range(0, len(prompt) - 1, step):
        executor.forward([Span(0, start, prompt[:-1][start : start + step])], logits=False)
    for _ in range(count):
        executor.forward([Span(0, len(tokens) - 1, tokens[-1:])], logits=True)
        tokens.append(executor.pick([pick])()[0].token)
    return tokens[len(prompt) :]


def only(tokens):
    """Options that leave so few tokens that a random model repeats itself."""
    return {"suppress_tokens_config": lm.SuppressTokensConfig(set(range(VOCABULARY)) - set(tokens))}


def answer_in_worker(settings, prompt):
    with lm.Engine(settings) as engine:
        return engine.generate(prompt, max_output_tokens=6)
