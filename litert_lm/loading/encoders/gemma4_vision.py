"""Gemma 4's vision tower: Gemma's layers over an image of any aspect, with RoPE in two dimensions."""

import numpy as np

from litert_lm.errors import InvalidArgumentError
from litert_lm.graph import Value, Weight
from litert_lm.graph import build as b
from litert_lm.loading.encoders.layers import clipped_linear, stage, stored, whole_number
from litert_lm.loading.encoders.source import Source, pixels
from litert_lm.loading.families import layers
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import Heads, Norm
from litert_lm.media import images
from litert_lm.media.stage import STEP_ROWS, Run, Stage
from litert_lm.media.tower import Piece, Tower

_DEFAULTS = {
    "hidden_size": 768, "num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "pooling_kernel_size": 3, "patch_size": 16,
}  # fmt: skip
_MOST_TOKENS = 1120


class Gemma4Vision(Tower):
    min_tokens = 1

    def __init__(self, source: Source) -> None:
        root, config = source.root("vision_tower", "embed_vision"), source.config("vision_config", _DEFAULTS)
        if mode := source.config("text_config", {}).get("use_bidirectional_attention"):
            raise config.unsupported("use_bidirectional_attention", mode, "for images, use Gemma 4 E2B or E4B")
        processor = source.processor("image_processor", {"resample": images.BICUBIC, "do_normalize": False})
        self._pixels = pixels(processor)
        self._patch, self._pool = config.size("patch_size", limit=64), config.size("pooling_kernel_size", limit=4)
        self.max_tokens = processor.size("max_soft_tokens", 280, limit=_MOST_TOKENS)
        self.marker = source.tokens.get("image_token", "<|image|>")
        self._around = source.tokens.get("boi_token", "<|image>"), source.tokens.get("eoi_token", "<image|>")

        tower, given = root["vision_tower"], b.given((3 * self._patch**2 + 2,))
        features = _encoder(config, tower, given)
        self.stage = stage(features, given, max(self.max_tokens * self._pool**2, STEP_ROWS // 2))
        self._larger = Stage(self.stage.graph, (STEP_ROWS,)), Stage(self.stage.graph, (_MOST_TOKENS * self._pool**2,))

        given = b.given(features.shape)
        x = b.mul(given, given.size**0.5)
        if config.get("standardize"):
            x = b.mul(b.binary("sub", x, tower.array("std_bias")), tower.array("std_scale"))
        x = root["embed_vision"]["embedding_projection"].linear(b.rms_norm(x, None, config.number("rms_norm_eps")))
        self._adapter = stage(x, given, _MOST_TOKENS)
        self.adapters = [self._adapter]
        root.checkpoint.check_all_used()

    def tokens_within(self, budget: int | None) -> int:
        return budget or self.max_tokens

    def check_budget(self, budget: int) -> None:
        if budget > _MOST_TOKENS:
            raise InvalidArgumentError(f"This model takes at most {_MOST_TOKENS} tokens for an image, not {budget}.")

    def encode(self, data: bytes, run: Run, budget: int | None) -> list[Piece]:
        patches, places = images.patches_in_budget(
            images.decode(data), self._pixels, self._patch, self._pool, budget or self.max_tokens
        )
        encoder = next(each for each in (self.stage, *self._larger) if len(patches) <= each.row_counts[-1])
        (rows,) = run(encoder, [np.concatenate([places, 2 * patches - 1], axis=1, dtype=np.float32)])
        grid = rows.reshape(*(places[-1, ::-1] + 1), -1)
        return [self._around[0], *run(self._adapter, [images.squares(grid, self._pool).mean(axis=1)]), self._around[1]]


def _encoder(config: Config, tower: Module, given: Value) -> Value:
    """`given` is the patch's column and row, and then its pixels."""
    heads, norm, embedder = Heads.of(config), Norm(config.number("rms_norm_eps")), tower["patch_embedder"]
    config.refuse("attention_bias", "use a model without it")
    x = embedder["input_proj"].linear(b.narrow(given, 2, given.size - 2))
    for axis, table in enumerate(stored(embedder, "position_embedding_table")[:2]):
        x = b.add(x, b.embed(Weight.of_floats(table), whole_number(given, axis)))

    # Half of a head turns with the column and half with the row. Each half is two runs that turn against each other.
    quarter, theta = heads.size // 4, config.get("rope_parameters", {}).get("rope_theta", 100)
    angles = b.mul(b.reshape(b.narrow(given, 0, 2), (2, 1, 1)), float(theta) ** -(np.arange(quarter) / quarter))
    cos, sin = b.unary("cos", angles), b.mul(b.unary("sin", angles), np.array([[-1], [1]]))

    def rope(x: Value) -> Value:
        runs = b.reshape(x, (x.shape[0], 2, 2, quarter))
        swapped = b.concat([b.narrow(runs, 1, 1, axis=2), b.narrow(runs, 0, 1, axis=2)], axis=2)
        return b.reshape(b.add(b.mul(runs, cos), b.mul(swapped, sin)), x.shape)

    for index in range(config.layer_count):
        layer = tower["encoder"]["layers"][index]
        attention, mlp = layer["self_attn"], layer["mlp"]
        normed = norm(layer["input_layernorm"], x)
        q, k, v = heads.split(*(clipped_linear(attention[name], normed) for name in ("q_proj", "k_proj", "v_proj")))
        q, k = rope(norm(attention["q_norm"], q)), rope(norm(attention["k_norm"], k))
        mixed = layers.attend(q, k, b.rms_norm(v, None, norm.epsilon), None, scale=1.0)
        x = b.add(x, norm(layer["post_attention_layernorm"], clipped_linear(attention["o_proj"], mixed)))
        normed = norm(layer["pre_feedforward_layernorm"], x)
        gate = b.unary(layers.activation(config, "hidden_activation"), clipped_linear(mlp["gate_proj"], normed))
        branch = clipped_linear(mlp["down_proj"], b.mul(gate, clipped_linear(mlp["up_proj"], normed)))
        x = b.add(x, norm(layer["post_feedforward_layernorm"], branch))
    return x
