"""More fields for each sample, by key."""

import json

import numpy as np
import pytest

from tests.helpers.making import (
    CLASSES,
    Pictures,
    key,
    npy,
    png,
    rich,
    write_files,
    write_folders,
    write_parquet,
    write_shards,
    write_table,
    write_tar,
    write_zipped_table,
)
from tests.helpers.reading import logs, module, numbers, targets
from wdsmodule import ConfigError, Join, pack
from wdsmodule.sample import GIB

ORDER = [4, 2, 0, 5, 3, 1]  # no side is in the primary's order
NEW = [f"new {n}" for n in range(6)]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [2, 4], rich, manifest=True)


def captions_table(root, own=ORDER, name="new.csv"):
    return write_files(root, {name: "key,long\n" + "".join(f"{key(n)},new {n}\n" for n in own)}) / name


def parquet_table(root):
    import pyarrow.parquet

    rows = [{"key": key(n), "long": f"new {n}"} for n in ORDER]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / "new.parquet")
    return root / "new.parquet"


SIDES = {
    "csv": (captions_table, "long"),
    "parquet": (parquet_table, "long"),
    "shards": (lambda root: write_tar(root / "new.tar", {f"{key(n)}.txt": f"new {n}" for n in ORDER}), "txt"),
    "folder": (lambda root: write_files(root / "new", {f"{key(n)}.txt": f"new {n}\n" for n in ORDER}), "txt"),
}
PRIMARIES = {
    "shards": lambda root: write_shards(root, [2, 4], rich),
    "table": lambda root: write_table(root, 6),
    "folder": lambda root: write_files(root, {f"{key(n)}.png": png(n) for n in range(6)}),
    "parquet": lambda root: write_parquet(root, [2, 4]),
    "zip": lambda root: write_zipped_table(root, 6),
    "dataset": lambda root: Pictures(6),
}


@pytest.mark.parametrize("primary", PRIMARIES)
@pytest.mark.parametrize("side", SIDES)
def test_new_captions_from_any_side_for_any_container(tmp_path, primary, side):
    write, target_key = SIDES[side]

    assert targets(PRIMARIES[primary](tmp_path / "data"), "t2i", join=write(tmp_path), target_key=target_key) == NEW


def test_joined_values_are_filters_and_extras_and_the_original_stays(tmp_path, shards):
    rows = "".join(json.dumps({"key": key(n), "score": 10 - n}) + "\n" for n in ORDER)
    table = write_files(tmp_path, {"scores.jsonl": rows}) / "scores.jsonl"
    (batch,) = module(
        None, shards, join=table, val_filter="score > 7", extras=["score", "original_score"]
    ).val_dataloader()

    assert (batch["score"].tolist(), batch["original_score"].tolist()) == ([10, 9, 8], [0, 1, 2])


def test_parallel_folders_of_arrays_are_named_after_their_folders(tmp_path):
    images = write_folders(tmp_path / "images", 6)
    for name, factor in {"latents": 1, "t5": 10}.items():
        write_files(tmp_path / name, {f"{CLASSES[n % 3]}/{key(n)}.npy": npy(np.full(2, n * factor)) for n in ORDER})
    options = {"join": [tmp_path / "latents", tmp_path / "t5"], "image_key": "latents.npy", "extras": ["t5.npy"]}
    (batch,) = module(None, images, **options).val_dataloader()
    own = numbers([batch])

    assert (batch["image"][:, 0].tolist(), batch["t5.npy"][:, 0].tolist()) == (own, [10 * n for n in own])
    assert batch["target"].tolist() == [n % 3 for n in own]


def test_unmatched_keys_are_counted_and_named_and_can_be_skipped_or_kept(tmp_path, shards):
    table = captions_table(tmp_path, [4, 0, 5, 1, 77])
    with pytest.raises(ConfigError, match=r"2 of the 6 samples .* \['s00002', 's00003'\], have no match"):
        module(None, shards, join=table).setup("validate")
    with logs("2 of the 6.*left out"):
        assert targets(shards, "t2i", join=Join(table, unmatched="skip"), target_key="long") == NEW[:2] + NEW[4:]
    with logs("kept without its fields"):
        found = targets(shards, "t2i", join=Join(table, unmatched="keep"), target_key="long;txt")

    assert found == [*NEW[:2], "caption 2", "caption 3", *NEW[4:]]


def test_repeated_keys_on_either_side_are_refused(tmp_path, shards):
    with pytest.raises(ConfigError, match=r"1 of the 6 samples .* \['s00003'\], have several matches"):
        module(None, shards, join=captions_table(tmp_path, [*ORDER, 3])).setup("validate")
    write_shards(shards, [1], rich, name="more-{}.tar")
    with pytest.raises(ConfigError, match=r"2 of the 7 samples .* share their keys"):
        module(None, shards, join=captions_table(tmp_path, name="once.csv")).setup("validate")


def test_on_a_field_and_on_the_names_that_pack_kept(tmp_path, shards):
    by_label = write_files(tmp_path, {"words.csv": "cls,word\n2,cat\n0,ant\n1,bee\n"}) / "words.csv"
    pack(shards, tmp_path / "packed", sorted=True)

    assert targets(shards, "t2i", join=Join(by_label, on="cls"), target_key="word") == CLASSES * 2
    assert targets(tmp_path / "packed", "t2i", join=Join(captions_table(tmp_path), on="name"), target_key="long") == NEW


def test_new_captions_are_never_passed_over_in_silence(tmp_path, shards):
    table = write_files(tmp_path, {"new.csv": "key,caption\n" + "".join(f"{key(n)},new {n}\n" for n in ORDER)})
    with pytest.raises(ConfigError, match="Set target_key to 'json:caption'"):
        targets(shards, "t2i", join=table / "new.csv")

    assert targets(shards, "t2i", join=table / "new.csv", target_key="json:caption") == NEW
    assert targets(shards, "t2i", join=SIDES["folder"][0](tmp_path)) == NEW


def test_an_edited_table_is_seen_at_the_next_start(tmp_path, shards):
    table = captions_table(tmp_path)
    assert targets(shards, "t2i", join=table, target_key="long", val_filter="long == 'new 1'") == ["new 1"]
    table.write_text(table.read_text().replace("new 2", "new 1"))

    assert len(targets(shards, "t2i", join=table, target_key="long", val_filter="long == 'new 1'")) == 2


@pytest.mark.slow
def test_a_remote_primary_larger_than_the_cache_with_a_local_table(tmp_path, server):
    write_shards(tmp_path / "set", [6] * 10, rich, manifest=True)
    size = (tmp_path / "set/shard-000.tar").stat().st_size
    options = {"target_type": "t2i", "target_key": "long", "cache_gb": 5 * size / GIB}
    loader = module(f"{server.url}/set", join=captions_table(tmp_path, range(60)), **options).train_dataloader()

    assert (len(loader), server.fetches.total()) == (10, 1)  # the shard that the schema is settled from
    assert all(batch["target"] == [f"new {n}" for n in numbers([batch])] for batch in loader)
