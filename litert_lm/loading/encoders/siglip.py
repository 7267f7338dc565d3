"""SigLIP's vision transformer, and the two towers that are made of it: Gemma 3's and SmolVLM's."""

import math
from typing import TYPE_CHECKING

import numpy as np

from litert_lm.graph import Weight
from litert_lm.graph import build as b
from litert_lm.loading.encoders.layers import attend, layer_norm, stage, stored
from litert_lm.loading.encoders.source import Source, pixels
from litert_lm.loading.families.checkpoint import Module
from litert_lm.loading.families.config import Config
from litert_lm.loading.families.layers import activation
from litert_lm.media import images
from litert_lm.media.stage import STEP_ROWS, Run
from litert_lm.media.tower import Piece, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {
    "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "num_hidden_layers": 12, "image_size": 224,
    "num_attention_heads": 12, "patch_size": 16,
}  # fmt: skip
_MOST_PIXELS_A_SIDE = 4096
_MOST_PATCHES_A_SIDE = 128


class Siglip:
    """Takes square images of one size, several in a step if they fit."""

    def __init__(self, config: Config, root: Module, processor: Config) -> None:
        self.pixels = pixels(processor)
        self.patch = config.size("patch_size")
        self.size = config.size("image_size", limit=min(_MOST_PIXELS_A_SIDE, _MOST_PATCHES_A_SIDE * self.patch))
        self.side = self.size // self.patch
        count, epsilon, heads = self.side**2, config.number("layer_norm_eps"), config.size("num_attention_heads")

        tables, given = root["embeddings"], b.given((3 * self.patch**2,))
        kernel = stored(tables["patch_embedding"]).transpose(0, 2, 3, 1)
        x = b.linear(given, Weight.of_floats(kernel.reshape(len(kernel), -1)), tables["patch_embedding"].array("bias"))
        if (positions := tables["position_embedding"].matrix()).rows != count:
            raise config.invalid("image_size", "the size that the position embedding has")
        x = b.add(x, b.embed(positions, b.binary("floor_mod", b.position(), count)))
        for index in range(config.layer_count):
            layer = root["encoder"]["layers"][index]
            attention, mlp = layer["self_attn"], layer["mlp"]
            projections = [attention[name] for name in ("q_proj", "k_proj", "v_proj")]
            mixed = attend(layer_norm(layer["layer_norm1"], x, epsilon), projections, heads)
            x = b.add(x, attention["out_proj"].linear(mixed, bias=True))
            hidden = mlp["fc1"].linear(layer_norm(layer["layer_norm2"], x, epsilon), bias=True)
            x = b.add(x, mlp["fc2"].linear(b.unary(activation(config), hidden), bias=True))
        self.width = x.size
        rows = count * min(max(STEP_ROWS // count, 1), 16)
        self.stage = stage(layer_norm(root["post_layernorm"], x, epsilon), given, rows)

    def grids(self, pictures: list["Image"], run: Run) -> list[np.ndarray]:
        """Each picture's [side, side, width] features."""
        arrays = (self.pixels.array(self.pixels.resized(each, self.size, self.size)) for each in pictures)
        outputs = run(self.stage, [images.patches(array, self.patch) for array in arrays])
        return [rows.reshape(self.side, self.side, -1) for rows in outputs]


class Gemma3Vision(Tower):
    mutual = True

    def __init__(self, source: Source) -> None:
        root, config = source.root("vision_tower", "multi_modal_projector"), source.config("vision_config", _DEFAULTS)
        processor = source.processor("image_processor", {"resample": images.BILINEAR})
        processor.refuse("do_pan_and_scan", "turn it off")
        self.encoder = encoder = Siglip(config, root["vision_tower"], processor)
        self._pool = encoder.side // math.isqrt(source.config(None, {}).size("mm_tokens_per_image", 256))
        self.max_tokens = (encoder.side // self._pool) ** 2
        self.marker = source.tokens.get("boi_token", "<start_of_image>")
        self._end = source.tokens.get("eoi_token", "<end_of_image>")

        projector, given = root["multi_modal_projector"], b.given((encoder.width,))
        normed = b.rms_norm(given, projector["mm_soft_emb_norm"].array() + 1, config.number("layer_norm_eps"))
        weight = Weight.of_floats(np.ascontiguousarray(stored(projector, "mm_input_projection_weight").T))
        self._adapter = stage(b.linear(normed, weight), given, self.max_tokens)
        self.adapters = [self._adapter]
        root.checkpoint.check_all_used()

    def encode(self, data: bytes, run: Run, budget: int | None) -> list[Piece]:
        (grid,) = self.encoder.grids([images.decode(data)], run)
        (rows,) = run(self._adapter, [images.squares(grid, self._pool).mean(axis=1)])
        return [f"\n\n{self.marker}", rows, f"{self._end}\n\n"]


class SmolVlmVision(Tower):
    """Sees an image in tiles, and then as a whole."""

    marker = "<image>"
    _AROUND = "<fake_token_around_image>"
    _MOST_TILES_A_SIDE = 6  # the vocabulary names no others

    def __init__(self, source: Source) -> None:
        root = source.root("vision_model", "connector")
        config = source.config("vision_config", _DEFAULTS | {"num_attention_heads": 16, "patch_size": 32})
        processor = source.processor("image_processor", {"resample": images.LANCZOS})
        self.encoder = encoder = Siglip(config, root["vision_model"], processor)
        self._shuffle = source.config(None, {}).size("scale_factor", 2, limit=encoder.side)
        if processor.get("max_image_size", {}).get("longest_edge", encoder.size) != encoder.size:
            raise processor.invalid("max_image_size", "the encoder's image_size")
        self._longest = int(processor.get("size", {}).get("longest_edge", 4 * encoder.size))
        if not 0 < self._longest <= min(self._MOST_TILES_A_SIDE * encoder.size, _MOST_PIXELS_A_SIDE):
            raise processor.unsupported("size", self._longest)
        self._across = math.ceil(self._longest / encoder.size) if processor.get("do_image_splitting", True) else 1
        self.max_tokens = self.min_tokens * (self._across**2 + (self._across > 1))

        given = b.given((encoder.width * self._shuffle**2,))
        self._adapter = stage(root["connector"]["modality_projection"]["proj"].linear(given), given, self.max_tokens)
        self.adapters = [self._adapter]
        root.checkpoint.check_all_used()

    @property
    def min_tokens(self) -> int:
        return (self.encoder.side // self._shuffle) ** 2

    def encode(self, data: bytes, run: Run, budget: int | None) -> list[Piece]:
        image, size, resized = images.decode(data), self.encoder.size, self.encoder.pixels.resized
        image = resized(image, *_with_longest_side(image.size, self._longest, 2))
        # Fewer tiles along the longer side, until they and the whole fit the budget.
        most = (budget or self.max_tokens) // self.min_tokens - 1
        grids = (_with_longest_side(image.size, count * size, size) for count in range(self._across, 1, -1))
        width, height = next((grid for grid in grids if grid[0] * grid[1] <= most * size**2), (0, 0))
        image = resized(image, width, height) if width else image
        corners = [(x, y) for y in range(0, height, size) for x in range(0, width, size)]
        features = self.encoder.grids([*(image.crop((x, y, x + size, y + size)) for x, y in corners), image], run)
        *tiles, whole = run(self._adapter, [images.patches(grid, self._shuffle) for grid in features])

        pieces: list[Piece] = []
        for (x, y), rows in zip(corners, tiles, strict=True):
            pieces += [f"{self._AROUND}<row_{y // size + 1}_col_{x // size + 1}>", rows, "\n" * (x + size == width)]
        return [*pieces, "\n" * bool(tiles) + f"{self._AROUND}<global-img>", whole, self._AROUND]


def _with_longest_side(size: tuple[int, int], longest: int, multiple: int) -> tuple[int, int]:
    """The other side keeps the aspect, and is rounded up to a multiple."""
    width, height = size
    shorter = max(int(longest / (width / height) if width >= height else longest * (width / height)), 1)
    shorter += -shorter % multiple
    return (longest, shorter) if width >= height else (shorter, longest)
