"""A tokenizer that has every family's markers, templates in each style, and a model that says what it is told."""

import json
import shutil

import litert_lm as lm
from litert_lm.backends.executor import Picked
from litert_lm.text.tokenizer import from_json

_SPECIAL = """<pad> <eos> <bos> <unk> <start_of_turn> <end_of_turn> <|im_start|> <|im_end|> <|turn> <turn|> <|tool>
    <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> <|think|> <|channel> <channel|>
    <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>"""
_NOT_FLAGGED = """<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <escape> <table>
    <start_function_call> <end_function_call> <start_function_response> <end_function_response>
    <start_function_declaration> <end_function_declaration> <|tool_call_start|> <|tool_call_end|>"""
SPECIAL, NOT_FLAGGED = _SPECIAL.split(), _NOT_FLAGGED.split()
MERGES = [["h", "e"], ["l", "l"], ["he", "ll"], ["hell", "o"], ["Ċ", "Ċ"], ["Ġ", "a"]]

# Strings only. Thinking is shown for the turn in progress alone, so each new turn rewrites history.
CHATML = """
{%- set last = namespace(user=0) %}
{%- for m in messages if m.role == 'user' %}{% set last.user = messages.index(m) %}{% endfor %}
{%- if tools %}{{ '<|im_start|>system\\nUse <tool_call> for ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role + '\\n' }}
    {%- if m.reasoning_content and loop.index0 > last.user %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {{- m.content + '' }}
    {%- for c in m.tool_calls %}{{ '<tool_call>\\n' + c.function | tojson + '\\n</tool_call>' }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' + ('<think>' if open_thinking else '') }}{% endif %}"""

# Lists only, with results in Google's shape.
PARTS = """
{{- bos_token }}{% for tool in tools or [] %}<|tool>{{ tool.function.name }}<tool|>{% endfor %}
{%- for m in messages %}<|turn>{{ m.role }}:
    {%- for p in m.content %}{{ p.text | trim }}{{ '%s=%s' % (p.name, p.response) if p.name }}{% endfor %}
    {%- for c in m.tool_calls %}<|tool_call>{{ c.function.arguments | tojson }}<tool_call|>{% endfor %}<turn|>
{%- endfor %}{{ '<|turn>assistant:' if add_generation_prompt }}"""


def tokenizer_json(**fields):
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])  # byte-level BPE's
    markers = SPECIAL + NOT_FLAGGED
    pieces = [*markers, *alphabet, *map("".join, MERGES)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    added = [
        {"id": token, "content": text, "special": text in SPECIAL, "normalized": text not in SPECIAL, **flags}
        for token, text in enumerate(markers)
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": {piece: token for token, piece in enumerate(pieces)}, "merges": MERGES}
    stages = {"pre_tokenizer": byte_level, "decoder": byte_level, "normalizer": None, "post_processor": None}
    return json.dumps({"version": "1.0", "added_tokens": added, "model": model, **stages, **fields})


TOKENIZER = from_json(tokenizer_json())


def chat_model(tiny_models, folder):
    """A tiny random model with the tokenizer above, the CHATML template and room for long chats."""
    shutil.copytree(tiny_models / "llama_f32.hf", folder)
    (folder / "tokenizer.json").write_text(tokenizer_json(), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(CHATML, encoding="utf-8")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 8192}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Puppet:
    """An engine whose model says the scripted text, wherever the constraint allows it. Past the script it is itself."""

    def __init__(self, folder, **keywords):
        self.engine = lm.Engine(folder, lm.Backend.CPU(), **keywords)
        self.script = []
        self.rows = 0  # that the model has run
        executor = self.engine._runtime.scheduler.executor
        self._forward, self._pick = executor.forward, executor.pick
        executor.forward, executor.pick = self.forward, self.pick

    def says(self, *replies):
        """A reply is text, which is followed by a stop token, or a list of ids."""
        self.script = [t for r in replies for t in (TOKENIZER.encode(r + "<eos>") if isinstance(r, str) else r)]

    def chat(self, **keywords):
        return self.engine.create_conversation(**keywords)

    def forward(self, spans, **keywords):
        self.rows += sum(len(span.tokens) for span in spans)
        self._forward(spans, **keywords)

    def pick(self, picks):
        if not self.script:
            return self._pick(picks)
        token, mask = self.script[0], picks[0].mask
        if mask is not None and not mask[token // 32] >> token % 32 & 1:
            token = self._pick(picks)()[0].token
        if token in self.script:  # a token that was forced on it makes it skip to there
            del self.script[: self.script.index(token) + 1]
        return lambda: [Picked(token, 0.0)]


def prompt_of(conversation):
    return TOKENIZER.decode(conversation._context.tokens)
