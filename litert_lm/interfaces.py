"""Google's package keeps its abstract classes and configs in a module of this name, and programs reach into it."""

from typing import Any

import litert_lm


def __getattr__(name: str) -> Any:
    if name not in litert_lm.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(litert_lm, name)
