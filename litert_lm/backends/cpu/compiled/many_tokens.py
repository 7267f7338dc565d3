"""Products of many tokens: on byte dot products with activations rounded to int8 in blocks, or through BLAS.

A vector's lanes are tokens, and four codes of one row are broadcast across it. So the weights keep their order, and a
thread only spreads a few rows at a time to one code a byte.
"""

from litert_lm.backends.cpu.compiled import int8
from litert_lm.backends.cpu.compiled.jit import F32, I32, Code, Expr, Target, Variable
from litert_lm.backends.cpu.compiled.stored import HEADER_BYTES, Format, Progress, Stored, load_floats

CLAIMED_ROWS = 48
_VECTORS = 2


def tile_tokens(target: Target) -> int:
    return _VECTORS * target.lanes


def block_words(format: Format) -> int:
    """Of a block of one token or one row: its bytes, then a scale, then a correction or an offset."""
    return format.block // 4 + 2


def arrange(code: Code, format: Format, x: Expr, tokens: Expr, columns: Expr, arranged: Expr) -> None:
    """Writes [tile][block][word][token of the tile]."""
    tile, words = tile_tokens(code.target), block_words(format)
    Progress(code, arranged).reset()
    cursor = Variable(arranged + HEADER_BYTES)
    for first in code.range(0, tokens, tile):
        for column in code.range(0, columns, format.block):
            for lane in code.range(0, tile):
                values = (x + ((first + lane).min(tokens - 1) * columns + column) * 4).load(F32, format.block)
                scale = int8.scale_for(int8.magnitude(values).fold(Expr.max))
                rounded = int8.rounded(values, scale)
                quads, correction = rounded.view(I32, words - 2), rounded.convert("sext", I32).fold() * -format.zero
                for index, word in enumerate([*(quads[quad] for quad in range(words - 2)), scale, correction]):
                    (cursor.get() + (lane + index * tile) * 4).store(word)
            cursor.set(cursor.get() + 4 * tile * words)


def _spread(code: Code, weight: Stored, first: Expr, end: Expr, depth: int, panel: Expr) -> None:
    """Writes [rows / depth][block][depth][word]. The last rows back up to fit."""
    format, size = weight.format, 4 * block_words(weight.format)
    cursor = Variable(panel)
    for wanted in code.range(first, end, depth):
        for column in code.range(0, weight.columns, format.block):
            for index in range(depth):
                row, place = wanted.min(weight.rows - depth) + index, cursor.get() + size * index
                (weight.address(row, column) + weight.row_bytes * (2 * depth)).prefetch()
                place.store(weight.unsigned_codes(row, column))
                (place + format.block).store(weight.scales(row, column))
                if format.offsets:
                    (place + format.block + 4).store(weight.offsets(row, column) * (-1 / format.zero))
            cursor.set(cursor.get() + size * depth)


def product(
    code: Code, format: Format, description: Expr, arranged: Expr, tokens: Expr, output: Expr, panel: Expr, waits: Expr
) -> Expr:
    weight, progress = Stored(format, description), Progress(code, arranged)
    lanes, tile, words = code.target.lanes, tile_tokens(code.target), block_words(format)
    depth = 4 if lanes == 16 else 2  # as many rows as there are registers for
    pairs = [(row, vector) for row in range(depth) for vector in range(_VECTORS)]
    token_bytes = weight.columns // format.block * (4 * words)
    for first, end in progress.claims(weight.rows, CLAIMED_ROWS):
        _spread(code, weight, first, end, depth, panel)
        for token in code.range(0, tokens, tile):
            inputs = arranged + HEADER_BYTES + token * token_bytes
            for wanted in code.range(first, end, depth):
                rows = panel + (wanted - first) * token_bytes
                totals = {pair: Variable(code.zeros()) for pair in pairs}
                for offset in code.range(0, token_bytes, 4 * words):
                    xs = [inputs + offset * tile + 4 * lanes * vector for vector in range(_VECTORS)]
                    ws = [rows + offset * depth + 4 * words * row for row in range(depth)]
                    corrections = [(x + 4 * tile * (words - 1)).load(I32, lanes) for x in xs]
                    sums = {(row, vector): corrections[vector] for row, vector in pairs}
                    for word in range(words - 2):
                        for row, vector in pairs:
                            quad = (ws[row] + 4 * word).load(I32).repeat(lanes)
                            signed = (xs[vector] + 4 * tile * word).load(I32, lanes)
                            sums[row, vector] = int8.add_dots(code.target, sums[row, vector], quad, signed)
                    for (row, vector), total in totals.items():
                        value = sums[row, vector].convert("sitofp", F32) * (ws[row] + format.block).load(F32)
                        if format.offsets:
                            shift = (ws[row] + format.block + 4).load(F32)
                            value = corrections[vector].convert("sitofp", F32).times_plus(shift, value)
                        scale = (xs[vector] + 4 * tile * (words - 2)).load(F32, lanes)
                        total.set(value.times_plus(scale, total.get()))
                for vector in range(_VECTORS):
                    by_token = _interleave([totals[row, vector].get() for row in range(depth)])
                    corner = (token + lanes * vector) * weight.rows + wanted.min(weight.rows - depth)
                    for lane in range(lanes):
                        part = by_token.shuffle(range(lane * depth, (lane + 1) * depth))
                        (output + (corner + weight.rows * lane) * 4).store(part)
    return progress.rows_left(weight.rows, waits)


def _interleave(vectors: list[Expr]) -> Expr:
    if len(vectors) == 1:
        return vectors[0]
    even, odd = _interleave(vectors[::2]), _interleave(vectors[1::2])
    return even.shuffle((lane // 2 + lane % 2 * even.lanes for lane in range(2 * even.lanes)), odd)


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
