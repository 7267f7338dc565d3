"""From an image file to patches."""

import contextlib
import io
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from litert_lm.errors import InvalidArgumentError
from litert_lm.media.libraries import library

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which checkpoints store
# Some of Pillow's other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# For each of EXIF's orientations, what undoes it.
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE",
    8: "ROTATE_90",
}  # fmt: skip
_ORIENTATION_TAG = 0x0112


def decode(data: bytes) -> "Image":
    """The picture in RGB as a viewer shows it: upright, and on white where it is transparent."""
    pillow = library("PIL.Image")
    too_large = InvalidArgumentError(f"The image has more than {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        image = pillow.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        if image.mode in ("I", "F"):
            raise InvalidArgumentError(
                "The image holds raw numbers, with no set black or white. Save it in 8 or 16 bits."
            )
        image.load()
        # Like a viewer, go on without metadata that cannot be read. `exif_transpose` fails on any odd tag.
        turn = None
        with contextlib.suppress(Exception):
            turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION_TAG))
        if turn:
            image = image.transpose(pillow.Transpose[turn])
        if image.mode.startswith("I;16"):  # `convert` would clip these to 255
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except InvalidArgumentError:
        raise
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise too_large from None
    except pillow.UnidentifiedImageError:
        raise InvalidArgumentError(f"The file is not an image in one of {', '.join(_FORMATS)}. Convert it.") from None
    except Exception as error:  # each reader fails in its own way
        raise InvalidArgumentError(f"The image is damaged ({error}). Save or download it again.") from None


@dataclass(frozen=True)
class Pixels:
    """How a model wants its pixels: resized with this filter, then `(value * scale - mean) / deviation`."""

    resample: int = BICUBIC
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)

    def resized(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), self.resample)

    def array(self, image: "Image") -> np.ndarray:
        """[height, width, 3]."""
        mean, deviation = np.array(self.mean, np.float32), np.array(self.deviation, np.float32)
        return (np.asarray(image) * np.float32(self.scale) - mean) / deviation


def squares(grid: np.ndarray, side: int) -> np.ndarray:
    """[height, width, channels] -> [squares in reading order, side * side, channels]."""
    height, width, channels = grid.shape
    grid = grid[: height - height % side, : width - width % side]
    blocks = grid.reshape(height // side, side, width // side, side, channels).swapaxes(1, 2)
    return blocks.reshape(-1, side * side, channels)


def patches(grid: np.ndarray, side: int) -> np.ndarray:
    """The same, with each square as one row."""
    return squares(grid, side).reshape(-1, side * side * grid.shape[2])


def patches_in_budget(image: "Image", pixels: Pixels, patch: int, pool: int, budget: int) -> tuple[np.ndarray, ...]:
    """Gemma 4's way: the aspect is kept, in whole tokens of `pool` by `pool` patches. Gives (patches, their x, y)."""
    unit = patch * pool
    factor = math.sqrt(budget * unit**2 / (image.width * image.height))
    across, down = (min(max(math.floor(factor * side / unit), 1), budget) for side in image.size)
    grid = pixels.array(pixels.resized(image, across * unit, down * unit))
    return patches(grid, patch), np.indices((down * pool, across * pool))[::-1].reshape(2, -1).T
