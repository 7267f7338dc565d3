"""What has been said in a conversation: as messages, as a template's entries and as tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

from litert_lm.conversation.json_values import to_json
from litert_lm.errors import ContextLengthError, InvalidArgumentError, UnsupportedError
from litert_lm.messages import Content, Contents, Media, Message, MessageLike, ToolResponse, content_items, parse_part
from litert_lm.text.attachment import Attachment, untagged
from litert_lm.text.chat import ChatFormat
from litert_lm.text.dialect import Entry
from litert_lm.text.literal import unmarked
from litert_lm.text.prefixes import common_prefix
from litert_lm.text.tokenizer import MOST_CHARACTERS_IN_A_TOKEN
from litert_lm.text.tools.syntax import Function
from litert_lm.text.transcript import Transcript
from litert_lm.text.window import Window

_ROLES = ("system", "developer", "user", "assistant", "model", "tool")

# (a message's images and sounds, the number of images before them) -> their attachments
Attach: TypeAlias = Callable[[Sequence[Media], int], list[Attachment]]


def as_message(given: MessageLike, capacity: float = math.inf) -> Message:
    """A checked copy, so that the caller's later edits do not reach the history."""
    if isinstance(given, str | Contents | Content):
        given = Message.user(Contents.of(given))
    if not isinstance(given, Mapping):
        raise TypeError(f"A message is a string, Contents, a Message or a mapping, not {type(given).__name__}.")
    try:
        message = Message.from_json(to_json(given.to_json() if isinstance(given, Message) else given))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"The message cannot be written as JSON: {error}.") from None
    if message.get("role") not in _ROLES:
        raise InvalidArgumentError(f"A message's role is one of {_ROLES}, not {message.get('role')!r}.")
    if len(message) > 1 and message.keys().isdisjoint(("content", "tool_calls", "channels")):
        raise InvalidArgumentError(f"A message's text goes under the key 'content', and this has only {list(message)}.")
    channels = message.get("channels") or {}
    if not isinstance(channels, dict) or not all(isinstance(text, str) for text in channels.values()):
        raise InvalidArgumentError(f"A message's channels must map names to text, not be {channels!r:.80}.")
    for item in content_items(message.get("content")):
        kind = str(item.get("type")) if isinstance(item, dict) else ""
        if parse_part(item) is not None:
            continue
        if any(medium in kind for medium in ("image", "audio", "video")):
            raise UnsupportedError(f"A part must be an image or audio with a path or a blob, not {item!r:.80}.")
        raise InvalidArgumentError(f"A message's part must be text, media or a tool_response, not {item!r:.200}.")
    if _media(message) and (message["role"] != "user" or any(isinstance(p, ToolResponse) for p in message.contents)):
        raise UnsupportedError("Only a user's message can hold images or audio.")
    if (length := len(str(message))) > capacity * MOST_CHARACTERS_IN_A_TOKEN:  # too slow to tokenise just to refuse
        raise ContextLengthError(f"The message has {length} characters, but max_num_tokens is {capacity}. Shorten it.")
    return message


def _media(message: Message) -> list[Media]:
    parts = map(parse_part, content_items(message.get("content")))
    return [part for part in parts if isinstance(part, Media)]


@dataclass(frozen=True)
class History:
    """Immutable, so a clone shares it, and a turn that fails leaves it as it was."""

    format: ChatFormat
    keeps_channels: bool | None  # None leaves it to the template
    system: str | None
    tools: list[Any] | None
    transcript: Transcript
    attach: Attach | None
    messages: tuple[Message, ...] = ()
    entries: tuple[Entry, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    window: Window = field(default_factory=Window)
    variables: str = ""  # the repr of those that the window was found with

    @classmethod
    def begin(
        cls,
        chat_format: ChatFormat,
        preface: list[Message],
        functions: Sequence[Function],
        keeps_channels: bool | None,
        attach: Attach | None = None,
    ) -> Self:
        opening = tuple(message for message in preface[:1] if message["role"] in ("system", "developer"))
        system, tools = chat_format.opening(opening[0] if opening else None, functions)
        history = cls(chat_format, keeps_channels, system, tools, chat_format.empty_transcript, attach, opening)
        return history.adding(preface[len(opening) :])

    def adding(self, messages: Sequence[Message]) -> Self:
        entries, attachments = list(self.entries), list(self.attachments)
        for message in messages:
            own = []
            if media := _media(message):
                assert self.attach
                own = self.attach(media, sum(each.kind == "image" for each in attachments))
            attachments += own
            entries += self.format.entries(message, own, with_channels=self.keeps_channels)
        said = (*self.messages, *messages)
        return replace(self, messages=said, entries=tuple(entries), attachments=tuple(attachments))

    def prompted(self, variables: Mapping[str, Any]) -> Self:
        """With a transcript that ends where the model's reply begins."""
        self.format.check_shows_messages(variables)
        window = self.window if repr(variables) == self.variables else Window()
        text, window = window.render(
            lambda kept: self.format.render(kept, self.system, self.tools, variables), self.entries
        )
        rows = {tag: ids for attachment in self.attachments for tag, ids in attachment.rows.items()}
        return replace(
            self, transcript=self.transcript.with_prompt(text, rows), window=window, variables=repr(variables)
        )

    def replied(self, reply: Message, ids: Sequence[int]) -> Self:
        copied = Message.from_json(to_json(reply))  # deepcopy fails for a stream that ends as Python exits
        return replace(self.adding([copied]), transcript=self.transcript.with_reply(ids))

    def new_text(self, message: Message, variables: Mapping[str, Any]) -> str:
        """What the message would add to the prompt. Before the first turn, that includes the preface."""
        variables = {**variables, "bos_token": ""}
        text = self.adding([message])._render(variables)
        if self.transcript.ids:
            text = text[common_prefix(self._render(variables, add_generation_prompt=False), text) :]
        return unmarked(untagged(text))

    def _render(self, variables: Mapping[str, Any], add_generation_prompt: bool = True) -> str:
        return self.format.render(
            self.entries, self.system, self.tools, variables, add_generation_prompt=add_generation_prompt
        )
