"""What a split's samples mean is settled once, from that split's own arguments."""

import io

import numpy as np
import pytest
import yaml
from jsonargparse import ArgumentParser

from tests.helpers.making import flat, npy, png, rich, write_files, write_parquet, write_shards, write_table
from tests.helpers.reading import colours, generic, module, numbers, only_batch, targets
from wdsmodule import AspectBucketsRecipe, ConfigError, ImageDataModule

BUCKETS = AspectBucketsRecipe(buckets=[(4, 8), (8, 4)])


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def marked(root, rows):
    return write_shards(root, [len(rows)], lambda n: {"png": png(n), "json": {"labels": rows[n]}})


@pytest.mark.parametrize("given", [{}, {"num_classes": 2}, {"classes": ["cat", "dog"]}])
def test_marks_of_two_classes_stay_as_they_are(tmp_path, given):
    rows = [[1, 0], [0, 1], [1, 1], [0, 0]]

    assert targets(marked(tmp_path, rows), "multilabel", **given) == rows


def test_marks_of_another_length_than_the_classes_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="has 3 marks for each sample, but there are 5 classes"):
        targets(marked(tmp_path, [[1, 0, 0], [0, 1, 1]]), "multilabel", num_classes=5)


def test_lists_of_the_labels_0_and_1_are_not_taken_for_marks(tmp_path):
    assert targets(marked(tmp_path, [[0], [0, 1], [1]]), "multilabel", num_classes=2) == [[1, 0], [1, 1], [0, 1]]


def test_buckets_follow_the_image_that_extras_leave(tmp_path):
    shards = write_shards(tmp_path, [2], lambda n: {"a.png": png(n, 8, 16), "b.png": png(n, 16, 8)})

    def shape_without(extra):
        return only_batch(generic(None, shards, extras=[extra], recipe=BUCKETS).val_dataloader())["image"].shape[-2:]

    assert (shape_without("b.png"), shape_without("a.png")) == ((4, 8), (8, 4))


def test_a_subset_of_piped_shards_beyond_the_cache_reads_its_own_samples(tmp_path):
    shards = write_shards(tmp_path, [12] * 8, lambda n: {"png": png(n, 64, 64), "cls": n % 3})
    piped = f"pipe:cat {shards}/shard-{{000..007}}.tar"
    loader = module(None, piped, val_size=8, num_classes=3, cache_gb=0.0007).val_dataloader()
    expected = list(range(6, 96, 12))

    assert numbers(loader) == numbers(loader) == expected
    assert [sample["key"] for sample in loader.dataset] == [f"s{n:05d}" for n in expected]
    assert len(loader.dataset) == 8


def test_naming_the_image_column_downloads_no_parquet_again(tmp_path, server):
    write_parquet(tmp_path / "set", [6])
    url = f"{server.url}/set/part-00000.parquet"
    first = numbers(module(None, url).val_dataloader())
    server.requests.clear()

    assert numbers(module(None, url, image_key="image").val_dataloader()) == first
    assert not [request for request in server.requests if "GET" in str(request) and "parquet" in str(request)]


@pytest.mark.parametrize("image_key", ["npz:a;npz:b", {"npz:a": 1, "npz:b": 1}])
def test_names_within_an_npz_fall_back_on_each_other_also_under_buckets(tmp_path, image_key):
    arrays = [{"a": np.full((1, 2, 4), n)} if n % 2 else {"b": np.full((1, 4, 2), n)} for n in range(4)]
    shards = write_shards(tmp_path, [4], lambda n: {"npz": npz(**arrays[n])})
    dm = generic(shards, image_key=image_key, recipe=BUCKETS, batch_size=2)
    batches = {
        batch["image"].shape[-2:]: sorted(batch["image"][:, 0, 0, 0].tolist()) for batch in dm.train_dataloader()
    }

    assert batches == {(2, 4): [1, 3], (4, 2): [0, 2]}


