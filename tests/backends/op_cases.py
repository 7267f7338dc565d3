"""The table of op cases. Each is a small graph of awkward shapes, from given floats to an output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from litert_lm.graph import DType, Graph, KvCache, State, Value, Weight, build
from litert_lm.graph.ggml import LAYOUTS, SUPERBLOCK, SUPERBLOCK_BITS, SuperblockWeight

# A mat-vec, its two forms for a few rows, and tiles.
EVERY_KERNEL = (1, 3, 11, 70)


@dataclass(frozen=True)
class Case:
    name: str
    width: int
    body: Callable[[np.random.Generator, Value], Value | tuple]
    steps: tuple[int, ...] = (1, 5)  # the rows of each step, one after another in one slot
    magnitude: float = 1.0
    blocks: int = 0  # if set, rows see the whole of their own block of so many, and nothing else
    shortcuts: bool = False  # whether default settings run it in less than float32

    def graph(self):
        x = build.given((self.width,))
        result = self.body(np.random.default_rng(0), x)
        output, *writes = result if isinstance(result, tuple) else (result,)
        return Graph(output, x, tuple(writes))


def floats(rng, *shape, dtype=np.float32):
    return (rng.standard_normal(shape) / np.sqrt(shape[-1])).astype(dtype)


def gain(rng, width):
    return rng.normal(1, 0.3, width).astype(np.float32)


def dense(dtype):
    return lambda rng, rows, columns: Weight.of_floats(floats(rng, rows, columns, dtype=dtype))


def coded(bits, group=None, scale_type=np.float16, offsets=False):
    def make(rng, rows, columns):
        codes = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, columns))
        shape = rows, -(-columns // (group or columns))
        scales = (rng.uniform(-1, 2, shape) * 2.0 ** (1 - bits) / np.sqrt(columns)).astype(scale_type)
        shifts = floats(rng, *shape, dtype=scale_type) / 8 if offsets else None
        return Weight.of_codes(codes, bits, scales, group or columns, shifts)

    return make


def superblocks(kind):
    """Many of the scales are subnormal, as in real files."""

    def make(rng, rows, columns):
        fields, bits = LAYOUTS[kind].fields, SUPERBLOCK_BITS[kind]
        blocks = rng.integers(0, 256, (rows, columns // SUPERBLOCK * fields.itemsize), np.uint8).view(fields)
        blocks["scale"] = rng.uniform(-1, 2, blocks.shape) * 2.0 ** (-4 - bits) / np.sqrt(columns)
        if "min" in fields.names:
            blocks["min"] = blocks["scale"] * rng.uniform(0.4, 0.6, blocks.shape) * 2**bits
        return SuperblockWeight(blocks, columns, bits)

    return make


K_TYPES = {kind: superblocks(kind) for kind in SUPERBLOCK_BITS}
FORMATS = {
    "float32": dense(np.float32),
    "float16": dense(np.float16),
    "bfloat16": dense(ml_dtypes.bfloat16),
    "int8": coded(8, scale_type=np.float32),
    "int8-16": coded(8, 16, np.float32),
    "int4-32": coded(4, 32),
    "int4-64-offsets": coded(4, 64, np.float32, offsets=True),
    "int2": coded(2, scale_type=np.float32),
}
F32, INT4 = FORMATS["float32"], FORMATS["int4-32"]


def product(make, rows, rng, x):
    return build.linear(x, make(rng, rows, x.shape[-1]), floats(rng, rows))


def lookup(make, rng, x, columns=77):
    table = make(rng, 23, columns)
    ids = build.cast(build.mul(x, 12.0), DType.I32)  # some lie outside the table
    return build.add(build.mul(build.embed(table, build.token()), 3.0), build.embed(table, ids))


def gated(activation, make, rng, x):
    return build.mul(build.unary(activation, product(make, 37, rng, x)), product(make, 37, rng, x))


def gated_halves(rng, x):
    both = product(INT4, 140, rng, x)
    return build.mul(build.narrow(both, 0, 70), build.unary("gelu_tanh", build.narrow(both, 70, 70)))


def mixed_k_types(rng, x):
    """As in a Q4_K_M file: one stack of several types, and one gate."""
    x, (q4, q5, q6) = build.rms_norm(x, gain(rng, x.size), 1e-6), K_TYPES.values()
    hidden = build.mul(build.unary("silu", product(q6, 256, rng, x)), product(q4, 256, rng, x))
    stack = [product(make, rows, rng, hidden) for make, rows in [(q4, 13), (q4, 5), (q6, 7), (q5, 3), (q4, 9)]]
    return build.concat(stack)


def feed_forward(make, rng, x):
    """Wide enough that the gate packs its output for the next product."""
    x = build.rms_norm(x, gain(rng, x.size), 1e-6)
    return product(
        make, 21, rng, build.mul(build.unary("silu", product(make, 2080, rng, x)), product(make, 2080, rng, x))
    )


def sandwich(make, rng, x):
    """Gemma's norm, residual and norm before a product, with the sum needed again after it."""
    width = x.size
    total = build.add(x, build.rms_norm(product(make, width, rng, x), gain(rng, width), 1e-6))
    branch = product(make, width, rng, build.rms_norm(total, gain(rng, width), 1e-5))
    return build.rms_norm(build.add(total, branch), gain(rng, width), 1e-6)


