import copy
import json
import pickle

import pytest

from litert_lm import Content, Contents, InvalidArgumentError, Message, Role, ToolCall, Usage

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def test_a_message_is_its_json():
    assert Message.user("hi") == {"role": "user", "content": [{"type": "text", "text": "hi"}]}
    assert Message.model(tool_calls=[ToolCall("add", {"a": 1})]) == {"role": "assistant", "tool_calls": [CALL]}
    assert Message.tool(Contents.of(Content.ToolResponse("add", 2))) == {
        "role": "tool",
        "content": [{"type": "tool_response", "name": "add", "response": 2}],
    }


def test_every_kind_of_part_survives_json():
    media = [Content.ImageBytes(b"\0\xff"), Content.ImageFile("/a"), Content.AudioBytes(b"1"), Content.AudioFile("/b")]
    contents = Contents.of("a", *media, "b")
    again = Message.from_json(json.loads(json.dumps(Message.user(contents))))
    assert again.contents == contents
    assert str(again) == "ab"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda message: pickle.loads(pickle.dumps(message))])
def test_copies_keep_keys_and_attributes(duplicate):
    message = Message.model("hi", [ToolCall("add", {"a": 1}, id="7")], {"thought": "hm"})
    message.usage = Usage(1, 2)
    again = duplicate(message)
    assert (again, str(again), again.tool_calls, again.usage.total_tokens) == (message, "hi", message.tool_calls, 3)
    assert "usage" not in again


def test_keys_and_attributes_follow_each_other():
    message = Message.user("a")
    assert message.contents == [Content.Text("a")]
    message.update(role="model", content="b")
    assert (message.role, str(message)) == (Role.MODEL, "b")
    message.contents.append(Content.Text("c"))
    message.channels["thought"] = "hm"
    assert Message.from_json(message.to_json()) == {
        "role": "model",
        "content": Contents.of("b", "c").to_json(),
        "channels": {"thought": "hm"},
    }
    message.contents = Contents.empty()
    assert "content" not in message


def test_unknown_keys_and_string_content_are_kept():
    data = {"role": "user", "content": "hi", "name": "Ada"}
    message = Message.from_json(data)
    assert (str(message), message.to_json()) == ("hi", data)


def test_arguments_may_be_json_text():
    assert ToolCall.from_json({"function": {"name": "add", "arguments": '{"a": 1}'}}).to_json() == CALL
    with pytest.raises(InvalidArgumentError, match="object of arguments"):
        ToolCall.from_json({"function": {"name": "add", "arguments": "{"}})
