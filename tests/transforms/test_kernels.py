"""The compiled kernels give the pixels of libjpeg and Pillow, and stay within their arrays."""

import errno
import io
import os
import shutil
from collections import Counter
from random import Random
from textwrap import dedent
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

import wdsmodule
from tests.helpers.jpegs import decoded, some_box, some_jpeg
from tests.helpers.making import (
    encoded,
    key,
    noise,
    npy,
    photo,
    rich,
    write_parquet,
    write_shards,
    write_table,
    write_zipped_table,
)
from tests.helpers.processes import run
from tests.helpers.reading import global_batches, module, train_loaders
from wdsmodule import Limits
from wdsmodule.sample import GIB
from wdsmodule.storage import open_files
from wdsmodule.storage.bounded import BoundedStore
from wdsmodule.transforms.compiled import AUGMENT_KERNELS, JPEG_KERNELS, RESIZE_KERNELS, Kernels, kernels
from wdsmodule.transforms.cutters import EntryPointCache
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.geometry import View
from wdsmodule.transforms.jpeg import decode_part, scanned_entry_points


@pytest.mark.parametrize("seed", range(8))
def test_a_cut_jpeg_gives_the_pixels_of_the_whole(seed, monkeypatch):
    cuts = []
    monkeypatch.setattr(
        "wdsmodule.transforms.decode.decode_part", lambda *rest: cuts.append(decode_part(*rest)) or cuts[-1]
    )
    rng = Random(seed)
    for _ in range(60):
        data = some_jpeg(rng)
        points = scanned_entry_points(data, rng.choice([60, 5000]))
        size = Picture(data, Limits(), exif_transpose=True).size
        for reduce in (1, 1, 1, 2, 4, 8):
            if min(size) >= 3 * reduce - 2:
                box = some_box(rng, *size, least=3 * reduce - 2)
                assert decoded(data, box, reduce, points) == decoded(data, box, reduce), (size, box, reduce)

    assert sum(cut is not None for cut in cuts) > 60


@pytest.mark.parametrize(
    ("options", "can_be_cut"),
    [
        ({}, True),
        ({"optimize": True, "subsampling": 0}, True),
        ({"restart_marker_rows": 2}, True),
        ({"restart_marker_blocks": 5}, False),
        ({"progressive": True}, False),
    ],
)
def test_which_files_can_be_cut(options, can_be_cut):
    data = encoded(photo(0), "JPEG", **options)

    assert bool(scanned_entry_points(data, 500).stride) == can_be_cut
    assert not scanned_entry_points(data[:-40], 500).stride


@pytest.mark.parametrize("interpolation", ["box", "bilinear", "bicubic", "lanczos"])
def test_resizing_equals_pillows_also_from_only_the_pixels_that_reach_the_crop(interpolation):
    rng = Random(0)
    for trial in range(150):
        pixels = noise(trial, rng.randint(1, 200), rng.randint(1, 200)) // 128 * 255  # the sharpest of edges
        shape = rng.randint(1, 150), rng.randint(1, 150)
        crop, picture = some_box(rng, *shape), Picture(encoded(pixels), Limits(), exif_transpose=True)
        found = View(shape, interpolation, crop=crop).cut(picture)
        image, method = Image.fromarray(pixels), Image.Resampling[interpolation.upper()]
        first_passes = image.resize((shape[1], image.height), method), image.resize((image.width, shape[0]), method)
        pillows = [np.asarray(half_done.resize(shape[::-1], method)) for half_done in first_passes]

        assert any(np.array_equal(found, own[crop.rows, crop.columns]) for own in pillows)


@pytest.mark.parametrize("size", [(64, 96), (259, 401), (523, 270), (131, 700)])
def test_adms_halving_is_pillows_and_decodes_only_the_centre(size):
    data, boxes = encoded(noise(0, *size), "JPEG", quality=95), []
    picture = Picture(data, Limits(), exif_transpose=True)
    view = wdsmodule.ADMRecipe().centre_view(size, (24, 24), 24)
    image = Image.open(io.BytesIO(data))
    for _ in range(view.halvings):
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    narrowed = image.resize((view.resized[1], image.height), Image.Resampling.BICUBIC)
    expected = np.asarray(narrowed.resize(view.resized[::-1], Image.Resampling.BICUBIC))
    spy = SimpleNamespace(size=size, pixels=lambda box: boxes.append(box) or picture.pixels(box))

    assert np.array_equal(view.cut(spy), expected[view.crop.rows, view.crop.columns])
    assert max(boxes[0].height, boxes[0].width) < 1.4 * min(size)


