"""The GPU sampler against exact probabilities, and against the host's choice from the same noise."""

import numpy as np
import pytest

from litert_lm.backends.executor import NONE_ALLOWED, NOT_FINITE, PICKED, ExecutorOptions, Pick, Span
from litert_lm.backends.sampling import pick_token
from litert_lm.backends.webgpu import WebGpuExecutor
from litert_lm.graph import DType, Graph, build

ROWS = 16


def echo(device, vocabulary):
    """An executor whose logits are its input."""
    logits = build.given((vocabulary,))
    return WebGpuExecutor(Graph(logits, logits), ExecutorOptions(capacity=64, prefill_rows=(ROWS,)), device)


def bit_mask(allowed):
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.uint32)


def random_pick(rng, vocabulary, position):
    def maybe(value, default):
        return value if rng.random() < 0.5 else default

    return Pick(
        temperature=rng.choice([0.0, 0.3, 1.0, 2.5]),
        top_k=maybe(int(rng.choice([1, 2, 40, 700, vocabulary + 5])), 0),
        top_p=maybe(rng.choice([0.0, 0.2, 0.9]), 1.0),
        min_p=maybe(rng.choice([0.01, 0.3]), 0.0),
        seed=int(rng.integers(2**32)),
        repetition_penalty=maybe(2.0, 1.0),
        presence_penalty=maybe(0.5, 0.0),
        frequency_penalty=maybe(-0.375, 0.0),
        penalty_start=int(rng.integers(position + 2)),
        ngram_size=maybe(int(rng.integers(1, 4)), 0),
        ngram_start=int(rng.integers(position // 2 + 1)),
        mask=maybe(bit_mask(rng.random(vocabulary) < 0.6), None),
        forced=int(rng.integers(vocabulary)) if rng.random() < 0.1 else None,
    )


@pytest.mark.parametrize("vocabulary", [5, 2051])
def test_picks_equal_the_hosts(device, vocabulary):
    executor, rng = echo(device, vocabulary), np.random.default_rng(vocabulary)
    for _ in range(12):
        logits = rng.normal(-2, 2, (ROWS, vocabulary)).astype(np.float32)
        logits = (logits * 8).round() / 8  # with ties, which the penalties keep exact
        logits[:, :3] += 6  # the tokens of the history
        tokens = rng.integers(0, 3, ROWS).tolist()
        picks = [random_pick(rng, vocabulary, position) for position in range(ROWS)]
        executor.forward([Span(0, 0, tokens, logits)], logits=True)
        for position, picked in enumerate(executor.pick(picks)()):
            expected = pick_token(logits[position], picks[position], tokens[: position + 1])
            assert picked.token == expected.token, picks[position]
            assert picked.log_probability == pytest.approx(expected.log_probability, abs=1e-4)


def exact_probabilities(logits, pick):
    """By the textbook's sort, which neither sampler uses."""
    order = np.argsort(-logits)[: pick.top_k or None]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / pick.temperature)
    kept = (weights.cumsum() - weights < pick.top_p * weights.sum()) & (weights >= pick.min_p)
    probabilities = np.zeros(len(logits))
    probabilities[order[kept]] = weights[kept] / weights[kept].sum()
    return probabilities


@pytest.mark.parametrize("vocabulary", [1001, 262_144])
def test_draws_follow_the_exact_distribution(device, vocabulary):
    executor, rng = echo(device, vocabulary), np.random.default_rng(0)
    logits = rng.normal(0, 1, vocabulary).astype(np.float32)
    logits[rng.choice(vocabulary, 12, replace=False)] = np.log(vocabulary) + np.linspace(-2, 0, 12)
    executor.forward([Span(0, 0, [0] * ROWS, np.tile(logits, (ROWS, 1)))], logits=True)
    slow = executor.device_info.is_software and vocabulary > 2000
    rounds = 10 if slow else 100
    for pick in [
        Pick(1.0),
        Pick(0.7, top_k=8),
        Pick(1.0, top_p=0.8),
        Pick(1.3, top_k=64, top_p=0.95),
        Pick(1.0, min_p=0.3),
    ]:
        draws = [
            picked.token for seed in range(rounds) for picked in executor.pick([pick._replace(seed=seed)] * ROWS)()
        ]
        probabilities = exact_probabilities(logits, pick)
        assert probabilities[draws].min() > 0
        # The twelve likely tokens have a bin each, and the long tail has four.
        ranks = np.argsort(np.argsort(-logits))
        bins = np.where(ranks < 12, ranks, 12 + np.arange(vocabulary) % 4)
        expected, seen = np.bincount(bins, probabilities) * len(draws), np.bincount(bins[draws], minlength=16)
        chi_square = ((seen - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()
        assert chi_square < 44.3, pick  # the 99.99th percentile for 15 degrees of freedom


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_reported(device, fault):
    executor, logits = echo(device, 300), np.zeros((2, 300))
    logits[1, 299] = fault
    executor.forward([Span(0, 0, [0, 0], logits)], logits=True)
    assert [picked.token for picked in executor.pick([Pick(), Pick(1.0, top_k=3)])()] == [0, NOT_FINITE]


def test_an_empty_mask_is_reported(device):
    executor = echo(device, 300)
    executor.forward([Span(0, 0, [0], np.zeros((1, 300)))], logits=True)
    assert executor.pick([Pick(1.0, top_p=0.5, mask=bit_mask(np.zeros(300, bool)))])()[0].token == NONE_ALLOWED


def test_picks_feed_later_steps_before_they_are_read(device):
    successor = build.binary("eq", build.add(build.token(), 1), np.arange(50))
    executor = WebGpuExecutor(Graph(build.cast(successor, DType.F32)), ExecutorOptions(capacity=8), device)
    executor.resize_slots(2)
    pending = []
    for position in range(8):
        executor.forward([Span(slot, position, [PICKED if position else 20 * slot]) for slot in (1, 0)], logits=True)
        pending.append(executor.pick([Pick(), Pick()]))
    assert [[picked.token for picked in result()] for result in pending] == [[21 + n, 1 + n] for n in range(8)]