def chains(rng, x):
    """A chain in every place that takes one. None maps 0 to 0, so any leak into padding shows."""

    def bend(value):
        return build.binary("min", build.binary("sub", rng.uniform(0.2, 1), build.mul(value, rng.uniform(1, 2))), 2.5)

    def norm(value):
        return build.rms_norm(value, gain(rng, value.shape[-1]), 1e-6)

    def project(value, rows):
        return bend(product(F32, rows, rng, value))

    normed = bend(norm(x))
    queries, keys, values = (norm(build.reshape(project(normed, 14), (2, 7))) for _ in range(3))
    queries, keys = (bend(build.rope(heads, np.array([0.7, 0.1]))) for heads in (queries, keys))
    mixed = build.attention(queries, build.cache_write(KvCache(2, 7), keys, bend(values)), 0.3)
    total = bend(build.add(x, norm(project(bend(build.reshape(mixed, (14,))), x.size))))
    entry = bend(total)
    hidden = bend(build.mul(build.unary("gelu", project(entry, 9)), project(entry, 9)))
    return build.add(total, project(hidden, x.size))


def layer_norms(rng, x):
    normed = build.layer_norm(build.add(x, 30.0), gain(rng, x.size), gain(rng, x.size), 1e-5)
    total = build.add(normed, product(F32, x.size, rng, normed))
    return product(F32, 9, rng, build.layer_norm(total, gain(rng, x.size), gain(rng, x.size), 1e-5))


def attend(rng, x, *, heads, cache_heads, size, window=None, pairs=None, norms=False, soft_cap=None, shared=False):
    def project(count, rotate):
        head = build.reshape(build.linear(x, F32(rng, count * size, x.size)), (count, size))
        head = build.rms_norm(head, gain(rng, size), 1e-6) if norms else head
        return build.rope(head, 1e4 ** -np.linspace(0, 1, pairs), 1.1) if pairs and rotate else head

    queries = project(heads, True)
    written = build.cache_write(
        KvCache(cache_heads, size, window), project(cache_heads, True), project(cache_heads, False)
    )
    mixed = build.attention(queries, written, 2 / np.sqrt(size), soft_cap)
    if shared:
        return build.add(mixed, build.attention(project(heads, True), written, 0.2))
    return build.linear(build.reshape(mixed, (heads * size,)), F32(rng, 19, heads * size))


def unary_functions(rng, x):
    positive = build.add(build.unary("abs", x), 0.1)
    anywhere = (
        "neg",
        "sign",
        "floor",
        "round",
        "sin",
        "cos",
        "tanh",
        "sigmoid",
        "softplus",
        "relu",
        "silu",
        "gelu",
        "gelu_tanh",
    )
    parts = [build.unary(function, x) for function in anywhere]
    parts += [build.unary(function, positive) for function in ("log", "sqrt", "rsqrt")]
    return build.concat([*parts, build.unary("exp", build.unary("neg", positive))])


