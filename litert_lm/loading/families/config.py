"""A model's config, which remembers what was read so that nothing that matters goes unheeded."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from litert_lm.errors import ModelFormatError, UnsupportedModelError

MAX_LAYERS = 1024
MAX_SIZE = 2**24

# Fields that change the maths in some family, with the values at which they do nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention_bias": (False,), "mlp_bias": (False,), "lm_head_bias": (False,), "clip_qkv": (),
    "attn_logit_softcapping": (), "final_logit_softcapping": (), "query_pre_attn_scalar": (),
    "attention_multiplier": (), "embedding_multiplier": (1,), "residual_multiplier": (1,), "logits_scaling": (1,),
    "sliding_window": (0,), "use_sliding_window": (False,), "attention_chunk_size": (), "no_rope_layers": (),
    "partial_rotary_factor": (1,), "rope_interleaved": (False,), "alibi": (False,), "per_layer_config": ({},),
    "is_causal": (True,), "is_encoder_decoder": (False,), "add_cross_attention": (False,),
    "use_bidirectional_attention": (False, "vision"), "num_kv_shared_layers": (0,),
    "enable_moe_block": (False,), "num_local_experts": (0,), "num_experts": (0,), "attn_output_gate": (False,),
}  # fmt: skip


class Config:
    def __init__(self, fields: Mapping[str, Any], path: Path, context: int | None = None) -> None:
        self.context = context  # the positions that the caller asked for
        self._fields = fields
        self._path = path
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        """A field that is null counts as absent."""
        self._read.add(name)
        value = self._fields.get(name)
        return default if value is None else value

    def size(self, name: str, default: int | None = None, limit: int = MAX_SIZE) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value <= limit:
            raise self.invalid(name, f"a whole number from 1 to {limit:,}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 1e-30 <= value <= 1e30:  # well within float32
            raise self.invalid(name, "a positive number, from 1e-30 to 1e30")
        return float(value)

    @property
    def layer_count(self) -> int:
        return self.size("num_hidden_layers", limit=MAX_LAYERS)

    def per_layer(self, name: str, default: Callable[[int], Any]) -> list[Any]:
        values = self.get(name) or [default(index) for index in range(self.layer_count)]
        if not isinstance(values, list) or len(values) < self.layer_count:
            raise self.invalid(name, "a list with an entry for each layer")
        return values[: self.layer_count]

    def layers_are(self, kind: str, default: Callable[[int], bool]) -> list[bool]:
        """For each layer, whether it is of this kind, as opposed to full attention."""
        kinds = self.per_layer("layer_types", lambda index: kind if default(index) else "full_attention")
        if unknown := set(kinds) - {kind, "full_attention"}:
            raise self.unsupported("layer_types", unknown.pop())
        return [each == kind for each in kinds]

    def invalid(self, name: str, expected: str) -> ModelFormatError:
        return ModelFormatError(f"In {self._path}, {name} is {self._fields.get(name)!r:.80} but must be {expected}.")

    def unsupported(self, name: str, value: object, cure: str = "use a model without it") -> UnsupportedModelError:
        return UnsupportedModelError(f"{self._path} sets {name} to {value!r:.200}, which is not supported; {cure}.")

    def refuse(self, name: str, cure: str) -> None:
        if value := self.get(name):
            raise self.unsupported(name, value, cure)

    def check_all_honoured(self) -> None:
        for name, neutral in _NEUTRAL.items():
            if name not in self._read and self._fields.get(name) not in (None, *neutral):
                raise self.unsupported(name, self._fields[name])
        if "layer_types" not in self._read:
            self.layers_are("full_attention", lambda _: True)
