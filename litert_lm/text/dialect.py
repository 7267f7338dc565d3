"""The shape in which a template wants its messages. Templates do not say, so each trait is found by a trial render."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from litert_lm.errors import TemplateError
from litert_lm.messages import ToolCall, ToolResponse
from litert_lm.text.attachment import Attachment
from litert_lm.text.tools.syntax import Function, ToolSyntax, to_text

Entry: TypeAlias = dict[str, Any]  # a message as a template reads it

_SOUGHT = "sought_9f2c"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_FUNCTION = {"name": "probe_9f2c", "description": "A probe.", "parameters": _PARAMETERS}


def _as_part(part: str | Attachment) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": part.kind, "marker": part.marker, "replacement": part.text}


def with_attachments(rendered: str, entries: Sequence[Entry]) -> str:
    """Puts each attachment's text in place of the marker that the template wrote for it."""
    parts = (part for entry in entries if isinstance(entry["content"], list) for part in entry["content"])
    done = []
    for part in parts:
        if "replacement" in part:
            before, found, rendered = rendered.partition(part["marker"])
            if not found:
                raise TemplateError(f"The chat template leaves out an {part['type']}. Send it in a new conversation.")
            done += [before, part["replacement"]]
    return "".join([*done, rendered])


class Dialect:
    def __init__(self, render: Callable[[list[Entry], list[Any] | None], str], syntax: ToolSyntax) -> None:
        self._render, self._syntax = render, syntax

    def text_entry(self, role: str, text: str) -> Entry:
        return {"role": role, "content": text if self._takes_strings else [{"type": "text", "text": text}]}

    def media_entry(self, role: str, parts: Sequence[str | Attachment]) -> Entry:
        """A template that writes no marker for an attachment is given the attachment's own text."""
        if all(isinstance(part, str) or self._writes(part.kind, part.marker) for part in parts):
            return {"role": role, "content": list(map(_as_part, parts))}
        return self.text_entry(role, "".join(part if isinstance(part, str) else part.text for part in parts))

    def _writes(self, kind: str, marker: str) -> bool:
        content = [{"type": kind}, {"type": "text", "text": "a"}]
        return self._trial([{"role": "user", "content": content}]).count(marker) == 1

    def assistant_entry(self, text: str, calls: Sequence[ToolCall]) -> Entry:
        if calls and self._shows_calls:
            return self._with_calls(text, calls)
        return self.text_entry("assistant", "\n".join(filter(None, [text, *map(self._syntax.call_text, calls)])))

    def result_entries(self, results: Sequence[ToolResponse], call_id: str | None) -> list[Entry]:
        if self._result_shape:
            identity = {"tool_call_id": call_id} if call_id else {}
            return [entry | identity for entry in self._result_shape(results)]
        texts = (self._syntax.result_for_user_turn(result.name, result.response) for result in results)
        return [self.text_entry("user", "\n".join(texts))]

    def declarations(self, functions: Sequence[Function]) -> list[Any]:
        if self._preformats:
            return [self._syntax.declaration(function) for function in functions]
        return [{"type": "function", "function": function} for function in functions]

    @functools.cached_property
    def leaves_out_messages(self) -> bool:
        """A template that fails reads them, or needs the caller's variables."""
        return all(text is not None and _SOUGHT not in text.lower() for text in self._message_both_ways)

    @functools.cached_property
    def takes_system(self) -> bool:
        return _SOUGHT in self._trial([self.text_entry("system", _SOUGHT), self.text_entry("user", "a")])

    @functools.cached_property
    def takes_tools(self) -> bool:
        return "probe_9f2c" in self._trial([self.text_entry("user", "a")], self.declarations([_FUNCTION]))

    @functools.cached_property
    def after_reply(self) -> str:
        """The text that closes the model's turn."""
        return self._trial([self.text_entry("user", "a"), self.text_entry("assistant", _SOUGHT)]).partition(_SOUGHT)[2]

    @functools.cached_property
    def _takes_strings(self) -> bool:
        shows_string, shows_parts = (_SOUGHT in (text or "") for text in self._message_both_ways)
        return shows_string or not shows_parts

    @functools.cached_property
    def _message_both_ways(self) -> list[str | None]:
        """With its content as a string, and as parts."""
        contents = _SOUGHT, [{"type": "text", "text": _SOUGHT}]
        return [self._attempt([{"role": "user", "content": content}]) for content in contents]

    @functools.cached_property
    def _preformats(self) -> bool:
        if not self._syntax.may_preformat:
            return False
        text = self._trial([self.text_entry("user", "a")], [{"type": "function", "function": _FUNCTION}])
        return not text or "'type': 'function'" in text

    @functools.cached_property
    def _shows_calls(self) -> bool:
        return _SOUGHT in self._trial_after_call(_SOUGHT, [])

    @functools.cached_property
    def _result_shape(self) -> Callable[[Sequence[ToolResponse]], list[Entry]] | None:
        """None if the template has no place for a tool's result."""
        for shape in (self._results_as_parts, self._results_as_texts) if self.takes_tools or self._shows_calls else ():
            text = self._trial_after_call("a", shape([ToolResponse("probe_9f2c", {"key": _SOUGHT})]))
            if _SOUGHT in text and "'tool_response'" not in text and '"tool_response"' not in text:
                return shape
        return None

    def _results_as_parts(self, results: Sequence[ToolResponse]) -> list[Entry]:
        """Google's shape."""
        return [{"role": "tool", "content": [result.to_json() for result in results]}]

    def _results_as_texts(self, results: Sequence[ToolResponse]) -> list[Entry]:
        """The shape that transformers documents."""
        texts = (
            self._syntax.result_text(r.name, r.response) if self._preformats else to_text(r.response) for r in results
        )
        return [self.text_entry("tool", text) | {"name": r.name} for text, r in zip(texts, results, strict=True)]

    def _with_calls(self, text: str, calls: Sequence[ToolCall]) -> Entry:
        if self._preformats:
            as_text = self._syntax.value_text
            calls = [ToolCall(c.name, {key: as_text(value) for key, value in c.arguments.items()}, c.id) for c in calls]
        return self.text_entry("assistant", text) | {"tool_calls": [call.to_json() for call in calls]}

    def _trial_after_call(self, argument: str, results: list[Entry]) -> str:
        call = self._with_calls("", [ToolCall("probe_9f2c", {"key": argument})])
        return self._trial([self.text_entry("user", "a"), call, *results], self.declarations([_FUNCTION]))

    def _trial(self, entries: list[Entry], tools: list[Any] | None = None) -> str:
        return self._attempt(entries, tools) or ""

    def _attempt(self, entries: list[Entry], tools: list[Any] | None = None) -> str | None:
        try:
            return self._render(entries, tools)
        except TemplateError:
            return None
