"""The decoders of the `media` extra."""

import importlib
from typing import Any

from litert_lm.errors import UnsupportedError


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(
            f"Images and audio need the package's `media` extra, and {name} is missing. "
            "Run `pip install pillow soundfile soxr`."
        ) from error
