"""Images decode to what a viewer shows, and damaged ones to an error."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from tests.helpers.making import encoded, flat, photo, write_files
from tests.helpers.reading import read
from wdsmodule import ImageNetDataModule, Limits, SampleError
from wdsmodule.sample import Box
from wdsmodule.transforms.decode import Picture


def decoded(data, box=None, limits=None):
    return Picture(data, limits or Limits(), exif_transpose=True).pixels(box)


def new(mode, colour):
    return Image.new(mode, (16, 16), colour)


ORANGE, WHITE = (255, 128, 0), (255, 255, 255)
KINDS = {
    **{name: (flat(ORANGE, name), ORANGE) for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")},
    "progressive": (encoded(new("RGB", ORANGE), "JPEG", progressive=True), ORANGE),
    "CMYK": (encoded(new("CMYK", (0, 127, 255, 0)), "JPEG"), ORANGE),
    "grey JPEG": (encoded(new("L", 90), "JPEG"), (90, 90, 90)),
    "bilevel": (encoded(new("1", 1)), WHITE),
    "palette": (encoded(new("RGB", ORANGE).quantize()), ORANGE),
    "clear palette": (encoded(new("RGB", ORANGE).quantize(), transparency=0), WHITE),
    "clear colour": (encoded(new("RGB", ORANGE), transparency=ORANGE), WHITE),
    "half clear": (encoded(new("RGBA", (0, 0, 255, 128))), (127, 127, 255)),
    "grey and alpha": (encoded(new("LA", (0, 0))), WHITE),
    "16-bit PNG": (encoded(new("I;16", 32896)), (128, 128, 128)),
    "16-bit TIFF": (encoded(new("I;16", 32896), "TIFF"), (128, 128, 128)),
    "float TIFF": (encoded(new("F", 0.5), "TIFF"), (128, 128, 128)),
    **{
        f"animated {name}": (encoded(new("RGB", ORANGE), name, save_all=True, append_images=[new("RGB", 0)]), ORANGE)
        for name in ("GIF", "PNG", "WEBP")
    },
    "unreadable EXIF": (encoded(new("RGB", ORANGE), "JPEG", exif=b"Exif\0\0MM\x01\x12\x00junk"), ORANGE),
    "bytes after the end": (flat(ORANGE, "JPEG") + b"trailer", ORANGE),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_whatever_its_name(tmp_path, kind):
    data, expected = KINDS[kind]
    ((_, colour),) = read(write_files(tmp_path, {"a.JPEG": data}), "none")[0]

    assert colour == pytest.approx(expected, abs=3)


def turned(orientation, format):
    (exif := Image.Exif())[274] = orientation
    return encoded(photo(0), format, exif=exif)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_as_pillow_applies_it(tmp_path, orientation, format):
    write_files(tmp_path, {"a": (data := turned(orientation, format))})
    with Image.open(tmp_path / "a") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))

    assert np.array_equal(decoded(data), expected)
    assert np.array_equal(decoded(data, Box(3, 5, 20, 30)), expected[3:23, 5:35])


def test_imagenet_ignores_exif(tmp_path):
    write_files(tmp_path, {"val/a/plain.jpg": turned(1, "JPEG"), "val/a/turned.jpg": turned(6, "JPEG")})
    ((images, _),) = ImageNetDataModule(tmp_path, num_workers=0, classes=["a"]).val_dataloader()

    assert images[0].equal(images[1])


@given(
    st.integers(0, 94),
    st.integers(1, 96),
    st.sampled_from([{"subsampling": 0}, {"subsampling": 1}, {}, {"progressive": True}, {"restart_marker_rows": 1}]),
)
def test_decoding_only_down_to_a_crop_gives_the_same_pixels_in_silence(capfd, top, height, options):
    data = encoded(photo(1), "JPEG", **options)
    box = Box(top, 7, min(height, 96 - top), 50)

    assert np.array_equal(decoded(data, box), decoded(data)[top : top + height, 7:57])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
@pytest.mark.parametrize("tolerant", [False, True])
def test_a_truncated_image_is_never_padded_with_grey(format, tolerant, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", tolerant)
    data = encoded(photo(0), format)
    for length in (0, 3, 30, len(data) // 2, len(data) - 40):
        with pytest.raises(SampleError, match=r"truncated|cannot be decoded|not an image|empty file"):
            decoded(data[:length], Box(0, 0, 4, 4))
    assert tolerant == ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.slow
@settings(max_examples=600)
@given(st.lists(st.tuples(st.integers(0, 630), st.integers(0, 255)), min_size=1, max_size=3), st.booleans())
def test_a_mutated_jpeg_header_gives_an_error_or_what_the_whole_decode_gives(changes, cropped):
    data = bytearray(encoded(photo(2), "JPEG"))
    for place, value in changes:
        data[place] = value
    limits = Limits(max_pixels=1 << 20)
    try:
        picture = Picture(bytes(data), limits, exif_transpose=True)
        box = Box(0, 0, max(1, picture.height // 3), picture.width) if cropped else None
        pixels, whole = picture.pixels(box), decoded(bytes(data), limits=limits)
    except SampleError:
        return
    assert whole.shape == (picture.height, picture.width, 3)
    assert np.array_equal(pixels, whole[: len(pixels)])


def stating(format, width, height):
    """A tiny file whose header claims this size."""
    data = bytearray(flat(ORANGE, format))
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    else:
        struct.pack_into(">II", data, 16, width, height)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_too_many_pixels_are_refused_from_the_header(format):
    with pytest.raises(SampleError, match=r"60,000 x 60,000 pixels.*limits.max_pixels"):
        Picture(stating(format, 60_000, 60_000), Limits(), exif_transpose=True)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "GIF"])
def test_our_pixel_limit_holds_and_pillows_is_left_alone(format, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)

    assert decoded(flat(ORANGE, format), limits=Limits(max_pixels=256)).shape == (16, 16, 3)
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize("size", [(1, 1), (1, 30_000), (30_000, 2)])
@pytest.mark.parametrize("recipe", ["torchvision_v1", "adm", "aspect_buckets"])
def test_slivers_are_images_too(tmp_path, size, recipe):
    write_files(tmp_path, {"a.png": flat(ORANGE, size=size)})
    _, dm = read(tmp_path, "none", train=tmp_path, recipe=recipe, image_size=128, batch_size=1, allow="overlap")
    ((train, _),), ((val, _),) = dm.train_dataloader(), dm.val_dataloader()

    assert train.mean(dim=(2, 3)).allclose(val.mean(dim=(2, 3)), atol=0.02)
    assert dm.bad_samples == []
