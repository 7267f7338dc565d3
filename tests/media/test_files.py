"""Files as people have them."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageOps

import litert_lm as lm
from litert_lm.media import audio, images
from tests.support.media import picture, saved, tones, wav

PICTURE = picture()
GREY = PICTURE.convert("L")


def from_a_phone(format):
    """Stored on its side, with a tag that says so."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(PICTURE.rotate(90, expand=True), format, exif=exif, quality=100, subsampling=0, lossless=True)


@pytest.mark.parametrize(
    ("data", "expected", "error"),
    [
        (from_a_phone("JPEG"), PICTURE, 1),
        (from_a_phone("WEBP"), PICTURE, 0),
        (saved(PICTURE.convert("RGBA")), PICTURE, 0),
        (saved(PICTURE.quantize(8)), PICTURE, 0),
        (saved(PICTURE.quantize(8), "GIF"), PICTURE, 0),
        (saved(PICTURE.convert("CMYK"), "JPEG", quality=100), PICTURE, 1),
        (saved(PICTURE, "BMP"), PICTURE, 0),
        (saved(GREY), GREY, 0),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY, 0),
    ],
    ids=["exif jpeg", "exif webp", "rgba", "palette", "gif", "cmyk", "bmp", "grey", "16-bit grey"],
)
def test_images_decode_as_they_look(data, expected, error):
    difference = np.asarray(images.decode(data), int) - np.asarray(expected.convert("RGB"))
    assert np.abs(difference).mean() <= error


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(PICTURE, exif=exif))))
    assert np.array_equal(images.decode(saved(PICTURE, format, exif=exif)), expected)


def test_odd_metadata_does_not_spoil_a_picture():
    orientation, unit_as_text = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHI4s", 0x0128, 2, 2, b"2")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + unit_as_text + bytes(4)
    assert np.array_equal(images.decode(saved(PICTURE.rotate(90, expand=True), exif=exif)), PICTURE)
    assert np.array_equal(images.decode(saved(PICTURE, exif=b"Exif\0\0nonsense")), PICTURE)


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})])
def test_what_is_transparent_is_white(mode, options):
    assert np.all(np.asarray(images.decode(saved(Image.new(mode, (3, 2)), **options))) == 255)


def png_claiming(side):
    data = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (saved(GREY.convert("F"), "TIFF"), "raw numbers"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (saved(PICTURE)[:200], "damaged"),
        (saved(PICTURE, "JPEG")[:900], "damaged"),
        *((png_claiming(side), "80,000,000 pixels") for side in (9000, 12_000, 100_000)),
    ],
    ids=range(8),
)
def test_bad_images_are_refused(data, cause):
    with pytest.raises(lm.InvalidArgumentError, match=cause):
        images.decode(data)


def sound(samples, rate, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("rate", "format", "subtype", "error"),
    [
        (16_000, "WAV", "FLOAT", 1e-7),
        (44_100, "WAV", "PCM_24", 1e-4),
        (22_050, "FLAC", None, 1e-4),
        (96_000, "FLAC", None, 1e-4),
        (48_000, "MP3", None, 0.01),
        (48_000, "OGG", None, 0.01),
    ],
)
def test_stereo_at_any_rate_gives_the_same_samples(rate, format, subtype, error):
    samples, expected = tones(0.5, rate), tones(0.5)
    decoded = audio.decode(sound(np.stack([1.5 * samples, 0.5 * samples], axis=1), rate, format, subtype))
    assert decoded.shape == expected.shape
    assert np.abs(decoded - expected)[200:-200].mean() <= error


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "damaged"),
        (saved(PICTURE), "damaged"),
        (sound(tones(), 16_000, "FLAC")[:3000], "damaged"),
        (wav(np.zeros(30_001), 1000), "longer than 30 seconds"),
        (wav(np.zeros(20), 1), "samples a second"),
        (sound(np.full(900, np.nan), 16_000, "WAV", "FLOAT"), "not finite"),
    ],
    ids=range(6),
)
def test_bad_audio_is_refused(data, cause):
    with pytest.raises(lm.InvalidArgumentError, match=cause):
        audio.decode(data)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(lm.UnsupportedError, match="`media` extra"):
        audio.decode(wav(tones()))
