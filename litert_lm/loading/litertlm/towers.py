"""The vision and audio sections of a Gemma file, fed as Google's runtime feeds them."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from litert_lm.errors import InvalidArgumentError, UnsupportedModelError
from litert_lm.loading.litertlm import metadata
from litert_lm.loading.litertlm.container import Container, Kind, blaming
from litert_lm.loading.litertlm.signatures import Function, functions
from litert_lm.loading.tflite.flatbuffer import require
from litert_lm.media import audio, images
from litert_lm.media.stage import Run
from litert_lm.media.tower import Piece, Tower

_ENCODERS = {"image": "tf_lite_vision_encoder", "audio": "tf_lite_audio_encoder_hw"}
_PIXELS = images.Pixels(images.BICUBIC)


class _Sections(Tower):
    """An encoder, an adapter and perhaps a closing embedding. The first two may come in several sizes."""

    def __init__(self, container: Container, path: Path, kind: str, inputs: tuple[str, ...]) -> None:
        name, section = "vision" if kind == "image" else kind, container.find(Kind.GRAPH, _ENCODERS[kind])
        assert section
        self.backends = section.runnable_backends
        self._encoders = sorted(functions(container, _ENCODERS[kind], path), key=_rows)
        self._adapters = sorted(functions(container, f"tf_lite_{name}_adapter", path), key=_rows)
        has_end = container.find(Kind.GRAPH, f"tf_lite_end_of_{name}")
        self._ends = functions(container, f"tf_lite_end_of_{name}", path)[:1] if has_end else []
        for encoder in self._encoders:
            encoder.expect(*inputs)
            require(inputs[0] in encoder.inputs, "an encoder lacks its input")
        for function in self._adapters + self._ends:
            function.expect(*(("soft_tokens", "features", "mask") if function in self._adapters else ()))

    @property
    def adapters(self) -> list[Any]:  # type: ignore[override]
        return [vars(adapter).get("stage") for adapter in self._adapters]  # those that have been imported

    def _embed(self, run: Run, encoder: Function, arrays: dict[str, Any]) -> np.ndarray:
        outputs = encoder(run, arrays)
        features = outputs[encoder.main_output].reshape(_rows(encoder), -1)
        features = features[outputs["mask"].ravel()[: len(features)] != 0] if "mask" in outputs else features
        adapter = next((each for each in self._adapters if _rows(each) >= len(features)), self._adapters[-1])
        given = max(adapter.inputs.values(), key=math.prod, default=())
        padded = _padded(features, max(math.prod(given) // features.shape[1], len(features)), 0)
        arrays = {"soft_tokens": padded, "features": padded, "mask": np.arange(len(padded)) < len(features)}
        rows = adapter(run, arrays)[adapter.main_output].reshape(_rows(adapter), -1)
        return rows[: len(features)] if "mask" in outputs else rows

    def _closing(self, run: Run) -> list[Piece]:
        return [end(run, {})[end.main_output].reshape(_rows(end), -1) for end in self._ends]


class Gemma3Vision(_Sections):
    def __init__(self, container: Container, path: Path, settings: Any) -> None:
        super().__init__(container, path, "image", ("images",))
        self.marker = settings.start_of_image_token.token_str or "<start_of_image>"
        self.max_tokens = _rows(self._adapters[-1])
        shape = self._encoders[-1].inputs["images"]
        require(len(shape) == 4 and shape[::3] == (1, 3), "its vision encoder does not take one image in colour")

    def encode(self, data: bytes, run: Run, budget: int | None) -> list[Piece]:
        _, height, width, _ = self._encoders[-1].inputs["images"]
        pixels = _PIXELS.array(_PIXELS.resized(images.decode(data), width, height))
        return [
            f"\n\n{self.marker}",
            self._embed(run, self._encoders[-1], {"images": pixels}),
            *self._closing(run),
            "\n\n",
        ]


class Gemma4Vision(_Sections):
    min_tokens = 1

    def __init__(self, container: Container, path: Path, settings: Any) -> None:
        super().__init__(container, path, "image", ("images", "positions_xy"))
        self.marker, self._start = "<|image|>", settings.start_of_image_token.token_str or "<|image>"
        self._patch, self._pool = settings.patch_width or 16, settings.pooling_kernel_size or 3
        if settings.merge_patches or settings.patch_height not in (0, self._patch):
            raise UnsupportedModelError("its vision encoder takes merged patches, or ones that are not square")
        for encoder in self._encoders:
            wanted = (1, _rows(encoder) * self._pool**2, 3 * self._patch**2)
            require(encoder.inputs["images"] == wanted and min(self._patch, self._pool) > 0, "its patches do not fit")
        self._most = _rows(self._encoders[-1])
        self.max_tokens = min(max(settings.max_num_patches, 0) // self._pool**2 or self._most, self._most)

    def tokens_within(self, budget: int | None) -> int:
        return budget or self.max_tokens

    def check_budget(self, budget: int) -> None:
        if budget > self._most:
            raise InvalidArgumentError(f"This model takes at most {self._most} tokens for an image, not {budget}.")

    def encode(self, data: bytes, run: Run, budget: int | None) -> list[Piece]:
        image = images.decode(data)
        patches, places = images.patches_in_budget(image, _PIXELS, self._patch, self._pool, self.tokens_within(budget))
        encoder = next(each for each in self._encoders if each.inputs["images"][1] >= len(patches))
        count = encoder.inputs["images"][1]
        rows = self._embed(
            run, encoder, {"images": _padded(patches, count, 0), "positions_xy": _padded(places, count, -1)}
        )
        return [self._start, rows, *self._closing(run)]


class Gemma4Audio(_Sections):
    """The encoder hears a few seconds at a time, each stretch without the one before."""

    _MEL = audio.Mel(frame=320, fft=512, low=0, high=8000, floor=1e-3, centred=True)

    def __init__(self, container: Container, path: Path, settings: Any) -> None:
        super().__init__(container, path, "audio", ("src_inputs", "mask"))
        self.marker, self._start = "<|audio|>", settings.start_of_audio_token.token_str or "<|audio>"
        shape = self._encoders[-1].inputs["src_inputs"]
        if settings.skip_mel_spectrogram_extraction or shape[-1:] != (self._MEL.bins,):
            raise UnsupportedModelError("its audio encoder does not take a mel spectrogram")
        self._frames = math.prod(shape) // self._MEL.bins
        frames = audio.MAX_SECONDS * audio.SAMPLE_RATE // self._MEL.hop
        self.max_tokens = math.ceil(frames * _rows(self._encoders[-1]) / self._frames)

    def encode(self, data: bytes, run: Run, budget: int | None) -> list[Piece]:
        mels, rows = self._MEL(audio.decode(data)), []
        for stretch in np.split(mels, range(self._frames, len(mels), self._frames)):
            arrays = {"src_inputs": _padded(stretch, self._frames, 0), "mask": np.arange(self._frames) < len(stretch)}
            rows.append(self._embed(run, self._encoders[-1], arrays))
        return [self._start, np.concatenate(rows), *self._closing(run)]


_TOWERS: dict[str, dict[str, Callable[[Container, Path, Any], Tower]]] = {
    "gemma3": {"image": Gemma3Vision},
    "gemma3n": {"image": Gemma3Vision},  # the converter gives Gemma 3 this type too
    "gemma4": {"image": Gemma4Vision, "audio": Gemma4Audio},
}


def towers(container: Container, path: Path) -> dict[str, Callable[[], Tower]]:
    def load(kind: str) -> Tower:
        with blaming(path):
            for field, settings in metadata.llm_metadata(container).llm_model_type.ListFields():
                if kind in _TOWERS.get(field.name, {}):
                    return _TOWERS[field.name][kind](container, path, settings)
            raise UnsupportedModelError(f"its {kind} encoder is of a kind that this library lacks")

    return {kind: functools.partial(load, kind) for kind, role in _ENCODERS.items() if container.find(Kind.GRAPH, role)}


def _rows(function: Function) -> int:
    return math.prod(function.outputs[function.main_output][:-1])


def _padded(rows: np.ndarray, count: int, value: int) -> np.ndarray:
    return np.pad(rows, ((0, count - len(rows)), (0, 0)), constant_values=value)
