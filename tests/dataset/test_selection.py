"""Buckets, selection, balancing and captions."""

from collections import Counter
from itertools import islice

import pytest
import torch
from PIL import Image

from tests.helpers.making import (
    CLASSES,
    encoded,
    key,
    labelled,
    noise,
    png,
    rich,
    write_files,
    write_folders,
    write_shards,
    write_table,
)
from tests.helpers.reading import as_rank, global_batches, ids_of, logs, module, number, numbers, train_loaders
from wdsmodule import AspectBucketsRecipe, ConfigError, HuggingFaceTokenizer

BUCKETS = AspectBucketsRecipe(buckets=[(8, 8), (6, 10), (10, 6)])
SHAPE_OF = [(8, 8), (6, 10), (10, 6), (8, 8)]


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [20, 31, 9], rich)


def test_buckets_give_all_ranks_one_shape_and_report_what_is_left_out(shards, caplog):
    loaders = train_loaders(2, shards, recipe=BUCKETS, batch_size=4)
    epochs = [list(zip(*loaders, strict=True)) for _ in range(2)]
    seen = [numbers(batch for step in steps for batch in step) for steps in epochs]

    assert "leave out 8 of 60" in caplog.text
    assert [len(loader) for loader in loaders] == [len(steps) for steps in epochs] == [13, 13]
    assert [len(set(ids)) for ids in seen] == [52, 52]
    assert set(seen[0]) != set(seen[1])
    for step in epochs[0]:
        assert (
            len({*(tuple(batch["image"].shape[2:]) for batch in step), *(SHAPE_OF[n % 4] for n in numbers(step))}) == 1
        )


def test_bucket_batches_carry_sizes_after_exif_rotation(tmp_path):
    (exif := Image.Exif())[274] = 6
    write_files(tmp_path, {"turned.jpg": encoded(noise(0, 12, 24), "JPEG", exif=exif)})
    dm = module(tmp_path, tmp_path, recipe=BUCKETS, target_type="none", batch_size=1)
    (batch,) = dm.val_dataloader()
    offsets = {tuple(batch["crop_top_left"][0].tolist()) for _ in range(30) for batch in dm.train_dataloader()}

    assert [batch[name].tolist() for name in ("original_size", "crop_top_left", "target_size")] == [
        [[24, 12]],
        [[1, 0]],
        [[10, 6]],
    ]
    assert offsets == {(0, 0), (1, 0), (2, 0)}


def test_validation_merges_a_bucket_that_is_too_small_for_the_ranks(tmp_path):
    shards = write_shards(tmp_path, [10], rich)
    loaders = [as_rank(module(None, shards, recipe=BUCKETS), rank, 3).val_dataloader() for rank in range(3)]
    steps = list(zip(*loaders, strict=True))

    assert sorted(numbers(batch for step in steps for batch in step)) == list(range(10))
    assert [{tuple(batch["image"].shape[2:]) for batch in step} for step in steps] == [{(8, 8)}] * 2 + [{(6, 10)}]


def test_sizes_are_read_once(shards, monkeypatch):
    first = len(module(shards, recipe=BUCKETS).train_dataloader())
    monkeypatch.setattr("wdsmodule.dataset.buckets.Picture", None)

    assert len(module(shards, recipe=BUCKETS).train_dataloader()) == first


