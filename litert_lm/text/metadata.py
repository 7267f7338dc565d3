"""A model's conventions for text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

# Files name tokens by their text or by their ids.
TokenSpec: TypeAlias = str | tuple[int, ...]


@dataclass(frozen=True)
class Channel:
    """Output between `start` and `end` that is not part of the answer, such as thinking."""

    name: str
    start: str
    end: str


@dataclass(frozen=True)
class TextMetadata:
    start_token: TokenSpec | None = None  # None if the model wants none
    stop_tokens: tuple[TokenSpec, ...] = ()
    chat_template: str | None = None  # Jinja
    # Without a template: role ("system", "user", "assistant") -> (prefix, suffix).
    role_affixes: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    # Variables for the template, such as bos_token and eos_token.
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    family: str = ""  # such as "gemma3", "gemma4", "function_gemma", "qwen3" or "llama"; empty if unknown
    channels: tuple[Channel, ...] = ()
    suppressed_tokens: tuple[int, ...] = ()
