"""A one-layer model in many spellings. Those that mean the large ops lift, and near misses do not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from litert_lm.graph import ops
from litert_lm.loading import GraphOptions
from litert_lm.loading.tflite.lifting import unlifted_ops
from tests.support import tflite as tf
from tests.support.tflite import Subgraph, Tensor, f32, i32, u8

VOCABULARY, CONTEXT, HEADS, SIZE = 30, 24, 4, 8
TOKENS = list(range(3, 3 + CONTEXT))
SLOTS = np.arange(CONTEXT, dtype=i32)
FREQUENCIES = (100 ** -np.linspace(0, 1, SIZE // 2)).astype(f32)


def rotate_half(g, x, position, sign=-1.0, sine_frequencies=FREQUENCIES, magnitude=1.0):
    def wave(name, frequencies):
        angles = g.binary("MUL", g.op("CAST", [position], Tensor((1,))), frequencies)
        return g.binary("MUL", g.op(name, [g.concat([angles, angles], 0)], (SIZE,)), magnitude)

    turned = g.concat([g.binary("MUL", g.narrow(x, SIZE // 2, SIZE // 2), sign), g.narrow(x, 0, SIZE // 2)], 3)
    straight, crossed = (
        g.binary("MUL", wave("COS", FREQUENCIES), x),
        g.binary("MUL", turned, wave("SIN", sine_frequencies)),
    )
    return g.binary("ADD", crossed, straight)


def norm(g, x, axis=3, other=None, reduction="MEAN"):
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    mean = g.op(reduction, [g.binary("MUL", x, other or x), [axis]], shape, {0: u8(1)})
    return g.binary("DIV", x, g.op("SQRT", [g.binary("ADD", mean, 1e-3)], shape))


def added(mask_of):
    return lambda g, scores, position, mask: g.binary("ADD", scores, mask_of(g, position, mask))


def hiding(visible_of, hidden=-1e4):
    """The runtime's causal mask, and one more."""

    def apply(g, scores, position, mask):
        return g.op("SELECT_V2", [visible_of(g, position), g.binary("ADD", scores, mask), hidden], scores.like())

    return apply


def window(length):
    return lambda g, position: g.binary("LESS", g.binary("SUB", position, SLOTS), length, "BOOL")


def stored(table):
    def mask_of(g, position, _):
        rows = np.where(table, 0, -np.inf).astype(f32)[:, None, None]
        return g.op("GATHER_ND", [rows, g.reshape(position, 1, 1)], Tensor((1, 1, 1, CONTEXT)))

    return added(mask_of)


def repeat_heads(g, x, axis=2):
    """[1, cache heads, ...] -> [1, heads, ...]. With axis 1, the heads alternate."""
    shape = [1, x.shape[1], *x.shape[2:]]
    shape.insert(axis, 1)
    x = g.reshape(x, *shape)
    shape[axis] = HEADS // x.shape[3 - axis]
    return g.reshape(g.op("BROADCAST_TO", [x, shape], tuple(shape)), 1, HEADS, *shape[3:])


def model(
    cache_heads=2,
    slot_of=lambda g, position: position,
    masked=added(lambda g, position, mask: mask),  # noqa: B008
    rope=rotate_half,
    normed=norm,
    repeat=repeat_heads,
    cap=None,
    keeps_write=True,
    composite=None,
):
    """Its caches are [1, slots, heads, size], and its indices pass through floats, as in Google's older converter."""
    g, random = Subgraph(), np.random.default_rng(0)
    tokens, position = g.input("tokens", Tensor((1,), "INT32")), g.input("input_pos", Tensor((1,), "INT32"))
    mask = g.input("mask", Tensor((1, 1, 1, CONTEXT)))

    def embed(heads):
        table = random.normal(size=(VOCABULARY, heads * SIZE)).astype(f32)
        return g.reshape(g.op("EMBEDDING_LOOKUP", [tokens, table], Tensor((1, heads * SIZE))), 1, 1, heads, SIZE)

    slot = g.op("CAST", [slot_of(g, position)], Tensor((1,)))
    start = g.op("CAST", [g.concat([[0.0], slot, [0.0, 0.0]], 0)], Tensor((4,), "INT32"))
    queries, caches = rope(g, normed(g, embed(HEADS)), position), []
    for name, entry in [("kv_cache_k_0", rope(g, embed(cache_heads), position)), ("kv_cache_v_0", embed(cache_heads))]:
        old = g.input(name, Tensor((1, CONTEXT, cache_heads, SIZE)))
        caches.append(g.op("DYNAMIC_UPDATE_SLICE", [old, entry, start], old.shape))
        g.outputs[name] = caches[-1] if keeps_write else g.binary("MUL", caches[-1], 0.5)
    if composite:
        attributes = {"scale": 0.3} | ({"logit_cap": cap} if cap else {})
        (mixed,) = g.composite(composite, [queries, *caches, mask], lambda body, q, *_: [q], **attributes)
    else:
        keys, values = (repeat(g, g.transpose(cache, 0, 2, 1, 3)) for cache in caches)
        scores = g.times_transposed(g.binary("MUL", g.transpose(queries, 0, 2, 1, 3), 0.6), g.binary("MUL", keys, 0.5))
        if cap:
            scores = g.binary("MUL", g.op("TANH", [g.binary("DIV", scores, cap)], scores.shape), cap)
        weights = g.op("SOFTMAX", [masked(g, scores, position, mask)], scores.shape, {0: f32(1)})
        mixed = g.op("BATCH_MATMUL", [weights, values], (1, HEADS, 1, SIZE))
    g.outputs["logits"] = g.reshape(mixed, 1, 1, HEADS * SIZE)
    return tf.open_decoder(g)


