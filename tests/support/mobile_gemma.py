"""A random model, spelt as descriptions of Google's published Gemma 4 files have it.

It has int2 and int4 embedders, static int8 activations that saturate, shared int8 caches behind `cache_update` and
`runtime_bmm`, a window made from `input_pos`, a magic context, no ExecutorMetadata, and TFLiteWeights sections.
Its MTP drafter attends to the last two caches.
"""

import functools
import zlib
from typing import NamedTuple

import numpy as np

from litert_lm.loading.litertlm.container import DECODER, DRAFTER, Kind, Section
from tests.support import tflite as tf
from tests.support.models import FIXTURES
from tests.support.tflite import Subgraph, Tensor, constant, f32, i32, u8

REFERENCE = FIXTURES / "mobile-gemma.json"
DRAFTER_REFERENCE = FIXTURES / "mobile-gemma-drafter.json"
_KEY_SCALE, _VALUE_SCALE = 0.008, 0.02


class Layer(NamedTuple):
    head_size: int
    is_local: bool
    owner: int  # the layer whose cache it reads


class Shapes(NamedTuple):
    layers: tuple[Layer, ...] = (Layer(32, True, 0), Layer(64, False, 1)) * 2
    vocabulary: int = 512
    width: int = 64
    hidden: int = 64  # twice this in layers that share a cache
    per_layer: int = 32
    heads: int = 4
    cache_heads: int = 2
    window: int = 12
    context: int = 263
    prefill_rows: tuple[int, ...] = (8,)
    flattens_mask: bool = True  # which puts multiples of the magic length in the graph
    drafter_width: int = 32
    choices: tuple[int, ...] = ()  # if any, the only likely tokens, so that even a random drafter is often right


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # the one generator whose stream numpy has frozen


