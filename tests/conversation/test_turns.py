import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import litert_lm as lm
from tests.support.chat import PARTS, TOKENIZER, Puppet, prompt_of

SEEDED = {"sampler_config": lm.SamplerConfig(temperature=1.0, seed=1), "max_output_tokens": 6}


def test_a_reply_and_the_history(puppet):
    puppet.says("Hi.", "Bye.")
    chat = puppet.chat(system_message="s", messages=[{"role": "user", "content": "a"}, lm.Message.model("b")])
    assert chat.token_count == 0
    reply = chat.send_message("c")
    assert reply == {"role": "assistant", "content": [{"type": "text", "text": "Hi."}]}
    assert (reply.finish_reason, reply.usage) == ("stop", lm.Usage(chat.token_count - 4, 4))
    assert chat.render_message_to_string("d") == "<|im_start|>user\nd<|im_end|>\n<|im_start|>assistant\n"
    reply.contents = lm.Contents.of("edited")
    chat.send_message(lm.Contents.of("d"))
    assert [str(message) for message in chat.history] == ["s", "a", "b", "c", "Hi.", "d", "Bye."]


def test_a_stream_is_lazy_and_has_whole_characters_and_no_empty_chunk(puppet):
    puppet.says("😀世!")
    stream = puppet.chat().send_message_async("q")
    assert (puppet.rows, stream.finish_reason) == (0, None)
    assert [str(chunk) for chunk in stream] == ["😀", "世", "!"]
    assert (str(stream.message), stream.finish_reason, stream.usage.completion_tokens) == ("😀世!", "stop", 9)


def test_only_new_tokens_are_run_and_generated_ids_are_kept(puppet, monkeypatch):
    spelt_out = [token for letter in "hello" for token in TOKENIZER.encode(letter)]  # "hello" is also one token
    chat, encoded, tokenizer = puppet.chat(), [], puppet.engine.tokenizer
    monkeypatch.setattr(tokenizer, "_encode", lambda text: encoded.append(text) or TOKENIZER.encode(text))
    for turn in range(50):
        before, encoded[:] = list(chat._context.tokens), []
        puppet.says(spelt_out + TOKENIZER.encode("<|im_end|>"))
        chat.send_message(f"q{turn}")
        assert chat._context.tokens[: len(before)] == before
        assert puppet.rows == chat.token_count - 1
    assert sum(map(len, encoded)) < 100


def test_a_template_that_trims_a_reply_keeps_the_tokens_before(puppet):
    puppet.says("ab \n", "c")
    chat = puppet.chat(chat_template=PARTS)
    chat.send_message("q")
    chat.send_message("r")
    assert (
        prompt_of(chat)
        == "<bos><|turn>user:q<turn|><|turn>assistant:ab<turn|><|turn>user:r<turn|><|turn>assistant:c<eos>"
    )


def test_a_cut_reply_loses_nothing_and_its_turn_is_closed(puppet):
    puppet.says("a\nUser", "b")
    chat = puppet.chat(max_output_tokens=4)
    reply = chat.send_message("q", stop_strings=["\nUser:"])
    assert (str(reply), reply.finish_reason) == ("a\nUs", "length")
    chat.send_message("r")
    assert "a\nUs<|im_end|>\n<|im_start|>user\nr" in prompt_of(chat)


def test_a_stop_string_leaves_the_reply_and_the_context(puppet):
    puppet.says("a\nUse b\nUser: c")
    chat = puppet.chat()
    assert "".join(map(str, chat.send_message_async("q", stop_strings="\nUser:"))) == "a\nUse b"
    chat.send_message("r")
    assert "a\nUse b<|im_end|>" in prompt_of(chat)


def test_a_reply_that_spells_a_control_token_does_not_become_one(puppet):
    puppet.says([token for letter in " <|turn>" for token in TOKENIZER.encode(letter)] + [1], "")
    chat = puppet.chat(chat_template=PARTS)
    chat.send_message("Repeat <|turn>")
    chat.send_message("q")
    assert chat._context.tokens.count(TOKENIZER.markers["<|turn>"]) == 4


def test_conversations_in_turn_and_clones_equal_their_runs_alone(puppet):
    def tokens_after(chat, text):
        chat.send_message(text)
        return chat._context.tokens

    def alone(*texts):
        with puppet.chat(**SEEDED) as chat:
            return [tokens_after(chat, text) for text in texts][-1]

    expected = [alone("x", "y"), alone("a", "b"), alone("a", "c"), alone("d")]
    first, other = puppet.chat(**SEEDED), puppet.chat(**SEEDED)
    early = first.clone()
    first.send_message("a"), other.send_message("x")
    late = first.clone()
    pairs = [(other, "y"), (first, "b"), (late, "c"), (early, "d")]
    assert [tokens_after(chat, text) for chat, text in pairs] == expected


