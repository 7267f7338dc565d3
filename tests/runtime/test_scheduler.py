import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import litert_lm as lm
from litert_lm.backends.executor import PICKED
from litert_lm.runtime import DecodeOptions
from litert_lm.runtime.picking import mask_without
from tests.support.engines import VOCABULARY, cold_run, decode, prefilled, random_ids
from tests.support.executors import executor_of

RAW = lm.SessionConfig(apply_prompt_template=False, stop_token_ids=[])


class Forces:
    """Free, except that it forces a token at some places in the reply."""

    def __init__(self, forced):
        self.forced, self.seen = forced, []

    def mask(self):
        token = self.forced.get(len(self.seen))
        return token and mask_without(set(range(VOCABULARY)) - {token}, VOCABULARY)

    def consume(self, token):
        self.seen.append(token)


def constrained(engine, prompt, constraint, count):
    context = engine._runtime.open(lm.SessionConfig(stop_token_ids=[]))
    stream = context.generate(prompt, DecodeOptions(count, constraint=constraint))
    list(stream)
    return stream.tokens


def test_decoding_runs_ahead_but_not_past_its_limit(strict_engine):
    engine, prompt = strict_engine(), random_ids(10)
    executor = executor_of(engine)
    assert decode(prefilled(engine, prompt), 20) == cold_run(engine, prompt, 20)
    assert executor.rows("prefill") == [9]
    assert [list(span.tokens) for (span,) in executor.details("decode")] == [prompt[-1:]] + [[PICKED]] * 19
    assert executor.most_unread == executor.max_pending


def test_the_first_token_waits_for_two_steps_at_most(strict_engine):
    engine = strict_engine()
    context = engine._runtime.open(RAW)
    next(context.generate(random_ids(10)).pieces())
    assert len(executor_of(engine).rows("decode")) == 2


@pytest.mark.parametrize("model", ["llama", "lfm2"])
def test_tokens_past_a_stop_are_dropped_and_the_next_turn_resumes(strict_engine, model):
    engine, prompt = strict_engine(model), random_ids(10)
    reply = cold_run(engine, prompt, 12)
    reply = reply[: reply.index(reply[-1]) + 1]
    session = prefilled(engine, prompt, stop_token_ids=[reply[-1:]])
    assert decode(session, 50) == reply
    executor_of(engine).calls.clear()
    session.run_prefill([[30, 31]])
    assert sum(executor_of(engine).rows("prefill")) <= 2
    assert decode(session, 1) == cold_run(engine, [*prompt, *reply, 30, 31], 1)


def test_a_constrained_step_is_queued_before_the_last_token_is_read(strict_engine):
    engine = strict_engine()
    assert constrained(engine, random_ids(4), Forces({0: 40, 1: 41, 2: 42}), 3) == [40, 41, 42]
    order = [name for name, _ in executor_of(engine).calls if name in ("decode", "pick", "read")]
    assert order == ["decode", "pick", "decode", "read", "pick", "decode", "read", "pick", "read"]


@pytest.mark.parametrize("model", ["llama", "gemma3", "lfm2"])
def test_steps_that_ran_ahead_of_a_mask_are_redone(strict_engine, model):
    engine, prompt, constraint = strict_engine(model), random_ids(20), Forces({9: 40})
    before = [*cold_run(engine, prompt, 9), 40]
    expected = before + cold_run(engine, prompt + before, 10)
    assert constrained(engine, prompt, constraint, 20) == constraint.seen == expected


def test_a_batch_shares_steps(strict_engine):
    engine = strict_engine()
    prompts = [f"prompt {'x' * index}" for index in range(12)]
    replies = engine.generate(prompts, RAW, max_output_tokens=40)
    assert executor_of(engine).rows("decode") == [12] * 40
    assert [reply.token_ids for reply in replies] == [cold_run(engine, [2, *engine.tokenize(p)], 40) for p in prompts]


@pytest.mark.parametrize(("limit", "fit"), [(3, 1000), (32, 3), (32, 1)])
def test_work_waits_for_a_slot(strict_engine, limit, fit):
    engine = strict_engine(max_cache_slots=limit)
    executor = executor_of(engine)
    executor.slots_that_fit = fit
    prompts = [str(index) * 3 for index in range(8)]
    replies = engine.generate(prompts, RAW, max_output_tokens=40)
    assert max(executor.rows("decode")) == min(limit, fit)
    assert sum(executor.rows("decode")) == 8 * 40  # nothing was thrown away and run again
    assert replies[-1].token_ids == cold_run(engine, [2, *engine.tokenize(prompts[-1])], 40)


def test_a_batch_larger_than_a_step_takes_turns(strict_engine):
    engine = strict_engine(prefill_batch_sizes={4})
    prompts = [str(index) for index in range(7)]
    replies = engine.generate(prompts, RAW, max_output_tokens=9)
    assert [reply.token_ids for reply in replies] == [cold_run(engine, [2, *engine.tokenize(p)], 9) for p in prompts]


def test_threads_share_steps_and_keep_their_own_samplers(strict_engine):
    engine, barrier = strict_engine(), threading.Barrier(6)

    def run(seed, wait=barrier.wait):
        with prefilled(
            engine, random_ids(8, seed), sampler_config=lm.SamplerConfig(temperature=1, seed=seed)
        ) as session:
            wait()
            return decode(session, 60)

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(run, range(6)))
    assert max(executor_of(engine).rows("decode")) > 1
    assert together == [run(seed, lambda: None) for seed in range(6)]


def test_a_long_prefill_lets_a_running_stream_flow(strict_engine):
    engine = strict_engine(prefill_batch_sizes={16})
    executor = executor_of(engine)
    stream = prefilled(engine, random_ids(5)).run_decode_async()
    next(stream)
    executor.calls.clear()
    prefilled(engine, random_ids(161, seed=1))
    steps = "".join(name[0] for name, _ in executor.calls if name in ("prefill", "decode"))
    assert steps.count("p") == 10 and "ppp" not in steps


def test_few_chunks_are_in_flight_and_a_short_prefill_does_not_wait(strict_engine):
    engine = strict_engine(prefill_batch_sizes={16})
    prefilled(engine, random_ids(161))
    steps = "".join(name[0] for name, _ in executor_of(engine).calls if name in ("prefill", "wait"))
    assert steps == "ppppwppppwpp"


def test_an_unread_stream_pauses_gives_up_its_slot_and_goes_on_later(strict_engine):
    engine, prompt = strict_engine(max_cache_slots=1), random_ids(5)
    idle = prefilled(engine, prompt)
    stream = idle.run_decode_async(max_output_tokens=120)
    next(stream)
    assert decode(prefilled(engine, random_ids(6, seed=1)), 3) == cold_run(engine, random_ids(6, seed=1), 3)
    assert len(executor_of(engine).rows("decode")) < 50
    list(stream)
    assert idle.token_ids == prompt + cold_run(engine, prompt, 120)


def test_wait_until_done_finishes_the_work_in_progress(strict_engine):
    engine = strict_engine()
    session = prefilled(engine, random_ids(5))
    stream = session.run_decode_async(max_output_tokens=25)
    next(stream)
    with pytest.raises(TimeoutError):
        engine.wait_until_done(timeout=0)
    session.wait_until_done()
    assert len(executor_of(engine).details("read")) == 25
    assert executor_of(engine).calls[-1][0] == "wait"
