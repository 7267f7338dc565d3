"""RoPE, the KV cache and attention."""

import numpy as np

from litert_lm.graph import KvCache, ops

# Queries go in blocks, which bounds the scores' memory and skips most of what the causal mask hides.
_QUERY_BLOCK = 128


def rope(op: ops.Rope, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    half = len(op.frequencies)
    angles = positions.astype(np.float32)[:, None, None] * op.frequencies
    cos, sin = np.cos(angles) * op.magnitude, np.sin(angles) * op.magnitude
    x = np.broadcast_to(x, (len(positions), *x.shape[1:]))
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


class LayerCache:
    """One slot's keys and values in one layer, as [2, heads, positions, size]. It grows as it is written."""

    def __init__(self, cache: KvCache, increment: int) -> None:
        self._window = cache.window
        self._increment = increment
        self.entries = np.empty((2, cache.heads, 0, cache.head_size), np.float32)

    def write(self, start: int, keys: np.ndarray, values: np.ndarray) -> None:
        end = start + len(keys)
        if (missing := end - self.entries.shape[2]) > 0:
            growth = missing + -missing % self._increment
            self.entries = np.pad(self.entries, ((0, 0), (0, 0), (0, growth), (0, 0)))
        self.entries[0, :, start:end] = keys.swapaxes(0, 1)
        self.entries[1, :, start:end] = values.swapaxes(0, 1)

    def attend(self, op: ops.Attention, start: int, queries: np.ndarray, visible: np.ndarray | None) -> np.ndarray:
        positions = np.arange(start, start + len(queries))
        oldest, newest = (np.zeros_like(positions), positions) if visible is None else visible.T
        if self._window:
            oldest = np.maximum(oldest, positions - self._window + 1)
            newest = np.minimum(newest, positions + self._window - 1)
        blocks = (slice(at, at + _QUERY_BLOCK) for at in range(0, len(queries), _QUERY_BLOCK))
        return np.concatenate([self._attend(op, queries[block], oldest[block], newest[block]) for block in blocks])

    def _attend(self, op: ops.Attention, queries: np.ndarray, oldest: np.ndarray, newest: np.ndarray) -> np.ndarray:
        rows, _, size = queries.shape
        heads = op.cache.heads
        keys, values = self.entries[:, :, oldest[0] : newest[-1] + 1]
        grouped = (queries * op.scale).swapaxes(0, 1).reshape(heads, -1, size)
        scores = grouped @ keys.swapaxes(1, 2)
        if op.soft_cap:
            scores = op.soft_cap * np.tanh(scores / op.soft_cap)
        if rows > 1:
            positions = np.arange(oldest[0], newest[-1] + 1)
            hidden = (positions < oldest[:, None]) | (positions > newest[:, None])
            np.copyto(scores.reshape(-1, *hidden.shape), -np.inf, where=hidden)
        scores -= scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores, out=scores)
        mixed = (weights @ values) / weights.sum(axis=-1, keepdims=True)
        return mixed.reshape(-1, rows, size).swapaxes(0, 1)