@pytest.mark.parametrize("backend", ["shards", "table"])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep_classes": [0, 2]}, lambda n: n % 3 != 1),
        ({"train_filter": "score >= 6"}, lambda n: n % 10 >= 6),
        (
            {"train_filter": ["json:score < 8", "score != 2"], "keep_classes": [1]},
            lambda n: n % 10 in (0, 1, 3, 4, 5, 6, 7) and n % 3 == 1,
        ),
    ],
)
def test_a_selection_has_the_right_samples_labels_and_length(tmp_path, shards, backend, options, kept):
    loader = module(
        shards if backend == "shards" else write_table(tmp_path / "t", 60), batch_size=2, **options
    ).train_dataloader()
    batches, expected = list(loader), list(filter(kept, range(60)))

    assert (sorted(numbers(batches)), len(loader)) == (expected, len(expected) // 2)
    assert torch.cat([batch["target"] for batch in batches]).tolist() == [n % 3 for n in numbers(batches)]


def test_classes_are_kept_by_name_in_every_split(tmp_path):
    dm = module(write_folders(tmp_path, 18), tmp_path, keep_classes=["cat"])
    (train,), (val,) = dm.train_dataloader(), dm.val_dataloader()

    assert (dm.classes, train["target"].tolist(), val["target"].tolist()) == (CLASSES, [2] * 6, [2] * 6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"train_filter": "aesthetic > 5"}, "no sample has a 'aesthetic'.*json:score"),
        ({"train_filter": "score > 50"}, "no sample is left"),
        ({"train_filter": "__import__('os')"}, "key operator value"),
        ({"keep_classes": ["dog"]}, "no class 'dog'"),
        ({"val_split": 0.001}, "leaves a split empty"),
    ],
)
def test_a_selection_that_cannot_work_is_refused(shards, options, words):
    with pytest.raises(ConfigError, match=words):
        module(shards, **options).setup("fit")


def test_samples_without_the_filtered_value_are_left_out_and_counted(tmp_path):
    shards = write_shards(tmp_path, [9], lambda n: {**rich(n), "json": {"score": None if n < 3 else 1}})
    with logs("3 samples have no 'score'"):
        assert numbers(module(None, shards, val_filter="score > 0").val_dataloader()) == list(range(3, 9))


def test_a_held_out_split_is_seeded_stratified_and_apart_from_training(shards):
    def split(**options):
        dm = module(shards, val_split=0.2, **options)
        return sorted(numbers(dm.train_dataloader())), numbers(dm.val_dataloader())

    train, val = split()

    assert sorted(train + val) == list(range(60))
    assert Counter(n % 3 for n in val) == {0: 4, 1: 4, 2: 4}
    assert split(seed=5)[1] == val != split(split_seed=1)[1]


def test_balancing_gives_each_class_its_share_and_each_sample_its_turn(tmp_path):
    shards = write_shards(tmp_path, [60], lambda n: {"png": png(n), "cls": (n >= 4) + (n >= 20)})
    seen = ids_of(global_batches(train_loaders(2, shards, balance_classes=True), epochs=2))

    assert Counter((n >= 4) + (n >= 20) for n in seen[:60]) == {0: 20, 1: 20, 2: 20}
    assert set(seen) == set(range(60))


@pytest.mark.parametrize(
    ("fields", "separator"), [({"json": {"captions": ["a", "b", "c"]}}, None), ({"txt": "a\nb\nc\n"}, "\n")]
)
def test_training_draws_one_of_several_captions_and_validation_takes_the_first(tmp_path, fields, separator):
    shards = write_shards(tmp_path, [300], lambda n: {"png": png(0), **fields})
    options = {"target_type": "t2i", "caption_separator": separator, "batch_size": 300}
    dm = module(shards, shards, **options)
    (train,), (val,), (again,) = (
        dm.train_dataloader(),
        dm.val_dataloader(),
        module(shards, **options).train_dataloader(),
    )

    assert Counter(train["target"]) == pytest.approx({"a": 100, "b": 100, "c": 100}, abs=25)
    assert (train["target"], set(val["target"])) == (again["target"], {"a"})


@pytest.mark.parametrize(("target_type", "null"), [("c2i", 3), ("t2i", "")])
def test_dropout_gives_the_null_target_and_a_mask_in_training_only(tmp_path, target_type, null):
    shards, options = write_shards(tmp_path, [300], rich), {"target_type": target_type, "batch_size": 300}
    dm = module(shards, shards, target_dropout=0.3, **options)
    (train,), (val,), (whole,) = (
        dm.train_dataloader(),
        dm.val_dataloader(),
        module(shards, **options).train_dataloader(),
    )

    assert train["dropped"].float().mean() == pytest.approx(0.3, abs=0.08)
    assert list(train["target"]) == [
        null if gone else kept for gone, kept in zip(train["dropped"], whole["target"], strict=True)
    ]
    assert train["image"].equal(whole["image"])
    assert not val["dropped"].any()


