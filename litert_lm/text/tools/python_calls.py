"""Calls written as Python (Gemma 3n, LFM2). They are parsed to a tree and read, never evaluated."""

import ast
import json
import warnings
from collections.abc import Mapping
from typing import Any

from litert_lm.messages import ToolCall
from litert_lm.text.lark import Lark
from litert_lm.text.tools.syntax import Function, ToolSyntax, parameters_of, to_json

_TYPE_NAMES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "array": "list", "null": "None"}


class _JsonConstants(ast.NodeTransformer):
    """Models mix JSON's true, false and null into Python."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _literal(node: ast.expr) -> Any:
    return json.loads(json.dumps(ast.literal_eval(_JsonConstants().visit(node))))


def _read_calls(node: ast.AST, functions: Mapping[str, Function]) -> list[ToolCall]:
    match node:
        case ast.Module(body=items) | ast.List(elts=items):
            return [call for item in items for call in _read_calls(item, functions)]
        case ast.Expr(value=inner):
            return _read_calls(inner, functions)
        case ast.Call(func=ast.Name(id="print"), args=[ast.Call() as inner], keywords=[]):
            return _read_calls(inner, functions)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(value=ast.Name(), attr=name)):
            name = dotted if (dotted := ast.unparse(node.func)) in functions else name
            names = list(parameters_of(functions.get(name, {}))["properties"])[: len(node.args)]
            pairs = [*zip(names, node.args, strict=True), *((keyword.arg, keyword.value) for keyword in node.keywords)]
            if all(key for key, _ in pairs):
                return [ToolCall(name, {str(key): _literal(value) for key, value in pairs})]
    raise ValueError("not a call")


def _annotation(schema: Any) -> str:
    schema = schema if isinstance(schema, Mapping) else {}
    if "enum" in schema:
        return f"Literal{to_json(schema['enum'])}"
    if "anyOf" in schema:
        return " | ".join(map(_annotation, schema["anyOf"]))
    kinds = schema.get("type") or []
    names = [_TYPE_NAMES.get(kind, "dict") for kind in ([kinds] if isinstance(kinds, str) else kinds)]
    items = f"[{_annotation(schema['items'])}]" if "items" in schema else ""
    return " | ".join(name + items * (name == "list") for name in names) or "Any"


class _PythonCalls(ToolSyntax):
    def __init__(self, opening: str, closing: str, before: str, after: str) -> None:
        self.opening, self.closing, self._before, self._after = opening, closing, before, after

    def parse(self, body: str, functions: Mapping[str, Function]) -> list[ToolCall]:
        try:
            with warnings.catch_warnings(action="ignore"):  # about escapes in the model's strings
                return _read_calls(ast.parse(body.strip()), functions)
        except (SyntaxError, TypeError, MemoryError) as error:  # the parser reports deep nesting as MemoryError
            raise ValueError(str(error)) from None

    def body(self, call: ToolCall) -> str:
        arguments = ", ".join(f"{name}={self.value_text(value)}" for name, value in call.arguments.items())
        return f"{self._before}{call.name}({arguments}){self._after}"

    def body_grammar(self, lark: Lark, function: Function) -> str:
        parameters = parameters_of(function)
        members = lark.members(parameters, lambda k, v: f"{lark.text(k + '=')} {lark.json(v, parameters)}", ", ")
        return f"{lark.text(self._before + function['name'] + '(')} {members} {lark.text(')' + self._after)}"

    def value_text(self, value: Any) -> str:
        return repr(value) if value is None or isinstance(value, bool) else to_json(value)


class _ToolCode(_PythonCalls):
    may_preformat = True

    def declaration(self, function: Function) -> str:
        parameters = parameters_of(function)
        signature, notes = [], [function.get("description", "")]
        for name, schema in parameters["properties"].items():
            signature.append(f"{name}: {_annotation(schema)}" + " = ..." * (name not in parameters.get("required", ())))
            if isinstance(schema, Mapping) and "description" in schema:
                notes.append(f"{name}: {schema['description']}")
        docstring = "\n  ".join(notes)
        return f'def {function["name"]}({", ".join(signature)}):\n  """{docstring}"""'

    def result_for_user_turn(self, name: str, response: Any) -> str:
        return f"```tool_outputs\n{self.result_text(name, response)}\n```"


TOOL_CODE = _ToolCode("```tool_code", "\n```", "\n", "")
LFM_2 = _PythonCalls("<|tool_call_start|>", "<|tool_call_end|>", "[", "]")
