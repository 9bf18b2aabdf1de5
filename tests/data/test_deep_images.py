"""Images of more than 8 bits, and the rarer formats."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from calibrant import CalibrantWarning
from tests.data.reading import floats, values

RAMP = np.linspace(0, 1, 3 * 16 * 16).reshape(16, 16, 3)


def pixels(folder="scans"):
    return np.concatenate(values(folder, [floats("x", "N", 16, 16, 3)], mean=[0], std=[1]))


def save_png_in_colour(path, array):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in array))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def save_tiff_in_colour(path, array):
    content = array.astype("<u2").tobytes()
    tags = {256: 16, 257: 16, 258: 16, 259: 1, 262: 2, 273: 8, 277: 3, 278: 16, 279: len(content)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(content)) + content + directory)


def save_in_grey(path, array):
    Image.fromarray(array[..., 0]).save(path)


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize(
    ("save", "suffix"),
    [(save_in_grey, "png"), (save_in_grey, "tif"), (save_png_in_colour, "png"), (save_tiff_in_colour, "tif")],
)
def test_the_depth_is_that_of_the_whole_set_so_a_dark_frame_stays_dark(write, save, suffix, bits):
    frames = np.array([RAMP / 50, RAMP])
    Path("scans").mkdir()
    for index, frame in enumerate(frames):
        save(Path(f"scans/{index}.{suffix}"), np.rint(frame * (2**bits - 1)).astype(np.uint16))
    expected = frames[..., [0, 0, 0]] if save is save_in_grey else frames
    np.testing.assert_allclose(pixels(), expected, atol=1.5 / 255)


@pytest.mark.parametrize("name", ["a.avif", "a.jfif", "a.jp2", "a.ppm"])
def test_what_pillow_reads_is_read(write, name):
    write(f"scans/{name}", np.rint(255 * RAMP).astype(np.uint8))
    np.testing.assert_allclose(pixels()[0], RAMP, atol=0.05)


def test_further_pages_are_not_passed_over_in_silence(write):
    Path("scans").mkdir()
    page = Image.new("RGB", (16, 16))
    page.save("scans/a.tiff", save_all=True, append_images=[page])
    with pytest.warns(CalibrantWarning, match="first page"):
        assert len(pixels()) == 1
