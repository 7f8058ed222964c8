"""Parquet and Arrow files that hold their images."""

import os

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from PIL import Image

import wdsmodule
from tests.helpers.making import CLASSES, noise, png, write_arrow, write_files, write_parquet, write_shards
from tests.helpers.reading import logs, module, numbers, read, targets
from wdsmodule import ConfigError, ImageNetDataModule, ShardError
from wdsmodule.formats import arrow_index
from wdsmodule.sample import GIB
from wdsmodule.storage.cache import Cache


def validated(path, **options):
    return numbers(module(None, path, **options).val_dataloader())


def write_repository(root):
    write_files(root, {"README.md": "# A data set", "assets/banner.png": png(99)})
    write_parquet(root / "data", [6, 6], name="train-{:05d}-of-00002-0123abcd.parquet")
    write_parquet(root / "data", [3], first=12, name="validation-{:05d}-of-00001.parquet")
    write_parquet(root / "data", [2], first=15, name="eval-{:05d}-of-00001.parquet")
    return root


def test_a_copy_of_a_repository_gives_splits_and_class_names(tmp_path):
    root = write_repository(tmp_path)
    dm = module(root, root, test_dir=root)

    assert dm.classes == CLASSES
    assert sorted(numbers(dm.train_dataloader())) == list(range(12))
    assert (numbers(dm.val_dataloader()), numbers(dm.test_dataloader())) == ([12, 13, 14], [15, 16])
    assert validated(f"{root}/data/valid*.parquet") == [12, 13, 14]
    assert wdsmodule.inspect(root)["splits_seen"] == "train, val, test"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*ImageNet-1k has")
@pytest.mark.parametrize("where", ["hub", "disk"])
def test_the_hubs_imagenet_is_the_whole_set_up(hub, tmp_path, where):
    hub.push(repository := write_repository(tmp_path / "repo"))
    root = "hf://datasets/org/name" if where == "hub" else repository
    dm = ImageNetDataModule(root, 6, 1, image_size=8, output="dict")
    dm.setup("fit")

    assert (len(dm.train_dataloader()), dm.classes) == (2, CLASSES)
    assert hub.fetches.total() == (2 if where == "hub" else 0)  # the first file of each split, for its probe
    assert sorted(numbers(dm.train_dataloader())) == list(range(12))
    assert numbers(dm.val_dataloader()) == [12, 13, 14]
    hub.requests.clear()
    ImageNetDataModule(root, 6).setup("fit")
    assert not hub.requests


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("write", [write_parquet, write_arrow])
def test_a_set_larger_than_the_cache_gives_exact_epochs_from_footers_alone(tmp_path, server, write, remote):
    root = write(tmp_path / "set", [12] * 20, lambda n: {"png": png(n, 48, 48)})
    size = next(root.iterdir()).stat().st_size
    loader = module(f"{server.url}/set/" if remote else root, cache_gb=6 * size / GIB, num_workers=1).train_dataloader()

    assert (len(loader), server.fetches.total()) == (40, 1 if remote else 0)  # the first file is probed
    assert sorted(numbers(loader)) == sorted(numbers(loader)) == list(range(240))


@pytest.mark.parametrize(
    ("write", "compression", "copies"),
    [(write_parquet, "none", 0), (write_arrow, None, 0), (write_parquet, "snappy", 2)],
)
def test_a_shuffled_epoch_decodes_no_row_group_and_plain_files_are_read_in_place(
    tmp_path, monkeypatch, write, compression, copies
):
    loader = module(
        write(tmp_path, [12, 12], lambda n: {"png": png(n % 5)}, compression=compression)
    ).train_dataloader()
    list(loader)
    monkeypatch.setattr("wdsmodule.formats.arrow_index.record_batches", None)

    assert sorted(numbers(loader)) == list(range(24))
    assert len(Cache().bounded.evictor.entries()) == copies


def test_several_configurations_are_listed_and_one_can_be_chosen(tmp_path):
    write_files(tmp_path, {"README.md": ""})
    write_parquet(tmp_path / "small", [3], name="validation-{}.parquet")
    write_parquet(tmp_path / "large/validation", [3], first=3, name="{:04d}.parquet")
    with pytest.raises(ConfigError, match=r"several configurations, \['large', 'small'\]"):
        validated(tmp_path)

    assert (validated(tmp_path / "small"), validated(tmp_path / "large")) == ([0, 1, 2], [3, 4, 5])


def test_a_damaged_file_is_refused_or_passed_over(tmp_path):
    damaged = write_parquet(tmp_path, [3, 3]) / "part-00000.parquet"
    damaged.write_bytes(damaged.read_bytes()[:-20])
    with pytest.raises(ShardError, match=r"part-00000.parquet is truncated.*on_bad_shard='warn'"):
        validated(tmp_path)
    with logs("part-00000.parquet is truncated"):
        assert validated(tmp_path, on_bad_shard="warn") == [3, 4, 5]


