"""TFLite ops, as (name, operands, options, what numpy gives)."""

from typing import NamedTuple

import numpy as np

from tests.support import tflite as tf
from tests.support.tflite import f32, i32, u8

random = np.random.default_rng(0)
X, Y = random.normal(size=(2, 2, 3, 4)).astype(f32)
ROW, MATRIX = X[0, 0], random.normal(size=(5, 4)).astype(f32)
INTS, DIVISORS = np.array([-7, -1, 0, 5, 7], i32), np.array([2, -3, 4, -2, 3], i32)
CODES, SCALES = random.integers(-2, 2, (6, 4)), random.uniform(0.5, 1, 6).astype(f32)
STATE = random.normal(size=(1, 4, 3, 2)).astype(f32)


class Given(NamedTuple):
    """An operand that arrives at run time."""

    array: np.ndarray


def updated(x, update, *starts):
    x = x.copy()
    x[tuple(slice(start, start + length) for start, length in zip(starts, update.shape, strict=True))] = update
    return x


def sliding_cases():
    image, kernel = random.normal(size=(2, 7, 6, 3)).astype(f32), random.normal(size=(4, 3, 2, 3)).astype(f32)
    taps = random.normal(size=(1, 3, 2, 6)).astype(f32)
    # Padding (0 is SAME, 1 is VALID), the stride down and across, and the rows and columns that SAME adds.
    for padding, down, across, added in [(1, 3, 2, 0), (1, 1, 2, 0), (0, 2, 1, [(0, 0), (1, 1), (0, 1), (0, 0)])]:
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, added), (3, 2), (1, 2))[:, ::down, ::across]
        options = {0: u8(padding), 1: i32(across), 2: i32(down)}
        yield "CONV_2D", [Given(image), kernel, ROW], options, np.einsum("bhwcij,oijc->bhwo", windows, kernel) + ROW
        doubled = np.einsum("bhwcij,ijc->bhwc", windows.repeat(2, axis=3), taps[0])
        yield "DEPTHWISE_CONV_2D", [Given(image), taps, np.zeros(6, f32)], options | {3: i32(2)}, doubled
        if padding:
            yield "AVERAGE_POOL_2D", [Given(image)], options | {3: i32(2), 4: i32(3)}, windows.mean((4, 5))


def gated_delta_case():
    shapes = [(1, 2, 1, 3), (1, 2, 1, 3), (1, 4, 1, 2), (1, 4, 1), (1, 4, 1)]
    q, k, v, rate, log_decay = operands = [random.normal(size=shape).astype(f32) for shape in shapes]
    q, k = q.repeat(2, 1), k.repeat(2, 1)
    state = STATE * np.exp(log_decay)[..., None]
    state = state + k.swapaxes(2, 3) @ ((v - k @ state) * rate[..., None])
    return "CUSTOM:gated_delta_update", [*map(Given, operands), Given(STATE)], {}, [q @ state, state]


