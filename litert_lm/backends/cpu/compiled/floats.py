"""Kernels that keep activations in float32.

`product` serves a few tokens, and reads each weight once, straight from the file. It loads a vector of 32-bit words,
and masks one code of each word at a time, in place. `arrange` has put the input in that order, and has divided it by
what each code's place in its word multiplies it by.
"""

from litert_lm.backends.cpu.compiled.jit import F32, I32, Code, Expr, Target, Variable
from litert_lm.backends.cpu.compiled.stored import HEADER_BYTES, Format, Progress, Stored, load_floats

CLAIMED_ROWS = 128
_PREFETCH_BYTES = 8192


def _fields(format: Format) -> int:
    """Weights in a lane."""
    return 32 // format.bits if format.scales else 1


def step_columns(format: Format, target: Target) -> int:
    return _fields(format) * target.lanes


def step_bytes(format: Format, target: Target) -> int:
    """Of arranged input: a vector for each field, and for codes one more that makes up for their being unsigned."""
    return 4 * target.lanes * (_fields(format) + bool(format.scales))


def arrange(code: Code, format: Format, together: int, x: Expr, tokens: Expr, columns: Expr, arranged: Expr) -> None:
    """Writes [tokens / together][step][together][field]. The last step backs up to fit, and zeroes its overlap."""
    lanes, fields, width = code.target.lanes, _fields(format), step_columns(format, code.target)
    Progress(code, arranged).reset()
    cursor = Variable(arranged + HEADER_BYTES)
    for first in code.range(0, tokens, together):
        for wanted in code.range(0, columns, width):
            column = wanted.min(columns - width)
            repeated = (wanted - column).convert("trunc", I32)
            for token in code.range(first, first + together):
                values = (x + (token.min(tokens - 1) * columns + column) * 4).load(I32, width)
                total = code.zeros()
                for field in range(fields):
                    places = list(range(field, width, fields))
                    kept = ((code.constant(places, I32, lanes) - repeated) >> 31) - 1  # all ones, or none
                    part = (values.shuffle(places) & kept).view(F32)
                    total += part
                    shift = field * format.bits if field < fields - 1 else 0
                    (cursor.get() + 4 * lanes * field).store(part * 2.0**-shift)
                if format.scales:
                    (cursor.get() + 4 * width).store(total * -format.zero)
                cursor.set(cursor.get() + step_bytes(format, code.target))


def _weights(code: Code, weight: Stored, address: Expr) -> list[Expr]:
    format, lanes = weight.format, code.target.lanes
    if not format.scales:
        return [load_floats(address, format.data, lanes)]
    shifts = range(0, 32, format.bits)
    words = address.load(I32, lanes) ^ sum(format.zero << shift for shift in shifts)
    fields = [words & ((2**format.bits - 1) << shift) for shift in shifts[:-1]] + [words >> shifts[-1]]
    return [field.convert("sitofp", F32) for field in fields]


def product(
    code: Code, format: Format, together: int,
    description: Expr, arranged: Expr, tokens: Expr, output: Expr, scratch: Expr, waits: Expr,
) -> Expr:  # fmt: skip
    weight, progress = Stored(format, description), Progress(code, arranged)
    lanes, width, size = code.target.lanes, step_columns(format, code.target), step_bytes(format, code.target)
    depth = 4 if together == 1 else 2
    groups = width // format.group if format.group else 0
    for first, end in progress.claims(weight.rows, CLAIMED_ROWS):
        for wanted_row in code.range(first, end, depth):
            rows = [wanted_row.min(weight.rows - depth) + index for index in range(depth)]
            cursor = Variable(arranged + HEADER_BYTES)
            for token in code.range(0, tokens, together):
                totals = [[Variable(code.zeros()) for _ in range(together)] for _ in rows]
                for wanted in code.range(0, weight.columns, width):
                    column = wanted.min(weight.columns - width)
                    inputs = [cursor.get() + size * index for index in range(together)]
                    for row, row_totals in zip(rows, totals, strict=True):
                        address = weight.address(row, column)
                        (address + (weight.row_bytes * depth).max(_PREFETCH_BYTES)).prefetch()
                        fields = _weights(code, weight, address)
                        for x, total in zip(inputs, row_totals, strict=True):
                            sums = start = (x + 4 * width).load(F32, lanes) if format.scales else total.get()
                            for index, field in enumerate(fields):
                                sums = field.times_plus((x + 4 * lanes * index).load(F32, lanes), sums)
                            if format.scales:
                                sums = sums.times_plus(weight.scales(row, column, groups), total.get())
                            if format.offsets:
                                sums = (start * (-1 / format.zero)).times_plus(
                                    weight.offsets(row, column, groups), sums
                                )
                            total.set(sums)
                    cursor.set(cursor.get() + size * together)
                for row, row_totals in zip(rows, totals, strict=True):
                    for index, total in enumerate(row_totals):
                        (output + ((token + index) * weight.rows + row) * 4).store(total.get().fold())
    return progress.rows_left(weight.rows, waits)


def expand(code: Code, format: Format, description: Expr, first: Expr, end: Expr, output: Expr) -> None:
    """Writes these rows as float32, for BLAS."""
    weight = Stored(format, description)
    for row in code.range(first, end):
        for column in code.range(0, weight.columns, format.block):
            if format.scales:
                codes = weight.unsigned_codes(row, column).convert("zext", I32) - format.zero
                values = codes.convert("sitofp", F32) * weight.scales(row, column)
                values = values + weight.offsets(row, column) if format.offsets else values
            else:
                values = load_floats(weight.address(row, column), format.data, format.block)
            (output + ((row - first) * weight.columns + column) * 4).store(values)
