"""No value of a deep image is narrowed unasked, neither in loading nor in packing."""

import io

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.helpers.making import encoded, flat, write_files, write_tar
from tests.helpers.reading import generic, only_batch, read, samples
from wdsmodule import ConfigError, pack

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")


def values(channels, bits=16, side=64):
    return np.random.default_rng(channels).integers(0, 2**bits, (side, side, channels), np.uint16)


def by_opencv(array, suffix, *options):
    return cv2.imencode(suffix, array[..., ::-1], options)[1].tobytes()


def pnm(array, white):
    height, width, channels = array.shape
    header = b"P%d\n# a comment\n%d %d\n%d\n" % (5 if channels == 1 else 6, width, height, white)
    return header + array.astype(">u2" if white > 255 else "u1").tobytes()


def big_tiff(array):
    tifffile.imwrite(buffer := io.BytesIO(), array, bigtiff=True, photometric="minisblack", planarconfig="contig")
    return buffer.getvalue()


LOSSLESS_JP2 = (cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000)
STORED = {
    "rgb.jp2": (values(3), lambda array: by_opencv(array, ".jp2", *LOSSLESS_JP2)),
    "grey.jp2": (values(1), lambda array: by_opencv(array, ".jp2", *LOSSLESS_JP2)),
    "rgb.ppm": (values(3), lambda array: pnm(array, 65535)),
    "12 bits.pgm": (values(1, 12), lambda array: pnm(array, 4095)),
    "4 bits.pgm": (values(1, 4), lambda array: pnm(array, 15)),
    "rgb.tif": (values(3), big_tiff),
    "bands.tif": (values(5), big_tiff),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_images_keep_every_value(tmp_path, name):
    array, encode = STORED[name]
    dm = generic(None, write_files(tmp_path, {name: encode(array)}), image_mode="stored")

    assert np.array_equal(only_batch(dm.val_dataloader())["image"][0].numpy(), array.transpose(2, 0, 1))


@pytest.mark.parametrize("name", ["rgb.jp2", "rgb.ppm", "rgb.tif"])
def test_colours_of_12_bits_in_16_are_refused_in_any_format(tmp_path, name):
    content = by_opencv(values(3, 12), ".tif") if name == "rgb.tif" else STORED[name][1](values(3, 12))

    with pytest.raises(ConfigError, match="lose most of their levels"):
        read(write_files(tmp_path, {name: content}), "none")


def grey(value, dtype):
    return encoded(np.full((8, 8), value, dtype), "PNG" if dtype == np.uint16 else "TIFF")


@pytest.mark.parametrize(
    ("files", "levels"),
    [
        ([grey(257 * 9, np.uint16), grey(257 * 200, np.uint16)], [9, 200]),
        ([grey(1, np.float32), grey(100, np.float32), grey(255, np.float32)], [1, 100, 255]),
        ([grey(0.2, np.float32), grey(1.02, np.float32)], [51, 255]),
        ([grey(257 * 9, np.uint16), *[flat((70, 70, 70))] * 10], [9, *[70] * 10]),
    ],
    ids=["one dark image", "floats to 255", "floats to 1", "a dark stray"],
)
def test_depth_is_judged_for_the_whole_set(tmp_path, files, levels):
    found, _ = read(write_files(tmp_path, {f"{n:02d}.tif": data for n, data in enumerate(files)}), "none")

    assert [red for _, (red, _, _) in found] == levels


def test_a_late_image_that_would_be_clipped_stops_the_run_by_name(tmp_path):
    write_files(tmp_path, {f"{n:03d}.tif": grey(40 if n == 97 else 0.5, np.float32) for n in range(100)})

    with pytest.raises(ConfigError, match=r"'097.tif' has float values from 40 to 40.*image_mode='stored'"):
        read(tmp_path, "none")


def packed_file(tmp_path, files, field, **options):
    pack(write_tar(tmp_path / "in/0.tar", files), tmp_path / "out", resize=32, **options)
    ((_, fields),) = samples(tmp_path / "out")
    return cv2.imdecode(np.frombuffer(fields[field], np.uint8), cv2.IMREAD_UNCHANGED)


@pytest.mark.parametrize(
    ("array", "suffix"), [(values(1, 12), "png"), (values(3), "png"), (values(1).astype(np.float32) - 999, "tif")]
)
def test_pack_resizes_deep_images_in_their_own_depth(tmp_path, array, suffix):
    resized = packed_file(tmp_path, {f"a.{suffix}": by_opencv(array, f".{suffix}")}, suffix, filter="box")
    expected = array.reshape(32, 2, 32, 2, -1).mean(axis=(1, 3))

    assert resized.dtype == array.dtype
    assert np.abs(np.atleast_3d(resized)[..., ::-1] - expected).max() <= 0.5


def test_pack_converts_dark_deep_images_to_8_bits_only_if_that_is_allowed(tmp_path):
    files = {"a.png": by_opencv(values(1, 12), ".png")}
    with pytest.raises(ConfigError, match=r"JPEG has only 8 bits.*--allow deep_images"):
        packed_file(tmp_path, files, "jpg", format="jpg")

    assert packed_file(tmp_path, files, "jpg", format="jpg", allow=["deep_images"]).max() < 20


def test_pack_adds_no_colour_to_a_mask_that_is_not_named_as_one(tmp_path):
    colours = np.array([[200, 0, 0], [0, 90, 0], [0, 0, 250]], np.uint8)
    files = {"a.jpg": flat(0, "JPEG", (64, 64)), "a.png": encoded(colours[values(1)[..., 0] % 3])}
    mask = packed_file(tmp_path, files, "png", image_key="jpg")

    assert {tuple(colour) for colour in mask[..., ::-1].reshape(-1, 3)} == set(map(tuple, colours))


def test_pack_keeps_a_palettes_indices_under_the_nearest_filter(tmp_path):
    mask = Image.fromarray((values(1)[..., 0] % 3).astype(np.uint8))
    mask.putpalette([9, 9, 9, 200, 0, 0, 0, 200, 0])
    pack(write_files(tmp_path / "in", {"a.png": encoded(mask)}), tmp_path / "out", resize=32, filter="nearest")
    ((_, fields),) = samples(tmp_path / "out")

    assert np.array_equal(Image.open(io.BytesIO(fields["png"])), mask.resize((32, 32), Image.Resampling.NEAREST))
