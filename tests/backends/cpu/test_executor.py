import gc
import importlib.util
import math
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from litert_lm.backends.cpu import CpuExecutor, matrices
from litert_lm.backends.cpu.workers import Workers
from litert_lm.backends.executor import ExecutorOptions, Span
from litert_lm.graph import Graph, KvCache, Weight, build

RNG = np.random.default_rng(0)
LARGE = Weight(RNG.integers(0, 256, (8192, 512), np.uint8), 1024, 4, RNG.random((8192, 32), np.float32), None, 32)
X = RNG.standard_normal((40, 1024), np.float32)


@pytest.fixture(params=["compiled", "numpy"])
def kernels(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(matrices, "_compiled_target", lambda: None)
    elif not importlib.util.find_spec("llvmlite") or not matrices._compiled_target():
        pytest.skip("The cpu extra is not installed.")


def executor_of(compute, width, **options):
    x = build.given((width,))
    return CpuExecutor(Graph(compute(x), x), ExecutorOptions(2**15, **options))


def large(**options):
    return executor_of(lambda x: build.linear(x, LARGE), 1024, **options)


def run(executor, x):
    executor.forward([Span(0, 0, [0] * len(x), x)], logits=True)
    return executor.read_logits()


def helpers():
    return {thread for thread in threading.enumerate() if thread.name == "litert_lm-cpu"}


@pytest.mark.parametrize("options", [{"exact": True}, {"int8_activations": False}])
def test_int8_activations_can_be_forbidden(kernels, options):
    np.testing.assert_allclose(run(large(**options), X), X @ LARGE.to_float32().T, atol=1e-3)


def test_quantised_weights_are_not_expanded(kernels):
    run(large(threads=1), X[:1])  # imports and compiles
    tracemalloc.start()
    try:
        run(large(threads=1), X[:1])
        assert tracemalloc.get_traced_memory()[1] < LARGE.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("closes", [True, False])
def test_threads_are_as_many_as_asked_and_end_with_the_executor(kernels, threads, closes):
    before, executor = helpers(), large(threads=threads)
    run(executor, X)
    started = helpers() - before
    assert len(started) == threads - 1
    if closes:
        executor.close()
    else:
        del executor
    for thread in started:
        for _ in range(100):
            gc.collect()
            thread.join(0.05)
            if not thread.is_alive():
                break
    assert not started & helpers()


def test_engines_on_several_threads_agree_and_leave_blas_as_it_was(kernels):
    def outputs(threads):
        executor = large(threads=threads)
        return np.concatenate([run(executor, X[:tokens]) for tokens in [1, 5, 40] * 3])

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(3) as pool:
        before = threadpool_info()
        alone, *shared = pool.map(outputs, [1, 2, 4])
        assert threadpool_info() == before
    for each in shared:
        np.testing.assert_allclose(each, alone, atol=1e-3)


def test_a_helpers_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        Workers(3).each(lambda piece: 1 / piece, range(50, -1, -1))


def test_gelu_has_float32_accuracy():
    x = np.append(np.linspace(-9, 9, 3999, dtype=np.float32), np.float32([-1e30, 1e30, np.inf]))
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    actual = run(executor_of(lambda x: build.unary("gelu", x), len(x)), x[None])
    np.testing.assert_allclose(actual[0], expected, rtol=2e-7, atol=3e-7)


def test_a_window_drops_old_entries_but_none_that_a_resume_needs():
    def attention(x):
        heads = build.reshape(x, (1, 8))
        return build.attention(heads, build.cache_write(KvCache(1, 8, window=5), heads, heads), 1.0)

    ring, whole = (executor_of(attention, 8, ring_caches=rings) for rings in (True, False))
    rng, length, high_water, refusals = np.random.default_rng(0), 0, 0, 0
    for executor in (ring, whole):
        executor.resize_slots(2)
    for step in range(400):
        start = max(0, length - rng.choice([0, 3, 256, 257], p=[0.9, 0.05, 0.04, 0.01]))
        assert whole.can_resume(start, high_water)
        if not ring.can_resume(start, high_water):
            start, refusals = 0, refusals + 1
        x = rng.standard_normal((rng.integers(1, 60), 8))
        for executor in (ring, whole):
            executor.copy_slot(1 - step % 2, step % 2, start)
            executor.forward([Span(step % 2, start, [0] * len(x), x)], logits=True)
        np.testing.assert_allclose(ring.read_logits(), whole.read_logits(), atol=1e-6)
        length = start + len(x)
        high_water = max(length, high_water if start else 0)
        assert all(layer._entries.shape[2] < 400 for layer in ring._slots[step % 2].caches.values())
    assert refusals


def test_a_wide_prefill_in_pieces_equals_one_that_is_whole():
    def attention(x):
        heads = build.reshape(build.narrow(build.unary("tanh", x), 0, 8), (1, 8))
        return build.attention(heads, build.cache_write(KvCache(1, 8), heads, heads), 1.0)

    x, logits = RNG.standard_normal((301, 2**14), np.float32), []
    for rows in ((), (512,)):
        executor = executor_of(attention, 2**14, prefill_rows=rows)
        executor.forward([Span(0, 0, [0] * 300, x[:300])], logits=False)
        executor.forward([Span(0, 300, [0], x[300:])], logits=True)
        logits.append(executor.read_logits())
    np.testing.assert_array_equal(*logits)
