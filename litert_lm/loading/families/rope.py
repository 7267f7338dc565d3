"""RoPE's frequencies under each kind of scaling, from either spelling of the config."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from litert_lm.graph import Value
from litert_lm.graph import build as b
from litert_lm.loading.families.config import Config

_PARAMETERS = {
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings",
    "low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "divisors",
    "attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
    "mrope_section", "mrope_interleaved",  # text has the same position on each of M-RoPE's axes
    "finetuned",  # a note that early YaRN checkpoints carry
}  # fmt: skip


@dataclass(frozen=True)
class Rope:
    frequencies: np.ndarray
    magnitude: float = 1.0

    def __call__(self, x: Value) -> Value:
        return b.rope(x, self.frequencies, self.magnitude)


def parameters(config: Config, *, sliding: bool = False) -> dict[str, Any]:
    """In transformers 5's spelling. Gemma's sliding layers have their own."""
    given = config.get("rope_parameters", {})
    if given.keys() & {"full_attention", "sliding_attention"}:
        given = given.get("sliding_attention" if sliding else "full_attention") or {}
    if not sliding:
        given = given | config.get("rope_scaling", {})
    given = {name: value for name, value in given.items() if value is not None}
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.number("rope_local_base_freq" if sliding else "rope_theta"),
        "original_max_position_embeddings": config.size("max_position_embeddings"),
    }
    outer = config.get("original_max_position_embeddings")
    return defaults | given | ({"original_max_position_embeddings": outer} if outer else {})


def max_context(config: Config) -> int:
    """Turning YaRN on is how users lengthen a context, and they leave max_position_embeddings as it was."""
    p = parameters(config)
    stretched = p.get("factor", 1) * p["original_max_position_embeddings"] if p["rope_type"] == "yarn" else 0
    return max(config.size("max_position_embeddings"), int(stretched))


def make_rope(config: Config, head_size: int, p: dict[str, Any] | None = None, *, partial: bool = False) -> Rope:
    """With `partial`, the family lets partial_rotary_factor leave the end of each head unturned."""
    p = p or parameters(config)
    for name in p.keys() - _PARAMETERS:
        raise config.unsupported(f"RoPE's {name}", p[name])
    kind = p["rope_type"]
    share = p.get("partial_rotary_factor", config.number("partial_rotary_factor", 1.0) if partial else 1.0)
    if not 0 < share <= 1 or (share != 1 and not partial and kind != "proportional"):
        raise config.unsupported("partial_rotary_factor", share)
    size = head_size if kind == "proportional" else int(head_size * share)
    # Rounded to float32 at each step, as in training: at far positions the last bit of a frequency shows.
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    base = 1 / np.array([math.pow(p["rope_theta"], exponent) for exponent in exponents.tolist()], np.float32)
    stretch = p.get("factor", config.size("max_position_embeddings") / p["original_max_position_embeddings"])
    match kind:
        case "default" | "dynamic":  # dynamic scaling starts past max_position_embeddings, where the context ends
            return Rope(base / np.asarray(p.get("divisors", 1), np.float32))  # GGUF stores Llama 3's scaling so
        case "linear":
            return Rope(base * (1 / p["factor"]))
        case "proportional":
            return Rope(np.where(np.arange(len(base)) < share * size // 2, base * (1 / p.get("factor", 1)), 0))
        case "llama3":
            turns = p["original_max_position_embeddings"] * base / (2 * math.pi)
            kept = (turns - p["low_freq_factor"]) / max(p["high_freq_factor"] - p["low_freq_factor"], 1e-9)
            return Rope(_blend(base, p["factor"], kept))
        case "yarn":
            return _yarn(p, base, stretch)
        case "longrope":
            return _longrope(p, base, stretch, config.context)
    raise config.unsupported("rope_type", kind)


def _blend(base: np.ndarray, stretch: float, kept: np.ndarray) -> np.ndarray:
    kept = kept.clip(0, 1)
    return base * kept + base * (1 - kept) * (1 / stretch)


def _yarn(p: dict[str, Any], base: np.ndarray, stretch: float) -> Rope:
    def index_with(turns: float) -> float:
        return len(base) * math.log(p["original_max_position_embeddings"] / (2 * math.pi * turns), p["rope_theta"])

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(stretch, 1))

    low, high = index_with(p.get("beta_fast") or 32), index_with(p.get("beta_slow") or 1)
    if p.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(base) - 1)
    kept = 1 - (np.arange(len(base), dtype=np.float32) - low) / (high - low or 0.001)
    magnitude = (
        gain(p["mscale"]) / gain(p["mscale_all_dim"]) if p.get("mscale") and p.get("mscale_all_dim") else gain(1)
    )
    magnitude *= p.get("attn_factor", 1)  # the YaRN authors' own multiplier, which transformers leaves out
    return Rope(_blend(base, stretch, kept), float(p.get("attention_factor", magnitude)))


def _longrope(p: dict[str, Any], base: np.ndarray, stretch: float, context: int | None) -> Rope:
    """Cached keys cannot change frequency, so the context asked for picks the factors once."""
    original = p["original_max_position_embeddings"]
    divisors = np.asarray(p["long_factor" if (context or 0) > original else "short_factor"], np.float32)
    magnitude = math.sqrt(1 + math.log(max(stretch, 1), original))
    return Rope(base / divisors.reshape(base.shape), float(p.get("attention_factor", magnitude)))
