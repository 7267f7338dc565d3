"""Turns images and sounds into positions of the decoder's prompt."""

import functools
import hashlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from litert_lm.backends.executor import Executor
from litert_lm.errors import InvalidArgumentError, ModelFormatError, UnsupportedError
from litert_lm.loading.model import Model
from litert_lm.media.audio import MAX_SECONDS, SAMPLE_RATE
from litert_lm.media.stage import Input, Stage
from litert_lm.media.tower import Piece, Tower
from litert_lm.messages import Media, MediaFile
from litert_lm.runtime import startup
from litert_lm.runtime.closing import UntilClosed, release
from litert_lm.runtime.encoders import Encoders, check_finite
from litert_lm.runtime.request import Embedded
from litert_lm.settings import AudioExecutorSettings, EngineSettings, VisionExecutorSettings
from litert_lm.settings.checks import check_integer
from litert_lm.text.attachment import Attachment, tag_of

MAX_FILE_BYTES = 2**28
_KEPT = 8  # of the latest attachments, beside those that conversations hold


@dataclass(frozen=True)
class VisionExecutorProperties:
    num_tokens_per_image: int  # at most, without the model's markup around them
    min_tokens_per_image: int  # the least budget


@dataclass(frozen=True)
class AudioExecutorProperties:
    num_tokens_per_clip: int  # at most
    sample_rate: int = SAMPLE_RATE  # what every clip is resampled to
    max_seconds: float = MAX_SECONDS


