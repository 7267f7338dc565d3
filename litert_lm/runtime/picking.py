"""From sampler settings to the `Pick` of each row."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from litert_lm.backends.executor import Pick
from litert_lm.errors import InvalidArgumentError
from litert_lm.loading.model import SamplerDefaults
from litert_lm.settings import SamplerConfig
from litert_lm.text.constraint import mask_of

_CANDIDATE_SEED_STRIDE = 0x9E3779B1  # odd and large, so that candidate 1 of seed 0 is not candidate 0 of seed 1


@dataclass(frozen=True, slots=True)
class Picker:
    """A pick, and the windows that move with the position."""

    pick: Pick = Pick()  # noqa: RUF009
    penalty_window: int = 0
    ngram_window: int = 0

    def at(self, position: int, mask: np.ndarray | None) -> Pick:
        pick = self.pick
        if self.penalty_window:
            pick = pick._replace(penalty_start=max(pick.penalty_start, position + 1 - self.penalty_window))
        if self.ngram_window:
            pick = pick._replace(ngram_start=max(pick.ngram_start, position + 1 - self.ngram_window))
        if mask is not None:
            pick = pick._replace(mask=mask if pick.mask is None else mask & pick.mask)
        return pick


def complete_sampler(config: SamplerConfig | None, model: SamplerDefaults, max_top_k: int | None) -> SamplerConfig:
    """Fills unset fields from the model's. The temperature of the result is 0 if it is greedy."""
    config = config or SamplerConfig()
    if max_top_k and (config.top_k or 0) > max_top_k:
        raise InvalidArgumentError(f"top_k is {config.top_k}, but this engine's max_top_k is {max_top_k}.")
    if model.top_k == 1 or model.temperature == 0:  # a model that suggests greedy must not stop a user who samples
        model = SamplerDefaults(seed=model.seed)
    top_k = config.top_k or (model.top_k if model.top_k and model.top_k > 0 else None)
    top_p = model.top_p or None if config.top_p is None else config.top_p
    min_p = model.min_p if config.min_p is None else config.min_p
    temperature = model.temperature if config.temperature is None else config.temperature
    if temperature is None:
        temperature = 0.0 if (top_k, top_p, min_p) == (None, None, None) else 1.0
    if max_top_k:
        top_k = min(top_k or max_top_k, max_top_k)
    if top_k == 1 or top_p == 0:
        temperature = 0.0
    return SamplerConfig(top_k, top_p, temperature, model.seed if config.seed is None else config.seed, min_p)


def sampler_pick(sampler: SamplerConfig, candidate: int) -> Pick:
    if not sampler.temperature:
        return Pick()
    seed = secrets.randbits(32) if sampler.seed is None else int(sampler.seed) + candidate * _CANDIDATE_SEED_STRIDE
    return Pick(sampler.temperature, sampler.top_k or 0, sampler.top_p or 1.0, sampler.min_p or 0.0, seed % 2**32)


def mask_without(tokens: Collection[int], vocabulary_size: int) -> np.ndarray:
    if max(tokens) >= vocabulary_size:
        raise InvalidArgumentError(f"Suppressed token {max(tokens)} is outside the vocabulary of {vocabulary_size}.")
    return ~mask_of(tokens, vocabulary_size)
