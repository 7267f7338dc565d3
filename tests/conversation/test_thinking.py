import pytest

import litert_lm as lm
from tests.support.chat import PARTS, TOKENIZER, prompt_of

DIGITS = lm.ResponseFormat.regex("[0-9]{2}")


def test_thinking_streams_in_its_channel(puppet):
    puppet.says("<think>ab</think>\n\nc")
    stream = puppet.chat().send_message_async("q")
    assert [(chunk.channels, str(chunk)) for chunk in stream] == [
        ({"thought": "a"}, ""),
        ({"thought": "b"}, ""),
        ({}, "c"),
    ]
    assert stream.message == lm.Message.model("c", channels={"thought": "ab"})


def test_a_template_may_open_the_channel_and_gemma_4_has_its_own(puppet):
    puppet.says("a</think>b", "<|channel>thought\na<channel|>b")
    expected = lm.Message.model("b", channels={"thought": "a"})
    assert puppet.chat(extra_context={"open_thinking": True}).send_message("q") == expected
    assert puppet.chat(chat_template=PARTS).send_message("q") == expected


def test_a_turn_after_dropped_thinking_equals_a_cold_run(puppet):
    puppet.says("<think>long thoughts</think>\n\nhello")
    chat = puppet.chat(max_output_tokens=30)
    chat.send_message("q")
    cold = puppet.chat(max_output_tokens=30, messages=chat.history)
    assert chat.send_message("r") == cold.send_message("r")
    assert chat._context.tokens == cold._context.tokens
    assert TOKENIZER.markers["<think>"] not in chat._context.tokens[:40]


@pytest.mark.parametrize(("filtered", "kept"), [(True, False), (False, True)])
def test_the_filter_decides_whether_thinking_stays_in_the_context(puppet, filtered, kept):
    puppet.says("<think>secret</think>a", "b")
    chat = puppet.chat(filter_channel_content_from_kv_cache=filtered)
    chat.send_message("q")
    chat.send_message("r")
    assert ("secret" in prompt_of(chat), chat.history[1].channels) == (kept, {"thought": "secret"})


@pytest.mark.parametrize(
    ("config", "thought"),
    [(lm.ThinkingConfig(True, 3), "123"), (lm.ThinkingConfig(True, 99), "123456"), (lm.ThinkingConfig(False), None)],
)
def test_a_budget_closes_the_channel(puppet, config, thought):
    puppet.says("<think>123456</think>a")
    reply = puppet.chat(thinking_config=config).send_message("q")
    assert (reply.channels.get("thought"), str(reply)) == (thought, "a")


def test_a_budget_on_a_model_without_a_channel_is_an_error(tiny_models):
    with lm.Engine(tiny_models / "llama_f32.hf", lm.Backend.CPU()) as engine:
        chat = engine.create_conversation(thinking_config=lm.ThinkingConfig(True, 3))
        with pytest.raises(lm.UnsupportedError, match="no thinking channel"):
            chat.send_message("q")


@pytest.mark.parametrize(("script", "thought"), [("<think>ab</think>42", "ab"), ("42", None)])
def test_a_format_applies_to_the_answer_alone(puppet, script, thought):
    puppet.says(script)
    reply = puppet.chat().send_message("q", response_format=DIGITS)
    assert (reply.channels.get("thought"), str(reply)) == (thought, "42")


def test_a_reply_with_a_format_cannot_end_while_thinking(puppet):
    puppet.says("<think>a")
    reply = puppet.chat().send_message("q", response_format=DIGITS, thinking_config=lm.ThinkingConfig(True, 5))
    assert str(reply).isdigit()


@pytest.mark.parametrize("limit", [None, 15])
def test_stop_strings_count_in_the_answer_alone(puppet, limit):
    """With the limit, the stop string ends on the last token allowed."""
    puppet.says("<think>a\n\nb</think>\n\nc\nd e\n\nf")
    stream = puppet.chat().send_message_async("q", stop_strings="\n\n", max_output_tokens=limit)
    assert "".join(map(str, stream)) == str(stream.message) == "c\nd e"
    assert (stream.message.channels, stream.finish_reason) == ({"thought": "a\n\nb"}, "stop")