def test_image_columns_of_any_name_null_images_and_paths(tmp_path):
    write_files(tmp_path, {"beside.png": png(1)})
    photos = [{"bytes": png(0), "path": None}, {"bytes": None, "path": "beside.png"}, None]
    sketches = [{"bytes": png(9), "path": "x.png"}] * 3
    table = pyarrow.table({"photo": photos, "Sketch": sketches, "label": [1, 0, 1]})
    pyarrow.parquet.write_table(table, path := tmp_path / "set.parquet")
    with pytest.raises(ConfigError, match=r"Set image_key to one of \['photo.img', 'sketch.img'\]"):
        targets(path)
    found, dm = read(path, image_key="photo")

    assert ([label for label, _ in found], len(dm.bad_samples)) == ([1, 0], 1)
    assert targets(path, image_key="sketch.img") == targets(path, image_key="Sketch") == [1, 0, 1]


def test_a_feather_file_with_a_plain_column_of_bytes(tmp_path):
    pyarrow.feather.write_feather(pyarrow.table({"data": [png(0), png(1)], "cls": [1, 0]}), tmp_path / "set.feather")

    assert targets(tmp_path / "set.feather") == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["to_parquet", "save_to_disk", "the object"])
def test_what_the_datasets_library_writes(tmp_path, how):
    import datasets

    features = datasets.Features({"img": datasets.Image(), "fine_label": datasets.ClassLabel(names=CLASSES)})
    splits = {
        name: datasets.Dataset.from_dict(
            {"img": [Image.fromarray(noise(n)) for n in own], "fine_label": [n % 3 for n in own]}, features
        )
        for name, own in {"train": range(6), "validation": range(7, 11)}.items()
    }
    paths, options = (tmp_path, tmp_path), {}
    if how == "to_parquet":
        (tmp_path / "data").mkdir()
        for name, split in splits.items():
            split.to_parquet(tmp_path / f"data/{name}-00000-of-00001.parquet")
    elif how == "save_to_disk":
        datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 2, "validation": 2})
    else:
        paths, options = splits.values(), {"target_key": "fine_label"}
    dm = module(*paths, **options)
    (batch,), (expected,) = (
        dm.val_dataloader(),
        module(None, write_shards(tmp_path / ".x", [4], first=7)).val_dataloader(),
    )

    assert (dm.classes, len(dm.train_ds)) == (CLASSES, 6)
    assert batch["image"].equal(expected["image"])
    assert batch["target"].tolist() == [1, 2, 0, 1]


def test_a_stream_without_its_end_marker_is_whole(tmp_path):
    (file,) = write_arrow(tmp_path, [6]).iterdir()
    file.write_bytes(file.read_bytes().removesuffix(b"\xff" * 4 + bytes(4)))

    assert validated(file) == list(range(6))


@pytest.mark.parametrize("counts", [[8] * 12, [9] * 5 + [8] * 7])
def test_a_remote_saved_set_is_counted_from_a_few_of_its_files(tmp_path, server, counts):
    write_files(write_arrow(tmp_path / "set", counts, name="data-{:05d}-of-00012.arrow"), {"state.json": {}})
    loader = module(None, f"{server.url}/set/data-{{00000..00011}}-of-00012.arrow", batch_size=1).val_dataloader()

    assert len(loader) == sum(counts)
    assert len(server.fetches) <= 6
    assert numbers(loader) == list(range(sum(counts)))


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_small_file_of_huge_values_is_refused_before_it_is_expanded(tmp_path, suffix, monkeypatch):
    table, path = pyarrow.table({"jpg": [bytes(40 << 20)], "label": [0]}), tmp_path / f"set.{suffix}"
    write = pyarrow.parquet.write_table if suffix == "parquet" else pyarrow.feather.write_feather
    write(table, path, compression="zstd")
    has_totals = hasattr(pyarrow.MemoryPool, "total_bytes_allocated")  # which pyarrow 17 lacks
    before = has_totals and pyarrow.default_memory_pool().total_bytes_allocated()
    with pytest.raises(ShardError, match=r"a piece that expands by 41,9.*raise limits.max_member_gb"):
        validated(path, limits={"max_member_gb": 0.01})

    if has_totals:
        assert pyarrow.default_memory_pool().total_bytes_allocated() - before < 1 << 20


def test_a_file_that_is_cut_while_it_is_indexed_is_an_error(tmp_path, monkeypatch):
    (file,) = write_parquet(tmp_path, [12], compression="none").iterdir()
    place = arrow_index._Finder.place
    monkeypatch.setattr(arrow_index._Finder, "place", lambda *rest: os.truncate(file, 10) or place(*rest))

    with pytest.raises(ShardError, match="changed"):
        validated(file)


def test_a_remote_row_group_that_is_too_large_for_memory_goes_through_the_disk(tmp_path, server, monkeypatch):
    monkeypatch.setattr("wdsmodule.formats.arrow_index._BYTES_AT_ONCE", 1000)
    write_parquet(tmp_path, [11])

    assert validated(f"{server.url}/part-00000.parquet") == list(range(11))
