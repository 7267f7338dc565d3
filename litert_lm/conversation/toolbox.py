"""A conversation's tools: choosing among them, and running the model's calls."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, NamedTuple

from litert_lm.conversation.coroutines import awaited
from litert_lm.conversation.json_values import to_json
from litert_lm.conversation.tools import FunctionTool, Tool, ToolEventHandler, tool_from_function
from litert_lm.errors import InvalidArgumentError
from litert_lm.messages import Contents, Message, ToolCall, ToolResponse
from litert_lm.text.tools.syntax import Function

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

logger = logging.getLogger("litert_lm")


class Caller(NamedTuple):
    """Whoever is reading the reply."""

    loop: "AbstractEventLoop | None"
    has_left: Callable[[], bool]

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        if self.has_left():
            raise CancelledError
        return awaited(function(argument), self.loop, self.has_left)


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
            match to_json(tool.get_tool_description()):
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

    def run(
        self, calls: Sequence[ToolCall], choice: Choice, handler: ToolEventHandler | None, caller: Caller
    ) -> Message | None:
        """The results, in the order of the calls. None if the handler approved none."""
        results, is_all_refused = Contents(), True
        for call in calls:
            request = to_json(call.to_json())  # a copy, whose arguments the handler may edit
            # Some templates match results to calls by position, so a call that does not run gets one too.
            try:
                if handler and not caller.call(handler.approve_tool_call, request):
                    results.append(ToolResponse(call.name, "Error: the call was not approved"))
                    continue
                result = self._execute(call.name, request["function"]["arguments"], choice, caller)
                result = _processed(result, handler, caller) if handler else result
            except CancelledError:
                result = "Error: the call was cancelled"
            is_all_refused = False
            results.append(ToolResponse(call.name, _as_json(call.name, result)))
        return None if is_all_refused else Message.tool(results)

    def _execute(self, name: str, arguments: Mapping[str, Any], choice: Choice, caller: Caller) -> Any:
        if name not in choice.functions:
            return f"Error: there is no tool {name!r}; the tools are {list(choice.functions)}"
        tool = self._tools[name]
        try:
            return caller.call(tool.start if isinstance(tool, FunctionTool) else tool.execute, arguments)
        except CancelledError:
            raise
        except Exception as error:
            return _failure(name, error)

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


def _processed(result: Any, handler: ToolEventHandler, caller: Caller) -> Any:
    """The call has had its effects, so the model must hear of it, even after a cancel."""
    if caller.has_left():
        return awaited(handler.process_tool_response(result))
    try:
        return awaited(handler.process_tool_response(result), *caller)
    except CancelledError:
        return "The call ran, but its result was lost to a cancel."


def _as_json(name: str, result: Any) -> Any:
    """A generator's body runs only now. File names may hold surrogates, which no tokenizer takes."""
    try:
        return json.loads(json.dumps(to_json(result), ensure_ascii=False).encode(errors="replace"))
    except Exception as error:
        return _as_json(name, _failure(name, error))


def _failure(name: str, error: Exception) -> str:
    """The model can often recover, by trying again or by saying so."""
    logger.info("Tool %s failed", name, exc_info=error)
    explains_itself = str(error) and not isinstance(error, KeyError)
    return f"Error: {error if explains_itself else repr(error)}"
