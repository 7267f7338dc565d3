"""Lets `close` free a model's weights while users still hold the engine, or its sessions."""

from typing import Generic, TypeVar

from litert_lm.errors import ClosedError

_T = TypeVar("_T")


class UntilClosed(Generic[_T]):
    """Declares an attribute that `release` deletes. It is reached only then, perhaps by a thread in mid-call."""

    def __get__(self, instance: object, owner: type) -> _T:
        if instance is None:
            return self  # type: ignore[return-value]
        raise ClosedError("The engine is closed.")


def release(instance: object) -> None:
    for name in list(vars(instance)):
        if isinstance(getattr(type(instance), name, None), UntilClosed):
            vars(instance).pop(name, None)
