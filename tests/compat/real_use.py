"""A program written for Google's package. It prints what it observes, so that the two packages can be compared.

To record Google's side again, in an environment that has litert-lm-api and the unpacked tiny models:

    python tests/compat/real_use.py FOLDER > tests/compat/google.json
"""

import copy
import inspect
import json
import pickle
import re
import sys
from typing import Literal

import litert_lm as lm

CONSTRAINED = lm.ConstrainedDecodingConfig(True, lm.LiteRtLmConstraintProviderType.LL_GUIDANCE)
QUESTION = "Where does the river go?"


def weather(city: str, days: int = 1, hours: list[float] | None = None):
    """Gives the forecast.

    Args:
        city: The city's name.
    """


def clock(city: Literal["Oslo"]):
    """Gives the time."""


def outcome(action):
    try:
        return action()
    except (RuntimeError, ValueError, TypeError) as error:
        return "raises " + next(
            kind.__name__ for kind in (TypeError, RuntimeError, ValueError) if isinstance(error, kind)
        )


def chatting(engine):
    def reply(message=QUESTION, conversation=None, **options):
        with engine.create_conversation(max_output_tokens=12, **conversation or {}) as chat:
            return chat.send_message(message, **options)

    yield "reply", reply()
    yield (
        "reply's attributes",
        [str(first := reply()), first.role.name, repr(first.contents), first.tool_calls, first.channels],
    )
    yield "reply's copies", [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    yield (
        "forms of a message",
        [reply(m) for m in (lm.Contents.of("Hi"), lm.Message.user("Hi"), {"role": "user", "content": "Hi"})],
    )
    yield "system message", reply(conversation={"system_message": "Be brief."})
    preface = [lm.Message.user("Hi"), lm.Message.model(lm.Contents.of("Hello"))]
    yield "preface", reply(conversation={"messages": preface})
    template = "{{ mood }}{% for m in messages %}{{ m.content[0].text }}{% endfor %}"
    yield "own template", reply(conversation={"chat_template": template, "extra_context": {"mood": "Calm. "}})
    yield (
        "top-k of one",
        reply(conversation={"sampler_config": lm.SamplerConfig(top_k=1, top_p=0.9, temperature=0.7, seed=3)}),
    )
    yield "limit for one message", reply(max_output_tokens=3)
    yield "penalties", reply(repetition_penalty_config=lm.RepetitionPenaltyConfig(1.5, 0.5, 0.5))
    yield "n-gram ban", reply(no_repeat_ngram_config=lm.NoRepeatNgramConfig(1))
    yield "suppressed tokens", reply(suppress_tokens_config=lm.SuppressTokensConfig(range(9, 450)))
    yield "wrong type of message", outcome(lambda: reply(7))
    yield "format without a provider", outcome(lambda: str(reply(response_format=lm.ResponseFormat.regex("yes"))))

    with engine.create_conversation(system_message="Be brief.", max_output_tokens=8) as chat:
        yield "first rendering", [chat.render_message_to_string(QUESTION), chat.token_count]
        with chat.clone() as twin:
            yield "stream", list(chat.send_message_async(QUESTION))
            yield "clone", twin.send_message(QUESTION)
        yield "second rendering", [chat.render_message_to_string("And then?"), chat.token_count, chat.messages]
        count = chat.token_count
        chat.send_message("And then?", max_output_tokens=1)
        yield "tokens of a turn after a cut reply", chat.token_count - count
    chat.close()
    yield "closed conversation", outcome(lambda: chat.send_message("Hi"))


def sessions(engine):
    ids = engine.tokenize("<start_of_turn>Où? 😀")
    yield (
        "tokens",
        [ids, engine.detokenize(ids), engine.detokenize(ids[-1:]), engine.bos_token_id, sorted(engine.eos_token_ids)],
    )
    with engine.create_session(apply_prompt_template=False, max_output_tokens=10) as session:
        session.run_prefill(["The river", " runs"])
        with session.clone() as twin:
            yield "session stream", [chunk.texts for chunk in twin.run_decode_async()]
        yield "session", session.run_decode().texts
    with engine.create_session(apply_prompt_template=False) as session:
        session.run_prefill(["The river"])
        scored = session.run_text_scoring([" runs to the sea"], store_token_lengths=True)
        yield "scoring", [round(scored.scores[0], 1), scored.token_lengths]


def formats(engine):
    schema = {
        "type": "object",
        "properties": {"ok": {"const": True}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    with engine.create_conversation(constrained_decoding_config=CONSTRAINED) as chat:
        yield "regex", chat.send_message(QUESTION, response_format=lm.ResponseFormat.regex("[0-9]{4}"))
        yield "schema", json.loads(str(chat.send_message(QUESTION, response_format=lm.ResponseFormat.json(schema))))


def tools(engine):
    call = '<tool_call>{"name":"clock","arguments":{"city":"Oslo"}}</tool_call>'
    forced = lm.ResponseFormat.regex(re.escape(call))
    settings = {"tools": [clock], "automatic_tool_calling": False, "constrained_decoding_config": CONSTRAINED}
    settings["chat_template"] = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}{{ messages }}"
    with engine.create_conversation(**settings) as chat:
        yield "tool call", chat.send_message(QUESTION, response_format=forced)
    with engine.create_conversation(**settings) as chat:
        yield "streamed tool call", list(chat.send_message_async(QUESTION, response_format=forced))
    description = lm.tool_from_function(weather).get_tool_description()
    yield "optional parameter", description["function"]["parameters"]["properties"].pop("hours")
    yield "tool description", description


def public_names():
    """Each exported name with its public attributes, which ours must include."""
    values = {name: getattr(lm, name) for name in lm.__all__}
    return {name: [a for a in dir(v) if a[0] != "_"] if inspect.isclass(v) else [] for name, v in values.items()}


def observe(folder):
    observations = {}
    for model, parts in (
        ("llama_f32", [chatting, sessions, formats]),
        ("gemma3_f32_sp", [chatting, sessions]),
        ("qwen3_int8_gpu", [tools]),
    ):
        with lm.Engine(f"{folder}/{model}.litertlm", backend=lm.Backend.CPU(), cache_dir=":nocache") as engine:
            observations |= {f"{model}: {name}": value for part in parts for name, value in part(engine)}
    return json.loads(json.dumps(observations))


if __name__ == "__main__":
    recording = observe(sys.argv[1]) | {"public names": public_names()}
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in recording.items()) + "\n}")
