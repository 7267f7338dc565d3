"""Calls as JSON objects (Qwen, Llama 3) and as tags around JSON values (Qwen3.5)."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from litert_lm.messages import ToolCall
from litert_lm.text.lark import Lark
from litert_lm.text.tools.syntax import Function, ToolSyntax, parameters_of, to_json, to_text


class _Qwen(ToolSyntax):
    opening, closing = "<tool_call>", "</tool_call>"
    arguments_key, padding = "arguments", "\n"

    def parse(self, body: str, functions: Mapping[str, Function]) -> list[ToolCall]:
        match json.loads(body, strict=False):
            case {"name": str(name), **rest} if self.opening or name in functions:
                arguments = rest.get("arguments", rest.get("parameters"))
                return [ToolCall.from_json({"name": name, "arguments": arguments})]
        raise ValueError("not a call")

    def body(self, call: ToolCall) -> str:
        return self.padding + to_json({"name": call.name, self.arguments_key: call.arguments}) + self.padding

    def body_grammar(self, lark: Lark, function: Function) -> str:
        head = f'{self.padding}{{"name": {to_json(function["name"])}, "{self.arguments_key}": '
        return f"{lark.text(head)} {lark.json(parameters_of(function))} {lark.text('}' + self.padding)}"


class _Llama3(_Qwen):
    opening = closing = padding = ""
    arguments_key = "parameters"
    other_markers = ("<|python_tag|>",)
    stops = ("<|eom_id|>",)

    def parse(self, body: str, functions: Mapping[str, Function]) -> list[ToolCall]:
        return super().parse(body.strip().removeprefix("<|python_tag|>"), functions)


def _is_text(schema: Any) -> bool:
    return isinstance(schema, Mapping) and "string" in schema.get("type", ())


class _QwenXml(ToolSyntax):
    """Strings are bare, so only the tool's schema tells "12" from 12."""

    opening, closing = "<tool_call>", "</tool_call>"

    def parse(self, body: str, functions: Mapping[str, Function]) -> list[ToolCall]:
        if not (call := re.fullmatch(r"<function=([^>\n]+)>(.*)</function>", body.strip(), re.DOTALL)):
            raise ValueError("not a call")
        schemas = parameters_of(functions.get(call[1], {}))["properties"]
        *parameters, rest = call[2].split("</parameter>")
        arguments = {}
        for parameter in parameters:
            if not (pair := re.fullmatch(r"\s*<parameter=([^>\n]+)>\n?(.*)", parameter, re.DOTALL)):
                raise ValueError("not a parameter")
            arguments[pair[1]] = text = pair[2].removesuffix("\n")
            if not _is_text(schemas.get(pair[1])):
                with suppress(ValueError):
                    arguments[pair[1]] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        if rest.strip():
            raise ValueError("an unfinished parameter")
        return [ToolCall(call[1], arguments)]

    def body(self, call: ToolCall) -> str:
        pairs = (f"<parameter={k}>\n{to_text(v)}\n</parameter>\n" for k, v in call.arguments.items())
        return f"\n<function={call.name}>\n{''.join(pairs)}</function>\n"

    def body_grammar(self, lark: Lark, function: Function) -> str:
        parameters, end = parameters_of(function), "\n</parameter>\n"

        def member(name: str, schema: Any) -> str:
            if not _is_text(schema):
                value = f"{lark.json(schema, parameters)} {lark.text(end)}"
            elif "enum" in schema:
                value = lark.any_of(lark.text(f"{option}{end}") for option in schema["enum"])
            else:
                value = lark.through(end)
            return lark.text(f"<parameter={name}>\n") + " " + value

        head = lark.text(f"\n<function={function['name']}>\n")
        return " ".join([head, lark.members(parameters, member, ""), lark.text("</function>\n")])


QWEN, LLAMA_3, QWEN_XML = _Qwen(), _Llama3(), _QwenXml()
