"""Every way of multiplying a stored weight, against the product of its expansion in float64."""

import ctypes
import mmap
import sys
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from litert_lm.backends.cpu.matrix import BlockMatrix
from litert_lm.backends.cpu.workers import Workers
from litert_lm.graph import Weight

ROWS = 131  # several claims, and no multiple of a tile


def at_page_end(array):
    """A copy followed by a page that cannot be read, so that a kernel that overruns crashes."""
    if sys.platform == "win32":
        return array
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


def codes(bits, columns, group, scales=np.float16, offsets=None):
    rng, shape = np.random.default_rng(0), (ROWS, -(-columns // group))
    scale, offset = (kind and at_page_end(rng.standard_normal(shape).astype(kind)) for kind in (scales, offsets))
    weight = Weight.of_codes(rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (ROWS, columns)), bits, scale, group)
    return replace(weight, data=at_page_end(weight.data), offsets=offset)


def floats(dtype, columns):
    return Weight.of_floats(at_page_end(np.random.default_rng(0).standard_normal((ROWS, columns)).astype(dtype)))


WEIGHTS = {
    "int4": codes(4, 160, 32),
    "int4-offsets": codes(4, 256, 32, np.float32, np.float32),
    "int4-wide-groups": codes(4, 512, 256),
    "int4-by-row": codes(4, 160, 160, np.float32),
    "int8-by-16": codes(8, 80, 16, np.float32),
    "int8-offsets": codes(8, 96, 32, np.float16, np.float16),
    "int2": codes(2, 288, 32),
    "bfloat16": floats(ml_dtypes.bfloat16, 96),
    "float16": floats(np.float16, 96),
    "float32": floats(np.float32, 96),
    "every-other-row": codes(4, 160, 32).take(slice(None, None, 2)),
}
AWKWARD = {
    "short-last-group": codes(4, 176, 32),
    "odd-width": codes(4, 163, 163),
    "groups-of-48": codes(4, 192, 48),
    "narrow": codes(4, 32, 32),
    "three-rows": codes(4, 160, 32).take(slice(3)),
    "transposed": Weight.of_floats(floats(np.float32, 64).data[:96].T),
}


@pytest.fixture(params=["host", "avxvnni", "avx2"])
def target(request, monkeypatch):
    """Also ends each buffer that a kernel writes at such a page."""
    pytest.importorskip("llvmlite")
    from litert_lm.backends.cpu.compiled import host, matrix

    guarded = SimpleNamespace(**vars(np) | {"empty": lambda *layout: at_page_end(np.empty(*layout))})
    monkeypatch.setattr(matrix, "np", guarded)
    features = frozenset({"avx2", "fma", "f16c", request.param})
    if not host() or (request.param != "host" and not features < host().features):
        pytest.skip("This processor cannot run those kernels.")
    return host() if request.param == "host" else replace(host(), features=features)


def compiled(weight, target, int8):
    from litert_lm.backends.cpu.compiled import CompiledMatrix

    return CompiledMatrix(weight, Workers(3), target, may_round=int8)


def check(matrix, x):
    expected = x.astype(np.float64) @ matrix.weight.to_float32().T
    errors = np.linalg.norm(matrix.multiply(at_page_end(x.astype(np.float32))) - expected, axis=1)
    assert (errors <= 2e-6 * np.linalg.norm(expected, axis=1)).all()


def inputs(tokens, columns):
    rng = np.random.default_rng(1)
    return rng.standard_normal((tokens, columns)) * 10.0 ** rng.integers(-8, 8, (tokens, 1))


@pytest.mark.parametrize("name", WEIGHTS | AWKWARD)
def test_numpy(name):
    weight = (WEIGHTS | AWKWARD)[name]
    for tokens in (1, 3, 40):
        check(BlockMatrix(weight, Workers(3)), inputs(tokens, weight.columns))


@pytest.mark.parametrize("name", WEIGHTS)
def test_float_kernels(name, target):
    for tokens in (1, 6, 40):
        check(compiled(WEIGHTS[name], target, int8=False), inputs(tokens, WEIGHTS[name].columns))


@pytest.mark.parametrize("name", [name for name in WEIGHTS if "float" not in name])
@pytest.mark.parametrize("tokens", [1, 6, 75])
def test_int8_kernels_are_exact_on_inputs_that_need_no_rounding(name, target, tokens):
    rng, columns = np.random.default_rng(2), WEIGHTS[name].columns
    x = rng.integers(-127, 128, (tokens, columns))
    x[:, ::4], x[3:4] = -127, 0
    scales = 2.0 ** rng.integers(-9, 9, (tokens, -(-columns // 32))).repeat(32, axis=1)[:, :columns]
    check(compiled(WEIGHTS[name], target, int8=True), x * scales)


@pytest.mark.parametrize("tokens", [1, 6, 40])
def test_int8_kernels_round_to_the_nearest(target, tokens):
    weight, x = WEIGHTS["int4"], inputs(tokens, 160)
    expected = x @ weight.to_float32().T
    errors = np.linalg.norm(compiled(weight, target, int8=True).multiply(x) - expected, axis=1)
    # A block's step is its peak of about 2.4 over 127, and rounding's error is a step over the root of 12.
    assert (errors < 0.008 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_token_alone(target, tokens, bad):
    x = inputs(tokens, 160)
    x[1, 70] = bad
    finite = np.isfinite(compiled(WEIGHTS["int4"], target, int8=True).multiply(x))
    assert not finite[1].any() and np.delete(finite, 1, axis=0).all()


def test_kernels_refuse_what_they_would_misread(target):
    from litert_lm.backends.cpu.compiled import CompiledMatrix

    good = WEIGHTS["int4"]
    short = replace(good, data=good.data[:, :-1]), replace(good, scales=good.scales[:-1])
    assert not any(CompiledMatrix.supports(weight, target) for weight in (*AWKWARD.values(), *short))
