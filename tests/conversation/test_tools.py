import dataclasses
import datetime
import enum
import functools
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pytest

import litert_lm as lm
from litert_lm.text.tools.json_calls import QWEN
from tests.support.chat import PARTS, prompt_of


def add(a: int, b: Literal[1, 2] = 1):
    """Adds two numbers.

    Args:
        a: The first,
            on two lines.
        b (int): The second.

    Returns:
        a: Not an argument.
    """
    return a + b


def fail():
    raise OSError("no disk")


def call(name, **arguments):
    return QWEN.call_text(lm.ToolCall(name, arguments))


def results(chat):
    return [part.response for message in chat.history if message["role"] == "tool" for part in message.contents]


class Unit(enum.Enum):
    CELSIUS = "C"


@dataclasses.dataclass
class Place:
    unit: Unit
    near: "Place | None" = None


class Range(TypedDict):
    low: float
    high: NotRequired[float]


UNIT = {"type": "string", "enum": ["C"]}
NUMBER = {"type": "number"}


def test_a_description_comes_from_the_signature_and_the_docstring():
    properties = {
        "a": {"type": "integer", "description": "The first, on two lines."},
        "b": {"type": "integer", "enum": [1, 2], "description": "The second."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    assert lm.tool_from_function(add).get_tool_description() == {
        "type": "function",
        "function": {"name": "add", "description": "Adds two numbers.", "parameters": parameters},
    }
    fixed = lm.tool_from_function(functools.partial(add, b=2))
    assert list(fixed.get_tool_description()["function"]["parameters"]["properties"]) == ["a"]
    with pytest.raises(TypeError, match="no argument 'b'"):
        fixed.execute({"a": 1, "b": 1})


@pytest.mark.parametrize(
    ("annotation", "schema", "sent", "received"),
    [
        (int, {"type": "integer"}, "3", 3),
        ("int | None", {"type": ["integer", "null"]}, None, None),
        (int | str, {"type": ["integer", "string"]}, "3", "3"),
        (Literal["a"] | None, {"type": ["string", "null"], "enum": ["a", None]}, "a", "a"),
        (Annotated[bool, "On?"], {"type": "boolean", "description": "On?"}, True, True),
        (dict[str, float], {"type": "object", "additionalProperties": NUMBER}, {"a": 1}, {"a": 1.0}),
        (set[Unit], {"type": "array", "items": UNIT}, ["C"], {Unit.CELSIUS}),
        (
            tuple[float, Unit],
            {"type": "array", "prefixItems": [NUMBER, UNIT], "minItems": 2, "maxItems": 2},
            [1, "C"],
            (1, Unit.CELSIUS),
        ),
        (datetime.date, {"type": "string", "format": "date"}, "2020-02-29", datetime.date(2020, 2, 29)),
        (
            Range,
            {"type": "object", "properties": {"low": NUMBER, "high": NUMBER}, "required": ["low"]},
            {"low": 1},
            {"low": 1},
        ),
        (
            Place,
            {
                "type": "object",
                "properties": {"unit": UNIT, "near": {"type": ["object", "null"]}},
                "required": ["unit"],
            },
            {"unit": "C", "near": {"unit": "C"}},
            Place(Unit.CELSIUS, Place(Unit.CELSIUS)),
        ),
        (Any, {}, [1], [1]),
    ],
)
def test_each_type_has_its_schema_and_arrives_as_itself(annotation, schema, sent, received):
    def echo(value, /):
        return value

    echo.__annotations__["value"] = annotation
    tool = lm.tool_from_function(echo)
    assert tool.get_tool_description()["function"]["parameters"]["properties"] == {"value": schema}
    assert tool.execute({"value": sent}) == received


def test_two_calls_in_one_streamed_turn_run_in_order(puppet):
    puppet.says("Wait." + call("add", a=1) + "\n" + call("add", a=5, b=2), "Done")
    chat = puppet.chat(tools=[add])
    stream = chat.send_message_async("q")
    assert "".join(map(str, stream)) == "Wait.Done"
    assert (results(chat), stream.finish_reason) == ([2, 7], "stop")
    assert chat.history[2] == lm.Message.tool(lm.Contents.of(*(lm.Content.ToolResponse("add", n) for n in (2, 7))))
    assert "<|im_start|>tool\n2<|im_end|>\n<|im_start|>tool\n7<|im_end|>" in prompt_of(chat)


def test_gemma_4s_quote_tokens_are_not_part_of_the_argument(puppet):
    async def shout(text: str):
        return Place(Unit.CELSIUS) if text == "a, b" else None

    puppet.says('<|tool_call>call:shout{text:<|"|>a, b<|"|>}<tool_call|><|tool_response>')
    puppet.script[-1:] = puppet.engine.tokenize("ok<turn|>")
    chat = puppet.chat(tools=[shout], chat_template=PARTS)
    assert (str(chat.send_message("q")), results(chat)) == ("ok", [{"unit": "C", "near": None}])


def test_failures_go_to_the_model_as_text(puppet):
    puppet.says(call("fail") + call("sub") + call("add", a="x") + call("add", a=1, b=3), "Sorry")
    chat = puppet.chat(tools=[add, fail])
    assert str(chat.send_message("q")) == "Sorry"
    for result, part in zip(results(chat), ["no disk", "no tool 'sub'", "argument 'a'", "argument 'b'"], strict=True):
        assert result.startswith("Error: ") and part in result


@pytest.mark.parametrize("tools", [[add], []])
def test_a_malformed_call_reaches_the_caller_as_text(puppet, tools):
    puppet.says(text := '<tool_call>{"name": add}</tool_call>')
    assert puppet.chat(tools=tools).send_message("q") == lm.Message.model(text)


def test_calling_tools_by_hand(puppet):
    puppet.says(call("add", a=1), "Two")
    chat = puppet.chat(tools=[add], automatic_tool_calling=False)
    stream = chat.send_message_async("q")
    expected = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}],
    }
    assert (list(stream), stream.message, stream.finish_reason) == ([expected], expected, "tool_call")
    assert str(chat.send_message(lm.Message.tool(lm.Contents.of(lm.Content.ToolResponse("add", 2))))) == "Two"


