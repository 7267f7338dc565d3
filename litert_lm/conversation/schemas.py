"""Between Python's types and JSON: a type's schema, and a JSON value as that type."""

import contextlib
import dataclasses
import datetime
import decimal
import enum
import inspect
import json
import pathlib
import types
import typing
import uuid
from collections import abc
from typing import Annotated, Any, Literal

_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_FORMATS = {datetime.datetime: "date-time", datetime.date: "date", datetime.time: "time"}
_MADE_FROM_TEXT = (pathlib.PurePath, decimal.Decimal, uuid.UUID)
_UNIONS = (typing.Union, types.UnionType)
_WRAPPERS = (Annotated, typing.Required, typing.NotRequired)


def _is(kind: Any, base: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)


def _parts(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """list[int] gives (list, (int,)). Aliases and NewTypes give what they stand for."""
    annotation = getattr(annotation, "__value__", getattr(annotation, "__supertype__", annotation))
    return typing.get_origin(annotation) or (type(None) if annotation is None else annotation), typing.get_args(
        annotation
    )


def _is_record(kind: Any) -> bool:
    is_named_tuple = _is(kind, tuple) and hasattr(kind, "_fields")
    return isinstance(kind, type) and (
        dataclasses.is_dataclass(kind) or typing.is_typeddict(kind) or _is_pydantic(kind) or is_named_tuple
    )


def _is_pydantic(kind: Any) -> bool:
    return hasattr(kind, "model_validate")


def _fields(record: Any) -> dict[str, tuple[Any, bool]]:
    """Each field's type, and whether it is required."""
    if _is_pydantic(record):
        return {
            field.alias or name: (Annotated[field.annotation, field.description], field.is_required())
            for name, field in record.model_fields.items()
        }
    hints = typing.get_type_hints(record, include_extras=True)
    if typing.is_typeddict(record):
        return {name: (hint, name in record.__required_keys__) for name, hint in hints.items()}
    parameters = inspect.signature(record).parameters
    return {name: (hints.get(name, Any), each.default is each.empty) for name, each in parameters.items()}


def object_schema(fields: abc.Mapping[str, tuple[Any, bool]], enclosing: tuple[Any, ...] = ()) -> dict[str, Any]:
    properties = {name: schema_of(annotation, enclosing) for name, (annotation, _) in fields.items()}
    return {"type": "object", "properties": properties, "required": [name for name in fields if fields[name][1]]}


def schema_of(annotation: Any, enclosing: tuple[Any, ...] = ()) -> dict[str, Any]:
    """A type that JSON has no form for is a string. `enclosing` stops a record that holds itself."""
    kind, arguments = _parts(annotation)
    schemas = (schema_of(argument, enclosing) for argument in arguments if argument is not ...)
    if kind in _WRAPPERS:
        notes = [note for note in arguments[1:] if isinstance(note, str)]
        return next(schemas) | ({"description": " ".join(notes)} if notes else {})
    if kind is Literal or _is(kind, enum.Enum):
        values = [getattr(option, "value", option) for option in arguments or kind]
        names = list(dict.fromkeys(_SCALARS.get(type(value), "string") for value in values))
        return {"type": names[0] if len(names) == 1 else names, "enum": values}
    if kind in _UNIONS:
        return _union(list(schemas))
    if _is_record(kind):
        return {"type": "object"} if kind in enclosing else object_schema(_fields(kind), (*enclosing, kind))
    if kind in (Any, object):
        return {}
    if kind in _SCALARS:
        return {"type": _SCALARS[kind]}
    if kind in _FORMATS:
        return {"type": "string", "format": _FORMATS[kind]}
    if _is(kind, abc.Mapping):
        values_schema = list(schemas)[-1] if arguments else {}
        return {"type": "object"} | ({"additionalProperties": values_schema} if values_schema else {})
    if kind is tuple and arguments and ... not in arguments:
        return {"type": "array", "prefixItems": list(schemas), "minItems": len(arguments), "maxItems": len(arguments)}
    if _is(kind, abc.Iterable) and not _is(kind, (str, bytes)):
        return {"type": "array"} | ({"items": next(schemas)} if arguments else {})
    return {"type": "string"}


def _union(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    others = [schema for schema in schemas if schema != {"type": "null"}]
    if len(others) == 1 and isinstance(others[0].get("type"), str) and len(schemas) == 2:
        options = {"enum": [*others[0]["enum"], None]} if "enum" in others[0] else {}
        return others[0] | {"type": [others[0]["type"], "null"]} | options
    if all(list(schema) == ["type"] for schema in schemas):
        return {"type": list(dict.fromkeys(schema["type"] for schema in schemas))}
    return {"anyOf": schemas}


def from_json(value: Any, annotation: Any) -> Any:
    """Builds the enums, records, dates, sets and tuples that the type asks for. Raises if the value does not fit."""
    kind, arguments = _parts(annotation)
    if kind in _WRAPPERS:
        return from_json(value, arguments[0])
    if kind in _UNIONS:
        if type(value) in arguments and type(value) in _SCALARS:
            return value
        for option in arguments:
            try:
                return from_json(value, option)
            except (TypeError, ValueError):
                continue
    elif kind is Literal:
        for option in arguments:
            if getattr(option, "value", option) == value:
                return option
    elif _is(kind, enum.Enum):
        return kind(value)
    elif kind in _FORMATS:
        return kind.fromisoformat(value)
    elif _is(kind, _MADE_FROM_TEXT):
        with contextlib.suppress(decimal.InvalidOperation):
            return kind(_scalar(value, str))
    elif kind is bytes:
        return _scalar(value, str).encode()
    elif _is_pydantic(kind):
        return kind.model_validate(value)
    elif kind in _SCALARS:
        return _scalar(value, kind)
    elif _is_record(kind) or _is(kind, abc.Mapping):
        if isinstance(value, dict) and _is_record(kind):
            fields = _fields(kind)
            return kind(**{name: from_json(item, fields.get(name, (Any,))[0]) for name, item in value.items()})
        if isinstance(value, dict):
            key_type, item_type = arguments if len(arguments) == 2 else (Any, Any)
            return {from_json(key, key_type): from_json(item, item_type) for key, item in value.items()}
    elif _is(kind, abc.Iterable) and not _is(kind, (str, bytes)):
        if isinstance(value, list):
            is_fixed = kind is tuple and arguments and ... not in arguments
            item_types = arguments if is_fixed else (arguments or (Any,))[:1] * len(value)
            items = [from_json(item, item_type) for item, item_type in zip(value, item_types, strict=True)]
            return kind(items) if kind in (tuple, set, frozenset) else items
    else:
        return value
    raise TypeError(f"{value!r} does not match {json.dumps(schema_of(annotation))}")


def _scalar(value: Any, kind: Any) -> Any:
    """Models often quote a number or leave a digit string bare, which is put right where nothing is lost."""
    if isinstance(value, str) and kind in (int, float, bool):
        with contextlib.suppress(ValueError):
            value = json.loads(value.lower())
    if type(value) is kind or (kind, type(value)) in ((float, int), (str, int), (str, float)):
        return kind(value) if value is not None else None
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    raise TypeError(f"{value!r} is not of type {_SCALARS[kind]}")