def saturating(rng, x):
    points = build.add(build.mul(x, 0.0), np.array([45, -1000, -13.24, 20.6, 1e-4, 300]))
    return build.concat(
        [build.unary(name, points) for name in ("tanh", "gelu_tanh", "gelu", "silu", "softplus", "sin")]
    )


def binary_functions(rng, x):
    a, b = build.reshape(build.narrow(x, 0, 6), (2, 3)), build.narrow(x, 6, 3)
    whole, divisor = build.cast(build.mul(a, 9.0), DType.I32), np.array([3, -4, 5])
    parts = [build.binary(function, a, b) for function in ("add", "sub", "mul", "min", "max")]
    parts += [
        build.binary("div", a, 3.0),
        build.binary("pow", a, np.array([2, 3, 0])),
        build.binary("floor_mod", a, 0.7),
    ]
    parts += [
        build.binary(name, whole, divisor) for name in ("floor_div", "floor_mod", "eq", "ne", "lt", "le", "gt", "ge")
    ]
    below, above = build.binary("lt", a, b), build.cast(whole, DType.BOOL)
    parts += [build.binary("and", below, above), build.binary("or", below, build.unary("not", above))]
    return build.concat([build.cast(part, DType.F32) for part in [*parts, build.select(below, a, -2.0)]], 0)


def movement(rng, x):
    cube = build.transpose(build.reshape(x, (2, 3, 5)), (2, 0, 1))
    start = build.binary("sub", build.position(), 1)  # out of range at both ends
    patched = build.update_slice(cube, build.mul(build.dynamic_slice(cube, start, 2, 0), 2.0), build.position(), 0)
    corner = build.broadcast(build.block(patched, (1, 1, 1), (3, 1, 2)), (3, 2, 2))
    return build.concat([build.narrow(patched, 2, 3, 0), corner], 2)


def reductions(rng, x):
    a = build.reshape(x, (2, 3, 5))
    scores = build.softmax(build.matmul(a, build.transpose(a, (0, 2, 1))))
    extremes = build.add(build.reduce("max", a, 0), build.reduce("min", a, 1))
    return build.add(build.matmul(scores, extremes), build.mean(a))