class Attachments:
    """Equal bytes give the same attachment, so they are encoded once and prompts that share them share a prefix."""

    _model = UntilClosed[Model]()
    _decoder = UntilClosed[Executor]()
    _towers = UntilClosed[dict[str, Tower]]()

    def __init__(self, model: Model, settings: EngineSettings, decoder: Executor) -> None:
        self._model, self._decoder = model, decoder
        self._vision = settings.vision_executor_settings or VisionExecutorSettings()
        self._audio = settings.audio_executor_settings or AudioExecutorSettings()
        self._max_images = settings.main_executor_settings.max_num_images
        self._towers = {}
        self._encoders: dict[tuple[str, bool], Encoders] = {}
        self._known: weakref.WeakValueDictionary[tuple[object, ...], Attachment] = weakref.WeakValueDictionary()
        self._latest: deque[Attachment] = deque(maxlen=_KEPT)
        self._lock = threading.RLock()
        self._closed = False
        # Settings that cannot be honoured fail now. The weights still wait for the first use.
        if self._vision != VisionExecutorSettings():
            self._require("image", "vision_backend and max_vision_tokens_per_image")
            self._encoders_for("image")
            self._encoders_for("image", adapter=bool(self._vision.adapter_backend))
            self.check_budget(self._vision.max_tokens_per_image)
        if self._audio != AudioExecutorSettings():
            self._require("audio", "audio_backend")
            self._encoders_for("audio")

    def _require(self, kind: str, unset: str = "") -> None:
        if kind not in self._model.towers:
            cure = f"leave {unset} unset" if unset else "send it text only, or use another model"
            raise UnsupportedError(f"{self._model.path} has no {kind} encoder that this library runs; {cure}.")

    def tower(self, kind: str) -> Tower:
        self._require(kind)
        if kind not in self._towers:
            self._towers.setdefault(kind, self._model.towers[kind]())
        return self._towers[kind]

    def vision_properties(self) -> VisionExecutorProperties | None:
        if "image" not in self._model.towers:
            return None
        tower = self.tower("image")
        return VisionExecutorProperties(tower.tokens_within(self._vision.max_tokens_per_image), tower.min_tokens)

    def audio_properties(self) -> AudioExecutorProperties | None:
        return AudioExecutorProperties(self.tower("audio").max_tokens) if "audio" in self._model.towers else None

    def check_budget(self, budget: int | None) -> None:
        check_integer("visual_token_budget", budget, 1)
        if budget is not None:
            self._require("image", "visual_token_budget")
            self.tower("image").check_budget(budget)
            if budget > (most := self._vision.max_tokens_per_image or budget):
                raise InvalidArgumentError(f"visual_token_budget is {budget}, above the engine's limit of {most}.")

    def check_image_count(self, count: int) -> None:
        if self._max_images is not None and count > self._max_images:
            raise InvalidArgumentError(f"That makes {count} images, but max_num_images is {self._max_images}.")

    def attach_all(self, parts: Sequence[Media], earlier_images: int, budget: int | None) -> list[Attachment]:
        self.check_image_count(earlier_images + sum(part.kind == "image" for part in parts))
        return [self.attach(part, budget) for part in parts]

    def attach(self, part: Media, budget: int | None = None) -> Attachment:
        tower, data = self.tower(part.kind), _bytes(part)
        budget = (budget or self._vision.max_tokens_per_image) if part.kind == "image" else None
        key = part.kind, budget, hashlib.sha256(data).digest()
        with self._lock:
            if (attachment := self._known.get(key)) is None:
                try:
                    pieces = tower.encode(data, functools.partial(self._run, part.kind), budget)
                except InvalidArgumentError as error:
                    if isinstance(part, MediaFile):
                        raise InvalidArgumentError(f"{part.absolute_path}: {error}") from None
                    raise
                attachment = self._known[key] = self._attachment(part.kind, tower, pieces)
                self._latest.append(attachment)
            return attachment

    def close(self) -> None:
        self._closed = True
        self._latest.clear()
        for encoders in list(self._encoders.values()):
            encoders.close()
        release(self)

    def _run(self, kind: str, stage: Stage, inputs: Iterable[Input]) -> Iterator[np.ndarray]:
        is_apart = kind == "image" and self._vision.adapter_backend and stage in self.tower(kind).adapters
        encoders = self._encoders_for(kind, adapter=bool(is_apart))
        if self._closed:
            encoders.close()
        return encoders.run(stage, inputs)

    def _encoders_for(self, kind: str, *, adapter: bool = False) -> Encoders:
        """By default on the decoder's back end, if the file allows."""
        if (kind, adapter) not in self._encoders:
            vision = self._vision.adapter_backend if adapter else self._vision.encoder_backend
            backend = vision if kind == "image" else self._audio.backend
            allowed = () if adapter else self.tower(kind).backends
            name, options = self._decoder.device_info.backend, self._decoder.options
            if backend or (allowed and name not in allowed):
                name = startup.encoder_backend(backend, allowed, options.adapter_name)
            threads = getattr(backend, "thread_count", None) or options.threads
            self._encoders[kind, adapter] = Encoders(name, replace(options, threads=threads))
        return self._encoders[kind, adapter]

    def _attachment(self, kind: str, tower: Tower, pieces: list[Piece]) -> Attachment:
        text = ""
        tagged: dict[str, Sequence[int]] = {}
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
                continue
            self._check_rows(piece, tower.mutual)
            rows = [Embedded.of(row, len(piece) - 1 - at if tower.mutual else 0) for at, row in enumerate(piece)]
            rows[0].opens_image = kind == "image" and not tagged
            tagged[tag := tag_of(rows[0])] = rows
            text += tag
        return Attachment(kind, tower.marker, text, tagged)

    def _check_rows(self, rows: np.ndarray, mutual: bool) -> None:
        check_finite(rows)
        given, most = self._decoder.graph.embeddings, self._decoder.max_rows
        if given is None or not len(rows) or rows.shape[1] != given.size:
            raise ModelFormatError(f"The encoder of {self._model.path} does not fit its decoder; download it again.")
        if mutual and len(rows) > most:
            raise InvalidArgumentError(
                f"This model's {len(rows)} tokens for an image must be prefilled at once, and the most is {most}. "
                f"Set AdvancedSettings.prefill_batch_sizes to include {len(rows)}."
            )


def _bytes(part: Media) -> bytes:
    too_large = InvalidArgumentError(f"The {part.kind} has more than {MAX_FILE_BYTES:,} bytes. Make it smaller.")
    if not isinstance(part, MediaFile):
        if not isinstance(part.bytes, bytes | bytearray | memoryview):
            raise InvalidArgumentError(f"{type(part).__name__} takes a file's bytes, not {part.bytes!r:.80}.")
        if len(part.bytes) > MAX_FILE_BYTES:
            raise too_large
        return part.bytes
    try:
        path = Path(os.path.expanduser(part.absolute_path))
        if not path.is_file():  # reading a pipe or a device might never end
            raise FileNotFoundError("it is not a file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise too_large
        return path.read_bytes()
    except (OSError, TypeError) as error:
        raise InvalidArgumentError(f"The {part.kind} {part.absolute_path!r:.300} cannot be read: {error}.") from None
