"""Messages and their parts. A message is its JSON dictionary; the typed attributes are views of it."""

import abc
import base64
import enum
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from litert_lm.errors import InvalidArgumentError

if TYPE_CHECKING:
    from litert_lm.settings import FinishReason

T = TypeVar("T")


class Role(enum.Enum):
    SYSTEM = "system"
    USER = "user"
    MODEL = "assistant"
    TOOL = "tool"


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None
    type: str = "function"

    def to_json(self) -> dict[str, Any]:
        call = {"type": self.type, "function": {"name": self.name, "arguments": self.arguments}}
        return call if self.id is None else call | {"id": self.id}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """The arguments may be JSON text, as OpenAI's clients send them."""
        try:
            function = data.get("function", data)
            arguments = function.get("arguments") or {}
            arguments = dict(json.loads(arguments) if isinstance(arguments, str) else arguments)
            return cls(function.get("name", ""), arguments, data.get("id"), data.get("type", "function"))
        except (AttributeError, TypeError, ValueError):
            raise InvalidArgumentError(f"A tool call needs a name and an object of arguments, not {data!r}.") from None


@dataclass(frozen=True)
class Usage:
    """Tokens of one call to send a message, summed over its tool rounds."""

    prompt_tokens: int = 0  # the whole prompt, history included
    completion_tokens: int = 0  # thinking and the stop token included

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Content(abc.ABC):
    """One part of a message."""

    Text: ClassVar[type["Text"]]
    ImageBytes: ClassVar[type["ImageBytes"]]
    ImageFile: ClassVar[type["ImageFile"]]
    AudioBytes: ClassVar[type["AudioBytes"]]
    AudioFile: ClassVar[type["AudioFile"]]
    ToolResponse: ClassVar[type["ToolResponse"]]

    @abc.abstractmethod
    def to_json(self) -> dict[str, Any]: ...


@dataclass
class Text(Content):
    text: str

    def to_json(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}

    def __str__(self) -> str:
        return self.text


@dataclass
class MediaBytes(Content):
    bytes: bytes
    kind: ClassVar[str]

    def to_json(self) -> dict[str, Any]:
        return {"type": self.kind, "blob": base64.b64encode(self.bytes).decode()}


@dataclass
class MediaFile(Content):
    absolute_path: str
    kind: ClassVar[str]

    def to_json(self) -> dict[str, Any]:
        return {"type": self.kind, "path": str(self.absolute_path)}


class ImageBytes(MediaBytes):
    kind = "image"


class ImageFile(MediaFile):
    kind = "image"


class AudioBytes(MediaBytes):
    kind = "audio"


class AudioFile(MediaFile):
    kind = "audio"


Media: TypeAlias = MediaBytes | MediaFile


@dataclass
class ToolResponse(Content):
    name: str
    response: Any

    def to_json(self) -> dict[str, Any]:
        return {"type": "tool_response", "name": self.name, "response": self.response}


for _part in (Text, ImageBytes, ImageFile, AudioBytes, AudioFile, ToolResponse):
    setattr(Content, _part.__name__, _part)


class Contents(list[Content]):
    def __init__(self, contents: Iterable[Content] = ()) -> None:
        super().__init__(contents)

    @classmethod
    def empty(cls) -> Self:
        return cls()

    @classmethod
    def of(cls, *args: str | Content | Sequence[str | Content]) -> Self:
        items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        parts = [Text(item) if isinstance(item, str) else item for item in items]
        for part in parts:
            if not isinstance(part, Content):
                raise TypeError(f"Contents.of takes strings and Content, not {type(part).__name__}.")
        return cls(parts)  # type: ignore[arg-type]

    @property
    def contents(self) -> Self:
        return self

    def to_json(self) -> list[dict[str, Any]]:
        return [part.to_json() for part in self]

    def __str__(self) -> str:
        return "".join(part.text for part in self if isinstance(part, Text))

    def __repr__(self) -> str:
        return f"Contents({super().__repr__()})"


def content_items(content: Any) -> Sequence[Any]:
    """A message's "content" may be missing, one part, or a list of parts."""
    return () if content is None else content if isinstance(content, list | tuple) else (content,)


