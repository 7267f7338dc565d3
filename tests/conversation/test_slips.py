"""Mistakes that are easy to make, each of which would otherwise give a reply to the wrong question."""

import copy
import pickle

import pytest

import litert_lm as lm


@pytest.mark.parametrize("template", ["my_template.jinja", "{{ prompt }}", "<user>{prompt}</user>", "Entry not found"])
def test_a_template_that_leaves_out_the_message_is_refused(puppet, template):
    with pytest.raises(lm.TemplateError, match="leaves out the user's message"):
        puppet.chat(chat_template=template).send_message("q")


@pytest.mark.parametrize("key", ["contents", "text", "parts"])
def test_text_under_another_key_is_refused(puppet, key):
    with pytest.raises(lm.InvalidArgumentError, match=f"'content'.*{key}"):
        puppet.chat().send_message({"role": "user", key: "q"})


@pytest.mark.parametrize("schema", [{"name": "str"}, {"name": "n", "strict": True, "schema": {"type": "object"}}])
def test_a_schema_that_constrains_nothing_is_refused(puppet, schema):
    with pytest.raises(lm.InvalidArgumentError, match="needs a 'type'"):
        puppet.chat().send_message("q", response_format=lm.ResponseFormat.json(schema))


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"thinking_config": lm.ThinkingConfig(200)}, "enable_thinking"),
        ({"automatic_tool_calling": "False"}, "automatic_tool_calling"),
        ({"tool_event_handler": print}, "tool_event_handler"),
        ({"extra_context": "abc"}, "extra_context"),
        ({"messages": [{"role": "assistant", "channels": "x"}]}, "channels"),
    ],
)
def test_a_bad_keyword_is_named(puppet, keywords, named):
    with pytest.raises(lm.InvalidArgumentError, match=named):
        puppet.chat(**keywords)


def test_an_assignment_acts_or_is_refused(puppet):
    chat = puppet.chat(chat_template="{{ mood }}{{ messages[0].content }}").clone()
    chat.extra_context = {"mood": "calm"}
    assert chat.render_message_to_string("q") == "calmq"
    with pytest.raises(AttributeError, match="max_output_tokens cannot change"):
        chat.max_output_tokens = 3


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copying_points_to_clone(puppet, duplicate):
    for original in (puppet.chat(), puppet.engine.create_session()):
        with pytest.raises(lm.InvalidArgumentError, match="clone"):
            duplicate(original)


def test_a_template_may_need_the_callers_variables_to_show_a_message(puppet):
    template = "{% for m in messages if m.role in shown %}{{ m.content }}{% endfor %}"
    puppet.says("ok")
    assert str(puppet.chat(chat_template=template, extra_context={"shown": ["user"]}).send_message("q")) == "ok"
