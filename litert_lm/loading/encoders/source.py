"""What a multimodal checkpoint holds for its towers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from litert_lm.loading import files
from litert_lm.loading.families.checkpoint import Checkpoint, Module
from litert_lm.loading.families.config import Config
from litert_lm.media.images import Pixels


class Source:
    def __init__(
        self, folder: Path, fields: Mapping[str, Any], tensors: Mapping[str, np.ndarray], tokens: Mapping[str, str]
    ) -> None:
        self.fields = fields
        self.tokens = tokens  # by name, such as boi_token
        self._folder = folder
        # Releases of transformers nest the towers in different ways.
        self._tensors = {
            re.sub(r"^model\.|(?<=vision_tower\.)vision_model\.", "", name): tensor for name, tensor in tensors.items()
        }

    def config(self, section: str | None, defaults: Mapping[str, Any]) -> Config:
        return Config({**defaults, **(self.fields[section] if section else self.fields)}, self._folder / "config.json")

    def root(self, *modules: str) -> Module:
        """These top-level modules alone, so that their unused tensors can be told."""
        tensors = {name: tensor for name, tensor in self._tensors.items() if name.partition(".")[0] in modules}
        return Module(Checkpoint(tensors, self._folder / "config.json"), adaptable=False)

    def processor(self, section: str, defaults: Mapping[str, Any]) -> Config:
        """The settings of the image_processor or the feature_extractor, from either file that may have them."""
        path = self._folder / "processor_config.json"
        if not (fields := files.read_optional_json(path).get(section)):
            fields = files.read_optional_json(path := self._folder / "preprocessor_config.json")
        return Config({**defaults, **{name: value for name, value in fields.items() if value is not None}}, path)


def pixels(processor: Config) -> Pixels:
    if processor.get("do_resize") is False:
        raise processor.unsupported("do_resize", False)
    if (resample := processor.get("resample")) not in range(6):
        raise processor.invalid("resample", "one of Pillow's filters")
    scale = processor.number("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0
    if not processor.get("do_normalize", True):
        return Pixels(resample, scale)
    return Pixels(resample, scale, *(each_of(3, processor.get(name, 0.5)) for name in ("image_mean", "image_std")))


def each_of(count: int, values: Any) -> tuple[float, ...]:
    return tuple(np.broadcast_to(np.array(values, float).ravel(), count).tolist())
