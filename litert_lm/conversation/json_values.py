"""Users' objects as JSON, which is all that a template may see."""

import dataclasses
import enum
import json
from collections import abc
from typing import Any

from litert_lm.messages import Content, ToolCall


def to_json(value: Any) -> Any:
    """A copy made only of JSON's types."""
    if isinstance(value, enum.Enum):
        return to_json(value.value)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is None:
        return None
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    if isinstance(value, abc.Mapping):
        pairs = ((to_json(key), to_json(item)) for key, item in value.items())
        return {key if isinstance(key, str) else json.dumps(key): item for key, item in pairs}
    if isinstance(value, list | tuple | abc.Set | abc.Iterator):
        return list(map(to_json, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, Content | ToolCall):
        return {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    for method in ("to_json", "model_dump", "tolist", "isoformat"):
        if hasattr(value, method):
            return to_json(getattr(value, method)())
    is_container = isinstance(value, abc.Collection) and type(value).__str__ is object.__str__
    return list(map(to_json, value)) if is_container else str(value)
