"""A tiny random model, spelt as descriptions of Google's published Gemma 4 files have it.

It has int2 and int4 embedders, static int8 activations that saturate, shared int8 caches behind `cache_update` and
`runtime_bmm`, a window made from `input_pos`, a magic context, no ExecutorMetadata, and a TFLiteWeights section.
"""

import functools
import zlib

import numpy as np

from litert_lm.loading.litertlm.container import DECODER, Kind, Section
from tests.support import tflite as tf
from tests.support.models import FIXTURES
from tests.support.tflite import Subgraph, Tensor, constant, f32, i32, u8

VOCABULARY, WIDTH, PER_LAYER, HEADS, KV_HEADS, WINDOW = 512, 64, 32, 4, 2, 12
# For each layer: its head size, whether it is local, and the layer whose cache it reads.
LAYERS = [(32, True, 0), (64, False, 1), (32, True, 0), (64, False, 1)]
REFERENCE = FIXTURES / "mobile-gemma.json"
_KEY_SCALE, _VALUE_SCALE = 0.008, 0.02


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # the one generator whose stream numpy has frozen


@functools.cache
def _weight(name, rows, columns, bits, gain=1.0):
    random, limit = _random(name), 2 ** (bits - 1)
    codes = random.randint(-limit, limit, (rows, columns))
    return tf.quantised(codes, bits, random.uniform(0.8, 1.2, rows) * gain / (codes.std() * columns**0.5))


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


