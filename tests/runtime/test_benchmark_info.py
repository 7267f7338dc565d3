import itertools
import json
import time

import pytest

import litert_lm as lm
from tests.support.engines import decode, prefilled, random_ids
from tests.support.executors import executor_of


def test_it_is_opt_in(strict_engine):
    with pytest.raises(lm.InvalidArgumentError, match="enable_benchmark"):
        strict_engine().create_session().get_benchmark_info()


def test_times_are_those_of_the_work(strict_engine, monkeypatch):
    engine = strict_engine(benchmark_params=lm.BenchmarkParams())
    executor = executor_of(engine)

    def clock():
        """A prefill row takes a second once it has been waited for, and a decode step ten once it has been read."""
        finished = itertools.dropwhile(lambda call: call[0] != "wait", reversed(executor.calls))
        rows = sum(len(spans[0].tokens) for name, spans in finished if name == "prefill")
        return rows + 10 * len(executor.details("read"))

    monkeypatch.setattr(time, "perf_counter", clock)
    session = prefilled(engine, random_ids(21))
    decode(session, 8)
    session.run_prefill([[30, 31, 32]])
    decode(session, 2)
    info = session.get_benchmark_info()
    assert [(turn.tokens, turn.seconds) for turn in info.prefill_turns] == [(21, 20), (3, 3)]
    assert [(turn.tokens, turn.seconds) for turn in info.decode_turns] == [(8, 80), (2, 20)]
    assert info.time_to_first_token_in_second == 30
    assert (info.last_prefill_token_count, info.last_prefill_tokens_per_second) == (3, 1)
    assert (info.last_decode_token_count, info.last_decode_tokens_per_second) == (2, 0.1)


def test_each_session_has_its_own_report(strict_engine):
    engine = strict_engine(benchmark_params=lm.BenchmarkParams())
    session = prefilled(engine, random_ids(5))
    clone = session.clone()
    decode(session, 2)
    assert clone.get_benchmark_info().decode_turns == engine.create_session().get_benchmark_info().prefill_turns == []
    info = session.get_benchmark_info()
    assert info.init_phases.keys() == {"model assets", "LLM metadata", "tokenizer", "executor", "total", "session"}
    assert info.init_time_in_second >= info.init_phases["executor"] > 0
    assert json.loads(json.dumps(info.to_dict()))["last_decode_token_count"] == 2
    assert "Decode turn 1" in str(info) and "Time to first token" in str(info)


def test_a_conversation_reports_its_prefill_apart(strict_engine):
    with strict_engine(benchmark_params=lm.BenchmarkParams()).create_conversation(max_output_tokens=4) as chat:
        reply = chat.send_message("Hello")
        info = chat.get_benchmark_info()
    assert (info.last_prefill_token_count, info.last_decode_token_count) == (reply.usage.prompt_tokens, 4)
    assert "conversation" in info.init_phases and info.tokenize_seconds > 0


def test_prefix_reuse_never_flatters(strict_engine):
    engine = strict_engine(benchmark_params=lm.BenchmarkParams())
    prefilled(engine, random_ids(50)).close()
    sessions = [prefilled(engine, random_ids(50)) for _ in range(2)]
    assert executor_of(engine).rows("prefill") == [49] * 3
    sessions[0].rewind_to_step(0)
    sessions[0].run_prefill([random_ids(50)])
    assert sessions[0].get_benchmark_info().last_prefill_token_count == 1


def test_fixed_lengths_pad_the_prompt_and_ignore_stops(strict_engine):
    engine = strict_engine(benchmark_params=lm.BenchmarkParams(40, 12))
    assert (39, False) in executor_of(engine).details("prepare")
    session = engine.create_session(stop_token_ids=[[token] for token in range(250)], max_output_tokens=3)
    session.run_prefill(["Hi"])
    session.run_decode()
    info = session.get_benchmark_info()
    assert (info.last_prefill_token_count, info.last_decode_token_count) == (40, 12)
