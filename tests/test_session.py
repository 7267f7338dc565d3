import asyncio
import dataclasses
import re

import numpy as np
import pytest
import tokenizers

import litert_lm as lm
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import BACKENDS, VOCABULARY, cold_run, decode, only, prefilled, random_ids
from tests.support.executors import executor_of
from tests.support.models import golden


@pytest.mark.parametrize("model", ["llama_f32.litertlm", "gemma3_f32_sp.hf"])
def test_text_equals_googles_and_scores_equal_transformers(tiny_models, backend, model):
    case = golden(tiny_models, model.split(".")[0])["prompts"][0]
    engine = lm.Engine(tiny_models / model, BACKENDS[backend], 64, activation_data_type=lm.ActivationDataType.FLOAT32)
    with engine, engine.create_session(max_output_tokens=len(case["greedy_ids"])) as session:
        session.run_prefill([case["prompt"]])
        scored = session.run_text_scoring([case["scoring"]["target"], "", "a"], store_token_lengths=True)
        reply = session.run_decode()
        assert session.token_ids == [2, *case["prompt_ids"], *case["greedy_ids"]]
    assert reply.texts == [case["greedy_text"]] and reply.finish_reasons == ["length"]
    assert scored.token_scores[0] == pytest.approx(case["transformers_f32"]["token_scores"], abs=1e-3)
    assert scored.scores[:2] == [sum(scored.token_scores[0]), 0]
    assert scored.token_lengths == [len(case["scoring"]["target_ids"]), 0, 1]


@pytest.mark.parametrize("model", ["llama", "lfm2"])
def test_scoring_a_reply_gives_its_log_probabilities(strict_engine, model):
    session = prefilled(strict_engine(model), random_ids(9))
    reply = session.clone().run_decode(max_output_tokens=40)  # longer than one step's rows
    assert session.run_text_scoring(reply.token_ids).token_scores[0] == pytest.approx(reply.token_scores[0], abs=1e-4)
    assert session.token_ids == random_ids(9)


def test_items_append_with_exactly_one_start_token(strict_engine):
    engine = strict_engine()
    expected = [2, *engine.tokenize("ab"), 30, 31, 32, 33, *engine.tokenize("c\0d")]
    for first in ("ab", "<bos>ab"):
        session = engine.create_session()
        session.run_prefill([first, 30, [31, 32], np.array([33])])
        session.run_prefill("c\0d")
        assert session.token_ids == expected and session.token_count == len(expected)


@pytest.mark.parametrize(
    "item", [-1, [320], 1.5, None, b"ab", [[1, 2]], [[1], [1, 2]], ["a"], "\ud800", np.ones((1, 64))]
)
def test_bad_input_changes_nothing(strict_engine, item):
    session = prefilled(strict_engine(), random_ids(5))
    with pytest.raises(lm.InvalidArgumentError):
        session.run_prefill(["fine", item])
    assert session.token_ids == random_ids(5)


@pytest.mark.parametrize("apply", [True, False])
def test_role_affixes_wrap_each_turn(strict_engine, apply):
    engine = strict_engine()
    runtime, affixes = engine._runtime, {"user": ("[U]", "[/U]"), "assistant": ("[A]", "[/A]")}
    runtime.model = dataclasses.replace(
        runtime.model, text=dataclasses.replace(runtime.model.text, role_affixes=affixes)
    )
    session = engine.create_session(apply_prompt_template=apply)
    for texts in (["a", "b"], ["c"]):
        for text in texts:
            session.run_prefill([text])
        decode(session, 1, **only(engine.tokenize("x")))
    expected = "<bos>[U]ab[/U][A]x[U]c[/U][A]x" if apply else "<bos>abxcx"
    assert engine.detokenize(session.token_ids) == expected


def test_scoring_sees_the_affixes_that_a_reply_would(strict_engine):
    engine = strict_engine()
    runtime, affixes = engine._runtime, {"user": ("[U]", "[/U]"), "assistant": ("[A]", "[/A]")}
    runtime.model = dataclasses.replace(
        runtime.model, text=dataclasses.replace(runtime.model.text, role_affixes=affixes)
    )
    session = prefilled(engine, random_ids(9))
    scores = session.run_text_scoring([[token] for token in range(VOCABULARY)]).scores
    reply = session.run_decode(max_output_tokens=1)
    assert reply.token_ids == [[np.argmax(scores)]] and reply.scores == pytest.approx([max(scores)], abs=1e-5)


def test_a_context_of_4096_is_usable_to_its_last_token(tmp_path, backend):
    with lm.Engine(tiny_checkpoint(tmp_path, "mistral-window"), BACKENDS[backend], 4096) as engine:
        session = prefilled(engine, random_ids(4094))
        reply = session.run_decode()
        assert (reply.token_lengths, reply.finish_reasons, session.token_count) == ([2], ["context"], 4096)


