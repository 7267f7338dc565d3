"""However sessions are mixed, batched, resumed or sped up, each gives what it would give alone and cold."""

import random

import pytest

import litert_lm as lm
from litert_lm.backends.executor import Pick
from litert_lm.runtime.picking import mask_without
from tests.support.engines import BACKENDS, VOCABULARY, cold_run, only, random_ids, settings_of

CAPACITY = 96
FEW = range(100, 104)


class Actor:
    """A session, with the tokens that it should hold."""

    def __init__(self, session, pick, tokens):
        self.session, self.pick, self.tokens = session, pick, tokens
        self.stream = self.expected = None

    def check(self):
        held = self.session.token_ids
        assert held == (self.tokens + self.expected)[: len(held)] if self.stream else held == self.tokens

    def end_stream(self):
        self.check()
        self.tokens, self.stream = self.session.token_ids, None


def open_actor(engine, chance, modes):
    seed = chance.choice([None, None, 7])
    session = engine.create_session(
        sampler_config=seed and lm.SamplerConfig(temperature=0.8, top_k=20, seed=seed),
        stop_token_ids=[],
        speculative_decoding_config=lm.SpeculativeDecodingConfig(chance.choice(modes)),
    )
    prompt = random_ids(chance.choice([3, 20, 45]), seed=chance.randrange(2))  # few seeds, so prefixes are shared
    session.run_prefill([prompt])
    return Actor(session, Pick(0.8, 20, seed=seed) if seed else Pick(), prompt)


def start_reply(engine, actor, chance):
    count = min(chance.choice([1, 5, 14, 40]), CAPACITY - len(actor.tokens))
    options, pick = {}, actor.pick
    if chance.random() < 0.5:
        options, pick = only(FEW), pick._replace(mask=mask_without(set(range(VOCABULARY)) - set(FEW), VOCABULARY))
    if chance.random() < 0.3:
        options["repetition_penalty_config"] = lm.RepetitionPenaltyConfig(frequency_penalty=0.3)
        pick = pick._replace(frequency_penalty=0.3, penalty_start=len(actor.tokens))
    actor.expected = cold_run(engine, actor.tokens, count, pick)
    actor.stream = actor.session.run_decode_async(max_output_tokens=max(count, 1), **options)


def play(engine, seed, moves, modes):
    chance, actors = random.Random(seed), []
    for _ in range(moves):
        if len(actors) < 2 or (len(actors) < 6 and chance.random() < 0.1):
            actors.append(open_actor(engine, chance, modes))
        actor = chance.choice(actors)
        if actor.stream:
            move = chance.choice(["read"] * 5 + ["finish", "finish", "cancel", "drop"])
        else:
            move = chance.choice(["reply"] * 5 + ["prefill", "clone", "rewind", "rewind", "score", "close"])
        if move == "read":
            for _ in range(chance.randrange(1, 5)):
                next(actor.stream, None)
        elif move == "finish":
            list(actor.stream)
            assert actor.session.token_ids == actor.tokens + actor.expected
        elif move == "cancel":
            actor.session.cancel_process()
            assert list(actor.stream) == []
        elif move == "reply":
            start_reply(engine, actor, chance)
        elif move == "prefill":
            more = random_ids(chance.randrange(2, 12), chance.random() < 0.5 and 3)[1:][: CAPACITY - len(actor.tokens)]
            actor.session.run_prefill([more])
            actor.tokens = actor.tokens + more
        elif move == "clone":
            actors.append(Actor(actor.session.clone(), actor.pick, actor.tokens))
        elif move == "rewind":
            actor.tokens = actor.tokens[: chance.randint(1, len(actor.tokens))]
            actor.session.rewind_to_step(len(actor.tokens))
        elif move == "score" and len(actor.tokens) + 3 <= CAPACITY:
            best = cold_run(engine, actor.tokens, 3)
            scores = actor.session.run_text_scoring([best, [(best[0] + 1) % VOCABULARY]]).token_scores
            assert scores[0][0] > scores[1][0]
        if move in ("finish", "cancel", "drop"):
            actor.end_stream()
        actor.check()
        if move == "close":
            actor.session.close()
            actors.remove(actor)


def modes_for(model):
    return [mode for mode in lm.SpeculativeDecodingMode if model != "lfm2" or mode != lm.SpeculativeDecodingMode.ON]


@pytest.mark.parametrize("model", ["llama", "gemma3", "lfm2"])
@pytest.mark.parametrize("slots", [1, 3, 32])
def test_mixed_sessions_equal_cold_runs(strict_engine, model, slots):
    engine = strict_engine(model, max_num_tokens=CAPACITY, max_cache_slots=slots, prefill_batch_sizes={16})
    play(engine, f"{model}{slots}", 120, modes_for(model))


def test_mixed_sessions_with_a_draft_model_equal_cold_runs(strict_engine, checkpoints):
    drafts = lm.SpeculativeDecodingConfig(draft_model=checkpoints["llama"])
    engine = strict_engine("gemma3", max_num_tokens=CAPACITY, speculative_decoding_config=drafts)
    play(engine, 0, 100, [lm.SpeculativeDecodingMode.ON])


@pytest.mark.parametrize("model", ["gemma3", "lfm2"])
@pytest.mark.usefixtures("gpu_adapter")
def test_mixed_sessions_on_the_gpu_equal_cold_runs(checkpoints, model):
    settings = settings_of(
        checkpoints[model],
        backend=BACKENDS["gpu"],
        activation_data_type=lm.ActivationDataType.FLOAT32,
        max_num_tokens=CAPACITY,
        prefill_batch_sizes={16},
    )
    with lm.Engine(settings) as engine:
        pipeline = engine._runtime.scheduler.pipeline
        pipeline.depth = 1 if model == "lfm2" else 3  # a software adapter would not run ahead by itself
        play(engine, model, 60, modes_for(model))
