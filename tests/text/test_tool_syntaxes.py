import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litert_lm import ToolCall
from litert_lm.text.grammar import Grammars
from litert_lm.text.reply import ReplyReader
from litert_lm.text.tools.gemma import FUNCTION_GEMMA, GEMMA_4
from litert_lm.text.tools.json_calls import LLAMA_3, QWEN, QWEN_XML
from litert_lm.text.tools.python_calls import LFM_2, TOOL_CODE
from tests.support.chat import TOKENIZER

SYNTAXES = [GEMMA_4, FUNCTION_GEMMA, TOOL_CODE, LFM_2, QWEN, QWEN_XML, LLAMA_3]
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": ["integer", "null"], "minimum": 1, "maximum": 9},
    "flags": {"type": "array", "items": {"type": "boolean"}},
    "unit": {"type": "string", "enum": ["C", "F"]},
}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["unit"]}}


def read(syntax, text, size=1):
    reader = ReplyReader((), syntax, {"weather": WEATHER})
    deltas = [delta for start in range(0, len(text), size) for delta in reader.push(text[start : start + size])]
    deltas += reader.finish(complete=True)
    return "".join(text for _, text in deltas), reader.calls


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (GEMMA_4, '<|tool_call>call:weather{city:<|"|>a, b:{"c"}<|"|>,days:2}<tool_call|>'),
        (
            FUNCTION_GEMMA,
            '<start_function_call>call:weather{city:<escape>a, b:{"c"}<escape>, days: 2}<end_function_call>',
        ),
        (TOOL_CODE, "```tool_code\nprint(api.weather('a, b:{\"c\"}', days=2))\n```\n"),
        (TOOL_CODE, "```tool_code\nweather(city='a, b:{\"c\"}', days=2)```"),
        (LFM_2, "<|tool_call_start|>[weather(city='a, b:{\"c\"}', days=2)]<|tool_call_end|>"),
        (QWEN, '<tool_call>\n{"name": "weather", "arguments": {"city": "a, b:{\\"c\\"}", "days": 2}}\n</tool_call>'),
        (LLAMA_3, '<|python_tag|>{"name": "weather", "parameters": {"city": "a, b:{\\"c\\"}", "days": 2}}'),
    ],
)
def test_calls_as_models_write_them(syntax, text):
    size = len("<|python_tag|>") if syntax is LLAMA_3 else 1  # a token arrives whole
    assert read(syntax, text, size) == ("", [ToolCall("weather", {"city": 'a, b:{"c"}', "days": 2})])


strings = st.text("a1 \n\"'\\{}[]:,é<")
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | strings,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "b_1", "two words"]), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("syntax", SYNTAXES)
@settings(max_examples=30, derandomize=True, deadline=None)
@given(city=strings, flags=st.lists(values, max_size=3), size=st.integers(1, 9))
def test_any_call_is_read_back(syntax, city, flags, size):
    call = ToolCall("weather", {"city": city, "flags": flags})
    assert read(syntax, syntax.call_text(call), size) == ("", [call])


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (GEMMA_4, 'Well <|tool_call>call:weather{city:<|"|>a}<tool_call|> no'),
        (QWEN, '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>'),
        (QWEN, '<tool_call>{"name": "weather", "argu'),
        (QWEN, "<tool_call>" + "[" * 5000 + "</tool_call>"),
        (QWEN, '<tool_call>{"name": "weather", "arguments": {"city": "\\ud800"}}</tool_call>'),
        (QWEN_XML, "<tool_call><function=weather><parameter=city>a</function></tool_call>"),
        (TOOL_CODE, "```tool_code\nweather(city=open('x').read())\n```"),
        (TOOL_CODE, "```tool_code\nweather(days=1 + 1)\n```"),
        (TOOL_CODE, "```tool_code\nimport os\n```"),
        (LLAMA_3, '{"name": "Ada", "age": 36}'),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_malformed_call_stays_text(syntax, text):
    assert read(syntax, text, 3) == (text, [])


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_any_path_through_the_grammar_is_a_valid_call(syntax):
    grammars, draw = Grammars(TOKENIZER, 512, [1]), random.Random(0)
    for _ in range(12):
        constraint, ids = grammars.reply(None, syntax, [WEATHER], must_call=True), []
        while ids[-1:] != [1]:
            allowed = np.flatnonzero(np.unpackbits(constraint.mask().view(np.uint8), bitorder="little")).tolist()
            # Free text would never end by chance, so steer it towards the ending that this syntax has.
            endings = [TOKENIZER.encode(text) for text in ('<|"|>', "<escape>", "\n</parameter>\n", '"')]
            ending = endings[{GEMMA_4: 0, FUNCTION_GEMMA: 1, QWEN_XML: 2}.get(syntax, 3)]
            for token in ending if len(allowed) > 100 and ending[0] in allowed else [draw.choice(allowed)]:
                constraint.consume(token)
                ids.append(token)
        text, [call] = read(syntax, TOKENIZER.decode(ids[:-1]), 99)
        assert (text, call.name) == ("", "weather")
        assert call.arguments["unit"] in ("C", "F")
        assert call.arguments.get("days") in (None, *range(1, 10))
        assert all(isinstance(flag, bool) for flag in call.arguments.get("flags", ()))
