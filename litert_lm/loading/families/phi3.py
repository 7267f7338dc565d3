"""Phi-3, Phi-3.5 and Phi-4-mini: Llama with merged projections, partial RoPE and LongRoPE."""

from litert_lm.graph import Graph, Value
from litert_lm.graph import build as b
from litert_lm.loading.families import layers, llama
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm
from litert_lm.loading.families.rope import make_rope, parameters

DEFAULTS = llama.DEFAULTS | {
    "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
}  # fmt: skip


def build(config: Config, root: Module) -> Graph:
    heads, windows = Heads.of(config), layers.windows(config, lambda _: bool(config.get("sliding_window")))
    scaling = parameters(config)
    if scaling["rope_type"] in ("su", "yarn"):  # the first checkpoints' names for it
        scaling["rope_type"] = "longrope"
    rope = make_rope(config, heads.size, scaling, partial=True)

    def attention(index: int, layer: Module, x: Value) -> Value:
        lengths = (count * heads.size for count in (heads.queries, heads.keys, heads.keys))
        q, k, v = heads.split(*layers.chunks(layer["self_attn"]["qkv_proj"].linear(x), *lengths))
        return layer["self_attn"]["o_proj"].linear(layers.attend(q, k, v, rope, windows[index]))

    def mlp(index: int, layer: Module, x: Value) -> Value:
        both = layer["mlp"]["gate_up_proj"].linear(x)
        gate, up = layers.chunks(both, both.size // 2, both.size // 2)
        return layer["mlp"]["down_proj"].linear(b.mul(b.unary(layers.activation(config), gate), up))

    return layers.decoder(config, root, Norm(config.number("rms_norm_eps")), attention, mlp)