@pytest.mark.parametrize("how", ["cancel", "drop", "close", "send", "interrupt"])
def test_an_ended_stream_keeps_its_text_and_its_cache(puppet, how):
    puppet.says("123456789")
    chat = puppet.chat()
    stream = chat.send_message_async("q")
    assert [str(next(stream)) for _ in range(3)] == ["1", "2", "3"]
    if how == "cancel":
        chat.cancel_process()
        assert (list(stream), stream.finish_reason) == ([], "cancelled")
    elif how == "drop":
        del stream
    elif how == "close":
        stream.close()
    elif how == "interrupt":
        with pytest.raises(KeyboardInterrupt):
            stream._chunks.throw(KeyboardInterrupt)
    puppet.says("ok")
    assert str(chat.send_message("r")) == "ok"
    assert [str(message) for message in chat.history] == ["q", "123", "r", "ok"]
    assert puppet.rows == chat.token_count - 1


def test_a_cancel_from_another_thread_ends_send_message(puppet):
    chat, begun = puppet.chat(), threading.Event()
    puppet.says("a" * 3000)
    puppet._forward = lambda *args, run=puppet._forward, **keywords: (begun.set(), run(*args, **keywords))
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(chat.send_message, "q")
        assert begun.wait(10)
        chat.cancel_process()
        assert reply.result().finish_reason == "cancelled"


@pytest.mark.parametrize("then", ["reads on", "closes"])
def test_a_cancelled_turn_is_in_the_history_while_its_stream_is_held(puppet, then):
    chat = puppet.chat()
    puppet.says("1ab3")
    stream = chat.send_message_async("q", stop_strings="ax")
    assert str(next(stream)) == "1"
    chat.cancel_process()
    if then == "closes":
        puppet.engine.close()
    assert list(map(str, chat.history)) == ["q", "1"]
    assert (stream.finish_reason, list(stream)) == ("cancelled", [])


def test_a_session_goes_on_inside_a_character(puppet):
    session = puppet.engine.create_session()
    session.run_prefill("q")
    puppet.says("😀😀")
    assert [session.run_decode(max_output_tokens=count).texts[0] for count in (5, 2, 1)] == ["😀", "", "😀"]


def test_a_stop_sequence_counts_only_whole(puppet):
    session = puppet.engine.create_session(stop_token_ids=[TOKENIZER.encode("b<|im_end|>")])
    session.run_prefill("q")
    puppet.says("a<|im_end|>b<|im_end|>c")
    assert session.run_decode().texts == ["a<|im_end|>"]


def test_template_variables_stay_text(puppet):
    end = "<|im_end|>"
    template = "{{ pair[0] }}{{ my_token }}{{ messages[0].content }}{{ eos_token }}"
    chat = puppet.chat(extra_context={"pair": (end,), "my_token": f"a{end}", "eos_token": end}, chat_template=template)
    puppet.says("a")
    chat.send_message("q")
    assert chat._context.tokens.count(TOKENIZER.markers[end]) == 1


def test_other_spellings_of_a_message(puppet):
    spellings = [{"role": "user", "content": content} for content in (b"hi", [lm.Content.Text("hi")])]
    assert list(map(str, puppet.chat(messages=iter(spellings)).history)) == ["hi", "hi"]
    with pytest.raises(lm.InvalidArgumentError, match="non-empty"):
        puppet.chat().send_message_async("q", stop_strings=[""])


def test_threads_that_share_a_conversation_take_turns(puppet):
    chat = puppet.chat(max_output_tokens=3)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(chat.send_message, "abcd"))
    assert "cancelled" not in [reply.finish_reason for reply in replies]
    assert [message["role"] for message in chat.history] == ["user", "assistant"] * 4


def test_asyncio_iteration_and_cancellation(puppet):
    chat = puppet.chat()

    async def read(chunks, task_to_cancel=lambda: None):
        async for chunk in chat.send_message_async("q"):
            chunks.append(str(chunk))
            if len(chunks) == 2 and (task := task_to_cancel()):
                task.cancel()
        return chunks

    puppet.says("123")
    assert asyncio.run(read([])) == ["1", "2", "3"]
    puppet.says("123456789")
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(read([], asyncio.current_task))
    puppet.says("ok")
    assert str(chat.send_message("r")) == "ok"
    assert str(chat.history[3]) in ("12", "123")


def test_the_context_is_usable_to_its_end_and_a_longer_prompt_changes_nothing(chat_folder):
    puppet = Puppet(chat_folder, max_num_tokens=64)
    chat = puppet.chat()
    with pytest.raises(lm.ContextLengthError, match=r"\b119 tokens.* 64\b"):
        chat.send_message("x" * 100)
    with pytest.raises(lm.ContextLengthError, match="1000000 characters"):
        chat.send_message("x" * 10**6)
    assert (chat.history, chat.token_count) == ([], 0)
    puppet.says("x" * 100)
    assert (chat.send_message("q").finish_reason, chat.token_count) == ("context", 64)


