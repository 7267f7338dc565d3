"""Token choice on the host. `webgpu/kernels/sample_*.wgsl` make the same choice from the same noise."""

from collections.abc import Sequence

import numpy as np

from litert_lm.backends.executor import NONE_ALLOWED, NOT_FINITE, Pick, Picked


def pick_token(logits: np.ndarray, pick: Pick, history: Sequence[int]) -> Picked:
    """Chooses the token that follows `history`, whose last token gave these logits."""
    if not np.isfinite(logits).all():
        return Picked(NOT_FINITE, 0.0)
    token = pick.forced if pick.forced is not None else _choose(_adjust(logits, pick, history), pick, len(history) - 1)
    if token == NONE_ALLOWED:
        return Picked(token, 0.0)
    shifted = logits - logits.max()
    return Picked(token, float(shifted[token] - np.log(np.exp(shifted).sum())))


def _adjust(logits: np.ndarray, pick: Pick, history: Sequence[int]) -> np.ndarray:
    logits = logits.copy()
    if pick.penalises:
        seen, counts = np.unique(np.array(history[pick.penalty_start :], np.int64), return_counts=True)
        scaled = logits[seen] * np.where(logits[seen] > 0, 1 / pick.repetition_penalty, pick.repetition_penalty)
        logits[seen] = scaled - pick.presence_penalty - counts * pick.frequency_penalty
    if pick.ngram_size and len(history) - pick.ngram_start >= pick.ngram_size:
        recent = np.array(history[pick.ngram_start :])
        ngrams = np.lib.stride_tricks.sliding_window_view(recent, pick.ngram_size)
        logits[ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1]] = -np.inf
    if pick.mask is not None:
        logits[np.unpackbits(pick.mask.view(np.uint8), count=len(logits), bitorder="little") == 0] = -np.inf
    return logits


def _choose(logits: np.ndarray, pick: Pick, position: int) -> int:
    best = int(logits.argmax())
    if logits[best] == -np.inf:
        return NONE_ALLOWED
    if pick.temperature == 0:
        return best
    # Each filter is a floor on the logit, so tokens that tie stay or go together.
    floor = np.partition(logits, -pick.top_k)[-pick.top_k] if 0 < pick.top_k < len(logits) else -np.inf
    tokens = np.flatnonzero((logits >= floor) & (logits > -np.inf))
    scores = (logits[tokens].astype(np.float64) - logits[best]) / pick.temperature
    weights = np.exp(scores)
    least = pick.min_p
    if pick.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = descending.cumsum()
        least = max(least, descending[np.searchsorted(mass, pick.top_p * mass[-1])])
    kept = weights >= least
    return int(tokens[kept][(scores[kept] + _gumbel(pick.seed, position, tokens[kept])).argmax()])


def _mix(bits: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _gumbel(seed: int, position: int, tokens: np.ndarray) -> np.ndarray:
    """Noise whose sum with log-probabilities has its maximum at a fair draw."""
    stream = _mix(_mix(np.array([seed], np.uint32) ^ np.uint32(0x9E3779B9)) + np.uint32(position))
    uniform = (_mix(_mix(tokens.astype(np.uint32) + stream) ^ stream) + 0.5) / 2**32
    return -np.log(-np.log1p(-uniform))
