"""Calls as `call:name{key:value}`, where a token stands for the quote (Gemma 4, FunctionGemma)."""

import json
import re
from collections.abc import Mapping
from typing import Any

from litert_lm.messages import ToolCall
from litert_lm.text.lark import Lark
from litert_lm.text.tools.syntax import Function, ToolSyntax, parameters_of

_MAX_GRAMMAR_DEPTH = 4  # of arrays and objects whose schema says nothing, or refers to itself


class _GemmaCalls(ToolSyntax):
    may_preformat = True

    def __init__(self, call: tuple[str, str], quote: str, result: tuple[str, str], declare: tuple[str, str]) -> None:
        (self.opening, self.closing), self._quote = call, quote
        self.result_markers, self.declaration_markers = result, declare
        self.other_markers, self.stops = (quote,), result[:1]
        quoted = re.escape(quote)
        self._lexeme = re.compile(
            rf'{quoted}(?P<quoted>.*?){quoted}|"(?:[^"\\]|\\.)*"|(?P<key>[^\s:,{{}}\[\]"<][^:,{{}}\[\]"<]*)(?=:)|\bNone\b',
            re.DOTALL,
        )

    def parse(self, body: str, functions: Mapping[str, Function]) -> list[ToolCall]:
        if not (call := re.fullmatch(r"call:([^\s{]+)\s*({.*})", body.strip(), re.DOTALL)):
            raise ValueError("not a call")

        def as_json(lexeme: re.Match[str]) -> str:
            if lexeme["key"]:
                return json.dumps(lexeme["key"].strip())
            if lexeme["quoted"] is not None:
                return json.dumps(lexeme["quoted"])
            return "null" if lexeme[0] == "None" else lexeme[0]

        return [ToolCall(call[1], json.loads(self._lexeme.sub(as_json, call[2]), strict=False))]

    def body(self, call: ToolCall) -> str:
        return f"call:{call.name}{self.value_text(call.arguments)}"

    def value_text(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quote + value + self._quote
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.value_text(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.value_text, value)) + "]"
        return json.dumps(value)

    def adapt(self, schema: Any) -> Any:
        """Gemma reads one type and a `nullable` flag, not a list of types."""
        match schema:
            case {"type": [kind, "null"]}:
                options = {"enum": [item for item in schema["enum"] if item is not None]} if "enum" in schema else {}
                return self.adapt({**schema, **options, "type": kind, "nullable": True})
            case dict():
                return {key: self.adapt(value) for key, value in schema.items()}
        return schema

    def declaration(self, function: Function) -> str:
        described = {key: _as_trained(value) for key, value in sorted(function.items()) if key != "name"}
        return f"declaration:{function['name']}{self.value_text(described)}"

    def result_text(self, name: str, response: Any) -> str:
        return name + self.value_text(response if isinstance(response, dict) else {"value": response})

    def result_for_user_turn(self, name: str, response: Any) -> str:
        return f"response:{self.result_text(name, response)}".join(self.result_markers)

    def body_grammar(self, lark: Lark, function: Function) -> str:
        parameters = parameters_of(function)
        return f"{lark.text('call:' + function['name'])} {self._value_grammar(lark, parameters, parameters, 0)}"

    def _value_grammar(self, lark: Lark, schema: Any, root: Mapping[str, Any], depth: int) -> str:
        """`depth` counts the steps that the schema does not bound."""

        def value(schema: Any, steps: int = 0) -> str:
            return self._value_grammar(lark, schema, root, depth + steps)

        def listed(item: str) -> str:
            item = lark.rule(item)
            return f'({item} ("," {item})*)?'

        schema = schema if isinstance(schema, Mapping) else {}
        if depth > _MAX_GRAMMAR_DEPTH:
            return '"null"'
        if "$ref" in schema:
            return value(root.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/")), 1)
        if "enum" in schema or "const" in schema:
            return lark.any_of(lark.text(self.value_text(item)) for item in schema.get("enum") or [schema["const"]])
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return lark.any_of(map(value, options))
        match schema.get("type") or ["string", "number", "boolean", "null", "array", "object"]:
            case list(kinds):
                return lark.any_of(value({**schema, "type": kind}) for kind in kinds)
            case "string":
                return f"{lark.text(self._quote)} {lark.through(self._quote)}"
            case "array":
                return f'"[" {listed(value(schema.get("items"), "items" not in schema))} "]"'
            case "object" if "properties" in schema:
                # The model was trained on keys in alphabetical order.
                ordered = {**schema, "properties": dict(sorted(schema["properties"].items()))}
                members = lark.members(ordered, lambda key, item: f"{lark.text(key + ':')} {value(item)}", ",")
                return f'"{{" {members} "}}"'
            case "object":
                return (
                    f'"{{" {listed("/[a-zA-Z_][a-zA-Z0-9_]*:/ " + value(schema.get("additionalProperties"), 1))} "}}"'
                )
        return lark.json(schema, root)


def _as_trained(value: Any, key: str = "") -> Any:
    """A schema with its keys in order and its types in capitals."""
    if isinstance(value, dict):
        return {name: _as_trained(item, name) for name, item in sorted(value.items())}
    if isinstance(value, list):
        return [_as_trained(item, key) for item in value]
    return value.upper() if key == "type" and isinstance(value, str) else value


GEMMA_4 = _GemmaCalls(
    ("<|tool_call>", "<tool_call|>"), '<|"|>', ("<|tool_response>", "<tool_response|>"), ("<|tool>", "<tool|>")
)
FUNCTION_GEMMA = _GemmaCalls(
    ("<start_function_call>", "<end_function_call>"),
    "<escape>",
    ("<start_function_response>", "<end_function_response>"),
    ("<start_function_declaration>", "<end_function_declaration>"),
)
