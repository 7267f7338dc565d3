"""What the WebGPU executor does at a device's limits, and when it fails."""

import collections
import copy
import dataclasses
import functools

import numpy as np
import pytest

from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import PICKED, ExecutorOptions, Pick, Span
from litert_lm.backends.webgpu import WebGpuExecutor, adapters, compiler, executor, tuning, weights
from litert_lm.backends.webgpu.disk_cache import DiskCache
from litert_lm.errors import DeviceError, NoAdapterError, OutOfMemoryError
from litert_lm.graph import Graph, build
from tests.backends.op_cases import F32, INT4, attend, gain, product

OPTIONS = ExecutorOptions(capacity=32, exact=True, prefill_rows=(4,))


@pytest.fixture
def gpu(gpu_adapter):
    """A view of the shared device that a test may change."""
    return copy.copy(adapters.open_device())


def pretend(gpu, **capabilities):
    gpu.capabilities = dataclasses.replace(gpu.capabilities, **capabilities)


@functools.cache
def decoder(*, tied=True, window=None):
    rng = np.random.default_rng(0)
    table = INT4(rng, 3001, 64)
    x = build.embed(table, build.token())
    mixed = attend(rng, x, heads=2, cache_heads=1, size=8, pairs=4, window=window)
    x = build.rms_norm(build.add(x, product(F32, 64, rng, mixed)), gain(rng, 64), 1e-6)
    return Graph(build.linear(x, table if tied else INT4(rng, 3001, 64), gain(rng, 3001)))


def assert_equals_cpu(executor, tokens=(3000, 0, 1500)):
    reference = CpuExecutor(executor.graph, executor.options)
    for span in (Span(0, 0, tokens), Span(0, len(tokens), tokens[:1])):
        for each in (executor, reference):
            each.forward([span], logits=True)
        np.testing.assert_allclose(executor.read_logits(), reference.read_logits(), atol=1e-4)


def test_a_table_past_the_binding_limit_is_split(gpu):
    pretend(gpu, max_buffer_bytes=2**16)
    split = WebGpuExecutor(decoder(), OPTIONS, gpu)
    assert sum(d.kernel.name == "embed" for d in split.compiler.step(1, logits=True).program.dispatches) == 2
    assert_equals_cpu(split)


def test_weights_go_through_one_staging_buffer_in_many_pieces(device, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 1000)
    assert_equals_cpu(WebGpuExecutor(decoder(), dataclasses.replace(OPTIONS, upload_threads=1), device))


