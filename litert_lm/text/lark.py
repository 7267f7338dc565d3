"""Writes grammars in llguidance's dialect of Lark. Each method returns an expression for use in larger ones."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from litert_lm.errors import InvalidArgumentError
from litert_lm.text.tokenizer import any_of

ANY_TEXT = "/(?s:.*)/"  # which holds no control token
# Free whitespace would let a small model fill its whole reply with it.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens = control_tokens
        self._split = any_of(control_tokens).split
        self._rules: dict[tuple[str, str], str] = {}

    def grammar(self, start: str) -> str:
        rules = (f"{name}{attributes}: {body}" for (body, attributes), name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, attributes: str = "") -> str:
        return self._rules.setdefault((body, attributes), f"rule_{len(self._rules)}")

    def text(self, text: str) -> str:
        """The exact text, with control tokens as tokens."""
        pieces = filter(None, self._split(text))
        return " ".join(f"<[{self._control_tokens[p]}]>" if p in self._control_tokens else _quoted(p) for p in pieces)

    def through(self, end: str) -> str:
        """Any text up to and including the first `end`."""
        if end in self._control_tokens:
            return f"{ANY_TEXT} {self.text(end)}"
        return self.rule(f"{ANY_TEXT} {_quoted(end)}", "[lazy]")

    def any_of(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def regex(self, pattern: str) -> str:
        import llguidance

        return f"/{llguidance.regex_to_lark(pattern, use_ascii='d')}/" if pattern else '""'

    def json(self, schema: Any, root: Mapping[str, Any] | None = None) -> str:
        """`root` is the schema that holds this one's definitions."""
        schema = {} if schema is True else schema
        if isinstance(schema, Mapping):
            definitions = {key: value for key, value in (root or {}).items() if key in ("$defs", "definitions")}
            schema = {"x-guidance": _JSON_LAYOUT, **definitions, **schema}
        json.loads(text := json.dumps(schema), object_hook=_check_constants)
        return self.rule(f"%json {text}")

    def members(self, schema: Mapping[str, Any], member: Callable[[str, Any], str], separator: str) -> str:
        """An object's properties in order, each required one present."""
        first = later = ""  # the properties from here on, when none or some came before
        for name, item in reversed(schema["properties"].items()):
            present = self.rule(member(name, item))
            if name in schema.get("required", ()):
                first, later = f"{present} {later}", self.rule(f"{self.text(separator)} {present} {later}")
            else:
                first = self.rule(f"{present} {later} | {first}")
                later = self.rule(f"({self.text(separator)} {present})? {later}")
        return first


def _check_constants(schema: dict[str, Any]) -> None:
    """llguidance holds numbers as floats, and would write a neighbour of a larger integer."""
    choices = schema.get("enum")
    for value in [schema.get("const"), *(choices if isinstance(choices, list) else ())]:
        if isinstance(value, int) and abs(value) > 2**53:
            raise InvalidArgumentError(f"A schema's constants are limited to 2**53, so give {value} as a string.")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
