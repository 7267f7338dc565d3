"""From messages to a prompt, in one model's conventions."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from litert_lm.errors import TemplateError
from litert_lm.messages import Message, Text, ToolCall, ToolResponse
from litert_lm.text.attachment import Attachment
from litert_lm.text.builtin_templates import builtin_template
from litert_lm.text.dialect import Dialect, Entry, with_attachments
from litert_lm.text.literal import Guard
from litert_lm.text.metadata import Channel, TextMetadata
from litert_lm.text.sandbox import Template
from litert_lm.text.stops import resolve_stops, start_ids
from litert_lm.text.tokenizer import Tokenizer
from litert_lm.text.tools import choose_syntax
from litert_lm.text.tools.syntax import Function
from litert_lm.text.transcript import Transcript

# For files that describe no channel.
_KNOWN_CHANNELS = (Channel("thought", "<|channel>thought\n", "<channel|>"), Channel("thought", "<think>", "</think>"))


class ChatFormat:
    def __init__(self, metadata: TextMetadata, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._source = source = metadata.chat_template or builtin_template(metadata, tokenizer.markers)
        self._template = Template(source)
        self.syntax = syntax = choose_syntax(source, metadata.family)
        self._dialect = Dialect(self._render, syntax)
        known = [c for place in (source, tokenizer.markers) for c in _KNOWN_CHANNELS if c.end in place]
        self.channels = metadata.channels or tuple(known[:1])
        self.empty_transcript = Transcript(tokenizer, start_ids(metadata, tokenizer))
        # A .litertlm file names neither. The transcript adds the start token, and the end token is the first stop.
        stops = (resolve_stops([spec], tokenizer).tokens for spec in metadata.stop_tokens)
        end = next((tokenizer.token_bytes(token).decode(errors="replace") for tokens in stops for token in tokens), "")
        self._special_tokens = {"bos_token": "", "eos_token": end, **metadata.special_tokens}

        # The system and the assistant may write about thinking and calls. Nobody may open or close a turn.
        inner = [syntax.opening, syntax.closing, *syntax.other_markers, "<|think|>"]
        inner += [text for channel in self.channels for text in (channel.start, channel.end)]
        spoken = {marker for marker in tokenizer.markers if any(marker in text for text in inner) and marker.strip()}
        self._guard = Guard(tokenizer, {*tokenizer.control_tokens, *spoken})
        self._author_guard = Guard(tokenizer, set(tokenizer.control_tokens) - spoken)

    @functools.cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens that end the model's turn in this format, which files often leave out of their stops."""
        control, closing = self.tokenizer.control_tokens, self._dialect.after_reply.lstrip()
        return tuple(token for text, token in control.items() if closing.startswith(text) or text in self.syntax.stops)

    def check_shows_messages(self, variables: Collection[str] = ()) -> None:
        """A file's name, or an error page saved in its place, is valid Jinja too."""
        may_need_variables = "messages" in self._source and any(name in self._source for name in variables)
        if self._dialect.leaves_out_messages and not may_need_variables:
            raise TemplateError(
                f"The chat template {self._source!r:.80} leaves out the user's message. "
                "It must be Jinja source that prints `messages`."
            )

    def encode_prompt(self, user_text: str) -> list[int]:
        """A conversation of one user message, ready for the reply."""
        self.check_shows_messages()
        return self.empty_transcript.with_prompt(self.render(self.entries(Message.user(user_text)))).ids

    def entries(
        self, message: Message, attachments: Sequence[Attachment] = (), *, with_channels: bool | None = None
    ) -> list[Entry]:
        """A message as the template reads it. Its channels are left out, put in its text, or (None) offered beside."""
        role = {"model": "assistant", "developer": "system"}.get(message["role"], message["role"])
        if role == "system" and not self._dialect.takes_system:
            role = "user"
        if role == "tool" or any(isinstance(part, ToolResponse) for part in message.contents):
            results = [
                ToolResponse(*self._guard([message.get("name", ""), part.text]))
                if isinstance(part, Text)
                else ToolResponse(*self._guard([part.name, part.response]))
                for part in message.contents
                if isinstance(part, Text | ToolResponse)
            ]
            return self._dialect.result_entries(results, self._guard(message.get("tool_call_id")))
        extras = self._guard({k: v for k, v in message.items() if k not in ("content", "tool_calls", "channels")})
        # Parts are joined first, so that a control token cannot be split between two.
        if attachments:
            return [extras | self._dialect.media_entry(role, self._parts(message, attachments))]
        text = (self._author_guard if role in ("system", "assistant") else self._guard)(str(message))
        if role != "assistant":
            return [extras | self._dialect.text_entry(role, text)]
        if with_channels is not False and (channels := self._author_guard(message.channels)):
            if with_channels:
                text = "".join(c.start + channels[c.name] + c.end for c in self.channels if c.name in channels) + text
            else:
                extras |= {"channels": channels, "reasoning_content": "".join(channels.values())}
        calls = [ToolCall.from_json(self._guard(call.to_json())) for call in message.tool_calls]
        return [extras | self._dialect.assistant_entry(text, calls)]

    def _parts(self, message: Message, attachments: Sequence[Attachment]) -> list[str | Attachment]:
        parts: list[str | Attachment] = []
        waiting = iter(attachments)
        for is_text, group in itertools.groupby(message.contents, lambda part: isinstance(part, Text)):
            run = list(group)
            parts += [self._guard("".join(map(str, run)))] if is_text else [next(waiting) for _ in run]
        return parts

    def opening(self, system: Message | None, functions: Sequence[Function]) -> tuple[str | None, list[Any] | None]:
        """The system text and the tools for `render`. Tools go into the text if the template has no place for them."""
        text = None if system is None else self._author_guard(str(system))
        if not functions:
            return text, None
        functions = self._guard([self.syntax.adapt(function) for function in functions])
        if self._dialect.takes_tools:
            return text, self._dialect.declarations(functions)
        return "\n\n".join(filter(None, [text, self.syntax.instructions(list(functions))])), None

    def render(
        self,
        entries: Sequence[Entry],
        system: str | None = None,
        tools: list[Any] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """The text has marks in it, which a `Transcript` reads."""
        if system is None:
            entries = list(entries)
        elif self._dialect.takes_system:
            entries = [self._dialect.text_entry("system", system), *entries]
        elif entries and entries[0]["role"] == "user":
            entries = [self._after(f"{system}\n\n", entries[0]), *entries[1:]]
        else:
            entries = [self._dialect.text_entry("user", system), *entries]
        variables = {
            name: value if self._names_a_token(name, value) else self._guard(value)
            for name, value in (variables or {}).items()
        }
        text = self._render(entries, tools, {**variables, "add_generation_prompt": add_generation_prompt})
        return with_attachments(text, entries)

    def _names_a_token(self, name: str, value: Any) -> bool:
        """A caller may set `eos_token` and the like."""
        return name.endswith("_token") and isinstance(value, str) and value in self.tokenizer.markers

    def _after(self, text: str, user: Entry) -> Entry:
        content = user["content"]
        if isinstance(content, list) and any(part["type"] != "text" for part in content):
            return user | {"content": [{"type": "text", "text": text}, *content]}
        return self._dialect.text_entry("user", f"{text}{Message.from_json(user)}")

    def _render(self, entries: list[Entry], tools: list[Any] | None, variables: Mapping[str, Any] | None = None) -> str:
        defaults = {**self._special_tokens, "tools": tools, "documents": None, "add_generation_prompt": False}
        return self._template.render({**defaults, **(variables or {}), "messages": entries})
