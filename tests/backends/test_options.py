"""Each GPU option does what it says. tests/test_settings.py checks that the settings reach them."""

import copy
import dataclasses
import threading
import time

import pytest

from litert_lm.backends.executor import Span
from litert_lm.backends.webgpu import WebGpuExecutor, adapters, submissions, weights
from tests.backends.test_executor import OPTIONS, assert_equals_cpu, decoder


@pytest.fixture
def gpu(gpu_adapter):
    gpu = copy.copy(adapters.open_device())
    gpu.capabilities = dataclasses.replace(gpu.capabilities, kind="IntegratedGPU")
    return gpu


def load(gpu, **options):
    return WebGpuExecutor(decoder(), dataclasses.replace(OPTIONS, **options), gpu)


def calls_in_a_step(gpu, **options):
    running, calls, submit, fence = load(copy.copy(gpu), **options), [], gpu.submit, gpu.fence
    running.wait()
    running.device.submit = lambda encoder: calls.append("submit") or submit(encoder)
    running.device.fence = lambda: calls.append("wait") or fence()
    running.forward([Span(0, 0, [1, 2, 3, 4])], logits=False)
    made = calls.copy()
    assert_equals_cpu(running)
    return made, running.max_pending


def test_waiting_after_each_submission(gpu):
    assert calls_in_a_step(gpu) == (["submit"], 3)
    assert calls_in_a_step(gpu, wait_after_submit=True) == (["submit", "wait"], 1)


def test_a_step_with_much_work_is_cut_and_short_submissions_cut_it_sooner(gpu, monkeypatch):
    work = 4 * 2 * 64 * 32  # rows, times the operations of the projections
    monkeypatch.setattr(submissions, "_SHORT_OPERATIONS", 1.5 * work)
    assert calls_in_a_step(gpu) == (["submit"], 3)
    assert calls_in_a_step(gpu, short_submissions=True) == (["submit", "wait"] * 3, 1)
    monkeypatch.setattr(submissions, "_SHORT_OPERATIONS", 0.75 * work)
    assert calls_in_a_step(gpu) == (["submit"] * 2, 3)


@pytest.mark.parametrize("share", [True, False])
def test_tied_weights(gpu, share):
    running = load(gpu, share_weights=share)
    first, *_, last = running.compiler.step(1, logits=True).program.dispatches
    assert (first.memory["weights"] is last.memory["weights"]) == share
    assert_equals_cpu(running)


@pytest.mark.parametrize("wait", [True, False])
def test_waiting_for_uploads(gpu, monkeypatch, wait):
    gate, finished, upload = threading.Event(), [], weights.WeightStore._upload
    monkeypatch.setattr(weights.WeightStore, "_upload", lambda *given: finished.append((gate.wait(), upload(*given))))
    if wait:
        threading.Timer(0.3, gate.set).start()
    running = load(gpu, wait_for_uploads=wait)
    at_return = len(finished)
    gate.set()
    assert_equals_cpu(running)
    assert at_return == (len(finished) if wait else 0)


@pytest.mark.parametrize("count", [1, 3])
def test_pool_sizes(gpu, monkeypatch, count):
    uploaders, compilers = set(), set()
    gpu._pipelines = {}

    def note(threads):
        threads.add(threading.get_ident())
        time.sleep(0.03)
        return None, None

    monkeypatch.setattr(weights.WeightStore, "_upload", lambda *_: note(uploaders))
    gpu._compile = lambda _: note(compilers)
    load(gpu, upload_threads=count, compile_threads=count).wait()
    assert len(uploaders) == len(compilers) == count


def test_untuned_steps_are_of_fewer_kinds(gpu):
    def kinds(tuned):
        compiler = load(gpu, tuned=tuned, prefill_rows=(), capacity=5000).compiler
        return len({id(compiler.step(rows, logits=False, end=end)) for rows in (2, 9, 30) for end in (50, 5000)})

    gpu._pipelines, gpu._compile = {}, lambda _: (None, None)
    assert (kinds(True), kinds(False)) == (6, 1)
