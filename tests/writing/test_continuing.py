"""A continued prediction never mixes two runs' rows, and never gets stuck."""

import errno
import json
import shutil
import time
from datetime import timedelta

import pyarrow.parquet
import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy
from torchvision.transforms import v2

from tests.helpers.making import labelled, png, rich, write_files, write_folders, write_shards, write_table
from tests.helpers.reading import BUCKETS, logs, module, number
from tests.helpers.training import trainer
from tests.helpers.writing import Predicting, assert_holds_latents_of, by_key, halved, predict
from wdsmodule import ConfigError, DataError, DataWarning, SampleWriter
from wdsmodule.writing.stores import TableStore

pytestmark = pytest.mark.timeout(200)


def begin(data, out, outputs=halved, batches=3, **options):
    with pytest.warns(DataWarning, match="stays unfinished"):
        trainer(callbacks=[SampleWriter(out)], limit_predict_batches=batches).predict(
            Predicting(outputs), module(predict_dir=data, **options), return_predictions=False
        )


def scaled(*steps):
    return v2.Compose([v2.Resize((8, 8)), *steps, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_another_transform_is_refused_or_starts_again(tmp_path, ranks):
    data, out = write_shards(tmp_path / "data", [40]), tmp_path / "out"
    flipped = scaled(v2.RandomHorizontalFlip(1))
    begin(data, out, val_transform=scaled())
    with pytest.raises(Exception, match=r"other values of \['latents'\].*overwrite=True"):
        predict(data, out, val_transform=flipped, ranks=ranks)
    predict(data, out, val_transform=flipped, ranks=ranks, overwrite=True)

    expected = {key: image[:, ::2, ::2] for key, image in by_key(data, val_transform=flipped).items()}
    torch.testing.assert_close(by_key(out), expected)


def test_other_tokens_and_other_joined_data_are_refused(tmp_path):
    data = write_shards(tmp_path / "data", [40])
    begin(data, tmp_path / "out.jsonl", lambda batch: {"tokens": [[1, 2]] * len(batch["key"])})
    with pytest.raises(ConfigError, match="tokens"):
        predict(data, tmp_path / "out.jsonl", lambda batch: {"tokens": [[1, 3]] * len(batch["key"])})

    def captions(last):
        return write_shards(tmp_path / last[:3], [40], lambda n: {"txt": last if n == 39 else "same"})

    begin(data, tmp_path / "out", join=captions("old" * 300), target_type="t2i")
    with pytest.raises(ConfigError, match="other joined data"):
        predict(data, tmp_path / "out", join=captions("new" * 9000), target_type="t2i")


@pytest.mark.parametrize("options", [{}, {"recipe": BUCKETS}, {"batch_size": 2}])
def test_rounding_is_no_difference_and_overwrite_then_continues(tmp_path, options):
    data, out = write_shards(tmp_path / "data", [60], rich), tmp_path / "out"
    recipe = {name: value for name, value in options.items() if name == "recipe"}
    begin(data, out, batches=5, **recipe)
    model = predict(data, out, lambda batch: {"latents": halved(batch)["latents"] * 1.005}, overwrite=True, **options)

    assert len(set(model.predicted)) < 45
    assert sorted(map(number, by_key(out, **({"recipe": BUCKETS} if recipe else {})))) == list(range(60))


def test_random_values_that_have_moved_beyond_their_spread_are_refused(tmp_path):
    generator = torch.Generator().manual_seed(0)

    def around(mean):
        return lambda batch: {"drawn": mean + torch.randn(len(batch["key"]), 9, generator=generator)}

    begin(data := write_shards(tmp_path / "data", [40]), tmp_path / "out", around(0))

    with pytest.raises(ConfigError, match=r"other values of \['drawn'\]"):
        predict(data, tmp_path / "out", around(5))


def test_a_model_that_draws_at_random_goes_on(tmp_path):
    def outputs(batch):
        return {"drawn": torch.rand(len(batch["key"]), 9), "fixed": batch["target"]}

    begin(data := write_shards(tmp_path / "data", [40]), tmp_path / "out", outputs)
    with logs(r"\['drawn'\] come out differently each time"):
        model = predict(data, tmp_path / "out", outputs, overwrite=True)

    assert len(set(model.predicted)) < 40 == len(by_key(tmp_path / "out"))


def test_the_comparison_can_be_turned_off(tmp_path):
    begin(data := write_shards(tmp_path / "data", [40]), out := tmp_path / "out.jsonl", lambda batch: batch["target"])
    writer = SampleWriter(out, compare_rows=False)
    trainer(callbacks=[writer]).predict(Predicting(lambda batch: batch["target"] + 5), module(predict_dir=data))

    assert {json.loads(line)["prediction"] >= 5 for line in out.read_text().splitlines()} == {False, True}


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_bad_samples_that_pile_up_in_the_remainder_do_not_stop_it(tmp_path, ranks):
    data = write_shards(
        tmp_path / "data", [400], lambda n: {"png": b"x", "cls": 0} if n in (3, 28, 53, 78, 103) else labelled(n)
    )
    begin(data, tmp_path / "out", batches=65)
    predict(data, tmp_path / "out", ranks=ranks)

    assert_holds_latents_of(tmp_path / "out", data)


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_rows_of_a_job_that_ran_twice_are_kept_once(tmp_path, name):
    data = write_shards(tmp_path / "data", [40])
    begin(data, tmp_path / "a" / name, batches=2)
    begin(data, tmp_path / "b" / name, batches=4, batch_size=5)
    ours, twins = (next((tmp_path / own).rglob("job.json")) for own in "ab")
    for path in twins.parent.glob("*.[pj][ao][ru]*"):
        shutil.copy(path, ours.with_name(json.loads(ours.read_text())["run"] + path.name))
    predict(data, out := tmp_path / "a" / name)

    if out.suffix:
        assert [json.loads(line)["key"] for line in out.read_text().splitlines()] == list(by_key(data))
    else:
        assert_holds_latents_of(out, data)


def test_overwrite_gets_out_of_a_damaged_workspace(tmp_path):
    begin(data := write_shards(tmp_path / "data", [40]), out := tmp_path / "out")
    next(out.rglob("job.json")).write_text("")
    with pytest.raises(ConfigError, match="overwrite=True"):
        predict(data, out)
    predict(data, out, overwrite=True)

    assert_holds_latents_of(out, data)


def test_a_full_disk_is_explained_and_what_is_done_is_kept(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    data, out = write_shards(tmp_path / "data", [40]), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr("wdsmodule.writing.tars.write_manifest", full)
        with pytest.raises(DataError, match="out cannot be written: No space left on device"):
            predict(data, out)

    assert len(set(predict(data, out).predicted)) < 10
    assert_holds_latents_of(out, data)


@pytest.mark.slow
def test_the_first_rank_may_take_longer_than_a_collective_waits(tmp_path, monkeypatch):
    files = TableStore.files
    monkeypatch.setattr(TableStore, "files", lambda *given: time.sleep(7) or files(*given))
    strategy = DDPStrategy(start_method="fork", timeout=timedelta(seconds=5))
    trainer(2, strategy=strategy, callbacks=[SampleWriter(out := tmp_path / "out.jsonl")]).predict(
        Predicting(halved), module(predict_dir=write_shards(tmp_path / "data", [9])), return_predictions=False
    )

    assert len(out.read_text().splitlines()) == 9


def test_a_csv_joins_back_whatever_its_keys_begin_with_and_knows_its_data(tmp_path):
    photos = write_files(tmp_path / "photos", {name: png(n) for n, name in enumerate(["-a.png", "=b.png", "c.png"])})
    predict(photos, out := tmp_path / "out.csv", lambda batch: {"score": [0.0, 1.0, 2.0]}, target_type="none")
    options = {"join": out, "target_type": "value", "target_key": "score"}

    assert by_key(photos, "target", **options) == {"-a.png": 0, "=b.png": 1, "c.png": 2}
    other = write_files(tmp_path / "other", {name: png(9) for name in ["-a.png", "=b.png", "c.png"]})
    with pytest.raises(ConfigError, match="written from other data"):
        by_key(other, **options)


def test_parquet_keeps_each_precision(tmp_path):
    def outputs(batch):
        thirds = torch.full((len(batch["key"]), 2), 1 / 3, dtype=torch.double)
        return {"single": thirds.float(), "score": thirds[:, 0].float(), "double": thirds}

    predict(write_folders(tmp_path / "data", 6), out := tmp_path / "out.parquet", outputs)
    schema = pyarrow.parquet.read_schema(out)

    assert (schema.field("single").type.value_type, schema.field("score").type) == (pyarrow.float32(),) * 2
    assert schema.field("double").type.value_type == pyarrow.float64()


def test_a_name_like_a_files_is_said_to_become_a_directory(tmp_path):
    with logs("emb.npy will be a directory of shards"):
        SampleWriter(tmp_path / "emb.npy")


def test_an_output_still_knows_its_table_when_the_cache_format_has_changed(tmp_path, monkeypatch, recwarn):
    table = write_table(tmp_path / "table", 6)
    with monkeypatch.context() as released:
        released.setattr("wdsmodule.formats.table._TABLE_VERSION", 0)
        predict(table, tmp_path / "out")

    assert len(by_key(table, join=tmp_path / "out", image_key="latents")) == 6
    assert not [own for own in recwarn if "other data" in str(own.message)]


def test_masks_that_were_predicted_for_a_table_join_it_until_its_images_change(tmp_path):
    table, out = write_table(tmp_path / "table", 6), tmp_path / "out"
    predict(table, out, lambda batch: {"mask": torch.zeros(6, 4, 4)})
    options = {"join": out, "target_type": "value", "target_key": "mask", "image_key": "file_name"}

    assert len(by_key(table, **options)) == 6
    write_files(table, {"s00000.png": png(99, 20, 20)})
    with pytest.raises(ConfigError, match="other data"):
        by_key(table, **options, cache_dir=tmp_path / "next start")
