"""From a sound file to a log-mel spectrogram."""

import io
from dataclasses import dataclass

import numpy as np

from litert_lm.errors import InvalidArgumentError
from litert_lm.media.libraries import library

SAMPLE_RATE = 16_000
MAX_SECONDS = 30  # the longest clips that Gemma's encoders were trained on
_RATES = range(1000, 768_001)


def decode(data: bytes, max_seconds: float = MAX_SECONDS) -> np.ndarray:
    """Mono samples at `SAMPLE_RATE`."""
    soundfile, soxr = library("soundfile"), library("soxr")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if (rate := file.samplerate) not in _RATES:
                raise InvalidArgumentError(f"The audio has {rate} samples a second. Resample it to {SAMPLE_RATE}.")
            most = int(max_seconds * rate)
            channels = file.read(most + 1, "float32", always_2d=True)  # a header's length may be wrong or missing
    except soundfile.LibsndfileError as error:
        raise InvalidArgumentError(
            f"The audio is damaged, or is not WAV, FLAC, MP3 or Ogg ({error.error_string.rstrip('.')}). Convert it."
        ) from None
    if len(channels) > most:
        raise InvalidArgumentError(f"The audio is longer than {max_seconds:g} seconds. Send it in shorter parts.")
    if not np.isfinite(channels).all():
        raise InvalidArgumentError("The audio has samples that are not finite. Save it again.")
    samples = channels.mean(axis=1)
    return samples if rate == SAMPLE_RATE else soxr.resample(samples, rate, SAMPLE_RATE)


@dataclass(frozen=True)
class Mel:
    """Gemma's front end. Lengths are in samples."""

    frame: int
    fft: int
    low: float
    high: float
    floor: float
    centred: bool  # Gemma 4: the first frame is centred on the first sample, and the floor is added
    hop: int = 160
    bins: int = 128
    gain: float = 1.0
    emphasis: float = 0.0
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """[frames, bins]."""
        samples = np.pad(samples * np.float32(self.gain), (self.frame // 2 if self.centred else 0, 0))
        if len(samples) <= self.frame:
            raise InvalidArgumentError("The audio is empty, or too short to hear. Send a longer clip.")
        frames = np.lib.stride_tricks.sliding_window_view(samples[:-1], self.frame)[:: self.hop]
        frames = frames - self.emphasis * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
        window = np.hanning(self.frame + 1)[:-1]
        energies = np.abs(np.fft.rfft(frames * window, self.fft)) @ self._filters()
        logs = np.log(energies + self.floor if self.centred else np.maximum(energies, self.floor))
        return ((logs - self.mean) / self.deviation).astype(np.float32)

    def _filters(self) -> np.ndarray:
        """[frequencies, bins]: triangles whose corners are evenly spaced in mels."""
        corners = 700 * np.expm1(np.linspace(np.log1p(self.low / 700), np.log1p(self.high / 700), self.bins + 2))
        hertz = np.fft.rfftfreq(self.fft, 1 / SAMPLE_RATE)
        return np.stack([np.interp(hertz, corners[at : at + 3], [0, 1, 0]) for at in range(self.bins)], axis=1)


def strided_convolution(x: np.ndarray, kernel: np.ndarray, before: int) -> np.ndarray:
    """[time, frequency, in] with an [out, in, 3, 3] kernel and a stride of 2. `before` is the padding in time."""
    padded = np.pad(x, ((before, 2 - before), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(0, 1))[::2, ::2]
    return np.tensordot(windows, kernel.astype(np.float32), axes=([2, 3, 4], [1, 2, 3]))
