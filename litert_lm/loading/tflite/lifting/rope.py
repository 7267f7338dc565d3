"""RoPE, in its two spellings, over all of a head or its first part."""

from typing import NamedTuple

import numpy as np

from litert_lm.graph import DType, Value, build, ops
from litert_lm.loading.tflite.lifting.matching import (
    MAX_DEPTH,
    MAX_ELEMENTS,
    common_row,
    constant,
    either_order,
    operands,
    rearranged,
    scalar,
    scaled,
    unshaped,
)

_REARRANGING = (ops.Reshape, ops.Broadcast, ops.Slice, ops.Concat)


class _Wave(NamedTuple):
    """magnitude * cos(position * frequencies), or the sine."""

    frequencies: np.ndarray
    magnitude: float


class _Columns(NamedTuple):
    """Consecutive elements of each row of `source`."""

    source: Value
    width: int  # of a whole row
    start: int
    length: int


def _columns(x: Value) -> _Columns | None:
    x = unshaped(x)
    if not isinstance(x.op, ops.Slice) or x.shape[:-1] != x.inputs[0].shape[:-1]:
        return None
    return _Columns(unshaped(x.inputs[0]), x.inputs[0].shape[-1], x.op.starts[-1], x.shape[-1])


def _adjoining(first: Value, second: Value, lengths: tuple[int, int]) -> Value | None:
    """The [rows, length] value whose rows are those of `first` and then of `second`, if both are cut from one."""
    a, b = _columns(first), _columns(second)
    if not a or not b or (a.length, b.length) != lengths or b != a._replace(start=a.start + a.length, length=b.length):
        return None
    return build.narrow(build.reshape(a.source, (a.source.size // a.width, a.width)), a.start, sum(lengths))


def _same_elements(a: Value, b: Value) -> bool:
    return unshaped(a) is unshaped(b) or (_columns(a) is not None and _columns(a) == _columns(b))


class RopeLifter:
    def __init__(self) -> None:
        self._frequencies_of: dict[Value, np.ndarray | None] = {}
        self._wave_of: dict[tuple[Value, str], _Wave | None] = {}

    def rotate_half(self, value: Value) -> Value | None:
        """x * cos + concat(-second half, first half) * sin."""
        if not value.shape or value.shape[-1] % 2:
            return None
        half = value.shape[-1] // 2
        for straight, crossed in either_order(value, "add"):
            cosine, sine = self._term(straight, "cos", 2 * half), self._term(crossed, "sin", 2 * half)
            if not cosine or not sine:
                continue
            turned = unshaped(sine[0])
            if not isinstance(turned.op, ops.Concat) or [part.shape[-1] for part in turned.inputs] != [half, half]:
                continue
            second, sign = scaled(turned.inputs[0])
            x = _adjoining(turned.inputs[1], second, (half, half))
            if x and sign == -1 and turned.shape[-1] == 2 * half and _same_elements(x, cosine[0]):
                return _rope(x, [cosine[1], sine[1]], value.shape)
        return None

    def joined_parts(self, value: Value) -> Value | None:
        """concat(turned first half, turned second half), and either spelling followed by the rest of the head."""
        assert isinstance(value.op, ops.Concat)
        if value.op.axis != len(value.shape) - 1 or value.dtype is not DType.F32:
            return None
        parts = list(value.inputs)
        if turned := self._turned_halves(*parts[:2]):
            parts[:2] = [turned]
        if len(parts) != 2:
            return turned if len(parts) == 1 else None
        head, lengths = unshaped(parts[0]), (parts[0].shape[-1], parts[1].shape[-1])
        if isinstance(head.op, ops.Rope) and (x := _adjoining(head.inputs[0], parts[1], lengths)):
            fits = head.shape[-1] == lengths[0]
            return build.reshape(build.rope(x, head.op.frequencies, head.op.magnitude), value.shape) if fits else None
        return None

    def _turned_halves(self, low: Value, high: Value) -> Value | None:
        """low = first * cos - second * sin, and high = second * cos + first * sin."""
        half, difference = low.shape[-1], operands(low, "sub")
        if not difference or low.shape != high.shape:
            return None
        first, second = self._term(difference[0], "cos", half), self._term(difference[1], "sin", half)
        if not first or not second or not (x := _adjoining(first[0], second[0], (half, half))):
            return None
        for straight, crossed in either_order(high, "add"):
            cosine, sine = self._term(straight, "cos", half), self._term(crossed, "sin", half)
            if cosine and sine and _same_elements(cosine[0], second[0]) and _same_elements(sine[0], first[0]):
                return _rope(x, [first[1], second[1], cosine[1], sine[1]], (*low.shape[:-1], 2 * half))
        return None

    def _term(self, product: Value, function: str, length: int) -> tuple[Value, _Wave] | None:
        """(x, wave) if `product` is x times a wave that is the same for each row of this length."""
        for x, other in either_order(product, "mul"):
            wave = self._wave(other, function, 0)
            if wave and (row := common_row(wave.frequencies, length)) is not None:
                return x, _Wave(row, wave.magnitude)
        return None

    def _wave(self, x: Value, function: str, depth: int) -> _Wave | None:
        if (x, function) not in self._wave_of:
            is_small = depth < MAX_DEPTH and x.size <= MAX_ELEMENTS
            self._wave_of[x, function] = self._find_wave(x, function, depth + 1) if is_small else None
        return self._wave_of[x, function]

    def _find_wave(self, x: Value, function: str, depth: int) -> _Wave | None:
        if isinstance(x.op, ops.Constant):  # Gemma 4 pads with the cosine and sine of a frequency of 0
            return _Wave(np.zeros(x.shape, np.float32), 1.0) if scalar(x) == (function == "cos") else None
        if isinstance(x.op, _REARRANGING):
            waves = [wave for source in x.inputs if (wave := self._wave(source, function, depth))]
            if len(waves) < len(x.inputs) or len({wave.magnitude for wave in waves}) > 1:
                return None
            return _Wave(rearranged(x, [wave.frequencies for wave in waves]), waves[0].magnitude)
        if angles := operands(x, function):
            frequencies = self._frequencies(angles[0], depth)
            return None if frequencies is None else _Wave(frequencies, 1.0)
        source, factor = scaled(x)
        if source is not x and (wave := self._wave(source, function, depth)):
            return _Wave(wave.frequencies.reshape(x.shape), wave.magnitude * factor)
        return None

    def _frequencies(self, x: Value, depth: int) -> np.ndarray | None:
        """The array f for which x = position * f."""
        if x not in self._frequencies_of:
            is_small = depth < MAX_DEPTH and x.size <= MAX_ELEMENTS
            self._frequencies_of[x] = self._find_frequencies(x, depth + 1) if is_small else None
        return self._frequencies_of[x]

    def _find_frequencies(self, x: Value, depth: int) -> np.ndarray | None:
        if isinstance(x.op, ops.Position):
            return np.ones((), np.float32)
        if isinstance(x.op, _REARRANGING):
            arrays = [array for source in x.inputs if (array := self._frequencies(source, depth)) is not None]
            return rearranged(x, arrays) if len(arrays) == len(x.inputs) else None
        if x.dtype is not DType.F32:
            return None
        if isinstance(x.op, ops.Cast):
            return self._frequencies(x.inputs[0], depth)
        for angles, other in either_order(x, "mul") or [pair for pair in [operands(x, "div")] if pair]:
            if (factor := constant(other)) is not None and (array := self._frequencies(angles, depth)) is not None:
                return np.asarray(array / factor if operands(x, "div") else array * factor)
        return None


def _rope(x: Value, waves: list[_Wave], shape: tuple[int, ...]) -> Value | None:
    half = x.shape[1] // 2
    frequencies = common_row(np.concatenate([wave.frequencies for wave in waves]), half)
    if frequencies is None or len({wave.magnitude for wave in waves}) > 1:
        return None
    return build.reshape(build.rope(x, frequencies, waves[0].magnitude), shape)