def test_a_draw_among_arrays_of_several_shapes_has_no_bucket(tmp_path):
    shards = write_shards(tmp_path, [2], lambda n: {"npz": npz(a=np.zeros((1, 2, 4)), b=np.zeros((1, 4, 2)))})
    with pytest.raises(ConfigError, match="differ in shape, so they belong to no one bucket"):
        generic(shards, image_key={"npz:a": 1, "npz:b": 1}, recipe=BUCKETS).setup("fit")


def test_a_draw_on_an_axis_of_one_is_refused(tmp_path):
    shards = write_shards(tmp_path, [1], lambda n: {"npy": npy(np.zeros((1, 4, 4)))})
    with pytest.raises(ConfigError, match=r"shape \(1, 4, 4\), which has one entry"):
        generic(shards, stored_augmentations=True).setup("fit")


def test_names_in_json_are_found_although_the_number_of_classes_is_given(tmp_path):
    shards = write_shards(tmp_path, [3], lambda n: {"png": png(n), "json": {"label": ["dog", "cat"][n % 2]}})

    assert targets(shards, num_classes=2) == [1, 0, 1]


BY_SPLIT = {
    "target_type": {"train": "t2i", "val": "value"},
    "target_key": {"train": "txt", "val": "score"},
    "image_key": {"val": "png"},
    "extras": {"train": ["cls"]},
}


def check_by_split(dm):
    train, val = only_batch(dm.train_dataloader()), only_batch(dm.val_dataloader())

    assert sorted(zip(train["target"], train["cls"], strict=True)) == [("caption 0", "0"), ("caption 1", "1")]
    assert (val["target"].tolist(), "cls" in val) == ([0.0, 1.0], False)


def test_arguments_may_differ_by_split(tmp_path):
    shards = write_shards(tmp_path, [2], rich)

    check_by_split(module(shards, shards, batch_size=2, **BY_SPLIT))


@pytest.mark.parametrize("way", ["file", "flags"])
def test_arguments_may_differ_by_split_in_yaml_and_on_the_command_line(tmp_path, way):
    shards = str(write_shards(tmp_path, [2], rich))
    given = {"train_dir": shards, "val_dir": shards, "batch_size": 2, "num_workers": 0, "output": "dict", **BY_SPLIT}
    given["allow"] = "overlap"
    parser = ArgumentParser()
    parser.add_class_arguments(ImageDataModule, fail_untyped=False)
    flags = [f"--{name}={value}" for name, value in given.items()]
    parsed = parser.parse_args(flags) if way == "flags" else parser.parse_string(yaml.safe_dump(given))

    check_by_split(ImageDataModule(**parsed.as_dict()))


def test_a_mapping_with_a_misspelt_split_is_refused():
    with pytest.raises(ConfigError, match=r"extras is given by split, but \['valid'\] is none"):
        module("data", extras={"train": ["a"], "valid": ["b"]})


def test_a_pair_may_be_named_as_a_split_is(tmp_path):
    shards = write_shards(tmp_path, [1], lambda n: {"a.png": flat((9, 9, 9)), "b.png": flat((200, 9, 9))})
    batch = only_batch(generic(None, shards, paired_images={"test": "b.png"}).val_dataloader())

    assert colours(batch["test"]) == [(200, 9, 9)]


def test_bare_images_are_predicted_on_although_training_has_a_table(tmp_path):
    table, new = write_table(tmp_path / "table", 6), write_files(tmp_path / "new", {"a.png": png(0)})
    dm = module(table, predict_dir=new, image_key="file_name", target_key="label", extras=["score"])
    batch = only_batch(dm.predict_dataloader())

    assert (batch["key"], batch["target"].tolist(), "score" in batch) == (["a.png"], [-1], False)


def test_validation_spells_its_labels_as_training_does(tmp_path):
    def shards(name, lists):
        return write_shards(tmp_path / name, [len(lists)], lambda n: {"png": png(n), "json": {"labels": lists[n]}})

    dm = generic(shards("a", [[0, 1], [0], [1], [1, 0]]), shards("b", [[0, 1], [1, 0]]), target_type="multilabel")

    assert only_batch(dm.val_dataloader())["target"].tolist() == [[1, 1], [1, 1]]
