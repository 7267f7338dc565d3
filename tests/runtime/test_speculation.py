import pytest

import litert_lm as lm
from litert_lm.runtime.speculation import NgramDrafter, SpeculationStats, Speculator
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import decode, only, prefilled, random_ids
from tests.support.executors import executor_of

Mode = lm.SpeculativeDecodingMode
ON, OFF = lm.SpeculativeDecodingConfig(Mode.ON), lm.SpeculativeDecodingConfig(Mode.OFF)
SAMPLERS = [None, lm.SamplerConfig(temperature=0.7, seed=3)]


def test_ngrams_guess_what_followed_last_time():
    drafter, tokens = NgramDrafter(), [1, 2, 3, 4, 5, 9, 1, 2]
    assert not drafter.has_guess(tokens)
    tokens += [3]
    assert drafter.has_guess(tokens) and drafter.guess(tokens, 3) == [4, 5, 9]
    tokens += [7, 1, 2, 3]
    assert drafter.has_guess(tokens) and drafter.guess(tokens, 6) == [7, 1, 2, 3, 7, 1]


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("sampler_backend", [None, lm.Backend.CPU()])
def test_ngram_speculation_is_lossless_and_keeps_its_limit(strict_engine, sampler, sampler_backend):
    engine = strict_engine(enable_speculative_decoding=True, sampler_backend=sampler_backend)
    options = only(range(100, 104)) | {"max_output_tokens": 128}
    options["repetition_penalty_config"] = lm.RepetitionPenaltyConfig(frequency_penalty=0.2)
    plain = prefilled(engine, random_ids(9), sampler_config=sampler, speculative_decoding_config=OFF)
    fast = prefilled(engine, random_ids(9), sampler_config=sampler)
    expected, got = plain.run_decode(**options), fast.run_decode(**options)
    assert got.token_ids == expected.token_ids and got.token_lengths == [128]
    assert got.token_scores[0] == pytest.approx(expected.token_scores[0], abs=1e-4)
    assert plain.speculation_stats.steps == 0 and 0 < fast.speculation_stats.accepted < fast.speculation_stats.drafted


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_perfect_draft_model_is_always_accepted(strict_engine, checkpoints, sampler):
    config = lm.SpeculativeDecodingConfig(draft_model=checkpoints["llama"], num_draft_tokens=4)
    engine = strict_engine(speculative_decoding_config=config)
    session = prefilled(engine, random_ids(9), sampler_config=sampler)
    got = decode(session, 22)
    assert executor_of(engine).rows("decode") == [1, 1, 5, 5, 5, 5]
    assert got == decode(prefilled(engine, random_ids(9), sampler_config=sampler, speculative_decoding_config=OFF), 22)


def test_a_stop_token_inside_accepted_drafts_ends_the_reply(strict_engine, checkpoints):
    engine = strict_engine(speculative_decoding_config=lm.SpeculativeDecodingConfig(draft_model=checkpoints["llama"]))
    reply = decode(prefilled(engine, random_ids(9)), 3)
    assert decode(prefilled(engine, random_ids(9), stop_token_ids=[reply[-1:]]), 30) == reply


def test_what_cannot_speculate_is_refused(strict_engine, checkpoints, tmp_path):
    with pytest.raises(lm.UnsupportedError, match="recurrent"):
        strict_engine("lfm2").create_session(speculative_decoding_config=ON)
    other = lm.SpeculativeDecodingConfig(draft_model=tiny_checkpoint(tmp_path, "llama", vocab_size=384))
    with pytest.raises(lm.InvalidArgumentError, match="same vocabulary"):
        strict_engine(speculative_decoding_config=other)
    with pytest.raises(lm.InvalidArgumentError, match="engine's config"):
        strict_engine().create_session(speculative_decoding_config=other)


class AlwaysGuesses:
    def has_guess(self, tokens):
        return True


def adaptive_seconds(accepted_at, verify_seconds, count=2000):
    """Simulated time for `count` tokens, where a plain step takes a second."""
    now, made = 1.0, 0
    speculator = Speculator(AlwaysGuesses(), 7, SpeculationStats(), adaptive=True, clock=lambda: now)
    while made < count:
        drafted, accepted = (7, accepted_at(made)) if speculator.wanted else (0, 0)
        now += verify_seconds if drafted else 1
        made += 1 + accepted
        speculator.observe([], drafted, accepted)
    return (now - 1) / made


@pytest.mark.parametrize("verify_seconds", [1.2, 2, 4])
def test_adaptive_costs_little_when_drafts_fail(verify_seconds):
    assert 1 < adaptive_seconds(lambda _: 0, verify_seconds) < 1.03


def test_adaptive_speculates_when_it_pays_and_comes_back_after_a_bad_stretch():
    assert adaptive_seconds(lambda _: 5, 2) < 0.35
    assert adaptive_seconds(lambda made: 0 if made < 1000 else 5, 2) < 0.71
