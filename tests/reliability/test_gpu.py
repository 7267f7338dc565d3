"""Faults and leaks on the real GPU back end."""

import contextlib
import gc
import itertools
import linecache
import sys
import threading
import time
from pathlib import Path

import pytest

import litert_lm as lm
from litert_lm.backends import webgpu
from litert_lm.backends.executor import Pick, Span
from litert_lm.backends.webgpu import adapters
from tests.reliability.soak import live_gpu_objects
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import cold_run, decode, gpu_engine, only, prefilled, random_ids
from tests.support.executors import executor_of

PROMPT = random_ids(4)
pytestmark = pytest.mark.usefixtures("gpu_adapter")


@pytest.fixture
def engine(checkpoints):
    with gpu_engine(checkpoints["llama"]) as engine:
        yield engine


def test_a_failed_readback_is_an_error_and_the_next_request_works(engine, monkeypatch):
    gpu = executor_of(engine).device
    submit_and_read = gpu.submit_and_read

    def spoil(encoder, source, staging):
        monkeypatch.undo()
        monkeypatch.setattr(gpu, "failed", False)  # so that later tests share this device
        read = submit_and_read(encoder, source, staging)
        staging.destroy()
        return read

    session = prefilled(engine, PROMPT)
    monkeypatch.setattr(gpu, "submit_and_read", spoil)
    with pytest.raises(lm.DeviceError):
        session.run_decode()
    assert decode(session, 4) == cold_run(engine, PROMPT, 4)


def test_a_slow_readback_holds_up_no_cancel(engine, monkeypatch):
    session, gpu = prefilled(engine, PROMPT), executor_of(engine).device
    submit_and_read = gpu.submit_and_read
    engine._runtime.scheduler.pipeline.depth = 3  # as on a hardware GPU

    def slow(*arguments):
        gpu.submit_and_read = submit_and_read  # steps queued behind this one would cancel the next reply
        canceller = threading.Thread(target=session.cancel_process)
        read = submit_and_read(*arguments)
        return lambda: (canceller.start(), canceller.join(), time.sleep(0.1), read())[-1]

    with monkeypatch.context() as patch:
        patch.setattr(gpu, "submit_and_read", slow)
        assert session.run_decode().finish_reasons == ["cancelled"]
    decode(session, len(PROMPT) + 4 - session.token_count)
    assert session.token_ids == PROMPT + cold_run(engine, PROMPT, 4)


def engine_on_a_new_device(checkpoints, monkeypatch, implementation):
    monkeypatch.setenv(adapters.DRIVER_VARIABLE, implementation)
    monkeypatch.setattr(adapters, "_devices", {})
    try:
        return gpu_engine(checkpoints["llama"], prefill_batch_sizes={1})
    except lm.NoAdapterError as error:
        pytest.skip(str(error))


def test_dawn_never_blocks_on_a_fence(checkpoints, monkeypatch):
    """It would deadlock if the device were lost meanwhile."""
    with engine_on_a_new_device(checkpoints, monkeypatch, "dawn") as engine:
        calls, waits = executor_of(engine).device.driver._backend.libf, []
        wait = calls.wgpuInstanceWaitAny
        monkeypatch.setattr(calls, "wgpuInstanceWaitAny", lambda *given: waits.append(given) or wait(*given))
        assert len(decode(prefilled(engine, PROMPT), 8)) == 8
    assert not waits


@pytest.mark.parametrize("implementation", ["wgpu", "dawn"])
def test_a_device_lost_under_queued_steps(checkpoints, monkeypatch, implementation):
    engine = engine_on_a_new_device(checkpoints, monkeypatch, implementation)
    engine._runtime.scheduler.pipeline.depth = 3
    stream = prefilled(engine, PROMPT).run_decode_async(max_output_tokens=50)
    next(stream), next(stream)
    executor_of(engine).device.gpu.destroy()
    for attempt in (lambda: list(stream), lambda: engine.generate("a"), engine.wait_until_done):
        with pytest.raises(lm.DeviceError, match="new Engine"):
            attempt()
    gc.collect()
    with gpu_engine(checkpoints["llama"], prefill_batch_sizes={1}) as fresh:
        engine.close()
        assert decode(prefilled(fresh, PROMPT), 4) == cold_run(fresh, PROMPT, 4)


def interruptions(work):
    """Runs `work` again and again, and yields after stopping it at each line of the back end that it reaches."""
    folder, interrupted, tracer = str(Path(webgpu.__file__).parent), set(), sys.gettrace()

    def interrupt(frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if not place[0].startswith(folder):
            return None
        # Python never handles a signal between the end of a `with` block and its clean-up.
        if event == "line" and place not in interrupted and not linecache.getline(*place).lstrip().startswith("with "):
            interrupted.add(place)
            raise KeyboardInterrupt
        return interrupt

    count = -1
    while count < (count := len(interrupted)):
        try:
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(interrupt)
                work()
        finally:
            sys.settrace(tracer)
        yield
    assert count > 20


def test_ctrl_c_anywhere_in_the_back_end_spoils_no_later_reply(engine):
    def work():
        """Grows, copies and shrinks the slots, and changes the sampler and its mask."""
        with prefilled(engine, PROMPT) as first, first.clone() as second:
            plain = decode(first, 2)
            with prefilled(engine, random_ids(4, 1), sampler_config=lm.SamplerConfig(temperature=9, seed=1)) as third:
                return plain, decode(second, 2, **only([7, 8])), decode(third, 2, **only(range(50)))

    expected = work()
    for _ in interruptions(work):
        assert work() == expected


def test_a_reset_undoes_half_a_resize_and_half_an_upload(engine):
    executor, tokens = executor_of(engine), itertools.count(20)

    def check():
        token = next(tokens)
        executor.forward([Span(executor.slot_count - 1, 0, [token])], logits=True)
        assert [executor.pick([Pick()])()[0].token] == cold_run(engine, [token], 1)

    for work in (lambda: executor.resize_slots(3 - executor.slot_count), lambda: executor.pick([Pick(forced=0)])):
        check()
        for _ in interruptions(work):
            executor.reset()
            check()


def test_200_conversations_leave_nothing_on_the_gpu(checkpoints, monkeypatch):
    monkeypatch.setenv(adapters.DRIVER_VARIABLE, "wgpu")
    before = live_gpu_objects(adapters.open_device())
    with gpu_engine(checkpoints["llama"], prefill_batch_sizes={48}) as engine:
        counts = []
        for rounds in (4, 46):
            for number in range(rounds):
                chats = [engine.create_conversation() for _ in range(4)]
                for chat in chats:
                    chat.send_message(str(number), max_output_tokens=1)
                for chat in chats:
                    chat.close()
            decode(prefilled(engine, PROMPT), 4)  # leaves a step encoded that is never run
            counts.append(live_gpu_objects(executor_of(engine).device))
    assert before < counts[1] <= counts[0]
    assert live_gpu_objects(adapters.open_device()) <= before


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("release", [True, False])
def test_no_host_copy_of_the_weights_stays(tmp_path, release):
    path = tiny_checkpoint(tmp_path, "llama", vocab_size=2**16) / "model.safetensors"
    with gpu_engine(tmp_path, gpu_madvise_original_shared_tensors=release) as engine:
        engine.wait_until_done()
        mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
        resident = 1024 * int(mapping.partition("Rss:")[2].split()[0]) / path.stat().st_size
        large = [weight.data for weight in executor_of(engine).graph.weights if weight.nbytes > 2**20]
        assert len(large) == 2 and not any(data.flags.writeable for data in large)  # views of the file
    assert resident < 0.3 if release else resident > 0.9