def picks_running_ahead(running, depth, pick_at, steps=14):
    """For two slots, with `depth` steps queued before each read."""
    running.resize_slots(2)
    running.forward([Span(1, 0, [5, 6, 7])], logits=False)
    unread, picked = collections.deque(), []
    for at in range(steps):
        running.forward([Span(slot, 3 * slot + at, [PICKED if at else 9]) for slot in range(2)], logits=True)
        unread.append(running.pick([pick_at(at)] * 2))
        while len(unread) >= (depth if at < steps - 1 else 1):
            picked += unread.popleft()()
    return picked


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("period", [1, 3, 100])
def test_queued_steps_pick_as_the_cpu_does(gpu, depth, period):
    """The settings change every `period` steps."""
    picks = [Pick(temperature=1.0, seed=seed) for seed in range(14)]
    actual, expected = (
        picks_running_ahead(running, depth, lambda at: picks[at // period])
        for running in (WebGpuExecutor(decoder(), OPTIONS, gpu), CpuExecutor(decoder(), OPTIONS))
    )
    assert len({token for token, _ in expected}) > 14
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_a_step_that_cannot_be_queued_is_encoded_while_the_one_before_it_runs(gpu):
    running, encoded, encode = WebGpuExecutor(decoder(), OPTIONS, gpu), [], gpu.encode
    gpu.encode = lambda commands: encoded.append(len(commands)) or encode(commands)
    was_late = []
    for at in range(4):
        encoded.clear()
        running.forward([Span(0, at, [9])], logits=True)
        pending = running.pick([Pick()])
        was_late.append(sum(encoded) > running.dispatch_count(1, logits=True))
        pending()
    assert was_late == [True, True, False, False]


@pytest.mark.parametrize(
    "change",
    [
        lambda running: running.resize_slots(3),
        lambda running: running.copy_slot(1, 0, 3),
        lambda running: running.forward([Span(1, 3, [1, 2])], logits=False),
        lambda running: running.forward([Span(1, 3, [1])], logits=True),
    ],
)
def test_a_step_that_was_encoded_early_sees_what_came_after(gpu, change):
    def logits(running):
        running.resize_slots(2)
        running.forward([Span(1, 0, [5, 6, 7])], logits=False)
        for at in range(6):
            if at == 3:
                change(running)
            running.forward([Span(0, at, [9 + at])], logits=True)
            yield running.read_logits()

    actual, expected = logits(WebGpuExecutor(decoder(), OPTIONS, gpu)), logits(CpuExecutor(decoder(), OPTIONS))
    np.testing.assert_allclose(list(actual), list(expected), atol=1e-4)


def test_a_long_dispatch_is_folded(gpu):
    """Each of 70,001 norms is a workgroup."""
    x = build.given((70_001, 2))
    graph = Graph(build.rms_norm(x, np.array([1, 2]), 1e-3), x)
    span = Span(0, 0, [0], np.random.default_rng(0).standard_normal((1, x.size)))
    results = []
    for each in (WebGpuExecutor(graph, OPTIONS, gpu), CpuExecutor(graph, OPTIONS)):
        each.forward([span], logits=True)
        results.append(each.read_logits())
    np.testing.assert_allclose(*results, atol=1e-5)


def test_decoding_creates_nothing(gpu, monkeypatch):
    running = WebGpuExecutor(decoder(), OPTIONS, gpu)

    def decode(start, tokens):
        pending = []
        for position, token in enumerate(tokens, start):
            running.forward([Span(0, position, [token])], logits=True)
            pending.append(running.pick([Pick(1.0, top_k=5, repetition_penalty=1.1)]))
        return [result() for result in pending]

    decode(0, [5, PICKED, PICKED])
    monkeypatch.setattr(gpu, "bind_group", None)
    for name in ("create_buffer", "create_compute_pipeline"):
        monkeypatch.setattr(gpu.gpu, name, None)
    assert len(decode(3, [PICKED] * 3)) == 3


def test_a_wrapped_ring_says_how_far_it_can_rewind(gpu):
    ring = WebGpuExecutor(decoder(window=5), OPTIONS, gpu)
    tokens = list(range(20))
    logits = []
    for position in tokens:
        ring.forward([Span(0, position, [position])], logits=True)
        logits.append(ring.read_logits())
    assert [start for start in range(21) if ring.can_resume(start, 20)] == [0, *range(15, 21)]
    ring.resize_slots(2)
    ring.copy_slot(0, 1, 15)
    ring.forward([Span(1, 15, tokens[15:19])], logits=True)
    np.testing.assert_allclose(ring.read_logits(), np.concatenate(logits[15:19]), atol=1e-4)


def limit_memory(gpu, monkeypatch, largest_count):
    """Lets only so many of the decoder's tables be allocated at once."""
    create, held = gpu.gpu.create_buffer, []

    def create_buffer(*, size, usage):
        if size == 3001 * 32:
            held.append(size)
            if len(held) > largest_count:
                held.clear()
                raise gpu.driver.api.GPUOutOfMemoryError("Not enough memory left.")
        return create(size=size, usage=usage)

    monkeypatch.setattr(gpu.gpu, "create_buffer", create_buffer)


def test_a_model_that_does_not_fit_says_what_it_needs(gpu, monkeypatch):
    limit_memory(gpu, monkeypatch, 0)
    needed = sum(weight.nbytes for weight in decoder().weights)
    with pytest.raises(OutOfMemoryError, match=f"weights need {needed:,} bytes, and a context of 32 tokens 2,180 more"):
        WebGpuExecutor(decoder(), OPTIONS, gpu)
    assert not gpu.failed


def test_a_table_that_does_not_fit_is_read_by_the_host(gpu, monkeypatch):
    pretend(gpu, kind="DiscreteGPU")
    monkeypatch.setattr(executor, "_LARGE_TABLE_BYTES", 1000)
    assert WebGpuExecutor(decoder(tied=False), OPTIONS, gpu).max_pending > 1
    limit_memory(gpu, monkeypatch, 1)
    gathering = WebGpuExecutor(decoder(tied=False), OPTIONS, gpu)
    assert gathering.max_pending == 1
    assert_equals_cpu(gathering)


def test_a_failed_device_gives_a_typed_error_and_is_opened_anew(gpu_adapter, monkeypatch):
    monkeypatch.setattr(adapters, "_devices", {})
    failing = WebGpuExecutor(decoder(), OPTIONS)

    def fail(*_):
        raise failing.device.driver.api.GPUInternalError("Parent device is lost")

    monkeypatch.setattr(failing.device, "write", fail)
    with pytest.raises(DeviceError, match="device is lost"):
        failing.forward([Span(0, 0, [1])], logits=True)
    failing.close()
    fresh = WebGpuExecutor(decoder(), OPTIONS)
    assert fresh.device is not failing.device
    assert_equals_cpu(fresh)


def test_an_unknown_adapter_lists_the_real_ones(gpu):
    with pytest.raises(NoAdapterError) as refusal:
        adapters.open_device("no such card")
    assert gpu.info.name in str(refusal.value)


@pytest.fixture
def tuned(gpu, monkeypatch):
    """Makes executors that tune, on a clock by which each product's last candidate wins. Lists what was timed."""
    pretend(gpu, kind="IntegratedGPU")
    monkeypatch.setattr(compiler, "_LEAST_TUNED_BYTES", 0)
    monkeypatch.setattr(tuning, "_WAKE_SECONDS", 0)
    time_trials, timed = tuning.Tuner._time, []

    def rigged(*arguments):
        timed.append(time_trials(*arguments))
        return {(shape, index): 1 / (1 + index) for shape, index in timed[-1]}

    monkeypatch.setattr(tuning.Tuner, "_time", rigged)
    return lambda **options: WebGpuExecutor(decoder(), dataclasses.replace(OPTIONS, **options), gpu), timed


def sources(executor):
    return [dispatch.kernel.source for dispatch in executor.compiler.step(1, logits=True).program.dispatches]


def test_tuning_runs_once_and_again_after_damage(tuned, tmp_path):
    load, timed = tuned
    first = load(cache_dir=tmp_path)
    assert len(timed) == 1 and all(0 < seconds < 60 for seconds in timed[0].values())
    assert sources(load()) != sources(first) == sources(load(cache_dir=tmp_path))
    assert len(timed) == 1
    assert_equals_cpu(first)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert sources(load(cache_dir=tmp_path)) == sources(first)
    assert len(timed) == 2


def test_nothing_is_tuned_that_cannot_be_kept(tuned, tmp_path):
    load, timed = tuned
    (tmp_path / "file").touch()
    assert_equals_cpu(load(cache_dir=tmp_path / "file" / "not a folder"))
    load(cache_dir=tmp_path / "shaders", cache_tuning=False)
    assert not timed
    assert any("@compute" in path.read_text() for path in (tmp_path / "shaders").iterdir())


def test_a_full_disk_leaves_no_entry_and_no_litter(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path)
    cache.put("key", "old")

    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(tmp_path), "write_bytes", write_half)
    cache.put("key", "new")
    assert (cache.get("key"), cache.get("other"), len(list(tmp_path.iterdir()))) == ("old", None, 1)


def test_an_entry_under_another_key_is_not_believed(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("key", "text")
    (entry,) = tmp_path.iterdir()
    cache.put("other", "")
    (other,) = set(tmp_path.iterdir()) - {entry}
    entry.replace(other)
    assert cache.get("other") is None
