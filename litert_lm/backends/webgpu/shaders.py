"""Fills the WGSL templates in kernels/.

They are Jinja, with `#` for statements. Shapes are baked in, and hot loops are unrolled here, because naga adds a
counter to every loop, which stops drivers from unrolling it. Buffers are declared without attributes, and numbered here.
"""

import functools
import re
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from litert_lm.backends.executor import NONE_ALLOWED, NOT_FINITE

FOLD = 32768  # see `folded` in common.wgsl
MAX_ROWS = 2048  # 32 KiB of the 64 that a uniform buffer may have

_BUFFER = re.compile(r"^var<(uniform|storage, read|storage, read_write)> (\w+)", re.MULTILINE)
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


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("kernels")),
    line_statement_prefix="#",
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    auto_reload=False,
)
_templates.globals.update(
    ceil_div=ceil_div, FOLD=FOLD, MAX_ROWS=MAX_ROWS, NOT_FINITE=NOT_FINITE, NONE_ALLOWED=NONE_ALLOWED
)
_templates.filters["f32"] = lambda number: f"f32({float(np.float32(number))!r})"


@functools.lru_cache(maxsize=4096)
def kernel(name: str, **parameters: Hashable) -> Kernel:
    bindings: dict[str, str] = {}

    def number(declaration: re.Match[str]) -> str:
        bindings[declaration[2]] = _BINDING_KINDS[declaration[1]]
        return f"@group(0) @binding({len(bindings) - 1}) {declaration[0]}"

    source = _BUFFER.sub(number, _templates.get_template(f"{name}.wgsl").render(parameters))
    return Kernel(name, source, bindings)