def test_a_token_that_only_the_tokenizer_has_is_refused(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"<cat {number}>" for number in range(VOCABULARY)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with lm.Engine(folder, lm.Backend.CPU()) as engine:
        session, text = prefilled(engine, random_ids(5)), f"<cat {VOCABULARY - 1}>"
        for call in (session.run_prefill, session.run_text_scoring, engine.generate):
            with pytest.raises(lm.InvalidArgumentError, match=f"{text}.* only {VOCABULARY} tokens"):
                call([text])
        assert session.token_count == 5


def test_the_whole_context_is_usable(strict_engine):
    engine = strict_engine(max_num_tokens=32)
    session = prefilled(engine, random_ids(20))
    with pytest.raises(lm.ContextLengthError, match=r"33 tokens.* 32"):
        session.run_prefill([[30] * 13])
    with pytest.raises(lm.ContextLengthError, match="target"):
        session.run_text_scoring([[30] * 13])
    assert len(session.run_text_scoring([[30] * 12]).token_scores[0]) == 12
    reply = session.run_decode()
    assert reply.token_ids == [cold_run(engine, random_ids(20), 12)] and reply.finish_reasons == ["context"]
    again = session.run_decode()
    assert (again.texts, again.finish_reasons, session.token_count) == ([""], ["context"], 32)


def test_a_stop_string_is_never_emitted_and_a_false_start_is(strict_engine):
    engine = strict_engine()
    for pattern, text in [("one\nUse two\nUser: three", "one\nUse two"), ("one\nUs", "one\nUs")]:
        session = engine.create_session()
        session.run_prefill(["Hi"])
        stream = session.run_decode_async(stop_strings=["\nUser:"], response_format=lm.ResponseFormat.regex(pattern))
        chunks = [chunk.texts[0] for chunk in stream]
        assert "".join(chunks) == text and all(chunks) and stream.finish_reason == "stop"


def test_characters_that_span_tokens_arrive_whole(strict_engine):
    chunks = prefilled(strict_engine(), [2]).run_decode_async(response_format=lm.ResponseFormat.regex("🙂漢"))
    assert [chunk.texts[0] for chunk in chunks] == ["🙂", "漢"] and chunks.finish_reason == "stop"


def test_candidates_share_one_prefill_and_their_steps(strict_engine):
    engine, sampler = strict_engine(), lm.SamplerConfig(temperature=2, seed=5)
    session = prefilled(engine, random_ids(30), sampler_config=sampler, num_output_candidates=4)
    twin = session.clone()
    reply = session.run_decode(max_output_tokens=10)
    assert (executor_of(engine).rows("prefill"), executor_of(engine).rows("decode")) == ([29], [4] * 10)
    assert len(set(reply.texts)) == 4 and session.token_ids == random_ids(30) + reply.token_ids[0]
    assert reply.token_ids[0] == decode(prefilled(engine, random_ids(30), sampler_config=sampler), 10)
    chunks = [chunk.texts for chunk in twin.run_decode_async(max_output_tokens=10)]
    assert ["".join(texts) for texts in zip(*chunks, strict=True)] == reply.texts


def test_each_candidate_has_its_own_constraint(strict_engine):
    session = strict_engine().create_session(sampler_config=lm.SamplerConfig(temperature=2), num_output_candidates=3)
    session.run_prefill(["Hi"])
    texts = session.run_decode(response_format=lm.ResponseFormat.regex(r"[0-9]{2,6}!")).texts
    assert len(texts) == 3 and all(re.fullmatch(r"[0-9]{2,6}!", text) for text in texts)


def test_checkpoints_outlive_rewinds(strict_engine):
    session = prefilled(strict_engine(), random_ids(9))
    session.save_checkpoint("prompt")
    reply = decode(session, 5)
    session.save_checkpoint("reply")
    session.rewind_to_checkpoint("prompt")
    session.run_prefill([[30]])
    session.rewind_to_checkpoint("reply")
    assert session.token_ids == random_ids(9) + reply
    with pytest.raises(lm.InvalidArgumentError, match="'prompt', 'reply'"):
        session.rewind_to_checkpoint("other")
    with pytest.raises(lm.InvalidArgumentError, match="has 14"):
        session.rewind_to_step(15)


def test_streams_are_lazy_and_a_newer_call_ends_an_older_one(strict_engine):
    engine = strict_engine()
    session = prefilled(engine, random_ids(9))
    older = session.run_decode_async()
    assert executor_of(engine).rows("decode") == []
    next(older)
    held = session.token_ids
    assert decode(session, 4) == cold_run(engine, held, 4)
    assert list(older) == [] and older.finish_reason == "cancelled" and session.token_count == len(held) + 4


def test_asyncio_iteration(strict_engine):
    session = prefilled(strict_engine(), random_ids(9), max_output_tokens=12)

    async def read(stream):
        return "".join([chunk.texts[0] async for chunk in stream])

    assert asyncio.run(read(session.clone().run_decode_async())) == session.run_decode().texts[0]


def test_numpy_numbers_and_iterators_act_like_plain_values(tiny_models):
    def reply(number, many):
        engine = lm.Engine(tiny_models / "llama_f32.hf", lm.Backend.CPU(thread_count=number(2)), -1)
        session = engine.create_session(sampler_config=lm.SamplerConfig(top_k=number(5), seed=number(1)))
        session.run_prefill([random_ids(250)])
        banned = lm.SuppressTokensConfig(many(range(300)))
        (ids,) = session.run_decode(
            max_output_tokens=number(9), suppress_tokens_config=banned, stop_strings=None
        ).token_ids
        return ids, engine.detokenize(many(ids))

    assert reply(np.uint8, iter) == reply(int, list)


def test_misuse_is_named(strict_engine):
    session = strict_engine().create_session()
    with pytest.raises(lm.InvalidArgumentError, match="run_prefill"):
        session.run_decode()
    with pytest.raises(lm.InvalidArgumentError, match="A session takes"):
        session.run_prefill({"role": "user", "content": "Hi"})
    session.run_prefill(["Hi"])
    with pytest.raises(TypeError, match="max_tokens"):
        session.run_decode(max_tokens=3)
    with pytest.warns(RuntimeWarning, match="debugger"):
        assert session.get_debug_artifacts() is None