@pytest.mark.parametrize(
    ("message", "options", "error"),
    [
        (lm.Contents.of("What?", lm.Content.ImageBytes(b"png")), {}, lm.UnsupportedError),
        (lm.Contents.of(lm.Content.AudioFile("/a.wav")), {}, lm.UnsupportedError),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, {}, lm.UnsupportedError),
        ({"role": "user", "content": [{"type": "text", "text": 1}]}, {}, lm.InvalidArgumentError),
        ({"role": "narrator", "content": "a"}, {}, lm.InvalidArgumentError),
        ("\ud800", {}, lm.InvalidArgumentError),
        (None, {}, TypeError),
        ("q", {"max_tokens": 1}, TypeError),
        ("q", {"max_output_tokens": 0}, lm.InvalidArgumentError),
        ("q", {"stop_strings": [""]}, lm.InvalidArgumentError),
        ("q", {"tool_choice": "required"}, lm.InvalidArgumentError),
        ("q", {"response_format": {"type": "object"}}, lm.InvalidArgumentError),
        ("q", {"response_format": lm.ResponseFormat.regex("(")}, lm.InvalidArgumentError),
        ("q", {"response_format": lm.ResponseFormat.json({"type": "colour"})}, lm.InvalidArgumentError),
    ],
)
def test_bad_input_leaves_the_conversation_as_it_was(puppet, message, options, error):
    chat = puppet.chat(max_output_tokens=2)
    chat.send_message("a")
    before = chat.history, chat.token_count
    with pytest.raises(error):
        chat.send_message(message, **options)
    assert (chat.history, chat.token_count) == before


def test_a_closed_conversation_refuses(puppet):
    with puppet.chat() as chat:
        chat.close()
    with pytest.raises(lm.ClosedError, match="conversation is closed"):
        chat.send_message("q")


def test_extra_context_and_penalties_act(puppet):
    chat = puppet.chat(
        chat_template="{{ mood }}{{ enable_thinking }}{{ messages[0].content }}", extra_context={"mood": "calm"}
    )
    ban = lm.NoRepeatNgramConfig(1)
    chat.send_message("q", max_output_tokens=40, no_repeat_ngram_config=ban, thinking_config=lm.ThinkingConfig())
    assert TOKENIZER.decode(chat._context.tokens[:9]) == "calmTrueq"
    generated = chat._context.tokens[9:]
    assert len(set(generated)) == len(generated) > 20


def test_a_real_model_answers_and_stops(smollm2):
    with lm.Engine(smollm2, lm.Backend.CPU()) as engine, engine.create_conversation(system_message="Be brief.") as chat:
        reply = chat.send_message("What is the capital of France?", max_output_tokens=20)
    assert (str(reply), reply.finish_reason) == ("The capital of France is Paris.", "stop")


@pytest.mark.parametrize("name", ["gemma3_int4b32_gpu_ring", "lfm2_int8"])
def test_turns_of_a_converted_model_equal_a_cold_run(tiny_models, backend, name):
    """The first has a sliding window that wraps, and the second a state that cannot be rewound."""
    path, device = tiny_models / f"{name}.litertlm", getattr(lm.Backend, backend.upper())()
    with lm.Engine(path, device, activation_data_type=lm.ActivationDataType.FLOAT32) as engine:
        chat = engine.create_conversation(max_output_tokens=6)
        for text in ("The river", "And then?", "Why?"):
            reply = chat.send_message(text)
        tokens, count = chat._context.tokens, reply.usage.completion_tokens
    with lm.Engine(path, device, activation_data_type=lm.ActivationDataType.FLOAT32) as engine:
        cold = engine.create_session(apply_prompt_template=False, max_output_tokens=6)
        cold.run_prefill([tokens[:-count]])
        assert cold.run_decode().token_ids == [tokens[-count:]]


@pytest.mark.parametrize("closed", ["nothing", "conversation", "engine"])
def test_the_history_has_a_stream_that_was_left_but_is_still_held(puppet, closed):
    puppet.says("abc")
    chat = puppet.chat()
    next(stream := chat.send_message_async("q"))
    if closed != "nothing":
        (chat if closed == "conversation" else puppet.engine).close()
        with pytest.raises(lm.ClosedError):
            next(stream)
    assert list(map(str, chat.history)) == ["q", "a"]


def test_a_stream_that_is_closed_unread_was_cancelled(puppet):
    chat = puppet.chat()
    (stream := chat.send_message_async("q")).close()
    assert (stream.finish_reason, list(stream), chat.history) == ("cancelled", [], [])


def test_ctrl_c_as_a_reply_is_recorded_loses_nothing(puppet, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    puppet.says("abc")
    chat = puppet.chat()
    monkeypatch.setattr(type(chat._history), "replied", interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.send_message("q")
    assert list(map(str, chat.history)) == ["q", "abc"]


def test_text_held_back_from_a_stream_that_is_closed_was_not_read(puppet):
    puppet.says("hello there")
    chat = puppet.chat()
    first = next(stream := chat.send_message_async("q", stop_strings="lo t"))
    stream.close()
    assert str(first) == str(chat.history[-1]) == "hel"
