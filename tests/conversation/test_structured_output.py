import dataclasses
import json
import re

import pytest

import litert_lm as lm
from tests.support.chat import TOKENIZER

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Zürich", "東京"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}


@pytest.mark.parametrize("name", ["llama_f32.hf", "gemma3_f32_sp.litertlm"])
def test_a_random_model_keeps_to_the_format(tiny_models, name):
    with lm.Engine(tiny_models / name, lm.Backend.CPU()) as engine:
        for seed in range(3):
            chat = engine.create_conversation(sampler_config=lm.SamplerConfig(temperature=2.0, seed=seed))
            reply = chat.send_message("q", response_format=lm.ResponseFormat.json(SCHEMA))
            data = json.loads(str(reply))
            assert (reply.finish_reason, list(data)) == ("stop", ["city", "days"])
            assert data["city"] in ("Zürich", "東京") and set(data["days"]) <= set(range(1, 8))
            pattern = r"(é|😀)\d{2}/[a-c] <end_of_turn>"
            assert re.fullmatch(pattern, str(chat.send_message("q", response_format=lm.ResponseFormat.regex(pattern))))


def test_digits_are_ascii_and_constants_exact(puppet):
    puppet.says("٣")
    assert str(puppet.chat().send_message("q", response_format=lm.ResponseFormat.regex(r"\d"))) in set("0123456789")
    with pytest.raises(lm.InvalidArgumentError, match="as a string"):
        puppet.chat().send_message("q", response_format=lm.ResponseFormat.json({"items": {"enum": [2**53 + 1]}}))


def test_markers_inside_data_are_text(puppet):
    text = '"<think>a</think>"'
    puppet.says([token for letter in text for token in TOKENIZER.encode(letter)] + [1])
    assert str(puppet.chat().send_message("q", response_format=lm.ResponseFormat.json({"type": "string"}))) == text


def test_a_format_and_tools_work_together(puppet):
    def year():
        return 1999

    digits = lm.ResponseFormat.regex("[0-9]{4}")
    puppet.says('<tool_call>\n{"name": "year", "arguments": {}}\n</tool_call>', "1999")
    chat = puppet.chat(tools=[year])
    assert (str(chat.send_message("q", response_format=digits)), len(chat.history)) == ("1999", 4)
    puppet.says("1 or so")
    assert re.fullmatch("1[0-9]{3}", str(chat.send_message("q", response_format=digits)))


def test_the_empty_schema_is_any_object(puppet):
    puppet.says('{"a": [1]}', "1")
    chat, any_object = puppet.chat(thinking_config=lm.ThinkingConfig(False)), lm.ResponseFormat.json({})
    assert str(chat.send_message("q", response_format=any_object)) == '{"a": [1]}'
    assert str(chat.send_message("q", response_format=any_object, max_output_tokens=1)) == "{"


def test_the_models_stop_strings_do_not_cut_a_format(puppet):
    runtime, form = puppet.engine._runtime, lm.ResponseFormat.regex("a User: b")
    runtime.stops = dataclasses.replace(runtime.stops, strings=("User:",))
    assert str(puppet.chat().send_message("q", response_format=form)) == "a User: b"
    assert puppet.engine.generate("q", response_format=form) == "a User: b"
    puppet.says("a User: b")
    assert str(puppet.chat().send_message("q")) == "a "
