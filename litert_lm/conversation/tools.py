"""What a user gives as a tool, and a plain function as one."""

import abc
import functools
import inspect
import re
import textwrap
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from litert_lm.conversation import schemas
from litert_lm.conversation.coroutines import awaited
from litert_lm.errors import InvalidArgumentError

_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Raises|Yields|Examples?|Notes?):\s*$|:\w)", re.M)


class Tool(abc.ABC):
    @abc.abstractmethod
    def get_tool_description(self) -> dict[str, Any]:
        """{"type": "function", "function": {"name": ..., "description": ..., "parameters": a JSON schema}}"""

    @abc.abstractmethod
    def execute(self, param: Mapping[str, Any]) -> Any:
        """Runs the tool on the model's arguments."""


class ToolEventHandler(abc.ABC):
    @abc.abstractmethod
    def approve_tool_call(self, tool_call: dict[str, Any]) -> bool:
        """Whether the call may run."""

    @abc.abstractmethod
    def process_tool_response(self, tool_response: Any) -> Any:
        """What the model gets in place of the tool's result."""


class FunctionTool(Tool):
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InvalidArgumentError(f"A tool must be a function or a Tool, not {function!r}.")
        self._function = function
        self._described = described = function.func if isinstance(function, functools.partial) else function
        bound = getattr(function, "keywords", ())  # a partial's fixed arguments are not the model's to change
        self._parameters = {
            name: parameter
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name not in bound
        }
        scope = getattr(inspect.unwrap(described), "__globals__", {})
        self._types = {name: _resolved(parameter, scope) for name, parameter in self._parameters.items()}

    def get_tool_description(self) -> dict[str, Any]:
        summary, notes = _read_docstring(inspect.getdoc(self._described) or "")
        fields = {}
        for name, parameter in self._parameters.items():
            untyped = str if parameter.default in (parameter.empty, None) else type(parameter.default)
            annotation = untyped if self._types[name] is parameter.empty else self._types[name]
            fields[name] = (annotation, parameter.default is parameter.empty)
        parameters = schemas.object_schema(fields)
        for name in notes.keys() & fields.keys():
            parameters["properties"][name]["description"] = notes[name]
        name = getattr(self._described, "__name__", type(self._described).__name__)
        return {"type": "function", "function": {"name": name, "description": summary, "parameters": parameters}}

    def execute(self, param: Mapping[str, Any]) -> Any:
        return awaited(self.start(param))

    def start(self, param: Mapping[str, Any]) -> Any:
        """The result, or a coroutine that gives it."""
        arguments = {}
        for name, value in param.items():
            if name not in self._parameters:
                raise TypeError(f"there is no argument {name!r}; the arguments are {list(self._parameters)}")
            try:
                is_default = value is None and self._parameters[name].default is None
                arguments[name] = None if is_default else schemas.from_json(value, self._types[name])
            except (TypeError, ValueError) as error:
                raise TypeError(f"argument {name!r}: {error}") from None
        by_position = []
        for name, parameter in self._parameters.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                by_position.append(arguments.pop(name, parameter.default))
                if by_position[-1] is parameter.empty:
                    raise TypeError(f"argument {name!r} is missing")
        return self._function(*by_position, **arguments)


def _resolved(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    """The parameter's type, which `from __future__ import annotations` leaves as text."""
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except NameError as error:
        raise InvalidArgumentError(
            f"The type of tool parameter {parameter.name!r} cannot be resolved ({error}). Define it at module level."
        ) from None


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The text before the first section, and each parameter's text from a Google or Sphinx style docstring."""
    section = re.search(r"^(?:Args|Arguments|Parameters):\s*\n((?:[ \t]+.*\n?|\n)*)", docstring, re.M)
    entries = re.findall(
        r"^(\w+)(?: *\(.*?\))?:(.*(?:\n[ \t]+.*)*)", textwrap.dedent(section[1] if section else ""), re.M
    )
    entries += re.findall(r"^:param (?:[^:]* )?(\w+):(.*(?:\n[ \t]+.*)*)", docstring, re.M)
    summary = _SECTION.split(docstring, maxsplit=1)[0].strip()
    return summary, {name: " ".join(text.split()) for name, text in entries}


def tool_from_function(func: Callable[..., Any]) -> Tool:
    """The schema comes from the function's annotations, and the descriptions from its docstring."""
    return FunctionTool(func)
