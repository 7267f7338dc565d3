"""Fills the WGSL templates in kernels/.

They are Jinja, with `#` for statements. Shapes are baked in, and hot loops are unrolled here, because drivers unroll
unreliably. Buffers are declared without attributes, and numbered here.
"""

import functools
import re
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from litert_lm.backends.executor import NONE_ALLOWED, NOT_FINITE
from litert_lm.backends.webgpu.disk_cache import DiskCache, digest

if TYPE_CHECKING:
    import jinja2

FOLD = 32768  # see `folded` in common.wgsl
MAX_ROWS = 4096  # what fits in the 64 KiB that a uniform buffer may have

_FOLDER = Path(__file__).with_name("kernels")
_BUFFER = re.compile(r"\nvar<(uniform|storage, read|storage, read_write)> (\w+)")
_BINDING_KINDS = {"uniform": "uniform", "storage, read": "read-only-storage", "storage, read_write": "storage"}


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def fold(count: int) -> tuple[int, int]:
    """The y and z of a grid that has at least `count` workgroups."""
    return min(count, FOLD), ceil_div(count, FOLD)


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    source: str
    bindings: dict[str, str]  # a buffer's name -> its kind, in the order of their numbers


@functools.cache
def kernels_version() -> str:
    """Changes with any template, and with any code that gives their parameters a meaning."""
    files = sorted([*_FOLDER.glob("*.wgsl"), *_FOLDER.parent.rglob("*.py")])
    return digest(b"".join(path.read_bytes() for path in files))


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        line_statement_prefix="#",
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    templates.globals.update(ceil_div=ceil_div, FOLD=FOLD, MAX_ROWS=MAX_ROWS)
    templates.globals.update(NOT_FINITE=NOT_FINITE, NONE_ALLOWED=NONE_ALLOWED)
    templates.filters["f32"] = lambda number: f"f32({float(np.float32(number))!r})"
    return templates


@functools.lru_cache(maxsize=1024)
def kernel(name: str, cache: DiskCache | None = None, **parameters: Hashable) -> Kernel:
    """Jinja is a good part of start-up, so the cache keeps what it made."""
    key = f"{kernels_version()} {name} {parameters}" if cache else ""
    text = cache.get(key) if cache else None
    if text is None:
        text = _templates().get_template(f"{name}.wgsl").render(parameters)
        if cache:
            cache.put(key, text)

    bindings: dict[str, str] = {}

    def number(declaration: re.Match[str]) -> str:
        bindings[declaration[2]] = _BINDING_KINDS[declaration[1]]
        return f"\n@group(0) @binding({len(bindings) - 1}) {declaration[0][1:]}"

    return Kernel(name, _BUFFER.sub(number, text), bindings)