def test_a_reply_that_is_cut_runs_no_tool(puppet):
    puppet.says(call("add", a=1) + call("add", a=2))
    chat = puppet.chat(tools=[add])
    reply = chat.send_message("q", max_output_tokens=50)
    assert (len(reply.tool_calls), reply.finish_reason, results(chat)) == (1, "length", [])


def test_the_handler_approves_and_edits(puppet):
    class Handler(lm.ToolEventHandler):
        def approve_tool_call(self, tool_call):
            return tool_call["function"]["name"] == "add"

        def process_tool_response(self, tool_response):
            return {"sum": tool_response}

    puppet.says(call("fail") + call("add", a=1), "ok", call("fail"))
    chat = puppet.chat(tools=[add, fail], tool_event_handler=Handler())
    chat.send_message("q")
    assert chat.send_message("r").tool_calls == [lm.ToolCall("fail", {})]
    assert results(chat) == ["Error: the call was not approved", {"sum": 2}]


def test_an_async_handler_is_obeyed(puppet):
    class Handler(lm.ToolEventHandler):
        async def approve_tool_call(self, tool_call):
            return tool_call["function"]["name"] == "add"

        async def process_tool_response(self, tool_response):
            return -tool_response

    puppet.says(call("fail") + call("add", a=1), "ok")
    chat = puppet.chat(tools=[add, fail], tool_event_handler=Handler())
    chat.send_message("q")
    assert results(chat) == ["Error: the call was not approved", -2]


def test_positional_arguments_and_odd_results(puppet):
    def by_day(first: int = 1, second: int = 2, /):
        return {datetime.date(2020, 1, 1): (first, second)}

    def slow():
        raise TimeoutError

    puppet.says(call("by_day", second=5) + call("slow"), "ok")
    chat = puppet.chat(tools=[by_day, slow])
    chat.send_message("q")
    assert results(chat) == [{"2020-01-01": [1, 5]}, "Error: TimeoutError()"]


def test_the_loop_ends_after_25_rounds(puppet):
    runs = []

    def f():
        runs.append(1)

    puppet.says(*['<tool_call>{"name":"f"}</tool_call>'] * 26)
    chat = puppet.chat(tools=[f])
    with pytest.raises(RuntimeError, match="limit of 25"):
        chat.send_message("q")
    assert (len(runs), chat.history) == (25, [])


def test_a_tool_cannot_send_to_its_own_conversation(puppet):
    def ask():
        return chat.send_message("inner")

    puppet.says(call("ask"), "ok")
    chat = puppet.chat(tools=[ask])
    chat.send_message("q")
    assert "Use a clone" in results(chat)[0]


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, name):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named(name)]}}


@pytest.mark.parametrize(
    ("choice", "script", "names"),
    [
        ("auto", call("add", a=1), ["add"]),
        ("none", call("add", a=1), []),
        ("required", call("add", a=1), ["add"]),
        (named("fail"), call("add", a=1), ["fail"]),
        (allowed("required", "fail"), "No.", ["fail"]),
        (allowed("auto", "fail"), "No.", []),
        (allowed("auto", "fail"), "<tool_call>", ["fail"]),
    ],
)
def test_tool_choice(puppet, choice, script, names):
    puppet.says(script)
    chat = puppet.chat(tools=[add, fail], automatic_tool_calling=False, max_output_tokens=70)
    reply = chat.send_message("q", tool_choice=choice, thinking_config=lm.ThinkingConfig(enable_thinking=False))
    assert [made.name for made in reply.tool_calls][:1] == names


def test_a_forced_call_is_for_the_first_round_only(puppet):
    puppet.says(call("fail"), "ok")
    assert str(puppet.chat(tools=[fail]).send_message("q", tool_choice="required")) == "ok"


def test_constrained_decoding_makes_a_call_valid(puppet):
    puppet.says("So <tool_call>oops")
    config = lm.ConstrainedDecodingConfig()
    chat = puppet.chat(tools=[fail], automatic_tool_calling=False, constrained_decoding_config=config)
    reply = chat.send_message("q", max_output_tokens=70)
    assert (str(reply)[:3], reply.tool_calls[0]) == ("So ", lm.ToolCall("fail", {}))


@pytest.mark.parametrize("tools", [[add, add], ["add"], add])
def test_bad_tools_are_refused(puppet, tools):
    with pytest.raises(lm.InvalidArgumentError):
        puppet.chat(tools=tools)


def test_a_stop_string_does_not_cut_a_call(puppet):
    puppet.says("So" + call("add", a=1), "Two\nand more")
    chat = puppet.chat(tools=[add])
    assert (str(chat.send_message("q", stop_strings=["\n", "o!"])), results(chat)) == ("Two", [2])
    assert str(chat.history[1]) == "So"
