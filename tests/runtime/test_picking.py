import collections
import itertools

import numpy as np
import pytest

import litert_lm as lm
from litert_lm import SamplerConfig
from litert_lm.loading.model import SamplerDefaults
from litert_lm.runtime.picking import complete_sampler
from tests.support.engines import VOCABULARY, decode, only, prefilled, random_ids

QWEN = SamplerDefaults(top_k=20, top_p=0.95, temperature=0.6)
GREEDY = SamplerDefaults(top_k=1, top_p=0.95, temperature=1.0)


@pytest.mark.parametrize(
    ("config", "model", "max_top_k", "expected"),
    [
        (None, SamplerDefaults(), None, SamplerConfig(temperature=0)),
        (SamplerConfig(seed=1), SamplerDefaults(), None, SamplerConfig(temperature=0, seed=1)),
        (SamplerConfig(temperature=0.5), SamplerDefaults(), None, SamplerConfig(temperature=0.5)),
        (SamplerConfig(top_k=40), SamplerDefaults(), None, SamplerConfig(40, temperature=1)),
        (SamplerConfig(top_k=40, temperature=0), QWEN, None, SamplerConfig(40, 0.95, 0)),
        (SamplerConfig(top_k=1), QWEN, None, SamplerConfig(1, 0.95, 0)),
        (None, QWEN, None, SamplerConfig(20, 0.95, 0.6)),
        (None, QWEN, 5, SamplerConfig(5, 0.95, 0.6)),
        (None, GREEDY, None, SamplerConfig(temperature=0)),
        (SamplerConfig(temperature=0.5), GREEDY, None, SamplerConfig(temperature=0.5)),
    ],
)
def test_unset_fields_come_from_the_model(config, model, max_top_k, expected):
    assert complete_sampler(config, model, max_top_k) == expected


def test_only_a_seed_repeats(strict_engine):
    engine = strict_engine()
    runs = [
        tuple(decode(prefilled(engine, random_ids(5), sampler_config=SamplerConfig(temperature=2, seed=seed)), 20))
        for seed in (1, 1, 2, -1, None, None)
    ]
    assert runs[0] == runs[1] and len(set(runs)) == 5


@pytest.mark.parametrize("filters", [{"top_k": 3}, {"top_p": 0.2}, {"min_p": 0.5}])
def test_filters_keep_the_tokens_that_they_should(strict_engine, filters):
    engine = strict_engine(backend_config=lm.GpuArtisanConfig(enable_decode_logits=True))
    session = prefilled(engine, random_ids(5), sampler_config=SamplerConfig(seed=0, **filters))
    reply = session.run_decode(max_output_tokens=60)
    ranks = []
    for token, score, logits in zip(reply.token_ids[0], reply.token_scores[0], reply.logits[0], strict=True):
        probabilities = np.exp(logits) / np.exp(logits).sum()
        better = probabilities[probabilities > probabilities[token]]
        assert len(better) < filters.get("top_k", VOCABULARY) and better.sum() < filters.get("top_p", 1)
        assert probabilities[token] >= filters.get("min_p", 0) * probabilities.max()
        assert score == pytest.approx(np.log(probabilities[token]), abs=1e-4)
        ranks.append(len(better))
    assert max(ranks) > 0


@pytest.mark.parametrize("window", [0, 3])
def test_penalties_count_only_the_reply_and_its_window(strict_engine, window):
    engine = strict_engine(backend_config=lm.GpuArtisanConfig(enable_decode_logits=True))
    few, config = list(range(100, 106)), lm.RepetitionPenaltyConfig(1.3, 0.4, 0.2, window)
    reply = prefilled(engine, [2, *few[:3] * 4]).run_decode(
        max_output_tokens=30, repetition_penalty_config=config, **only(few)
    )
    tokens = reply.token_ids[0]
    for index, logits in enumerate(reply.logits[0]):
        for token, count in collections.Counter(tokens[:index][-window:]).items():
            logits[token] = (logits[token] / 1.3 if logits[token] > 0 else logits[token] * 1.3) - 0.4 - 0.2 * count
        assert tokens[index] == few[logits[few].argmax()]


def test_banned_ngrams_repeat_only_outside_their_window(strict_engine):
    engine, few = strict_engine(), only(range(100, 110))
    for window in (0, 5):
        tokens = decode(prefilled(engine, [2]), 25, no_repeat_ngram_config=lm.NoRepeatNgramConfig(2, window), **few)
        pairs = list(itertools.pairwise(tokens))
        assert all(pair not in pairs[:index][-max(0, window - 1) :] for index, pair in enumerate(pairs))
        assert (len(set(pairs)) < len(pairs)) == bool(window)


def test_impossible_suppression_is_an_error_that_changes_nothing(strict_engine):
    session = prefilled(strict_engine(), random_ids(5))
    with pytest.raises(lm.InvalidArgumentError, match="outside the vocabulary"):
        session.run_decode(suppress_tokens_config=lm.SuppressTokensConfig([VOCABULARY]))
    with pytest.raises(lm.InvalidArgumentError, match="leave no token"):
        session.run_decode(**only([]))
    assert session.token_ids == random_ids(5)