@pytest.mark.slow
def test_damaged_files_and_entries_stay_in_bounds(monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")

    assert int(run("-m", "tests.helpers.jpegs", 1500).split()[-6]) > 20


def photos(n):
    return {"png": encoded(photo(n, 192, 256), "JPEG", quality=95, subsampling=n % 3), "cls": n % 3}


CONTAINERS = {
    "shards": lambda root: write_shards(root, [5, 7], photos),
    "table": lambda root: write_table(root, 12, photos),
    "parquet": lambda root: write_parquet(root, [5, 7], photos),
    "zip": lambda root: write_zipped_table(root, 12, photos),
}


@pytest.fixture
def calls(monkeypatch):
    """Counts the scans and the cuts."""
    counts = Counter()
    for name in ("find_entry_points", "cut"):
        original = getattr(kernels, name)
        monkeypatch.setattr(kernels, name, lambda *rest, name=name, call=original: counts.update([name]) or call(*rest))
    return counts


def epochs(data, count=1, **options):
    return global_batches(train_loaders(1, data, image_size=32, **options), epochs=count)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_entry_points_are_found_at_first_sight_and_serve_later_runs(tmp_path, kind, calls, monkeypatch):
    data = CONTAINERS[kind](tmp_path)
    with monkeypatch.context() as patched:
        patched.setattr(EntryPointCache, "look_up", lambda *_: None)
        first = epochs(data)
    assert epochs(data) == first
    assert calls["find_entry_points"] == 12
    calls.clear()

    assert epochs(data, num_workers=2) == epochs(data) == first
    assert (calls["find_entry_points"], calls["cut"] > 6) == (0, True)
    assert 0 < wdsmodule.cache()["by_kind"]["JPEG entry points"] <= 0.05 * sum(len(photos(n)["png"]) for n in range(12))


@pytest.mark.parametrize("kind", CONTAINERS)
def test_index_finds_them_ahead(tmp_path, kind, calls):
    wdsmodule.index(data := CONTAINERS[kind](tmp_path))
    calls.clear()
    epochs(data)

    assert (calls["find_entry_points"], calls["cut"] > 6) == (0, True)


@pytest.mark.parametrize("harm", ["torn", "emptied", "other images"])
def test_entries_that_are_torn_or_stale_are_never_used(tmp_path, cache, harm):
    data = CONTAINERS["table"](tmp_path / "data")
    epochs(data, 2)
    (stored,) = cache.glob("bounded/*.entries")
    content = stored.read_bytes()
    if harm == "other images":
        for n in range(12):
            (data / f"{key(n)}.png").write_bytes(photos(n + 3)["png"])
    else:
        stored.write_bytes(bytes(b ^ (at % 97 == 0) for at, b in enumerate(content)) if harm == "torn" else b"")

    assert epochs(data, 2) == epochs(data, 2, cache_dir=tmp_path / "fresh")


def test_paired_images_get_entry_points_too(tmp_path, calls):
    data = write_shards(tmp_path, [12], lambda n: {**photos(n), "cond.jpg": photos(n)["png"]})
    dm = module(
        data,
        image_key="png",
        paired_images={"control": "cond.jpg"},
        recipe="torchvision_v1",
        image_size=32,
    )
    batches = [batch for _ in range(2) for batch in dm.train_dataloader()]

    assert calls["find_entry_points"] == 24
    assert all(batch["control"].equal(batch["image"]) for batch in batches)


def test_several_views_decode_only_what_they_need_together(tmp_path, calls):
    views = [transforms.RandomResizedCrop(16, (0.02, 0.05))] * 2
    loader = module(write_shards(tmp_path, [12], photos), train_transform=views).train_dataloader()
    list(loader)

    assert (calls["find_entry_points"], calls["cut"] > 6) == (12, True)


def test_nothing_is_scanned_or_tried_again_that_the_cache_has_no_room_for(tmp_path, calls, monkeypatch):
    data, tries = write_shards(tmp_path, [60], photos), []
    create = BoundedStore.create_empty
    monkeypatch.setattr(BoundedStore, "create_empty", lambda *rest: tries.append(1) or create(*rest))
    epochs(data, 3, cache_gb=8000 / GIB)

    assert 0 < calls["find_entry_points"] == len(tries) < 12


def test_a_nearly_full_disk_is_left_alone_with_a_warning(tmp_path, cache, calls, monkeypatch):
    (cache / "bounded").mkdir()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10 * GIB, free=GIB))
    with pytest.warns(wdsmodule.DataWarning, match="nearly full"):
        epochs(CONTAINERS["shards"](tmp_path), 2)

    assert not calls


