"""Tools: describing them, choosing among them and running them."""

import abc
import functools
import inspect
import logging
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from litert_lm.conversation import schemas
from litert_lm.errors import InvalidArgumentError
from litert_lm.messages import Contents, Message, ToolCall, ToolResponse
from litert_lm.text.tools.syntax import Function

logger = logging.getLogger("litert_lm")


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


class _FunctionTool(Tool):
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
        summary, notes = schemas.read_docstring(inspect.getdoc(self._described) or "")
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
        return _awaited(self._function(*by_position, **arguments))


def _resolved(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    """The parameter's type, which `from __future__ import annotations` leaves as text."""
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except NameError as error:
        raise InvalidArgumentError(
            f"The type of tool parameter {parameter.name!r} cannot be resolved ({error}). Define it at module level."
        ) from None


def _awaited(result: Any) -> Any:
    """What a user's function gave, whether or not it is `async`."""
    if not inspect.iscoroutine(result):
        return result
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:  # the caller's thread may be running an event loop already
        return thread.submit(asyncio.run, result).result()


def tool_from_function(func: Callable[..., Any]) -> Tool:
    """The schema comes from the function's annotations, and the descriptions from its docstring."""
    return _FunctionTool(func)


class Choice(NamedTuple):
    functions: Mapping[str, Function]  # those that the model may call
    required: bool = False
    is_narrowed: bool = False  # the model was told of others too


class Toolbox:
    def __init__(self, tools: Sequence[Callable[..., Any] | Tool]) -> None:
        self._tools: dict[str, Tool] = {}
        self.functions: dict[str, Function] = {}
        for given in tools:
            tool = given if isinstance(given, Tool) else tool_from_function(given)
            match schemas.to_json(tool.get_tool_description()):
                case {"function": {"name": str(name)} as function} if name not in self._tools:
                    self._tools[name], self.functions[name] = tool, function
                case description:
                    raise InvalidArgumentError(f"Each tool needs a ['function']['name'] of its own: {description!r}.")

    def choose(self, tool_choice: str | Mapping[str, Any] | None) -> Choice:
        match tool_choice:
            case None | "auto":
                return Choice(self.functions)
            case "none":
                return Choice({}, is_narrowed=bool(self.functions))
            case "required" if self.functions:
                return Choice(self.functions, required=True)
            case {"type": "function"}:
                return Choice(self._named([tool_choice]), required=True)
            case {"type": "allowed_tools", "allowed_tools": {"tools": [_, *_] as tools, **rest}}:
                if (mode := rest.get("mode", "auto")) in ("auto", "required"):
                    return Choice(self._named(tools), required=mode == "required", is_narrowed=True)
        raise self._bad_choice(tool_choice)

    def run(self, calls: Sequence[ToolCall], choice: Choice, handler: ToolEventHandler | None) -> Message | None:
        """The results, in the order of the calls. None if the handler approved none."""
        results, any_approved = Contents(), False
        for call in calls:
            request = schemas.to_json(call.to_json())  # a copy, whose arguments the handler may edit
            if handler and not _awaited(handler.approve_tool_call(request)):
                # Some templates match results to calls by position, so a refused call gets one too.
                results.append(ToolResponse(call.name, "Error: the call was not approved"))
                continue
            any_approved = True
            result = self._execute(call.name, request["function"]["arguments"], choice)
            result = _awaited(handler.process_tool_response(result)) if handler else result
            results.append(ToolResponse(call.name, result))
        return Message.tool(results) if any_approved else None

    def _execute(self, name: str, arguments: Mapping[str, Any], choice: Choice) -> Any:
        if name not in choice.functions:
            return f"Error: there is no tool {name!r}; the tools are {list(choice.functions)}"
        try:
            return _awaited(self._tools[name].execute(arguments))
        except Exception as error:  # the model can often recover, by trying again or by saying so
            logger.info("Tool %s failed", name, exc_info=True)
            explains_itself = str(error) and not isinstance(error, KeyError)
            return f"Error: {error if explains_itself else repr(error)}"

    def _named(self, tools: Sequence[Any]) -> dict[str, Function]:
        named = {}
        for tool in tools:
            match tool:
                case str(name) | {"function": {"name": str(name)}} if name in self.functions:
                    named[name] = self.functions[name]
                case _:
                    raise self._bad_choice(tool)
        return named

    def _bad_choice(self, choice: Any) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"tool_choice must be 'auto', 'none', 'required', a function or allowed tools, not {choice!r}."
            f" This conversation's tools are {list(self.functions)}."
        )
