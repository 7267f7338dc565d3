"""Checks on the values of settings."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Collection, Hashable
from typing import Any

from litert_lm.errors import InvalidArgumentError


def check_integer(name: str, value: object, least: float = 0) -> None:
    """None passes: it means unset."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least):
        bound = f" of {least} or more" if math.isfinite(least) else ""
        raise InvalidArgumentError(f"{name} must be an integer{bound}, not {value!r}.")


def check_integers(name: str, values: object, least: float = 0) -> None:
    """None passes: it means unset."""
    if values is not None and not isinstance(values, Collection):
        raise InvalidArgumentError(f"{name} must be a list of integers, not {values!r}.")
    for value in () if values is None else values:
        check_integer(f"Each of {name}", value, least)


def as_flag(name: str, value: object) -> bool | None:
    """Truthiness would take "False", or a number that was meant for the next argument, as true."""
    if value is not None and not (isinstance(value, Hashable) and value in (0, 1)):
        raise InvalidArgumentError(f"{name} must be True or False, not {value!r}.")
    return None if value is None else bool(value)


def check_number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> None:
    """None passes: it means unset."""
    if value is None or (isinstance(value, numbers.Real) and math.isfinite(value) and least <= float(value) <= most):
        return
    bound = f" from {least} to {most}" if math.isfinite(most) else f" of {least} or more" * math.isfinite(least)
    raise InvalidArgumentError(f"{name} must be a finite number{bound}, not {value!r}.")


def check_type(name: str, value: object, *kinds: type) -> None:
    """None passes: it means unset."""
    if value is not None and not isinstance(value, kinds):
        raise InvalidArgumentError(f"{name} must be a {' or '.join(kind.__name__ for kind in kinds)}, not {value!r}.")


def check_again(settings: object) -> None:
    """Checks a dataclass and those inside it, whose fields may have been assigned since they were made.

    None becomes the field's default. NumPy's numbers become Python's, because arithmetic on them wraps around.
    """
    if dataclasses.is_dataclass(settings):
        getattr(settings, "__post_init__", lambda: None)()
        for field in dataclasses.fields(settings):
            check_again(value := getattr(settings, field.name))
            plain = as_flag(field.name, value) if field.type in (bool, bool | None) else _plain(value)
            if plain is None and field.default is not dataclasses.MISSING:
                plain = field.default
            if plain is not value:
                object.__setattr__(settings, field.name, plain)


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple, set, frozenset):
        items = list(map(_plain, value))
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if not isinstance(value, numbers.Real) or isinstance(value, int) or type(value) is float:
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)
