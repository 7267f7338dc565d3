"""A product of a few tokens, which reads each weight once, straight from the file.

It loads a vector of 32-bit words, and masks their codes where they lie. `arrange` has put the input in that order.
"""

import functools
import operator
from typing import NamedTuple

from litert_lm.backends.cpu.compiled import int8
from litert_lm.backends.cpu.compiled.jit import F32, I32, Code, Expr, Target, Variable
from litert_lm.backends.cpu.compiled.stored import HEADER_BYTES, Format, Progress, Stored, load_floats

_LEAST_CLAIMED_ROWS, _MOST_CLAIMED_ROWS = 128, 512
_PREFETCH_BYTES = 1024


class Shape(NamedTuple):
    """What these kernels are compiled for."""

    format: Format
    together: int  # tokens that share each load of weights
    rounds: bool  # the input to int8, with a scale for each lane

    @property
    def passes(self) -> int:
        """A pass takes one code of each byte if the input is rounded, and else one of each word."""
        return 8 // self.format.bits if self.rounds else _fields(self.format)

    def step_bytes(self, target: Target) -> int:
        """Of input: a vector for each pass; for codes, one that makes up for their being unsigned; any scales."""
        return 4 * target.lanes * (self.passes + bool(self.format.scales) + self.rounds)


def _fields(format: Format) -> int:
    """Weights in a lane."""
    return 32 // format.bits if format.scales else 1


def step_columns(format: Format, target: Target) -> int:
    return _fields(format) * target.lanes


def arrange(code: Code, shape: Shape, x: Expr, tokens: Expr, columns: Expr, arranged: Expr) -> None:
    """Writes [tokens / together][step][together][vector]. The last step backs up to fit, and zeroes its overlap."""
    lanes, fields, width = code.target.lanes, _fields(shape.format), step_columns(shape.format, code.target)
    Progress(code, arranged).reset()
    cursor = Variable(arranged + HEADER_BYTES)
    for first in code.range(0, tokens, shape.together):
        for wanted in code.range(0, columns, width):
            column = wanted.min(columns - width)
            repeated = (wanted - column).convert("trunc", I32)
            for token in code.range(first, first + shape.together):
                values = (x + (token.min(tokens - 1) * columns + column) * 4).load(I32, width)
                parts = []
                for field in range(fields):
                    places = list(range(field, width, fields))
                    kept = ((code.constant(places, I32, lanes) - repeated) >> 31) - 1  # all ones, or none
                    parts.append((values.shuffle(places) & kept).view(F32))
                for index, vector in enumerate((_as_bytes if shape.rounds else _as_floats)(shape, parts)):
                    (cursor.get() + 4 * lanes * index).store(vector)
                cursor.set(cursor.get() + shape.step_bytes(code.target))


def _as_floats(shape: Shape, parts: list[Expr]) -> list[Expr]:
    """Divides each by what its code's place in the word multiplies it by. The last code is shifted down instead."""
    format = shape.format
    vectors = [part * 2.0 ** (-field * format.bits) for field, part in enumerate(parts[:-1])] + parts[-1:]
    return [*vectors, functools.reduce(operator.add, parts) * -format.zero] if format.scales else vectors


def _as_bytes(shape: Shape, parts: list[Expr]) -> list[Expr]:
    scale = int8.scale_for(functools.reduce(Expr.max, map(int8.magnitude, parts)))
    codes = [int8.rounded(part, scale).convert("sext", I32) for part in parts]
    placed = [(each & 255) << 8 * (field // shape.passes) for field, each in enumerate(codes)]
    words = [functools.reduce(operator.add, placed[first :: shape.passes]) for first in range(shape.passes)]
    return [*words, functools.reduce(operator.add, codes) * -shape.format.zero, scale]


def _weights(code: Code, shape: Shape, address: Expr) -> list[Expr]:
    """For each pass."""
    format, lanes = shape.format, code.target.lanes
    if not format.scales:
        return [load_floats(address, format.data, lanes)]
    shifts, mask = range(0, 32, format.bits), 2**format.bits - 1
    words = address.load(I32, lanes) ^ sum(format.zero << shift for shift in shifts)
    if shape.rounds:
        return [words >> shift & mask * 0x01010101 for shift in shifts[: shape.passes]]
    fields = [words & (mask << shift) for shift in shifts[:-1]] + [words >> shifts[-1]]
    return [field.convert("sitofp", F32) for field in fields]


def _add_step(code: Code, shape: Shape, weights: list[Expr], scalings: list[Expr], x: Expr, total: Expr) -> Expr:
    """`scalings` has the weights' scales and offsets, as far as they have any."""
    lanes = code.target.lanes

    def vector(index: int, element: object = I32 if shape.rounds else F32) -> Expr:
        return (x + 4 * lanes * index).load(element, lanes)

    sums = correction = vector(shape.passes) if scalings else total
    for index, part in enumerate(weights):
        inputs = vector(index)
        sums = int8.add_dots(code.target, sums, part, inputs) if shape.rounds else part.times_plus(inputs, sums)
    if not scalings:
        return sums
    if shape.rounds:
        sums, correction = sums.convert("sitofp", F32), correction.convert("sitofp", F32)
    value = sums * scalings[0] if shape.rounds else sums.times_plus(scalings[0], total)
    for offsets in scalings[1:]:
        value = (correction * (-1 / shape.format.zero)).times_plus(offsets, value)
    return value.times_plus(vector(shape.passes + 1, F32), total) if shape.rounds else value


def product(
    code: Code, shape: Shape, description: Expr, arranged: Expr, tokens: Expr, output: Expr, scratch: Expr, waits: Expr
) -> Expr:
    format, together = shape.format, shape.together
    weight, progress = Stored(format, description), Progress(code, arranged)
    width, size = step_columns(format, code.target), shape.step_bytes(code.target)
    depth = 4 if together == 1 else 2
    groups = width // format.group if format.group else 0
    readers = [weight.scales] * bool(format.scales) + [weight.offsets] * bool(format.offsets)
    claimed = (weight.rows // 32).max(_LEAST_CLAIMED_ROWS).min(_MOST_CLAIMED_ROWS)
    for first, end in progress.claims(weight.rows, claimed):
        # Rows that are read together lie far apart. The processor then sees plain streams, and reads twice as fast.
        apart = (end - first + (depth - 1)) // depth
        for top in code.range(first, first + apart):
            rows = [(top + apart * index).min(end - 1) for index in range(depth)]
            cursor = Variable(arranged + HEADER_BYTES)
            for token in code.range(0, tokens, together):
                totals = [[Variable(code.zeros()) for _ in range(together)] for _ in rows]
                for wanted in code.range(0, weight.columns, width):
                    column = wanted.min(weight.columns - width)
                    for row, row_totals in zip(rows, totals, strict=True):
                        address = weight.address(row, column)
                        (address + _PREFETCH_BYTES).prefetch()
                        weights = _weights(code, shape, address)
                        scalings = [read(row, column, groups) for read in readers]
                        for index, total in enumerate(row_totals):
                            x = cursor.get() + size * index
                            total.set(_add_step(code, shape, weights, scalings, x, total.get()))
                    cursor.set(cursor.get() + size * together)
                for row, row_totals in zip(rows, totals, strict=True):
                    for index, total in enumerate(row_totals):
                        (output + ((token + index) * weight.rows + row) * 4).store(total.get().fold())
    return progress.rows_left(weight.rows, waits)
