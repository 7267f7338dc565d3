"""RoPE, the KV cache and attention."""

import copy
import itertools

import numpy as np

from litert_lm.backends.cpu.workers import Workers, slices
from litert_lm.backends.executor import ExecutorOptions, Span
from litert_lm.graph import KvCache, ops

REWIND_POSITIONS = 256  # how far back a cache that drops entries can still resume
# Queries go in blocks, which bounds the scores' memory and skips most of what the causal mask hides.
_QUERY_BLOCK = 32
_WORK_FOR_A_THREAD = 2**20  # products


def turns(op: ops.Rope, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What multiplies each half of a head, and what multiplies the other half: [rows, 1, 2, frequencies]."""
    angles = positions.astype(np.float32)[:, None, None, None] * op.frequencies
    return np.cos(angles) * np.float32(op.magnitude), np.sin(angles) * np.array(
        [[-op.magnitude], [op.magnitude]], np.float32
    )


def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    rows, heads, size = x.shape
    width = 2 * cos.shape[-1]
    halves = x[..., :width].reshape(rows, heads, 2, -1)
    turned = (halves * cos + halves[:, :, ::-1] * sin).reshape(rows, heads, width)
    return turned if width == size else np.concatenate([turned, x[..., width:]], axis=-1)


class LayerCache:
    """One slot's keys and values in one layer. It grows as it is written, and may drop what its window has passed."""

    def __init__(self, cache: KvCache, options: ExecutorOptions) -> None:
        self._window = cache.window
        self._kept = cache.window + REWIND_POSITIONS if cache.window and options.ring_caches else options.capacity
        self._increment = options.cache_increment
        self._first = 0  # the position of the first entry
        self._entries = np.empty((2, cache.heads, 0, cache.head_size), np.float32)

    def copy(self, length: int) -> "LayerCache":
        """Of the positions below `length`."""
        other = copy.copy(self)
        other._entries = self._entries[:, :, : max(0, length - self._first)].copy()
        return other

    def write(self, start: int, keys: np.ndarray, values: np.ndarray) -> None:
        if start == 0:
            self._first = 0
        end, (_, heads, length, size) = start + len(keys), self._entries.shape
        if (missing := end - self._first - length) > 0:
            first = max(self._first, start - self._kept)
            grown = np.zeros((2, heads, end - first + -missing % self._increment, size), np.float32)
            grown[:, :, : start - first] = self._entries[:, :, first - self._first : start - self._first]
            self._first, self._entries = first, grown
        written = self._entries[:, :, start - self._first : end - self._first]
        written[0], written[1] = keys.swapaxes(0, 1), values.swapaxes(0, 1)

    def attend(self, op: ops.Attention, span: Span, queries: np.ndarray, output: np.ndarray, workers: Workers) -> None:
        oldest, newest = self._visible(span)
        heads, group = op.cache.heads, queries.shape[1] // op.cache.heads

        def attend_part(part: tuple[slice, slice]) -> None:
            rows, own = part
            served = rows, slice(own.start * group, own.stop * group)
            output[served] = _attend(op, queries[served], self._entries[:, own], oldest[rows], newest[rows])

        blocks = slices(len(queries), _QUERY_BLOCK * max(1, 4 // group))
        threads = min(workers.count, queries.size * (newest[-1] - oldest[0]) // _WORK_FOR_A_THREAD)
        shares = slices(heads, -(-heads * len(blocks) // threads) if threads > 1 else heads)
        workers.each(attend_part, list(itertools.product(blocks, shares)))

    def _visible(self, span: Span) -> tuple[list[int], list[int]]:
        """The first and the last entry that each row attends to."""
        positions = range(span.start, span.start + len(span.tokens))
        oldest, newest = ([0] * len(positions), list(positions)) if span.visible is None else span.visible.T.tolist()
        if window := self._window:
            oldest = [max(first, own - window + 1) - self._first for first, own in zip(oldest, positions, strict=True)]
            newest = [min(last, own + window - 1) - self._first for last, own in zip(newest, positions, strict=True)]
        return oldest, newest


def _attend(
    op: ops.Attention, queries: np.ndarray, entries: np.ndarray, oldest: list[int], newest: list[int]
) -> np.ndarray:
    rows, _, size = queries.shape
    keys, values = entries[:, :, oldest[0] : newest[-1] + 1]
    grouped = (queries * np.float32(op.scale)).swapaxes(0, 1).reshape(len(keys), -1, size)
    # For one row, plain dot products spare BLAS packing the keys.
    scores = np.vecdot(keys[:, :, None], grouped[:, None]).mT.copy() if rows == 1 else grouped @ keys.mT
    if op.soft_cap:
        scores = op.soft_cap * np.tanh(scores / op.soft_cap)
    if rows > 1:
        positions = np.arange(oldest[0], newest[-1] + 1)
        hidden = (positions < np.array(oldest)[:, None]) | (positions > np.array(newest)[:, None])
        np.copyto(scores.reshape(-1, *hidden.shape), -np.inf, where=hidden)
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores)
    mixed = (weights @ values) / weights.sum(axis=-1, keepdims=True)
    return mixed.reshape(-1, rows, size).swapaxes(0, 1)