def test_the_entries_of_a_read_only_cache_are_used(tmp_path, calls, monkeypatch):
    first = epochs(data := CONTAINERS["shards"](tmp_path))
    calls.clear()
    open_files.close_all()
    plain_open = os.open

    def read_only(path, flags, *rest, **options):
        if flags & (os.O_RDWR | os.O_WRONLY) and "bounded" in str(path):
            raise OSError(errno.EROFS, "Read-only file system")
        return plain_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", read_only)

    assert epochs(data) == first
    assert (calls["find_entry_points"], calls["cut"] > 6) == (0, True)


@pytest.mark.slow
def test_compiled_code_is_announced_kept_in_the_cache_and_repaired(cache, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    script = """
        from wdsmodule.transforms.compiled import kernels

        row = __import__("numpy").array([[[4, 5]]], "uint8")
        kernels.load(["mirror", "look_up"])
        kernels.mirror(row.copy(), row)
        print(row[0, 0, 1])
    """
    outputs = [run("-c", dedent(script)), run("-c", dedent(script))]
    next(cache.glob("compiled/*/*/*.nbi")).write_bytes(b"")
    outputs += [run("-c", dedent(script)), run("-c", dedent(script))]

    assert [("is compiling" in own, own.split()[-1]) for own in outputs] == [(True, "4"), (False, "4")] * 2
    assert wdsmodule.cache(clear=True)["removed_bytes"] > 0
    assert not list(cache.glob("compiled/*"))


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["threading.Thread(target=hold).start(); time.sleep(1)", "Kernels._compile = die"])
def test_compiling_outlasts_a_dead_helper_and_another_thread_that_compiles(monkeypatch, trouble):
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    script = f"""
        import os, threading, time
        from numba.core.compiler_lock import global_compiler_lock
        from wdsmodule.transforms.compiled import Kernels, kernels

        def hold():
            with global_compiler_lock:
                time.sleep(3)

        def die(*_):
            os._exit(1)

        {trouble}
        kernels.load(["mirror", "look_up"])
        print(sorted(name for name, value in vars(kernels).items() if callable(value)))
    """

    assert "['look_up', 'mirror']" in run("-c", dedent(script))


def test_entry_points_push_out_no_shard(tmp_path, server):
    write_shards(tmp_path / "set", [4] * 6, photos, manifest=True)
    size = sum(path.stat().st_size for path in (tmp_path / "set").iterdir())
    epochs(f"{server.url}/set", 3, cache_gb=1.02 * size / GIB)

    assert set(server.fetches.values()) == {1}


OF_ALL_IMAGES = {*RESIZE_KERNELS, "split_channels", "unfilter"}


@pytest.mark.parametrize(
    ("sample", "recipe", "expected"),
    [
        (lambda n: {"npy": npy(np.zeros(4)), "cls": 0}, "trivial_augment", set()),
        (rich, "clip", OF_ALL_IMAGES),
        (rich, "trivial_augment", {*OF_ALL_IMAGES, "mirror", *AUGMENT_KERNELS}),
        (photos, "clip", {*OF_ALL_IMAGES, *JPEG_KERNELS}),
    ],
)
def test_workers_inherit_all_the_kernels_that_they_call_and_no_other(tmp_path, monkeypatch, sample, recipe, expected):
    loaded, parent = set(), os.getpid()
    ready = {name: getattr(kernels, name) for name in {"normalise", *expected}}

    def read_or_compiled(self, name):
        assert os.getpid() == parent, f"a worker loads {name}"
        loaded.add(name)
        return ready[name]

    for name in [name for name, value in vars(kernels).items() if callable(value)]:
        monkeypatch.delattr(kernels, name)
    monkeypatch.setattr(Kernels, "_read_or_compiled", read_or_compiled)
    epochs(write_shards(tmp_path, [60], sample), recipe=recipe, num_workers=1)

    assert loaded - {"normalise"} == expected
