"""Labels are chosen in one place, so neither the container nor the cache nor the way to the data changes them."""

import json
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest

import wdsmodule
from tests.helpers.making import key, rich, write_files, write_shards, write_tar
from tests.helpers.reading import module, number, only_batch
from wdsmodule import ConfigError
from wdsmodule.config.keys import SeveralKeys
from wdsmodule.dataset.scan import Scan
from wdsmodule.hashing import key_of, permute

PICTURE = rich(0)["png"]
NESTED = ["animals/cat", "animals/dog", "plants/elm", "plants/oak"]


def targets(path, **options):
    return only_batch(module(None, path, batch_size=64, **options).val_dataloader())["target"].tolist()


@pytest.fixture
def nested(tmp_path):
    write_tar(tmp_path / "set/0.tar", {f"{folder}/{n}.png": PICTURE for folder in NESTED for n in range(2)})
    return write_files(tmp_path / "set", {"sizes.json": {"0.tar": 8}})


def test_a_cache_warmed_by_the_outer_folders_gives_the_labels_of_the_inner(nested):
    assert module(nested, classes=["animals", "plants"]).class_counts == [4, 4]
    assert module(nested, classes=["cat", "dog", "elm", "oak"]).class_counts == [2, 2, 2, 2]


def test_both_remedies_for_remote_class_folders_work(nested, server):
    url = f"{server.url}/set"
    with pytest.raises(ConfigError, match=r"labelled by folders.*List them in classes.*index --recount"):
        targets(url)

    assert targets(url, classes=["plants", "animals"]) == [1] * 4 + [0] * 4
    wdsmodule.index(url, recount=True)
    assert targets(url) == targets(nested) == [0] * 4 + [1] * 4


def test_remote_labels_that_are_names_are_numbered_as_local_ones(tmp_path, server):
    names = ["dog", "ant", "dog", "cat"]
    shards = write_shards(tmp_path / "set", [2, 2], lambda n: {"png": PICTURE, "json": {"label": names[n]}})
    write_files(shards, {"sizes.json": {"shard-000.tar": 2, "shard-001.tar": 2}})

    assert targets(f"{server.url}/set") == targets(shards) == [2, 0, 2, 1]


def test_remote_lists_of_numbers_are_counted_as_local_ones(tmp_path, server):
    lists = [[0], [], [1, 2], [2]]
    shards = write_shards(tmp_path / "set", [2, 2], lambda n: {"png": PICTURE, "json": {"labels": lists[n]}})
    write_files(shards, {"sizes.json": {"shard-000.tar": 2, "shard-001.tar": 2}})
    read = partial(targets, target_type="multilabel")

    assert read(f"{server.url}/set") == read(shards) == [[1, 0, 0], [0, 0, 0], [0, 1, 1], [0, 0, 1]]


def test_remote_shards_that_differ_are_read_once_both_places_are_named(tmp_path, server):
    def sample(n):
        return {"png": PICTURE, **({"cls": n} if n < 2 else {"json": {"label": n}})}

    write_files(
        write_shards(tmp_path / "set", [2, 2], sample), {"sizes.json": {"shard-000.tar": 2, "shard-001.tar": 2}}
    )

    assert targets(f"{server.url}/set", target_key="cls;json:label") == [0, 1, 2, 3]


@pytest.mark.parametrize(("ending", "mode"), [("tar", "w"), ("tgz", "w:gz")])
def test_local_shards_that_differ_give_their_labels_whether_compressed_or_not(tmp_path, ending, mode):
    write_tar(tmp_path / f"0.{ending}", {"a.png": PICTURE, "a.cls": 1}, mode=mode)
    write_tar(tmp_path / f"1.{ending}", {"b.png": PICTURE, "b.json": {"label": 0}}, mode=mode)

    assert targets(tmp_path) == [1, 0]


def test_the_names_of_another_column_do_not_name_the_labels(tmp_path):
    rows = [{"image": {"bytes": PICTURE, "path": None}, "label": n, "category": n % 2} for n in range(4)]
    features = {"category": {"_type": "ClassLabel", "names": ["indoor", "outdoor"]}}
    table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, tmp_path / "0.parquet")

    assert targets(tmp_path) == [0, 1, 2, 3]


