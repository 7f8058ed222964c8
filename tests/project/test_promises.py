"""What released versions offered and stored goes on working. Files in promised/ are added, and never changed."""

import shutil
import tarfile

import pytest

import wdsmodule
from tests.helpers.making import CLASSES, key, rich
from tests.helpers.promises import PROMISED, SHARDS, Keys, flags, orders, promised, second_node, shown, signatures
from tests.helpers.reading import module
from tests.helpers.training import WEIGHTS_ONLY, trainer
from wdsmodule.formats.source import ReadOptions
from wdsmodule.hashing import digest_of
from wdsmodule.storage.fetch import stat
from wdsmodule.storage.location import literal

ORDERS = promised("orders-v1.json")


SIGNATURES = [(path.name, name) for path in sorted(PROMISED.glob("signatures*.json")) for name in promised(path.name)]
MODULES_WITH_SPELT_DEFAULTS = [
    (file, name)
    for file, name in SIGNATURES
    if name.endswith("DataModule") and ["recipe", "KEYWORD_ONLY", "None"] not in promised(file)["ImageDataModule"]
]


@pytest.mark.parametrize(("file", "name"), SIGNATURES)
def test_calls_go_on_meaning_the_same(file, name):
    before, now = promised(file)[name], signatures()[name]
    if name == "ImageDataModule":  # the changelog has the upgrade step
        before = [*before[:4], *([parameter, "KEYWORD_ONLY", default] for parameter, _, default in before[4:])]
    # These defaults are now None, which stands for the same values. The changelog has the step for `mask_fill`.
    unset = ("recipe", "exif_transpose", "mask_fill")
    unset += ("image_size",) if name == "GenericDataModule" else ()
    if name == "ImageNetDataModule":  # which takes it among ImageDataModule's keywords
        before = [parameter for parameter in before if parameter[0] != "num_classes"]
    before = [[parameter, kind, "None" if parameter in unset else default] for parameter, kind, default in before]
    positional = [parameter for parameter in before if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    added = [parameter for parameter in now if parameter not in before]

    assert now[: len(positional)] == positional
    assert [parameter for parameter in before if parameter not in now] == []
    assert [name for name, kind, default in added if default == "required" and kind != "VAR_POSITIONAL"] == []


@pytest.mark.parametrize(("file", "name"), MODULES_WITH_SPELT_DEFAULTS)
def test_unset_arguments_stand_for_the_released_defaults(file, name, tmp_path):
    (tmp_path / "train").mkdir()
    dm = getattr(wdsmodule, name)(tmp_path)
    released = {
        parameter: default for parameter, _, default in promised(file)["ImageDataModule"] + promised(file)[name]
    }

    assert (repr(dm.recipe), repr(dm.exif_transpose)) == (released["recipe"], released["exif_transpose"])


@pytest.mark.parametrize("file", sorted(path.name for path in PROMISED.glob("flags*.json")))
def test_commands_keep_their_flags_and_choices(file):
    now = flags()
    for command, before in promised(file).items():
        for flag, choices in before.items():
            assert set(choices) <= set(now[command][flag]), (command, flag)


@pytest.fixture
def arguments(tmp_path, server):
    shutil.copytree(SHARDS, tmp_path / "served")
    return orders(tmp_path, f"{server.url}/served/")


@pytest.mark.parametrize("name", ORDERS)
def test_samples_come_in_the_released_order(name, arguments):
    loader = second_node(arguments[name]).train_dataloader()

    assert [shown(batch) for _ in range(2) for batch in loader] == ORDERS[name]["batches"]


@pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
@pytest.mark.parametrize("name", ORDERS)
def test_a_released_state_resumes_at_its_next_batch(name, arguments):
    loader = second_node(arguments[name]).train_dataloader()
    loader.load_state_dict(ORDERS[name]["state after two"])
    rest = ORDERS[name]["batches"][2:]

    assert [shown(batch) for _ in range(2) for batch in loader][: len(rest)] == rest


@pytest.mark.filterwarnings("ignore:The global seed")
@pytest.mark.parametrize("file", ["step-8-v1.ckpt", "step-8-0.2.ckpt"])
def test_a_released_checkpoint_resumes_under_a_trainer(tmp_path, file):
    whole, resumed = Keys(tmp_path), Keys(tmp_path)
    trainer(max_epochs=2).fit(whole, datamodule=module(SHARDS, seed=5))
    checkpoint = PROMISED / file  # of a run with the seed 5
    trainer(max_epochs=2).fit(resumed, datamodule=module(SHARDS), ckpt_path=checkpoint, **WEIGHTS_ONLY)

    assert resumed.seen == whole.seen[8:]


def test_a_released_manifest_gives_counts_and_classes_without_downloading_all(arguments, server):
    dm = module(arguments["remote"]["train"], batch_size=1)

    assert dm.classes == CLASSES
    assert not server.fetches
    assert len(dm.train_dataloader()) == 38
    assert list(server.fetches) == ["served/shard-000000.tar"]  # for the probe


def test_released_shards_open_whole(tmp_path):
    report = wdsmodule.inspect(SHARDS, verify=True)
    batch = next(iter(module(None, SHARDS, batch_size=64, extras=["name", "txt", "json:score"]).val_dataloader()))
    found = sorted(
        zip(batch["name"], batch["target"].tolist(), batch["txt"], batch["json:score"].tolist(), strict=True)
    )

    assert not report["bad_samples"]
    assert found == [(key(n), n % 3, rich(n)["txt"], n % 10) for n in range(38)]


def test_a_released_index_in_the_cache_does_no_harm(cache):
    shard = SHARDS / "shard-000000.tar"
    name = digest_of("index", 1, stat(literal(str(shard)), ReadOptions().access).identity, None)
    (place := cache / "indexes" / name[:2] / name).parent.mkdir(parents=True)
    shutil.copy(PROMISED / "shard-000000-v1.index", place)
    batch = next(iter(module(None, shard, batch_size=64, extras=["png"]).val_dataloader()))
    with tarfile.open(shard) as archive:
        stored = [(member.name, archive.extractfile(member).read()) for member in archive if ".png" in member.name]

    assert [(f"{name}.png", data) for name, data in zip(batch["key"], batch["png"], strict=True)] == stored


def test_a_released_checkpoint_rebuilds_its_datamodule(monkeypatch):
    monkeypatch.chdir(PROMISED)
    dm = wdsmodule.ImageDataModule.load_from_checkpoint("step-8-0.2.ckpt")

    assert (dm.train_dir, dm.seed, dm.classes) == ("shards", 5, CLASSES)
    assert len(dm.train_dataloader()) == len(module(SHARDS).train_dataloader())


@pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
@pytest.mark.parametrize("how", ["alone", "joined"])
def test_a_released_output_of_the_sample_writer_opens_whole(how):
    """Each sample's latent is filled with the number in its key, and its score is half of that."""
    written = PROMISED / "written-0.2"
    path, join = (written, None) if how == "alone" else (SHARDS, written)
    dm = module(None, path, join=join, batch_size=64, image_key="latents", extras=["half"])
    batch = next(iter(dm.val_dataloader()))
    numbers = [int(name) for name in batch["key"]]
    original = next(iter(module(None, SHARDS, batch_size=64).val_dataloader()))

    assert sorted(zip(batch["key"], batch["target"].tolist(), strict=True)) == sorted(
        zip(original["key"], original["target"].tolist(), strict=True)
    )
    assert batch["image"].flatten(1).tolist() == [[number] * 8 for number in numbers]
    assert batch["half"].tolist() == [number / 2 for number in numbers]
    assert dm.classes == CLASSES
