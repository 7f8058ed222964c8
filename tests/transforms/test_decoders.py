"""The fast ways through PNGs and WebPs give Pillow's pixels, and leave every unusual file to it."""

import io
from random import Random

import numpy as np
import pytest
from PIL import Image

from tests.helpers.jpegs import some_box
from tests.helpers.making import encoded, photo
from tests.helpers.pngs import by_pillow, chunk, some_png, some_webp
from tests.helpers.processes import run
from wdsmodule import Limits, SampleError
from wdsmodule.sample import Box
from wdsmodule.transforms.decode import Picture


def picture(data):
    return Picture(data, Limits(), exif_transpose=True)


@pytest.mark.parametrize("some_file", [some_png, some_webp])
def test_any_part_is_pillows_and_pillow_is_not_asked(some_file, monkeypatch):
    monkeypatch.delattr(Picture, "_open")
    rng = Random(0)
    for _ in range(150):
        expected = by_pillow(data := some_file(rng))
        box = some_box(rng, *expected.shape[:2])

        assert np.array_equal(picture(data).pixels(), expected)
        assert np.array_equal(picture(data).pixels(box), expected[box.rows, box.columns])


def test_a_masks_stored_values_are_pillows():
    rng = Random(1)
    for _ in range(50):
        expected = np.asarray(image := Image.open(io.BytesIO(data := some_png(rng))))

        assert np.array_equal(
            picture(data).stored_values(), expected if expected.ndim == 2 else expected.transpose(2, 0, 1)
        )
        assert picture(data).mode_and_palette() == (image.mode, bytes(image.getpalette() or ()))


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_exif_and_transparency_still_count(format):
    exif, pixels = Image.Exif(), photo(0, 20, 30)
    exif[0x0112] = 6
    clear = np.dstack([pixels, np.zeros((20, 30), np.uint8)])

    assert np.array_equal(picture(encoded(pixels, format, exif=exif, lossless=True)).pixels(), np.rot90(pixels, -1))
    assert (picture(encoded(clear, format, lossless=True)).pixels() == 255).all()


def test_a_transparent_colour_of_a_png_becomes_white():
    assert (picture(encoded(np.full((4, 4), 9, np.uint8), "PNG", transparency=9)).pixels() == 255).all()


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_a_file_that_is_cut_short_is_bad_wherever_the_crop_lies(format):
    data = encoded(photo(0, 90, 90), format)
    with pytest.raises(SampleError):
        picture(data[: len(data) * 3 // 4]).pixels(Box(0, 0, 4, 4))


def test_a_png_that_lacks_rows_is_not_filled_in():
    whole, short = encoded(photo(0, 40, 30)), encoded(photo(0, 20, 30))
    data = short[:8] + chunk(b"IHDR", whole[16:29]) + short[33:]

    assert picture(data)._plain.decode(slice(0, 4), slice(0, 4)) is None


@pytest.mark.slow
def test_damaged_files_and_odd_settings_stay_in_bounds(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")

    assert int(run("-m", "tests.helpers.pngs", 1000).split()[-6]) > 100