def test_shards_with_other_class_lists_are_one_source_where_the_target_is_something_else(tmp_path):
    """Checkpoints keep a fingerprint of each source, so the same paths must give the same sources."""
    paths = [
        write_files(write_shards(tmp_path / name, [3], rich), {"classnames.txt": "\n".join(name)})
        for name in ("abc", "cba")
    ]
    by_label, by_score = (module(None, paths, target_key=field).val_dataloader() for field in (None, "json:score"))

    assert (len(by_label.indexed_data.parts), len(by_score.indexed_data.parts)) == (2, 1)
    assert only_batch(by_label)["target"].tolist() == [0, 1, 2, 2, 1, 0]


class Counting:
    """A Dataset that counts how often it is read."""

    reads = 0

    def __len__(self):
        return 1000

    def __getitem__(self, number):
        Counting.reads += 1
        return {"image": PICTURE, "age": number}


def test_an_integer_extra_does_not_read_a_whole_dataset():
    loader = module(None, Counting(), target_type="none", extras=["age"]).val_dataloader()

    assert Counting.reads < 100
    assert next(iter(loader))["age"].tolist() == list(range(6))


def test_the_counts_of_several_labels_are_cached(tmp_path, monkeypatch):
    shards = write_shards(tmp_path, [6], lambda n: {"png": PICTURE, "json": {"labels": ["ant", "bee"][: 1 + n % 2]}})
    assert module(shards, target_type="multilabel").class_counts == [6, 3]
    assert module(shards, target_type="multilabel", exclude=[key(1)]).class_counts == [5, 2]
    monkeypatch.delattr(Scan, "chunks")

    assert module(shards, target_type="multilabel").class_counts == [6, 3]


def test_a_cache_key_follows_all_inputs_and_refuses_what_could_hide_one():
    draws = [SeveralKeys.of(["a", "b"], weights) for weights in (None, (1.0, 1.0), (1.0, 2.0))]
    keys = {key_of(partial(permute, argument)) for argument in ("a;b", *draws, 1, 1.0, True, {"a": 1}, {"a": 2})}

    assert len(keys) == 9
    with pytest.raises(TypeError, match="cache key"):
        key_of(partial(lambda: draws))


@pytest.mark.parametrize("options", [{}, {"classes": ["ant", "bee"]}, {"target_type": "none"}])
def test_a_tar_of_several_splits_is_never_streamed_whole(tmp_path, options):
    members = {f"{split}/{name}/0.png": PICTURE for split in ("train", "val") for name in ("ant", "bee")}
    write_tar(tmp_path / "set.tar", members)

    with pytest.raises(ConfigError, match="several splits in one"):
        module(tmp_path / "set.tar", streaming=True, **options).train_dataloader()


def test_a_tar_for_each_class_streams_with_the_labels_that_classes_gives(tmp_path):
    for name in ("ant", "bee"):
        write_tar(tmp_path / f"{name}.tar", {f"{name}{n}.png": PICTURE for n in range(3)})
    batch = next(iter(module(tmp_path, streaming=True, classes=["bee", "ant"]).train_dataloader()))

    assert {(name[:3], label) for name, label in zip(batch["key"], batch["target"].tolist(), strict=True)} == {
        ("bee", 0),
        ("ant", 1),
    }


@pytest.mark.parametrize("member", ["cat/images/0.png", "0.png"])
def test_a_tar_of_one_named_class_gets_its_label(tmp_path, member):
    write_tar(tmp_path / "cat.tar", {member: PICTURE})

    assert targets(tmp_path / "cat.tar", classes=["ant", "bee", "cat"]) == [2]


def test_a_stream_whose_labels_are_names_asks_for_them(tmp_path):
    shards = write_shards(tmp_path, [6], lambda n: {"png": PICTURE, "json": {"label": ["ant", "bee"][n % 2]}})
    with pytest.raises(ConfigError, match="List them in classes"):
        module(shards, streaming=True, num_classes=2).train_dataloader()
    batch = next(iter(module(shards, streaming=True, classes=["bee", "ant"]).train_dataloader()))

    assert batch["target"].tolist() == [1 - number(name) % 2 for name in batch["key"]]
