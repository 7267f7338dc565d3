"""What every tool-call syntax provides."""

import abc
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from litert_lm.messages import ToolCall
from litert_lm.text.lark import Lark

Function: TypeAlias = Mapping[str, Any]  # the "function" of a tool's description: name, description and parameters


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def to_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def parameters_of(function: Function) -> dict[str, Any]:
    """A schema that admits the declared arguments only."""
    return {"type": "object", "properties": {}, "additionalProperties": False, **(function.get("parameters") or {})}


class ToolSyntax(abc.ABC):
    opening: str  # empty if a call is the whole reply
    closing: str
    other_markers: tuple[str, ...] = ()  # those that an assistant's text may hold besides
    stops: tuple[str, ...] = ()  # tokens with which the model hands over to the tool
    # Google's own templates for some syntaxes take declarations and arguments as text.
    may_preformat = False

    @abc.abstractmethod
    def parse(self, body: str, functions: Mapping[str, Function]) -> list[ToolCall]:
        """Reads the text between the markers. Raises ValueError if it is malformed."""

    @abc.abstractmethod
    def body(self, call: ToolCall) -> str:
        """The inverse of `parse`."""

    @abc.abstractmethod
    def body_grammar(self, lark: Lark, function: Function) -> str:
        """An expression that matches the body of a valid call."""

    def call_text(self, call: ToolCall) -> str:
        return self.opening + self.body(call) + self.closing

    def value_text(self, value: Any) -> str:
        return to_json(value)

    def adapt(self, schema: Any) -> Any:
        """A tool's description in the style of schema that the model was trained on."""
        return schema

    def declaration(self, function: Function) -> str:
        return to_json(function)

    def result_text(self, name: str, response: Any) -> str:
        return to_text(response)

    def result_for_user_turn(self, name: str, response: Any) -> str:
        """For a template that has no role for tools. Such a model knows no tags for a result, and would echo them."""
        return f"I ran {name}, and it returned: {self.result_text(name, response)}\nPlease continue in plain words."

    def instructions(self, functions: list[Function]) -> str:
        """The system text that offers tools, for a template that does not."""
        declarations = "\n".join(map(self.declaration, functions))
        example = self.call_text(ToolCall("function_name", {"argument_name": "value"}))
        return f"You can call these functions:\n{declarations}\n\nTo call one, reply in this form:\n{example}"