def _rope(g, x, positions, is_local):
    half = x.shape[-1] // 2
    frequencies = 1e4 ** -(np.arange(half) / half) * (is_local | (np.arange(half) < half // 4))
    angles = g.binary("MUL", positions, frequencies.astype(f32))
    cos, sin = (g.op(name, [angles], angles.shape) for name in ("COS", "SIN"))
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


def _cache_product(is_local, is_src, body, a, cache, parameters):
    def product(a, cache):
        return body.times_transposed(a, body.op("DEQUANTIZE", [cache], Tensor(cache.shape)))

    if not is_local:
        return [product(a, cache)]
    length = WINDOW - 1 + a.shape[2] * KV_HEADS // HEADS
    first = body.binary("MAXIMUM", body.binary("SUB", body.reshape(body.narrow(parameters, 1, 1), 1), length), 0)
    last_axis = body.concat([[0, 0, 0], first], 0)

    def part(x, starts, shape):
        return body.op("SLICE", [x, starts, list(shape)], shape)

    if is_src:
        return [product(*(part(x, last_axis, (*x.shape[:3], length)) for x in (a, cache)))]
    scores = product(a, part(cache, body.concat([[0, 0], first, [0]], 0), (1, KV_HEADS, length, cache.shape[3])))
    shape = (*a.shape[:3], cache.shape[2])
    zeros = body.op("FILL", [list(shape), 0.0], Tensor(shape))
    return [body.op("DYNAMIC_UPDATE_SLICE", [zeros, scores, last_axis], shape)]


def _attend(g, queries, caches, mask, parameters, is_local):
    def product(a, cache, is_src):
        decompose = functools.partial(_cache_product, is_local, is_src)
        attributes = {"is_global": not is_local, "is_src": is_src, "scale": cache.scale}
        return g.composite("odml.runtime_bmm", [a, cache, parameters], decompose, **attributes)[0]

    _, rows, _, size = queries.shape
    grouped = g.reshape(g.transpose(queries, 0, 2, 1, 3), 1, KV_HEADS, HEADS // KV_HEADS * rows, size)
    scores = product(grouped, caches[0], False)
    # Flattened, so that the graph has multiples of the magic length.
    mask = g.concat([g.reshape(mask, 1, rows * mask.shape[-1])] * (HEADS // KV_HEADS), 1)
    scores = g.op("SELECT_V2", [g.reshape(mask, 1, 1, *scores.shape[2:]), scores, -1e30], scores.like())
    mixed = product(g.op("SOFTMAX", [scores], scores.shape, {0: f32(1)}), caches[1], True)
    return g.reshape(g.transpose(g.reshape(mixed, 1, HEADS, rows, size), 0, 2, 1, 3), 1, rows, HEADS * size)


def _gated(g, gate, other):
    return g.binary("MUL", g.op("GELU", [gate], gate.shape, {0: u8(1)}), other)


def _decoder(rows, context):
    g = Subgraph()
    x = g.input("embeddings", Tensor((1, rows, WIDTH)))
    per_layer = g.input("per_layer_embeddings", Tensor((1, rows, len(LAYERS), PER_LAYER)))
    input_pos = g.input("input_pos", Tensor((rows,), "INT32"))
    mask = g.input("mask", Tensor((1, 1, rows, context), "BOOL"))
    parameters = g.input("param_tensor", Tensor((1, 1, 1, 7), "INT32"))
    column, slots = g.reshape(input_pos, 1, 1, rows, 1), np.arange(context, dtype=i32).reshape(1, 1, 1, -1)
    bounds = g.binary("GREATER_EQUAL", column, slots, "BOOL"), g.binary("LESS", column, slots + WINDOW, "BOOL")
    masks = {False: mask, True: g.binary("LOGICAL_AND", *bounds)}
    positions = g.op("CAST", [g.reshape(input_pos, 1, rows, 1, 1)], Tensor((1, rows, 1, 1)))
    start = g.narrow(input_pos, 0, 1)
    starts = [g.concat([[0, 0], start, [0]], 0), g.concat([[0, 0, 0], start], 0)]
    extras = g.op(
        "UNPACK", [per_layer], [Tensor((1, rows, PER_LAYER)) for _ in LAYERS], {0: i32(len(LAYERS)), 1: i32(2)}
    )
    caches = {}
    for layer, (size, is_local, owner) in enumerate(LAYERS):
        normed = _norm(g, x, f"{layer}.input")

        def heads(name, count, gain, normed=normed, layer=layer, size=size):
            y = g.reshape(_project(g, normed, f"{layer}.{name}", count * size, 4), 1, rows, count, size)
            return _norm(g, y, f"{layer}.{name}_norm", gain)

        if owner == layer:
            new = [_rope(g, heads("k", KV_HEADS, 0.4), positions, is_local), heads("v", KV_HEADS, 1.0)]
            old = [
                g.input(f"kv_cache_k_{layer}", Tensor((1, KV_HEADS, context, size), "INT8", _KEY_SCALE)),
                g.input(f"kv_cache_v_{layer}", Tensor((1, KV_HEADS, size, context), "INT8", _VALUE_SCALE)),
            ]
            operands = [*(g.transpose(y, 0, 2, 1, 3) for y in new), parameters, *old, *starts]
            attributes = {"cache_size": context, "head_size": size, "kv_cache_batch_size": KV_HEADS}
            caches[layer] = g.composite("odml.cache_update", operands, _cache_update, **attributes)
            g.outputs |= dict(zip([f"kv_cache_k_{layer}", f"kv_cache_v_{layer}"], caches[layer], strict=True))
        queries = _rope(g, heads("q", HEADS, 0.6), positions, is_local)
        mixed = _attend(g, queries, caches[owner], masks[is_local], parameters, is_local)
        x = g.binary("ADD", x, _norm(g, _project(g, mixed, f"{layer}.o", WIDTH, 4), f"{layer}.attended", 0.4))
        normed, bits = _norm(g, x, f"{layer}.mlp"), 4 if owner == layer else 2
        hidden = _gated(g, *(_project(g, normed, f"{layer}.{name}", 2 * WIDTH, bits) for name in ("gate", "up")))
        x = g.binary("ADD", x, _norm(g, _project(g, hidden, f"{layer}.down", WIDTH, bits), f"{layer}.fed", 0.4))
        hidden = _gated(g, _project(g, x, f"{layer}.extra_gate", PER_LAYER, 8), extras[layer])
        x = g.binary("ADD", x, _norm(g, _project(g, hidden, f"{layer}.extra", WIDTH, 8), f"{layer}.mixed", 0.4))
    if rows == 1:
        g.outputs["activations"] = x = _norm(g, x, "final")
        head = _weight("head", VOCABULARY, WIDTH, 2, 3.0)
        logits = g.op("FULLY_CONNECTED", [x, head, None], (1, 1, VOCABULARY), {2: u8(1), 3: u8(1)})
        g.outputs["logits"] = g.binary("MUL", g.op("TANH", [g.binary("MUL", logits, 1 / 30)], logits.shape), 30.0)
    return g


def _embedder(names, width, bits, shape):
    g = Subgraph()
    ids = g.binary("MAXIMUM", g.reshape(g.input("token_ids", Tensor((1, 1), "INT32")), 1), 0)
    rows = [
        g.op("EMBEDDING_LOOKUP", [ids, _weight(name, VOCABULARY, width, bits)], Tensor((1, width))) for name in names
    ]
    joined = g.concat(rows, 1) if len(rows) > 1 else rows[0]
    g.outputs["embeddings"] = g.binary("MUL", g.reshape(joined, *shape), width**0.5)
    return g


def sections(tokenizer, context=263):
    """`tokenizer` is a section, with 512 tokens of which 2 is the start token."""
    weights = bytearray()
    decoder = tf.tflite({"decode": _decoder(1, context), "prefill_8": _decoder(8, context)}, weights)
    embedder = _embedder(["tokens"], WIDTH, 2, (1, 1, WIDTH))
    tables = [f"{layer}.table" for layer in range(len(LAYERS))]
    per_layer = _embedder(tables, PER_LAYER, 4, (1, 1, len(LAYERS), PER_LAYER))
    return [
        tf.metadata_section(start_token={"token_ids": {"ids": [2]}}, stop_tokens=[{"token_ids": {"ids": [1]}}]),
        tokenizer,
        tf.graph_section(tf.tflite({"embedder": embedder}), "tf_lite_embedder"),
        tf.graph_section(tf.tflite({"per_layer_embedder": per_layer}), "tf_lite_per_layer_embedder"),
        tf.graph_section(decoder),
        Section(Kind.WEIGHTS, {"model_type": DECODER}, bytes(weights)),
    ]


def write(folder, tiny_models, context=263):
    (tokenizer,) = (s for s in tf.sections_of(tiny_models / "llama_f32.litertlm") if s.kind == Kind.TOKENIZER_JSON)
    return tf.write_litertlm(folder / "mobile-gemma.litertlm", sections(tokenizer, context))