x, y, ints = Given(X), Given(Y), Given(INTS)
CASES = [
    *[(name, [x], {}, f(X)) for name, f in [("ABS", abs), ("NEG", np.negative), ("SIGN", np.sign), ("EXP", np.exp)]],
    *[(name, [x], {}, f(X)) for name, f in [("FLOOR", np.floor), ("ROUND", np.rint), ("SQUARE", np.square)]],
    ("RELU", [x], {}, X.clip(0)),
    ("ADD", [x, ROW], {0: u8(1)}, (X + ROW).clip(0)),
    ("SUB", [x, y], {0: u8(2)}, (X - Y).clip(-1, 1)),
    ("MUL", [x, 9.0], {0: u8(3)}, (X * 9).clip(0, 6)),
    ("DIV", [ints, DIVISORS], {}, np.trunc(INTS / DIVISORS).astype(i32)),
    ("FLOOR_DIV", [ints, DIVISORS], {}, INTS // DIVISORS),
    ("FLOOR_MOD", [ints, DIVISORS], {}, INTS % DIVISORS),
    ("SQUARED_DIFFERENCE", [x, y], {}, (X - Y) ** 2),
    ("LESS_EQUAL", [ints, 0], {}, INTS <= 0),
    ("EQUAL", [ints, 0], {}, INTS == 0),
    ("LOGICAL_OR", [Given(X > 0), Given(Y > 0)], {}, (X > 0) | (Y > 0)),
    ("LOGICAL_NOT", [Given(X > 0)], {}, X <= 0),
    ("CAST", [Given(X * 3)], {}, (X * 3).astype(i32)),
    ("SELECT", [Given(np.array([True, False])), x, y], {}, np.stack([X[0], Y[1]])),
    ("SELECT_V2", [Given(ROW > 0), x, 2.0], {}, np.where(ROW > 0, X, 2)),
    ("MEAN", [x, [0, -1]], {}, X.mean((0, 2))),
    ("REDUCE_MAX", [x, [1]], {0: u8(1)}, X.max(1, keepdims=True)),
    ("REDUCE_MIN", [ints, [0]], {}, INTS.min()),
    ("REDUCE_ALL", [Given(X > -1), [2]], {}, (X > -1).all(2)),
    ("REDUCE_ANY", [Given(X > 1), [2]], {}, (X > 1).any(2)),
    ("SOFTMAX", [x], {0: f32(2)}, np.exp(2 * X) / np.exp(2 * X).sum(-1, keepdims=True)),
    ("ONE_HOT", [ints, 6, 2.0, -1.0], {0: i32(0)}, np.where(np.arange(6)[:, None] == INTS, f32(2), f32(-1))),
    ("RANGE", [3, 12, 2], {}, np.arange(3, 12, 2, i32)),
    ("FILL", [[2, 3], Given(f32(1.5))], {}, np.full((2, 3), f32(1.5))),
    ("ZEROS_LIKE", [x], {}, X * 0),
    ("BROADCAST_TO", [Given(ROW), [3, 4]], {}, np.stack([ROW] * 3)),
    ("TILE", [x, [2, 1, 3]], {}, np.tile(X, (2, 1, 3))),
    ("EXPAND_DIMS", [x, 1], {}, X[:, None]),
    ("PAD", [x, [[0, 0], [1, 2], [0, 1]]], {}, np.pad(X, [(0, 0), (1, 2), (0, 1)])),
    ("PADV2", [Given(ROW), [[2, 0]], 7.0], {}, np.pad(ROW, (2, 0), constant_values=7)),
    ("PACK", [x, y], {0: i32(2), 1: i32(-2)}, np.stack([X, Y], -2)),
    ("UNPACK", [x], {0: i32(3), 1: i32(1)}, list(X.swapaxes(0, 1))),
    ("SPLIT", [2, x], {0: i32(2)}, np.split(X, 2, 2)),
    ("SPLIT_V", [x, [1, -1], -1], {0: i32(2)}, np.split(X, [1], 2)),
    ("SLICE", [x, [1, 0, 2], [1, -1, 2]], {}, X[1:, :, 2:]),
    ("SLICE", [x, Given(np.array([0, 1, 2], i32)), [2, 2, 1]], {}, X[:, 1:, 2:3]),
    ("STRIDED_SLICE", [x, [1, -2, 0], [2, 0, 9], [1, 1, 2]], {1: i32(2), 4: i32(1)}, X[1, -2:, ::2]),
    ("STRIDED_SLICE", [ints, [9], [-1], [3]], {0: i32(1)}, INTS[:-1:3]),
    ("DYNAMIC_UPDATE_SLICE", [x, Y[:1, :2], Given(np.array([1, 9, 0], i32))], {}, updated(X, Y[:1, :2], 1, 1, 0)),
    ("GATHER", [x, Given(np.array([[2, 0]], i32))], {0: i32(1)}, X[:, [[2, 0]]]),
    ("GATHER", [MATRIX, Given(np.array([4, 1], i32))], {}, MATRIX[[4, 1]]),
    ("GATHER_ND", [X, Given(np.array([[1]], i32))], {}, X[[1]]),
    ("BATCH_MATMUL", [x, y], {0: u8(1)}, X.swapaxes(1, 2) @ Y),
    ("BATCH_MATMUL", [x, MATRIX], {1: u8(1)}, X @ MATRIX.T),
    ("FULLY_CONNECTED", [x, MATRIX, MATRIX[:, 0]], {0: u8(1)}, (X.reshape(6, 4) @ MATRIX.T + MATRIX[:, 0]).clip(0)),
    ("FULLY_CONNECTED", [x, Given(MATRIX), Given(MATRIX[:, 0])], {2: u8(1)}, X @ MATRIX.T + MATRIX[:, 0]),
    *[
        ("EMBEDDING_LOOKUP", [Given(np.array([5, 0], i32)), tf.quantised(CODES, bits, SCALES)], {}, rows)
        for bits in (2, 4, 8)
        for rows in [(CODES.astype(f32) * SCALES[:, None])[[5, 0]]]
    ],
    ("DEQUANTIZE", [tf.quantised(CODES, 8, 0.5, 3)], {}, (CODES - 3).astype(f32) / 2),
    ("DEQUANTIZE", [X.astype(np.float16)], {}, X.astype(np.float16).astype(f32)),
    (
        "DEPTHWISE_CONV_2D",
        [Given(X[None]), Y[None], ROW],
        {0: u8(1), 1: i32(1), 2: i32(1), 3: i32(1)},
        (X * Y).sum((0, 1))[None, None, None] + ROW,
    ),
    *sliding_cases(),
    gated_delta_case(),
]
