"""The recurrent ops, for one span. Each takes the state before it, and returns its output and the state after it."""

import numpy as np

from litert_lm.graph import ops

_CHUNK = 32


def scan(op: ops.Scan, state: np.ndarray, inputs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(op, ops.Convolution):
        rows, window = len(inputs[0]), np.concatenate([state, inputs[0]])
        windows = np.lib.stride_tricks.sliding_window_view(window, len(op.taps), axis=0)
        return np.einsum("rct,tc->rc", windows, op.taps), window[rows:].copy()
    outputs = []
    for at in range(0, len(inputs[0]), _CHUNK):
        output, state = _delta_rule(state, *(each[at : at + _CHUNK].swapaxes(0, 1) for each in inputs))
        outputs.append(output.swapaxes(0, 1))
    return np.concatenate(outputs), state


def _delta_rule(
    memory: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray, log_decays: np.ndarray, strengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Arrays are [head, row, ...]. A row's correction depends on the earlier ones linearly, so one solve gives all."""
    faded = log_decays.cumsum(axis=1, dtype=np.float64)[..., None]
    since_start = np.exp(faded).astype(np.float32)
    between = np.tril(np.exp(np.minimum(faded - faded.mT, 0))).astype(np.float32)  # [later row, earlier row]
    coupling = np.tril(strengths[..., None] * between * (k @ k.mT), -1) + np.eye(k.shape[1], dtype=np.float32)
    corrections = np.linalg.inv(coupling) @ (strengths[..., None] * (v - since_start * (k @ memory)))
    output = since_start * (q @ memory) + (between * (q @ k.mT)) @ corrections
    return output, since_start[:, -1:] * memory + (k.mT * between[:, -1:]) @ corrections