def where_and_how_long(captions):
    return [[torch.utils.data.get_worker_info() is not None, len(caption)] for caption in captions]


def test_any_callable_tokenizes_in_the_workers(shards):
    dm = module(None, shards, target_type="t2i", tokenizer=where_and_how_long, num_workers=1, batch_size=12)
    batch = next(iter(dm.val_dataloader()))

    assert batch["target"].tolist() == [[1, 9]] * 10 + [[1, 10]] * 2
    assert batch["caption"][11] == "caption 11"


@pytest.mark.slow
def test_a_hugging_face_tokenizer_works_from_yaml(tmp_path, shards):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from wdsmodule.tools.inputs import load_datamodule

    words = Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1, "caption": 2, "1": 3}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained(tmp_path / "words")
    (tmp_path / "data.yaml").write_text(f"""
        val_dir: {shards}
        target_type: t2i
        batch_size: 2
        num_workers: 1
        tokenizer:
          class_path: wdsmodule.HuggingFaceTokenizer
          init_args: {{name: {tmp_path / "words"}, max_length: 3}}
    """)
    dm = load_datamodule(tmp_path / "data.yaml")
    _, tokens = next(iter(dm.val_dataloader()))

    assert isinstance(dm.tokenizer, HuggingFaceTokenizer)
    assert tokens["input_ids"].tolist() == [[2, 1, 0], [2, 3, 0]]
    assert tokens["attention_mask"].tolist() == [[1, 1, 0]] * 2


def test_balancing_without_a_usable_label_is_refused(tmp_path):
    unlabelled = write_shards(tmp_path / "unlabelled", [12], lambda n: {**rich(n), "cls": -1})

    with pytest.raises(ConfigError, match="no usable label"):
        module(unlabelled, num_classes=3, balance_classes=True).setup("fit")


@pytest.mark.parametrize("backend", ["folder", "table"])
def test_buckets_follow_an_image_that_was_overwritten_or_absent(tmp_path, backend):
    def shapes():
        dm = module(None, tmp_path, recipe="aspect_buckets", image_size=128, batch_size=1, target_type="none")
        return {number(batch["key"][0]): tuple(batch["image"].shape[2:]) for batch in dm.val_dataloader()}

    write_folders(tmp_path, 2) if backend == "folder" else write_table(tmp_path, 2)
    first, second = sorted(tmp_path.rglob("*.png"))
    first.write_bytes(png(0, 16, 16))
    second.unlink() if backend == "table" else second.write_bytes(b"")
    assert shapes() == {0: (128, 128)}
    first.write_bytes(png(0, 8, 32))
    second.write_bytes(png(1, 32, 8))

    assert shapes() == {0: (64, 256), 1: (256, 64)}


def test_a_large_selection_is_the_same_from_the_cache_and_follows_its_arguments(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsmodule.storage.cache._WORTH_CACHING_VALUES", 500)
    write_files(tmp_path, {f"{key(n)}.png": png(n) for n in range(100)})
    rows = "".join(f"{key(n % 100)}.png,{n % 3},{n % 7}\n" for n in range(1200))
    table = write_files(tmp_path, {"rows.csv": "file,label,score\n" + rows}) / "rows.csv"

    def chosen(**options):
        dm = module(table, **{"train_filter": "score > 1", "val_split": 0.1, "balance_classes": True, **options})
        return len(dm.train_ds), len(dm.val_ds), numbers(islice(dm.train_dataloader(), 3))

    assert chosen() == chosen()
    for change in ({"train_filter": "score > 2"}, {"split_seed": 1}, {"keep_classes": [0, 1]}):
        assert chosen(**change) == chosen(**change, cache_dir=tmp_path / repr(change)) != chosen()


def test_a_filter_tells_apart_integers_that_floats_would_not(tmp_path):
    first = 2**60
    shards = write_shards(tmp_path, [12], lambda n: {**labelled(n), "json": {"id": first + n}})

    assert numbers(module(None, shards, val_filter=f"id == {first + 5}").val_dataloader()) == [5]