def lifted(**spelling):
    """The lifted graph, once it has been shown to equal the faithful one at every position."""
    graphs = [model(**spelling).load_graph(GraphOptions(lift=lift)) for lift in (True, False)]
    np.testing.assert_allclose(*(tf.log_probabilities(graph, TOKENS) for graph in graphs), atol=2e-5)
    return graphs[0]


def count(graph, kind):
    return sum(isinstance(value.op, kind) for value in graph.values)


AGES = SLOTS[:, None] - SLOTS
ATTENTIONS = {
    "causal": ({}, None),
    "one cache head": ({"cache_heads": 1}, None),
    "no grouping": ({"cache_heads": HEADS, "repeat": lambda g, x: x}, None),
    "soft cap": ({"cap": 0.7}, None),
    "window": ({"masked": hiding(window(5))}, 5),
    "window of one": ({"masked": hiding(window(1))}, 1),
    "window beyond the context": ({"masked": hiding(window(99))}, None),
    "stored causal mask": ({"masked": stored(AGES >= 0)}, None),
    "stored window": ({"masked": stored((AGES >= 0) & (AGES < 7))}, 7),
}
NOT_ATTENTIONS = {
    "no mask": {"masked": lambda g, scores, *_: scores},
    "a window that sees ahead": {"masked": stored(abs(AGES) < 5)},
    "a mask too mild to hide": {"masked": hiding(window(5), -3.0)},
    "a first token that stays visible": {"masked": stored((AGES >= 0) & ((AGES < 5) | (SLOTS == 0)))},
    "one hole at the last position": {"masked": stored((AGES >= 0) & (AGES != CONTEXT - 2) | (SLOTS[:, None] == AGES))},
    "chunks": {"masked": hiding(lambda g, p: g.binary("EQUAL", g.binary("FLOOR_DIV", p, 8), SLOTS // 8, "BOOL"))},
    "every second slot": {
        "masked": hiding(lambda g, p: g.binary("EQUAL", g.binary("FLOOR_MOD", g.binary("SUB", p, SLOTS), 2), 0, "BOOL"))
    },
    "a bias by slot": {"masked": added(lambda g, _, mask: g.binary("ADD", mask, SLOTS.astype(f32) / 9))},
    "a window for each head": {"masked": hiding(window(np.arange(2, 2 + HEADS, dtype=i32)[:, None, None]))},
    "a write that stops short": {"slot_of": lambda g, position: g.binary("MINIMUM", position, CONTEXT - 2)},
    "a cache that decays": {"keeps_write": False},
    "alternating heads": {"repeat": lambda g, x: repeat_heads(g, x, axis=1)},
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_lifts(name):
    spelling, expected_window = ATTENTIONS[name]
    graph = lifted(**spelling)
    assert not unlifted_ops(graph)
    assert [cache.window for cache in graph.caches] == [expected_window]
    assert not count(graph, ops.Binary)  # the scales of queries and keys are folded in


@pytest.mark.parametrize("name", NOT_ATTENTIONS)
def test_what_is_not_proven_stays_generic_and_is_reported(name):
    graph = lifted(**NOT_ATTENTIONS[name])
    assert not graph.caches and unlifted_ops(graph)["MatMul"] == 2


@pytest.mark.parametrize("spelling", [{"cache_heads": 1}, {"cap": 0.7}])
def test_the_attention_composite_goes_by_its_name(spelling):
    graph = lifted(composite="odml.scaled_dot_product_attention", **spelling)
    assert not unlifted_ops(graph)
    np.testing.assert_allclose(*(tf.log_probabilities(each, TOKENS) for each in (graph, lifted(**spelling))), atol=2e-5)


def test_other_composites_go_by_their_decompositions():
    assert not lifted(composite="odml.sdpa_transposed").caches


@pytest.mark.parametrize(
    ("changes", "ropes"), [({"magnitude": 1.2}, 2), ({"sign": 1.0}, 0), ({"sine_frequencies": FREQUENCIES * 2}, 0)]
)
def test_rope(changes, ropes):
    graph = lifted(rope=lambda g, x, position: rotate_half(g, x, position, **changes))
    assert count(graph, ops.Rope) == ropes and graph.caches


@pytest.mark.parametrize(
    ("normed", "norms"),
    [
        (lambda g, x: norm(g, x, reduction="SUM"), 1),
        (lambda g, x: g.binary("MUL", norm(g, x), np.arange(HEADS * SIZE, dtype=f32).reshape(HEADS, SIZE) / 30), 1),
        (lambda g, x: norm(g, x, axis=2), 0),
        (lambda g, x: norm(g, x, other=g.op("SIGN", [x], x.shape)), 0),
    ],
    ids=["L2", "a gain for each head", "across heads", "not of squares"],
)
def test_norm(normed, norms):
    assert count(lifted(normed=normed), ops.RmsNorm) == norms


COMPARISONS = st.tuples(
    st.sampled_from(["LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"]),
    st.integers(-CONTEXT, CONTEXT),
    st.sampled_from([1, 1, 1, -1, 2]),
    st.booleans(),
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(COMPARISONS, COMPARISONS, st.sampled_from(["LOGICAL_AND", "LOGICAL_OR"]))
def test_any_mask_keeps_its_meaning(first, second, join):
    def visible(g, position):
        tests = []
        for name, offset, step, swapped in (first, second):
            pair = [g.binary("ADD", position, offset), tf.constant(SLOTS * step)]
            tests.append(g.binary(name, *(pair[::-1] if swapped else pair), "BOOL"))
        return g.binary("LOGICAL_OR", g.binary(join, *tests), g.binary("EQUAL", position, SLOTS, "BOOL"))

    lifted(masked=hiding(visible))
