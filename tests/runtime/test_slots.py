import gc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import litert_lm as lm
from litert_lm.text.prefixes import common_prefix
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import cold_run, decode, prefilled, random_ids
from tests.support.executors import executor_of

SYSTEM = random_ids(100)


@settings(derandomize=True, max_examples=100, database=None)
@given(*[st.lists(st.integers(0, 1), max_size=12)] * 3)
def test_common_prefix(shared, first, second):
    assert common_prefix([*shared, 2, *first], [*shared, 3, *second]) == len(shared)
    assert common_prefix(shared, shared + first) == len(shared)


@pytest.mark.parametrize("first_is_closed", [False, True])
def test_a_shared_prefix_is_prefilled_once(strict_engine, first_is_closed):
    engine = strict_engine()
    executor = executor_of(engine)
    first = prefilled(engine, [*SYSTEM, 30, 31])
    decode(first, 5)
    if first_is_closed:
        first.close()
    executor.calls.clear()
    second = prefilled(engine, [*SYSTEM, 40, 41, 42])
    assert executor.rows("prefill") == [2]
    assert executor.details("copy_slot") == ([] if first_is_closed else [100])
    assert decode(second, 8) == cold_run(engine, [*SYSTEM, 40, 41, 42], 8)


def test_a_batch_prefills_its_shared_prefix_once(strict_engine):
    engine, shared = strict_engine(), "many words that every prompt has in common, " * 3
    replies = engine.generate([shared + tail for tail in "abcd"], max_output_tokens=4)
    assert sum(executor_of(engine).rows("prefill")) < 1.5 * replies[0].prompt_token_count


@pytest.mark.parametrize("model", ["llama", "lfm2"])
def test_a_clone_copies_what_is_filled_when_it_first_runs(strict_engine, model):
    engine = strict_engine(model)
    executor = executor_of(engine)
    source = prefilled(engine, SYSTEM)
    executor.calls.clear()
    clone = source.clone()
    assert executor.calls == []
    assert decode(clone, 5) == decode(source, 5)
    assert (executor.details("copy_slot"), executor.rows("prefill")) == ([99], [])


def test_scoring_keeps_a_recurrent_session_warm(strict_engine):
    engine = strict_engine("lfm2")
    session = prefilled(engine, SYSTEM)
    executor_of(engine).calls.clear()
    session.run_text_scoring([[30, 31], [32, 33]])
    assert decode(session, 3) == cold_run(engine, SYSTEM, 3)
    assert executor_of(engine).rows("prefill") == []


@pytest.mark.parametrize(("rings", "rows"), [(True, [29]), (False, [])])
def test_rewinding_a_ring_that_has_wrapped_prefills_again(strict_engine, rings, rows):
    engine = strict_engine("gemma3", use_ringbuffers_local_attention=rings)
    session = prefilled(engine, SYSTEM)
    executor_of(engine).calls.clear()
    session.rewind_to_step(30)
    assert decode(session, 5) == cold_run(engine, SYSTEM[:30], 5)
    assert executor_of(engine).rows("prefill") == rows


def test_memory_follows_the_open_sessions_and_survivors_stay_warm(strict_engine):
    engine = strict_engine()
    executor = executor_of(engine)
    sessions = [prefilled(engine, random_ids(20, seed)) for seed in range(7)]
    assert executor.slot_count == 8
    for session in sessions[:-1]:
        session.close()
    assert executor.slot_count == 2
    executor.calls.clear()
    assert decode(sessions[-1], 5) == cold_run(engine, random_ids(20, 6), 5)
    assert executor.rows("prefill") == []
    sessions[-1].close()
    assert executor.slot_count == 1


def test_sessions_that_are_dropped_unclosed_free_their_slots(strict_engine):
    engine = strict_engine()
    gc.disable()
    try:
        sessions = [prefilled(engine, random_ids(5, seed)) for seed in range(7)]
        del sessions
        for seed in range(20):
            decode(prefilled(engine, random_ids(5, seed)), 2)
    finally:
        gc.enable()
    assert executor_of(engine).slot_count <= 2


def test_the_least_recently_used_session_loses_its_slot(strict_engine):
    engine = strict_engine(max_cache_slots=2)
    old, recent, _ = (prefilled(engine, random_ids(20, seed)) for seed in range(3))
    executor_of(engine).calls.clear()
    decode(recent, 1)
    assert executor_of(engine).rows("prefill") == []
    assert decode(old, 4) == cold_run(engine, random_ids(20, 0), 4)


def test_the_default_slot_limit_bounds_the_bytes(strict_engine, tmp_path):
    long = tiny_checkpoint(tmp_path, "llama", max_position_embeddings=2**22)
    assert strict_engine().settings.main_executor_settings.max_cache_slots == 32
    assert strict_engine(long, max_num_tokens=2**22).settings.main_executor_settings.max_cache_slots == 4
    assert lm.Engine(long, lm.Backend.CPU()).max_num_tokens == 4096