def long_reductions(rng, x):
    rows = build.reshape(x, (3, x.size // 3))
    along_rows = [build.mean(build.mul(rows, rows)), *(build.reduce(each, rows) for each in ("max", "min"))]
    along_columns = build.mean(build.reshape(x, (x.size // 3, 3)), 0)
    return build.concat([*along_rows, build.reshape(along_columns, (3, 1)), build.softmax(rows)], 1)


def many_inputs(rng, x):
    """More operands than a kernel has buffers."""
    parts = [build.rms_norm(x, gain(rng, x.size), 1e-6) for _ in range(11)]
    total = parts[0]
    for part in parts[1:]:
        total = build.mul(build.add(total, part), 0.5)
    return build.concat([total, *parts])


def recurrence(rng, x):
    first, second = State((x.size,)), State((x.size,))
    mixed = build.add(build.mul(build.state_read(first), 0.5), x)
    writes = build.state_write(first, mixed), build.state_write(second, build.state_read(first))
    return build.add(mixed, build.state_read(second)), *writes


def scans(rng, x):
    mixed = build.convolution(build.narrow(x, 3, 37), floats(rng, 4, 37))
    q, k = (build.rms_norm(build.reshape(product(F32, 21, rng, mixed), (3, 7)), np.full(7, 0.37), 1e-6) for _ in "qk")
    v, fading, strength = (product(F32, rows, rng, mixed) for rows in (15, 3, 3))
    fading = build.mul(build.unary("softplus", fading), -np.array([0.01, 1, 60]))
    return build.delta_rule(q, k, build.reshape(v, (3, 5)), fading, build.unary("sigmoid", strength))


def head_wise(rng, x):
    heads = build.rope(build.rms_norm(build.reshape(x, (3, 10)), gain(rng, 10), 1e-6), np.array([1.0, 0.1, 0.01]))
    return product(INT4, 7, rng, heads)


LONG = (70, 1, 3, 1, 66, 11, 1)

CASES = [
    *(
        Case(f"linear-{name}", 203, partial(product, make, 75), EVERY_KERNEL, shortcuts=True)
        for name, make in FORMATS.items()
    ),
    *(Case(f"embed-{name}", 2, partial(lookup, make), (5,)) for name, make in FORMATS.items()),
    *(
        Case(f"linear-{name}", 768, partial(product, make, 75), EVERY_KERNEL, shortcuts=True)
        for name, make in K_TYPES.items()
    ),
    *(Case(f"embed-{name}", 2, partial(lookup, make, columns=2304), (5,)) for name, make in K_TYPES.items()),
    Case("mixed-k-types", 512, mixed_k_types, EVERY_KERNEL, shortcuts=True),
    Case("linear-long-rows", 4416, partial(product, INT4, 21), EVERY_KERNEL, shortcuts=True),
    Case("linear-one-by-one", 1, partial(product, F32, 1), (1, 70), shortcuts=True),
    Case("linear-per-head", 30, head_wise, (1, 5, 30), shortcuts=True),
    Case("gate-silu", 96, partial(gated, "silu", FORMATS["bfloat16"]), EVERY_KERNEL, shortcuts=True),
    Case("gate-halves", 64, gated_halves, EVERY_KERNEL, shortcuts=True),
    *(
        Case(f"feed-forward-{name}", 64, partial(feed_forward, FORMATS[name]), (1, 11), shortcuts=True)
        for name in ("int2", "int4-64-offsets")
    ),
    Case("norms-aligned", 160, partial(sandwich, INT4), (1, 3, 70), shortcuts=True),
    Case("norms-odd", 1031, partial(sandwich, F32), (1, 3)),
    Case("norms-past-float16", 64, partial(sandwich, FORMATS["float16"]), (1, 70), magnitude=1e5, shortcuts=True),
    Case("linear-past-float16", 64, partial(product, INT4, 33), (1, 70), magnitude=1e5, shortcuts=True),
    Case(
        "attention-grouped",
        16,
        partial(attend, heads=6, cache_heads=2, size=96, pairs=48, soft_cap=9.0),
        LONG,
        shortcuts=True,
    ),
    Case(
        "attention-odd",
        16,
        partial(attend, heads=3, cache_heads=3, size=7, pairs=2, soft_cap=2.0),
        LONG,
        shortcuts=True,
    ),
    Case(
        "attention-ring",
        16,
        partial(attend, heads=4, cache_heads=1, size=256, window=9, pairs=128, norms=True),
        LONG,
        shortcuts=True,
    ),
    Case(
        "attention-shared",
        16,
        partial(attend, heads=2, cache_heads=1, size=40, window=70, shared=True),
        LONG,
        shortcuts=True,
    ),
    Case(
        "attention-both-ways",
        16,
        partial(attend, heads=2, cache_heads=2, size=32, window=30),
        (11, 70),
        blocks=45,
        shortcuts=True,
    ),
    Case("chains", 21, chains, (1, 1, 70)),
    Case("layer-norms", 133, layer_norms),
    Case("unary", 9, unary_functions, magnitude=3.0),
    Case("saturating", 6, saturating, (1,)),
    Case("binary", 9, binary_functions),
    Case("movement", 30, movement, (1, 6)),
    Case("reductions", 30, reductions),
    *(Case(f"reductions-of-{length}", 3 * length, long_reductions) for length in (128, 421, 2051)),
    Case("many-inputs", 5, many_inputs),
    Case("scans", 41, scans, (2, 1, 70, 11, 1)),
    Case("recurrence", 5, recurrence, (1, 1, 1, 1)),
]
