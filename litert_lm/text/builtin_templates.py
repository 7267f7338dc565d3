"""Templates for models that come without one."""

import json
from collections.abc import Mapping

from litert_lm.text.metadata import TextMetadata
from litert_lm.text.tools import FUNCTION_GEMMA, GEMMA_4

_GEMMA_TURN_ID = 105  # how Google's runtime knows a Gemma file that names no model type

# A role without affixes renders nothing, so its text is moved into a user turn like that of any template's.
_WITH_AFFIXES = """
{%- for message in messages if message.role in affixes -%}
    {{ affixes[message.role][0] + message.content + affixes[message.role][1] }}
{%- endfor -%}
{{ affixes.assistant[0] if add_generation_prompt }}"""

# Gemma's tool models keep a call, its result and the answer in one turn.
_GEMMA_WITH_TOOLS = """
{%- set system = messages[0].content | trim if messages[0].role == 'system' else '' -%}
{%- set think = think_marker if enable_thinking else '' -%}
{%- if system or tools or think -%}
    {{ turn[0] + system_role + '\\n' + think + system }}
    {%- for tool in tools or [] %}{{ declare[0] + tool + declare[1] }}{% endfor -%}
    {{ turn[1] }}
{%- endif -%}
{%- for message in messages -%}
    {%- if message.role == 'tool' -%}
        {{ result[0] + 'response:' + message.content + result[1] }}
    {%- elif message.role != 'system' or not loop.first -%}
        {%- set follows_tool = not loop.first and loop.previtem.role == 'tool' -%}
        {%- if message.role != 'assistant' or not follows_tool -%}
            {{ turn[1] if follows_tool }}{{ turn[0] + message.role.replace('assistant', 'model') + '\\n' }}
        {%- endif -%}
        {{ message.content | trim }}
        {%- for request in message.tool_calls -%}
            {{ call[0] + 'call:' + request.function.name + '{' }}
            {%- for key, value in request.function.arguments | items -%}
                {{ key + ':' + value }}{{ ',' if not loop.last }}
            {%- endfor -%}
            {{ '}' + call[1] }}
        {%- else -%}
            {{ turn[1] }}
        {%- endfor -%}
    {%- endif -%}
{%- endfor -%}
{{ turn[0] + 'model\\n' if add_generation_prompt and messages[-1].role != 'tool' }}"""


def builtin_template(metadata: TextMetadata, markers: Mapping[str, int]) -> str:
    """A Gemma family's own format comes first, because some of those files store broken affixes."""
    if metadata.family == "gemma4" and "<|turn>" in markers:
        syntax, turn, system_role, think_marker = GEMMA_4, ("<|turn>", "<turn|>\n"), "system", "<|think|>\n"
    elif metadata.family == "function_gemma":
        syntax, turn, system_role, think_marker = (
            FUNCTION_GEMMA,
            ("<start_of_turn>", "<end_of_turn>\n"),
            "developer",
            "",
        )
    else:
        return _define(affixes={"user": ("", ""), "assistant": ("", ""), **_affixes(metadata, markers)}) + _WITH_AFFIXES
    call = (syntax.opening, syntax.closing)
    tools = _define(call=call, result=syntax.result_markers, declare=syntax.declaration_markers)
    return _define(turn=turn, system_role=system_role, think_marker=think_marker) + tools + _GEMMA_WITH_TOOLS


def _affixes(metadata: TextMetadata, markers: Mapping[str, int]) -> Mapping[str, tuple[str, str]]:
    roles = ("system", "user", "assistant")
    stated = {role: pair for role, pair in metadata.role_affixes.items() if any(pair)}
    is_gemma = metadata.family.startswith("gemma") or markers.get("<start_of_turn>") == _GEMMA_TURN_ID
    if "<start_of_turn>" in markers and (is_gemma or not stated):
        names = {"user": "user", "assistant": "model"}
        return {role: (f"<start_of_turn>{name}\n", "<end_of_turn>\n") for role, name in names.items()}
    if not stated and "<|im_start|>" in markers:
        return {role: (f"<|im_start|>{role}\n", "<|im_end|>\n") for role in roles}
    if not stated and "<|start_header_id|>" in markers:
        return {role: (f"<|start_header_id|>{role}<|end_header_id|>\n\n", "<|eot_id|>") for role in roles}
    return stated


def _define(**values: object) -> str:
    return "".join(f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}" for name, value in values.items())
