"""Checks on the values of settings."""

import dataclasses
import math
import numbers
import operator
from typing import Any

from litert_lm.errors import InvalidArgumentError


def check_integer(name: str, value: object, least: float = 0) -> None:
    """None passes: it means unset."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least):
        bound = f" of {least} or more" if math.isfinite(least) else ""
        raise InvalidArgumentError(f"{name} must be an integer{bound}, not {value!r}.")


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

    NumPy's numbers become Python's, because arithmetic on them wraps around.
    """
    if dataclasses.is_dataclass(settings):
        getattr(settings, "__post_init__", lambda: None)()
        for field in dataclasses.fields(settings):
            check_again(value := getattr(settings, field.name))
            if (plain := _plain(value)) is not value:
                object.__setattr__(settings, field.name, plain)


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple, set, frozenset):
        items = list(map(_plain, value))
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return value.item() if isinstance(value, numbers.Real) and hasattr(value, "item") else value