def parse_part(item: Any) -> Content | None:
    match item:
        case Content():
            return item
        case str(text) | {"type": "text", "text": str(text)}:
            return Text(text)
        case {"type": "image" | "audio" as kind, "path": path}:
            return ImageFile(path) if kind == "image" else AudioFile(path)
        case {"type": "image" | "audio" as kind, "blob": blob}:
            try:
                return (ImageBytes if kind == "image" else AudioBytes)(base64.b64decode(blob))
            except (TypeError, ValueError):
                raise InvalidArgumentError(f"The blob of an {kind} part must be a file's bytes in base64.") from None
        case {"type": "tool_response"}:
            return ToolResponse(item.get("name", ""), item.get("response"))
    return None


def _parse_contents(content: Any) -> Contents:
    return Contents(filter(None, map(parse_part, content_items(content))))


def _parse_role(name: Any) -> Role:
    return Role.MODEL if name in (None, "model") else next((role for role in Role if role.value == name), Role.USER)


class _View(Generic[T]):
    """A typed attribute that reads and writes one key of a message. An empty value removes the key."""

    def __init__(self, key: str, parse: Callable[[Any], T], dump: Callable[[T], Any]) -> None:
        self.key, self.parse, self.dump = key, parse, dump
        self.slot = f"_{key}_view"  # holds the key's value and what it parsed to, so that edits in place are kept

    def __get__(self, message: "Message", owner: type) -> T:
        if message is None:
            return self
        value, kept = message.get(self.key), vars(message).get(self.slot)
        if kept is None or kept[0] is not value:
            kept = vars(message)[self.slot] = (value, self.parse(value))
        return kept[1]

    def __set__(self, message: "Message", view: T) -> None:
        if value := self.dump(view):
            message[self.key] = value
        else:
            message.pop(self.key, None)

    def save_edits(self, message: "Message") -> None:
        value, view = vars(message).get(self.slot, (self, None))
        if value is message.get(self.key) and view != self.parse(value):
            self.__set__(message, view)
            vars(message)[self.slot] = (message.get(self.key), view)


class Message(dict[str, Any]):
    """`str()` gives the text. A model's reply also has `finish_reason` and `usage`, which are not keys."""

    role = _View[Role]("role", _parse_role, lambda role: getattr(role, "value", role))
    contents = _View[Contents]("content", _parse_contents, lambda contents: Contents.of(contents).to_json())
    tool_calls = _View[list[ToolCall]](
        "tool_calls",
        lambda calls: [ToolCall.from_json(call) for call in calls or ()],
        lambda calls: [call.to_json() for call in calls],
    )
    channels = _View[dict[str, str]]("channels", lambda channels: channels or {}, dict)
    finish_reason: "FinishReason | None" = None
    usage: Usage | None = None

    def __init__(
        self,
        role: Role,
        contents: Contents | str | None = None,
        tool_calls: Sequence[ToolCall] = (),
        channels: Mapping[str, str] | None = None,
    ) -> None:
        self.role = role
        self.contents = Contents.of(() if contents is None else contents)
        self.tool_calls = list(tool_calls)
        self.channels = dict(channels or {})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        message = cls.__new__(cls)
        message.update(data)
        return message

    @classmethod
    def system(cls, text_or_contents: str | Contents) -> Self:
        return cls(Role.SYSTEM, text_or_contents)

    @classmethod
    def user(cls, text_or_contents: str | Contents) -> Self:
        return cls(Role.USER, text_or_contents)

    @classmethod
    def model(
        cls,
        contents: Contents | str | None = None,
        tool_calls: Sequence[ToolCall] = (),
        channels: Mapping[str, str] | None = None,
    ) -> Self:
        return cls(Role.MODEL, contents, tool_calls, channels)

    @classmethod
    def tool(cls, contents: Contents) -> Self:
        return cls(Role.TOOL, contents)

    def to_json(self) -> dict[str, Any]:
        for name in ("contents", "tool_calls", "channels"):
            vars(Message)[name].save_edits(self)
        return dict(self)

    def __str__(self) -> str:
        content = self.get("content")
        if type(content) is list and len(content) == 1 and not vars(self):  # a streamed chunk, once a token
            part = content[0]
            if type(part) is dict and part.get("type") == "text":
                return part.get("text", "")
        return str(self.contents)

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in ("role", "contents", "tool_calls", "channels"))
        return f"Message({', '.join(fields)})"


MessageLike: TypeAlias = str | Contents | Mapping[str, Any]
