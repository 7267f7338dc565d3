"""A device that fails, or a caller who is interrupted, costs one call and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import litert_lm as lm
from litert_lm.backends.executor import NOT_FINITE, Picked
from litert_lm.runtime import DecodeOptions
from tests.support.engines import cold_run, decode, prefilled, random_ids
from tests.support.executors import executor_of

PROMPT, OTHER = random_ids(20), random_ids(20, seed=1)


@pytest.mark.parametrize("error", [lm.DeviceError("The device was lost."), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("method", ["decode", "pick", "read"])
@pytest.mark.parametrize("model", ["gemma3", "lfm2"])
def test_a_fault_in_a_reply_keeps_what_was_read(strict_engine, model, method, error):
    engine = strict_engine(model)
    session, bystander = prefilled(engine, PROMPT), prefilled(engine, OTHER)
    executor_of(engine).faults[method] = [9, error]
    with pytest.raises(type(error)):
        decode(session, 30)
    assert len(PROMPT) < session.token_count < len(PROMPT) + 30
    decode(session, len(PROMPT) + 30 - session.token_count)
    assert session.token_ids == PROMPT + cold_run(engine, PROMPT, 30)
    assert decode(bystander, 5) == cold_run(engine, OTHER, 5)


@pytest.mark.parametrize("error", [lm.DeviceError("The device was lost."), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("method", ["prefill", "copy_slot", "resize_slots"])
def test_a_fault_in_a_prefill_changes_nothing(strict_engine, method, error):
    engine = strict_engine()
    source = prefilled(engine, PROMPT)
    session = source.clone()
    executor_of(engine).faults[method] = [0, error]
    with pytest.raises(type(error)):
        session.run_prefill([[30, 31]])
    assert decode(session, 5) == decode(source, 5) == cold_run(engine, PROMPT, 5)


def test_another_callers_fault_does_not_end_a_stream(strict_engine):
    engine = strict_engine()
    session = prefilled(engine, PROMPT)
    stream = session.run_decode_async(max_output_tokens=90)
    next(stream)
    for error in (KeyboardInterrupt(), lm.OutOfMemoryError("The step does not fit.")):
        executor_of(engine).faults["prefill"] = [0, error]
        with pytest.raises(type(error)):
            prefilled(engine, OTHER)
        session.wait_until_done()
    list(stream)
    assert session.token_ids == PROMPT + cold_run(engine, PROMPT, 90)


@pytest.mark.parametrize("method", ["prefill", "decode", "read"])
def test_a_batch_whose_step_fails_goes_on_one_at_a_time(strict_engine, method):
    engine, prompts = strict_engine(), ["one", "two", "three"]
    executor_of(engine).faults[method] = [0 if method == "prefill" else 4, lm.OutOfMemoryError("It does not fit.")]
    replies = engine.generate(prompts, max_output_tokens=12)
    assert not executor_of(engine).faults and executor_of(engine).rows("decode")[-10:] == [1] * 10
    assert replies == engine.generate(prompts, max_output_tokens=12)


def test_a_device_that_stays_lost_fails_every_caller_and_still_closes(strict_engine, monkeypatch):
    def lost(*args, **keywords):
        raise lm.DeviceError("The device was lost.")

    engine = strict_engine()
    sessions = [prefilled(engine, random_ids(9, seed)) for seed in range(4)]
    for method in ("forward", "reset", "wait", "resize_slots", "copy_slot"):
        monkeypatch.setattr(executor_of(engine), method, lost)
    with ThreadPoolExecutor(4) as pool:
        errors = [future.exception(30) for future in [pool.submit(session.run_decode) for session in sessions]]
    assert all(isinstance(error, lm.DeviceError) for error in errors)
    for session in sessions:
        session.close()
    engine.close()


def test_no_memory_to_shrink_into_loses_nothing(strict_engine):
    engine = strict_engine()
    sessions = [prefilled(engine, random_ids(20, seed)) for seed in range(4)]
    executor_of(engine).slots_that_fit = 0
    for session in sessions[:3]:
        session.close()
    assert decode(sessions[3], 5) == cold_run(engine, random_ids(20, 3), 5)


def test_logits_that_are_not_finite_are_an_error(strict_engine, monkeypatch):
    engine = strict_engine()
    session = prefilled(engine, PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr("litert_lm.backends.cpu.executor.pick_token", lambda *_: Picked(NOT_FINITE, np.nan))
        with pytest.raises(lm.NumericalError):
            session.run_decode()
    assert decode(session, 5) == cold_run(engine, PROMPT, 5)


def test_a_constraints_error_goes_to_its_own_reader(strict_engine):
    class Breaks:
        count = 0

        def mask(self):
            return None

        def consume(self, token):
            self.count += 1
            assert self.count < 5, "broken"

    engine = strict_engine()
    broken = engine._runtime.open(lm.SessionConfig()).generate(OTHER, DecodeOptions(constraint=Breaks())).pieces()
    next(broken)
    assert decode(prefilled(engine, PROMPT), 20) == cold_run(engine, PROMPT, 20)
    with pytest.raises(AssertionError, match="broken"):
        list(broken)


def during_step(engine, monkeypatch, number, action):
    """Calls `action` in the middle of that step."""
    executor, forward = executor_of(engine), executor_of(engine).forward
    before = len(executor.details("prefill") + executor.details("decode"))

    def forward_and_act(*args, **keywords):
        if len(executor.details("prefill") + executor.details("decode")) == before + number:
            action()
        forward(*args, **keywords)

    monkeypatch.setattr(executor, "forward", forward_and_act)


def from_another_thread(action):
    def run():
        thread = threading.Thread(target=action)
        thread.start()
        thread.join()

    return run


def test_a_cancel_ends_a_reply_and_the_next_one_starts_warm(strict_engine, monkeypatch):
    engine = strict_engine()
    session = prefilled(engine, PROMPT)
    during_step(engine, monkeypatch, 12, from_another_thread(session.cancel_process))
    reply = session.run_decode()
    assert reply.finish_reasons == ["cancelled"] and session.token_ids == PROMPT + reply.token_ids[0]
    session.cancel_process()  # with nothing in progress, it does nothing
    assert reply.token_ids[0] + decode(session, 5) == cold_run(engine, PROMPT, len(reply.token_ids[0]) + 5)
    assert executor_of(engine).rows("prefill") == [19]


def test_a_cancel_ends_a_prefill_and_the_next_call_finishes_it(strict_engine, monkeypatch):
    engine, prompt = strict_engine(prefill_batch_sizes={16}), random_ids(200)
    session = engine.create_session(stop_token_ids=[])
    during_step(engine, monkeypatch, 2, session.cancel_process)
    session.run_prefill([prompt])
    assert executor_of(engine).rows("prefill") == [16] * 3
    assert decode(session, 3) == cold_run(engine, prompt, 3)


@pytest.mark.parametrize("what", ["engine", "session"])
def test_closing_in_the_middle_of_a_step_as_a_signal_handler_would(strict_engine, monkeypatch, what):
    engine = strict_engine()
    session = prefilled(engine, PROMPT)
    during_step(engine, monkeypatch, 3, (engine if what == "engine" else session).close)
    with pytest.raises(lm.ClosedError, match=what):
        session.run_decode()


@pytest.mark.parametrize("what", ["engine", "session"])
def test_use_after_close(strict_engine, what):
    engine = strict_engine()
    session = prefilled(engine, PROMPT)
    session.save_checkpoint("here")
    for _ in range(2):
        (engine if what == "engine" else session).close()
    uses = [session.run_decode, session.run_decode_async, session.clone, session.wait_until_done]
    uses += [lambda: session.run_prefill(["a"]), lambda: session.run_text_scoring(["a"]), lambda: session.token_count]
    uses += [lambda: session.rewind_to_checkpoint("here"), session.get_benchmark_info]
    if what == "engine":
        uses += [
            engine.create_session,
            engine.create_conversation,
            engine.wait_until_done,
            lambda: engine.generate("a"),
        ]
    for use in uses:
        with pytest.raises(lm.ClosedError, match=f"{what} is closed"):
            use()
    session.cancel_process()
    session.close()
