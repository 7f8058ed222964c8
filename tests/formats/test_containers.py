"""Every container gives the batches that shards do, and a damaged one gives a clear error or right data."""

import random
import zipfile
import zlib
from itertools import islice

import pytest

import wdsmodule
from tests.helpers.making import Pictures, rich, write_arrow, write_parquet, write_shards, write_zipped_table
from tests.helpers.reading import global_batches, identities, ids_of, module, train_loaders
from tests.helpers.training import Recorder, recorded, trainer
from wdsmodule import DataError

SIZES = [5, 12, 7]
CONTAINERS = {
    "parquet": lambda root: write_parquet(root, SIZES),
    "plain parquet": lambda root: write_parquet(root, SIZES, compression="none"),
    "arrow": lambda root: write_arrow(root, SIZES),
    "compressed arrow": lambda root: write_arrow(root, SIZES, compression="zstd"),
    "zip": lambda root: write_zipped_table(root, 24),
    "deflated zip": lambda root: write_zipped_table(root, 24, method=zipfile.ZIP_DEFLATED),
    "dataset": lambda root: Pictures(24),
}


@pytest.fixture(params=CONTAINERS)
def data(request, tmp_path):
    return CONTAINERS[request.param](tmp_path / "data")


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", SIZES, rich)


def test_the_same_batches_as_shards_on_two_ranks_and_across_a_resume(data, shards):
    expected = global_batches(train_loaders(1, shards), epochs=2)
    list(islice(first := module(data).train_dataloader(), 3))
    resumed = train_loaders(2, data, num_workers=1)
    for loader in resumed:
        loader.load_state_dict(first.state_dict())

    assert global_batches(train_loaders(2, data), epochs=2) == expected
    assert global_batches(resumed, epochs=2) == expected[3:]


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_a_trainer_with_two_ranks_sees_every_sample_once(data, tmp_path):
    trainer(2).fit(Recorder(tmp_path / "log"), module(data, data, num_workers=1))

    for split in ("train", "val"):
        assert sorted(ids_of(recorded(tmp_path / "log", split))) == list(range(24))


def test_other_columns_are_captions_extras_and_filters(data):
    dm = module(None, data, target_type="t2i", extras=["label"], val_filter="score >= 8", batch_size=8)
    (batch,) = dm.val_dataloader()

    assert batch["target"] == [f"caption {n}" for n in (8, 9, 18, 19)]
    assert list(map(int, batch["label"])) == [2, 0, 0, 1]


@pytest.mark.slow
def test_every_command_takes_it(data, tmp_path):
    assert wdsmodule.inspect(data, verify=True)["samples"] == wdsmodule.dump(data, tmp_path / "dump")["samples"] == 24
    assert wdsmodule.bench(data, workers=[0], seconds=0.1, batch_size=4)["baseline"]["images_per_s"] > 0
    wdsmodule.pack(data, tmp_path / "packed", sorted=True)
    (packed,), (direct,) = (module(None, path, batch_size=24).val_dataloader() for path in (tmp_path / "packed", data))

    assert packed["image"].equal(direct["image"])
    assert packed["target"].equal(direct["target"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::wdsmodule.DataWarning")
@pytest.mark.parametrize("kind", [name for name in CONTAINERS if name != "dataset"])
def test_a_cut_or_mutated_file_gives_a_clear_error_or_right_pixels(kind, tmp_path):
    data = CONTAINERS[kind](tmp_path / "data")
    path = data if data.is_file() else sorted(data.iterdir())[1]
    whole, rng = path.read_bytes(), random.Random(0)
    right = {pixels for batch in module(None, data).val_dataloader() for _, pixels in identities(batch)}
    refusals = 0
    for trial in range(60):
        at = rng.randrange(len(whole)) if trial % 3 else len(whole) - 1 - rng.randrange(1500)
        is_cut = trial % 2
        path.write_bytes(whole[:at] if is_cut else whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            dm = module(None, data, target_type="none", cache_dir=tmp_path / str(trial))
            images = [image for batch in dm.val_dataloader() for image in batch["image"]]
        except DataError as error:
            assert path.name in str(error) or str(data) in str(error)
            refusals += 1
            continue
        assert not is_cut
        assert {zlib.crc32(image.numpy().tobytes()) for image in images} <= right
        assert len(images) + len(dm.bad_samples) in (24, 25)  # a file under another name is both missing and unlisted

    assert refusals >= 30