@functools.cache
def _weight(name, rows, columns, bits, gain=1.0):
    random = _random(name)
    block = random.randint(0, 256, min(rows * columns * bits // 8, 1_000_003), u8)
    spread = 2**bits / 12**0.5 * columns**0.5
    scales = random.uniform(0.8, 1.2, rows) * gain / spread
    return Tensor((rows, columns), f"INT{bits}", scales, data=np.resize(block, rows * columns * bits // 8))


@functools.lru_cache(1)
def _quantise(g, x):
    return g.op("QUANTIZE", [x], Tensor(x.shape, "INT8", 0.02))


def _project(g, x, name, rows, bits):
    x = _quantise(g, x)
    weight = _weight(name, rows, x.shape[-1], bits)
    y = g.op("FULLY_CONNECTED", [x, weight, None], Tensor((*x.shape[:-1], rows), "INT8", 0.018), {2: u8(1)})
    return g.op("DEQUANTIZE", [y], Tensor(y.shape))


def _norm(g, x, name, gain=1.0):
    def decompose(body, x, weight):
        mean = body.op("MEAN", [body.binary("MUL", x, x), [len(x.shape) - 1]], (*x.shape[:-1], 1), {0: u8(1)})
        factor = body.op("RSQRT", [body.binary("ADD", mean, 1e-6)], mean.shape)
        return [body.binary("MUL", body.binary("MUL", x, factor), weight)]

    weight = constant(_random(name).normal(gain, gain / 8, x.shape[-1]).astype(f32))
    return g.composite("odml.rms_norm", [x, weight], decompose, epsilon=1e-6)[0]


def _waves(g, positions, size, is_local):
    half = size // 2
    frequencies = 1e4 ** -(np.arange(half) / half) * (is_local | (np.arange(half) < half // 4))
    angles = g.binary("MUL", positions, frequencies.astype(f32))
    return [g.op(name, [angles], angles.shape) for name in ("COS", "SIN")]


def _rope(g, x, cos, sin):
    half = x.shape[-1] // 2
    first, second = g.narrow(x, 0, half), g.narrow(x, half, half)
    low = g.binary("SUB", g.binary("MUL", first, cos), g.binary("MUL", second, sin))
    return g.concat([low, g.binary("ADD", g.binary("MUL", second, cos), g.binary("MUL", first, sin))], 3)


def _cache_update(body, keys, values, _, key_cache, value_cache, key_start, value_start):
    results = []
    for x, cache, start in [
        (keys, key_cache, key_start),
        (body.transpose(values, 0, 1, 3, 2), value_cache, value_start),
    ]:
        codes = body.op("QUANTIZE", [x], cache.like(x.shape))
        results.append(body.op("DYNAMIC_UPDATE_SLICE", [cache, codes, start], cache.shape))
    return results


def _cache_product(shapes, is_local, is_src, body, a, cache, parameters):
    def product(a, cache):
        return body.times_transposed(a, body.op("DEQUANTIZE", [cache], Tensor(cache.shape)))

    if not is_local:
        return [product(a, cache)]
    length = shapes.window - 1 + a.shape[2] * shapes.cache_heads // shapes.heads
    first = body.binary("MAXIMUM", body.binary("SUB", body.reshape(body.narrow(parameters, 1, 1), 1), length), 0)
    last_axis = body.concat([[0, 0, 0], first], 0)

    def part(x, starts, shape):
        return body.op("SLICE", [x, starts, list(shape)], shape)

    if is_src:
        return [product(*(part(x, last_axis, (*x.shape[:3], length)) for x in (a, cache)))]
    scores = product(a, part(cache, body.concat([[0, 0], first, [0]], 0), (*cache.shape[:2], length, cache.shape[3])))
    shape = (*a.shape[:3], cache.shape[2])
    zeros = body.op("FILL", [list(shape), 0.0], Tensor(shape))
    return [body.op("DYNAMIC_UPDATE_SLICE", [zeros, scores, last_axis], shape)]


def _attend(g, shapes, queries, caches, mask, parameters, is_local):
    def product(a, cache, is_src):
        decompose = functools.partial(_cache_product, shapes, is_local, is_src)
        attributes = {"is_global": not is_local, "is_src": is_src, "scale": cache.scale}
        return g.composite("odml.runtime_bmm", [a, cache, parameters], decompose, **attributes)[0]

    _, rows, heads, size = queries.shape
    grouped = g.reshape(_heads_first(g, queries), 1, shapes.cache_heads, heads // shapes.cache_heads * rows, size)
    scores = product(grouped, caches[0], False)
    scores = g.op("SELECT_V2", [mask, scores, -1e30], scores.like())
    mixed = product(g.op("SOFTMAX", [scores], scores.shape, {0: f32(1)}), caches[1], True)
    return g.reshape(_heads_first(g, g.reshape(mixed, 1, heads, rows, size)), 1, rows, heads * size)


def _heads_first(g, x):
    """Swaps the rows and the heads."""
    _, a, b, size = x.shape
    return g.reshape(x, 1, b, a, size) if 1 in (a, b) else g.transpose(x, 0, 2, 1, 3)


def _masks(g, shapes, input_pos):
    """By whether the layer is local, with a copy for each query head that shares a cache head."""
    (rows,), context, copies = input_pos.shape, shapes.context, shapes.heads // shapes.cache_heads
    column, slots = g.reshape(input_pos, 1, 1, rows, 1), np.arange(context, dtype=i32).reshape(1, 1, 1, -1)
    bounds = g.binary("GREATER_EQUAL", column, slots, "BOOL"), g.binary("LESS", column, slots + shapes.window, "BOOL")
    masks = [g.input("mask", Tensor((1, 1, rows, context), "BOOL")), g.binary("LOGICAL_AND", *bounds)]
    if shapes.flattens_mask:
        flat = [g.concat([g.reshape(mask, 1, rows * context)] * copies, 1) for mask in masks]
        return [g.reshape(mask, 1, 1, copies * rows, context) for mask in flat]
    return masks if rows == 1 else [g.concat([mask] * copies, 2) for mask in masks]


def _gated(g, gate, other):
    return g.binary("MUL", g.op("GELU", [gate], gate.shape, {0: u8(1)}), other)


def _cache_inputs(shapes, layer):
    heads, size, context = shapes.cache_heads, shapes.layers[layer].head_size, shapes.context
    return {
        f"kv_cache_k_{layer}": Tensor((1, heads, context, size), "INT8", _KEY_SCALE),
        f"kv_cache_v_{layer}": Tensor((1, heads, size, context), "INT8", _VALUE_SCALE),
    }


def _write_cache(g, shapes, layer, keys, values, parameters, starts):
    (_, _, heads, size), context, old = keys.shape, shapes.context, _cache_inputs(shapes, layer)
    operands = [_heads_first(g, keys), _heads_first(g, values), parameters, *old.values(), *starts]
    sizes = {"cache_size": context, "head_size": size, "kv_cache_batch_size": heads}
    new = g.composite("odml.cache_update", operands, _cache_update, **sizes, scale_k=_KEY_SCALE, scale_v=_VALUE_SCALE)
    g.inputs |= old
    g.outputs |= zip(old, new, strict=True)
    return new


def _per_layer_inputs(g, shapes, x):
    rows, count = x.shape[1], len(shapes.layers)
    looked_up = g.input("per_layer_embeddings", Tensor((1, rows, count, shapes.per_layer)))
    projected = g.reshape(_project(g, x, "per_layer", count * shapes.per_layer, 8), *looked_up.shape)
    mixed = g.binary("MUL", g.binary("ADD", _norm(g, projected, "per_layer"), looked_up), 0.5**0.5)
    return [g.reshape(g.narrow(mixed, layer, 1, 2), 1, rows, shapes.per_layer) for layer in range(count)]


def _logits(g, shapes, x, head):
    logits = g.op("FULLY_CONNECTED", [x, head, None], (*x.shape[:2], shapes.vocabulary), {2: u8(1), 3: u8(1)})
    if not shapes.choices:
        return logits
    return g.binary("ADD", logits, np.where(np.isin(np.arange(shapes.vocabulary), shapes.choices), f32(0), f32(-100)))


def _decoder(shapes, rows, prefills=False):
    g, width = Subgraph(), shapes.width
    x = g.input("embeddings", Tensor((1, rows, width)))
    input_pos = g.input("input_pos", Tensor((rows,), "INT32"))
    parameters = g.input("param_tensor", Tensor((1, 1, 1, 7), "INT32"))
    extras, masks, caches = _per_layer_inputs(g, shapes, x), _masks(g, shapes, input_pos), {}
    positions = g.op("CAST", [g.reshape(input_pos, 1, rows, 1, 1)], Tensor((1, rows, 1, 1)))
    waves = {kind: _waves(g, positions, *kind) for kind in dict.fromkeys(layer[:2] for layer in shapes.layers)}
    start = g.narrow(input_pos, 0, 1)
    starts = [g.concat([[0, 0], start, [0]], 0), g.concat([[0, 0, 0], start], 0)]
    for layer, (size, is_local, owner) in enumerate(shapes.layers):
        normed = _norm(g, x, f"{layer}.input")

        def heads(name, count, gain, normed=normed, layer=layer, size=size):
            y = g.reshape(_project(g, normed, f"{layer}.{name}", count * size, 4), 1, rows, count, size)
            return _norm(g, y, f"{layer}.{name}_norm", gain)

        if owner == layer:
            keys = _rope(g, heads("k", shapes.cache_heads, 0.4), *waves[size, is_local])
            caches[layer] = _write_cache(g, shapes, layer, keys, heads("v", shapes.cache_heads, 1), parameters, starts)
        if prefills and layer == max(each.owner for each in shapes.layers):
            return g  # prefill stops at the last cache write
        queries = _rope(g, heads("q", shapes.heads, 0.6), *waves[size, is_local])
        mixed = _attend(g, shapes, queries, caches[owner], masks[is_local], parameters, is_local)
        x = g.binary("ADD", x, _norm(g, _project(g, mixed, f"{layer}.o", width, 4), f"{layer}.attended", 0.4))
        normed = _norm(g, x, f"{layer}.mlp")
        length, bits = (shapes.hidden, 4) if owner == layer else (2 * shapes.hidden, 2)
        hidden = _gated(g, *(_project(g, normed, f"{layer}.{name}", length, bits) for name in ("gate", "up")))
        x = g.binary("ADD", x, _norm(g, _project(g, hidden, f"{layer}.down", width, bits), f"{layer}.fed", 0.4))
        hidden = _gated(g, _project(g, x, f"{layer}.extra_gate", shapes.per_layer, 8), extras[layer])
        x = g.binary("ADD", x, _norm(g, _project(g, hidden, f"{layer}.extra", width, 8), f"{layer}.mixed", 0.4))
    g.outputs["activations"] = x = _norm(g, x, "final")
    logits = _logits(g, shapes, x, _weight("head", shapes.vocabulary, width, 2, 3.0))
    g.outputs["logits"] = g.binary("MUL", g.op("TANH", [g.binary("MUL", logits, 1 / 30)], logits.shape), 30.0)
    return g


def drafter(shapes):
    g, width = Subgraph(), shapes.drafter_width
    x = _project(g, g.input("activations", Tensor((1, 1, 2 * shapes.width))), "drafter.in", width, 8)
    input_pos = g.input("input_pos", Tensor((1,), "INT32"))
    parameters, masks = g.input("param_tensor", Tensor((1, 1, 1, 7), "INT32")), _masks(g, shapes, input_pos)
    positions = g.op("CAST", [g.reshape(input_pos, 1, 1, 1, 1)], Tensor((1, 1, 1, 1)))
    for size, is_local, owner in shapes.layers[-2:]:
        name, caches = f"drafter.{owner}", _cache_inputs(shapes, owner)
        g.inputs |= caches
        queries = _project(g, _norm(g, x, f"{name}.input"), f"{name}.q", shapes.heads * size, 4)
        queries = _norm(g, g.reshape(queries, 1, 1, shapes.heads, size), f"{name}.q_norm", 0.6)
        queries = _rope(g, queries, *_waves(g, positions, size, is_local))
        mixed = _attend(g, shapes, queries, list(caches.values()), masks[is_local], parameters, is_local)
        x = g.binary("ADD", x, _norm(g, _project(g, mixed, f"{name}.o", width, 4), f"{name}.attended", 0.4))
        normed = _norm(g, x, f"{name}.mlp")
        hidden = _gated(g, *(_project(g, normed, f"{name}.{half}", shapes.hidden, 4) for half in ("gate", "up")))
        x = g.binary("ADD", x, _norm(g, _project(g, hidden, f"{name}.down", width, 4), f"{name}.fed", 0.4))
    x = _norm(g, x, "drafter.final")
    g.outputs["logits"] = _logits(g, shapes, x, _weight("drafter.head", shapes.vocabulary, width, 4))
    # Without the factor, a tenth of these would lie just between two codes of the next step's input.
    g.outputs["projected_activations"] = g.binary("MUL", _project(g, x, "drafter.out", shapes.width, 8), 1.0371)
    return g


def _embedder(vocabulary, count, bits, shape):
    g, width = Subgraph(), shape[-1]
    ids = g.binary("MAXIMUM", g.reshape(g.input("token_ids", Tensor((1, 1), "INT32")), 1), 0)
    tables = [_weight(f"table {at}", vocabulary, width, bits) for at in range(count)]
    rows = [g.op("EMBEDDING_LOOKUP", [ids, table], Tensor((1, width))) for table in tables]
    g.outputs["embeddings"] = g.binary(
        "MUL", g.reshape(g.concat(rows, 1) if count > 1 else rows[0], *shape), width**0.5
    )
    return g


def graphs(shapes):
    """By role, then by signature."""
    count = len(shapes.layers)
    prefills = {f"prefill_{rows}": _decoder(shapes, rows, prefills=True) for rows in shapes.prefill_rows}
    return {
        "tf_lite_embedder": {"embedder": _embedder(shapes.vocabulary, 1, 2, (1, 1, shapes.width))},
        "tf_lite_per_layer_embedder": {
            "per_layer_embedder": _embedder(shapes.vocabulary, count, 4, (1, 1, count, shapes.per_layer))
        },
        DECODER: {"decode": _decoder(shapes, 1), "verify": _decoder(shapes, 4), **prefills},
        DRAFTER: {"mtp_drafter": drafter(shapes)},
    }


def sections(tokenizer, shapes=Shapes()):  # noqa: B008
    """`tokenizer` is a section in which 2 is the start token and 1 the stop token."""
    tokens = {"start_token": {"token_ids": {"ids": [2]}}, "stop_tokens": [{"token_ids": {"ids": [1]}}]}
    found = [tf.metadata_section(**tokens), tokenizer]
    for role, signatures in graphs(shapes).items():
        weights = bytearray()
        found += [
            tf.graph_section(tf.tflite(signatures, weights), role),
            Section(Kind.WEIGHTS, {"model_type": role}, weights),
        ]
    return found


def write(folder, tiny_models, **shapes):
    (tokenizer,) = (s for s in tf.sections_of(tiny_models / "llama_f32.litertlm") if s.kind == Kind.TOKENIZER_JSON)
    return tf.write_litertlm(folder / "mobile-gemma.litertlm", sections(tokenizer, Shapes(**shapes)))
