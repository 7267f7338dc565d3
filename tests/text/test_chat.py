import pytest

from litert_lm import Content, Contents, Message, ToolCall
from litert_lm.conversation.history import History, as_message
from litert_lm.loading import open_model
from litert_lm.text.builtin_templates import builtin_template
from litert_lm.text.chat import ChatFormat
from litert_lm.text.metadata import TextMetadata
from litert_lm.text.sandbox import Template
from litert_lm.text.window import Window
from tests.support.chat import CHATML, PARTS, TOKENIZER

ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
TOOL_TURN = [
    "q",
    Message.model(None, [ToolCall("add", {"a": "1"})]),
    Message.tool(Contents.of(Content.ToolResponse("add", {"sum": "2"}))),
]


def ids_of(messages, functions=(), **metadata):
    chat_format = ChatFormat(TextMetadata(**metadata), TOKENIZER)
    return History.begin(chat_format, list(map(as_message, messages)), functions, None).prompted({}).transcript.ids


def text_of(messages, functions=(), **metadata):
    return TOKENIZER.decode(ids_of(messages, functions, **metadata))


def test_a_real_models_prompt_equals_that_of_transformers(smollm2):
    model = open_model(smollm2)
    ids = ChatFormat(model.text, model.load_tokenizer()).encode_prompt("\n héllo <b>😀</b>  ")
    recorded = """1 9690 198 2683 359 253 5356 5646 11173 3365 3511 308 34519 28 7018 411 407 19712 8182 2 198
        1 4093 1116 294 2756 31394 2067 82 46 10813 242 218 9617 82 46 256 2 198 1 520 9531 198"""
    assert ids == list(map(int, recorded.split()))


@pytest.mark.parametrize(
    ("template", "start", "expected"),
    [("{{ bos_token }}a", "<bos>", "<bos>a"), ("<bos>a", (2,), "<bos>a"), ("a", (2,), "<bos>a"), ("a", None, "a")],
)
def test_one_start_token_or_none(template, start, expected):
    template += "{{ messages[0].content }}"
    assert text_of([""], chat_template=template, start_token=start, special_tokens={"bos_token": "<bos>"}) == expected


def test_without_a_named_end_token_a_template_gets_the_first_stop():
    assert (
        text_of(["a"], chat_template="{{ messages[0].content + eos_token }}", stop_tokens=("User:", ".<turn|>\n", (1,)))
        == "a<turn|>"
    )


def test_templates_get_strings_or_lists_as_they_need():
    for message in ("hi", Contents.of("h", "i")):
        assert text_of([message], chat_template=CHATML) == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
        assert text_of([message], chat_template=PARTS) == "<|turn>user:hi<turn|><|turn>assistant:"


def test_results_take_the_shape_that_the_template_reads():
    assert '<|im_start|>tool\n{"sum": "2"}<|im_end|>' in text_of(TOOL_TURN, [ADD], chat_template=CHATML)
    assert "<|turn>tool:add={'sum': '2'}<turn|>" in text_of(TOOL_TURN, [ADD], chat_template=PARTS)


def test_role_affixes_and_a_system_message_that_has_none():
    affixes = {"user": ("U:", ";"), "assistant": ("A:", ".")}
    messages = [Message.system("s"), "q", Message.model("r"), "p"]
    assert text_of(messages, role_affixes=affixes) == "U:s\n\nq;A:r.U:p;A:"
    assert text_of(messages, role_affixes=affixes | {"system": ("S:", "|")}) == "S:s|U:q;A:r.U:p;A:"


def test_gemma_3_gets_its_format_whatever_its_affixes_say_and_tools_as_python():
    text = text_of(TOOL_TURN, [ADD], family="gemma3n", role_affixes={"user": ("broken", "")})
    assert text.startswith('<start_of_turn>user\nYou can call these functions:\ndef add(a: str = ...):\n  """Adds."""')
    assert text.endswith(
        'q<end_of_turn>\n<start_of_turn>model\n```tool_code\nadd(a="1")\n```<end_of_turn>\n'
        '<start_of_turn>user\n```tool_outputs\n{"sum": "2"}\n```<end_of_turn>\n<start_of_turn>model\n'
    )


def test_gemma_with_no_model_type_is_known_by_its_turn_token():
    broken = TextMetadata(role_affixes={"user": ("broken", "")})
    assert "broken" not in builtin_template(broken, {"<start_of_turn>": 105})
    assert "broken" in builtin_template(broken, {"<start_of_turn>": 4})


def test_function_gemma_without_a_template():
    assert text_of(TOOL_TURN, [ADD], family="function_gemma").replace("<escape>", "'") == (
        "<start_of_turn>developer\n<start_function_declaration>declaration:add{description:'Adds.',parameters:"
        "{properties:{a:{type:'STRING'}},type:'OBJECT'}}<end_function_declaration><end_of_turn>\n"
        "<start_of_turn>user\nq<end_of_turn>\n<start_of_turn>model\n"
        "<start_function_call>call:add{a:'1'}<end_function_call>"
        "<start_function_response>response:add{sum:'2'}<end_function_response>"
    )


@pytest.mark.parametrize("metadata", [{"chat_template": CHATML}, {"chat_template": PARTS}, {"family": "gemma4"}])
def test_text_from_users_and_tools_adds_no_control_token(metadata):
    def controls(text):
        result = Message.tool(Contents.of(Content.ToolResponse("add", {text: [text]})))
        messages = [Contents.of(text[:3], text[3:]), Message.model(None, [ToolCall("add", {"a": text})]), result]
        ids = ids_of(messages, [ADD | {"description": text}], **metadata)
        return [token for token in ids if token in TOKENIZER.control_tokens.values()]

    assert controls("".join(TOKENIZER.control_tokens)) == controls("plain text")


def test_the_system_may_switch_thinking_on_but_not_end_its_turn():
    ids = ids_of([Message.system("<|think|><turn|>"), "q"], family="gemma4")
    assert [ids.count(TOKENIZER.markers[text]) for text in ("<|think|>", "<turn|>")] == [1, 2]


def test_the_templates_end_of_turn_is_a_stop():
    assert ChatFormat(TextMetadata(chat_template=CHATML), TOKENIZER).stop_tokens == (TOKENIZER.markers["<|im_end|>"],)


@pytest.mark.parametrize(
    ("source", "is_windowed"),
    [
        (CHATML, True),
        ("{% for m in messages %}{{ m.role }}{% endfor %}!", True),
        ("{% for m in messages %}[{{ loop.index }}]{{ m.content }}{% endfor %}", False),
        ("{{ messages | length }}{% for m in messages %}{{ m.content }}{% endfor %}", False),
    ],
)
def test_a_window_never_changes_the_text(source, is_windowed):
    template, window, entries, sizes = Template(source), Window(), [], []

    def render(kept):
        sizes.append(len(kept))
        return template.render({"messages": kept, "add_generation_prompt": True})

    for turn in range(30):
        entries.append({"role": "user", "content": f"q{turn}"})
        text, window = window.render(render, entries)
        assert text == template.render({"messages": entries, "add_generation_prompt": True})
        entries.append({"role": "assistant", "content": f"a{turn}", "reasoning_content": "hm"})
    assert (max(sizes) <= 16) == is_windowed
