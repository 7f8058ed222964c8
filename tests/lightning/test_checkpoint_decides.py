"""The labels, the held-out samples, the preprocessing and `exclude` of a run outlast changes of its data and config."""

import re
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torchvision import transforms

from tests.helpers.making import key, png, write_files, write_folders, write_shards, write_table
from tests.helpers.reading import module, number
from tests.helpers.training import WEIGHTS_ONLY, trainer
from wdsmodule import ConfigError, GenericDataModule, ImageDataModule, ImageNetDataModule

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
GO_ON = {"on_changed_resume": "continue"}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated, self.images, self.order = {}, {}, {}, []

    def training_step(self, batch):
        self.trained |= zip(batch["key"], batch["target"].tolist(), strict=True)
        self.order += batch["key"]
        return self.weight * batch["image"].mean()

    def validation_step(self, batch):
        self.validated |= zip(batch["key"], batch["target"].tolist(), strict=True)
        self.images |= zip(batch["key"], batch["image"].tolist(), strict=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


class Run:
    """Each fit is one epoch further than the last, and goes on from its checkpoint."""

    def __init__(self, path):
        self.path, self.epochs = path, 0

    def fit(self, dm, **options):
        fitter = trainer(**{"max_epochs": self.epochs + 1, **options})
        fitter.fit(model := Model(), dm, ckpt_path=self.path if self.epochs else None)
        fitter.save_checkpoint(self.path)
        self.epochs += 1
        return model

    def validate(self, dm):
        trainer().validate(model := Model(), dm, ckpt_path=self.path, verbose=False)
        return model


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "last.ckpt")


WRITERS = {"folders": write_folders, "table": write_table, "shards": lambda root, count: write_shards(root, [count])}


@pytest.mark.parametrize("options", [{}, {"fold": 1}])
@pytest.mark.parametrize("container", WRITERS)
def test_data_that_grows_is_trained_on_and_validation_stays_what_it_was(tmp_path, run, container, options):
    def data(count, **more):
        return module(WRITERS[container](tmp_path / "data", count), val_split=0.25, batch_size=1, **options, **more)

    first = run.fit(data(24))
    with pytest.raises(ConfigError, match=r"the data has changed \(18 samples before, 25 samples now\).*'continue'"):
        run.fit(data(31))
    assert run.validate(data(31)).validated == first.validated

    for later in (run.fit(data(31, **GO_ON)), run.fit(data(31))):
        assert later.validated == first.validated
        assert len(later.trained) == 25
        assert not later.trained.keys() & first.validated.keys()


def test_a_new_sample_of_a_held_out_group_is_not_trained_on(tmp_path, run):
    def data(count, **more):
        return module(write_table(tmp_path / "data", count), val_split=0.2, split_by="score", batch_size=1, **more)

    groups = {name[5] for name in run.fit(data(20)).validated}
    later = run.fit(data(30, **GO_ON))

    assert sorted(later.validated) == [f"{key(n)}.png" for n in range(30) if str(n % 10) in groups]
    assert len(later.trained) == 24


def test_samples_that_were_numbered_anew_are_refused_even_with_consent(tmp_path, run):
    run.fit(module(write_shards(tmp_path / "a", [24]), val_split=0.25))
    shifted = write_shards(tmp_path / "b", [30], lambda n: {"png": png(n + 3), "cls": n % 3})

    with pytest.raises(ConfigError, match="name other images than they did"):
        run.fit(module(shifted, val_split=0.25, **GO_ON))


@pytest.mark.parametrize(
    ("before", "finding"), [({"val_split": 0.25, "split_seed": 1}, "split_seed=1"), ({}, "nothing")]
)
def test_another_split_is_refused_even_with_consent(tmp_path, run, before, finding):
    run.fit(module(folders := write_folders(tmp_path / "data", 24), **before))

    with pytest.raises(ConfigError, match=finding):
        run.fit(module(folders, val_split=0.25, **GO_ON))


def test_a_new_class_gets_the_next_label_and_a_lost_one_keeps_its_place(tmp_path, run):
    run.fit(module(write_folders(tmp_path / "a", 12)))
    grown = write_files(tmp_path / "b", {f"{name}/0.png": png(0) for name in ("aphid", "bee", "cat")})

    for options in (GO_ON, {}):
        trained = run.fit(dm := module(grown, batch_size=1, **options)).trained
        assert trained == {"bee/0.png": 1, "cat/0.png": 2, "aphid/0.png": 3}
        assert dm.classes == ["ant", "bee", "cat", "aphid"]
    with pytest.raises(ConfigError, match="'aphid' has the label 0 here, and 3 in the checkpoint"):
        run.fit(module(grown, batch_size=1, classes=["aphid", "bee", "cat"], **GO_ON))


def test_data_that_is_assigned_during_a_run_keeps_its_labels_and_held_out_samples(tmp_path):
    class Grows(pl.Callback):
        def on_train_epoch_end(self, trainer, model):
            write_files(tmp_path, {f"aphid/{n}.png": png(n) for n in range(5)})
            trainer.datamodule.train_dir = tmp_path

    dm = module(write_folders(tmp_path, 24), val_split=0.25, batch_size=1)
    trainer(max_epochs=2, callbacks=[Grows()]).fit(model := Model(), dm)

    assert (len(model.trained), len(model.validated)) == (23, 6)
    assert not model.trained.keys() & model.validated.keys()
    assert {name.partition("/")[0]: label for name, label in model.trained.items()} == {
        "ant": 0,
        "bee": 1,
        "cat": 2,
        "aphid": 3,
    }


def test_a_validation_set_that_has_shrunk_needs_consent(tmp_path, run):
    train, val = write_folders(tmp_path / "train", 12), write_folders(tmp_path / "val", 6, first=20)
    run.fit(module(train, val))
    next(val.rglob("*.png")).unlink()

    with pytest.raises(ConfigError, match=r"validation set has changed \(6 samples before, 5 now\)"):
        run.fit(module(train, val))
    assert len(run.fit(module(train, val, **GO_ON)).validated) == 5


def test_exclude_comes_from_the_checkpoint_and_may_only_grow(tmp_path, run):
    shards = write_shards(tmp_path / "data", [12])
    run.fit(module(shards, exclude=[key(0)]))

    assert key(0) not in run.fit(module(shards)).trained
    with pytest.raises(ConfigError, match=r"exclude has lost \['s00000'\]"):
        run.fit(module(shards, exclude=[key(1)]))
    assert not run.fit(module(shards, exclude=[key(0), key(1)])).trained.keys() & {key(0), key(1)}
    assert len(run.fit(module(shards, exclude=[], **GO_ON)).trained) == 12


@pytest.mark.parametrize("kind", [ImageDataModule, GenericDataModule])
def test_preprocessing_that_is_not_set_comes_from_the_checkpoint_until_another_run_begins(tmp_path, run, kind):
    train, val = write_folders(tmp_path / "train", 6), write_folders(tmp_path / "val", 3, first=20)
    first = run.fit(module(train, val, recipe="clip", image_size=10, val_resize_size=12))
    bare = kind(train, val, batch_size=3, num_workers=0, output="dict")

    assert run.validate(bare).images == first.images
    assert run.fit(kind(train, val, batch_size=3, num_workers=0, output="dict")).images == first.images
    trainer().fit(fresh := Model(), bare)
    assert len(fresh.images["cat/s00020.png"][0]) == (224 if kind is ImageDataModule else 256)


def test_a_transform_cannot_come_from_the_checkpoint_and_is_asked_for(tmp_path, run):
    train, val = write_folders(tmp_path / "train", 6), write_folders(tmp_path / "val", 3, first=20)
    own = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    first = run.fit(module(train, val, train_transform=own))

    with pytest.raises(ConfigError, match="train_transform was set and is now unset"):
        run.validate(module(None, val))
    assert run.validate(module(None, val, train_transform=own)).images == first.images


@pytest.mark.parametrize("kind", [GenericDataModule, ImageNetDataModule])
def test_the_base_class_loads_the_checkpoint_of_a_preset(tmp_path, run, kind):
    for split in ("train", "val"):
        write_shards(tmp_path / "data" / split, [6])
    paths = [tmp_path / "data"] if kind is ImageNetDataModule else [tmp_path / "data/train", tmp_path / "data/val"]
    first = run.fit(kind(*paths, batch_size=6, num_workers=0, image_size=8, output="dict"))

    (batch,) = ImageDataModule.load_from_checkpoint(run.path, **WEIGHTS_ONLY).val_dataloader()
    assert batch["image"].tolist() == list(first.images.values())


class SavesAt(pl.Callback):
    def __init__(self, path, hook, epoch, batch=None):
        def save(trainer, model, *arguments):
            if trainer.current_epoch == epoch and batch in (None, *arguments[-1:]):
                trainer.save_checkpoint(path)

        setattr(self, hook, save)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("batch", range(7))
def test_a_checkpoint_from_within_an_accumulated_step_gives_the_same_weights(tmp_path, batch, hook):
    shards, path = write_shards(tmp_path / "data", [14]), tmp_path / "a.ckpt"
    options = {"accumulate_grad_batches": 3, "max_epochs": 3}
    (first := trainer(callbacks=[SavesAt(path, hook, 1, batch)], **options)).fit(
        whole := Model(), module(shards, batch_size=2)
    )

    (second := trainer(**options)).fit(resumed := Model(), module(shards, batch_size=2), ckpt_path=path)

    assert resumed.weight.item() == pytest.approx(whole.weight.item())
    assert resumed.order == whole.order[-len(resumed.order) :]
    assert second.global_step == first.global_step


@pytest.mark.parametrize("limit", [{}, {"max_steps": 1000}])
@pytest.mark.parametrize("batch_size", [2, 12])
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"])
def test_another_batch_size_at_an_epochs_end_loses_and_repeats_nothing(tmp_path, hook, batch_size, limit):
    shards, path = write_shards(tmp_path / "data", [24]), tmp_path / "a.ckpt"
    saves = SavesAt(path, hook, 2 if hook == "on_train_end" else 1, 3 if hook == "on_train_batch_end" else None)
    trainer(callbacks=[saves], max_epochs=2, **limit).fit(Model(), module(shards, shards))

    trainer(max_epochs=4, **limit).fit(
        resumed := Model(), module(shards, shards, batch_size=batch_size), ckpt_path=path
    )

    assert [sorted(resumed.order[:24]), sorted(resumed.order[24:])] == [list(map(key, range(24)))] * 2


def test_two_loaders_go_on_after_an_epochs_end(tmp_path):
    class Both(pl.LightningDataModule):
        def train_dataloader(self):
            return [module(tmp_path / name, batch_size=2).train_dataloader() for name in ("few", "many")]

    class OnFew(Model):
        def training_step(self, batch):
            return super().training_step(batch[0])

    write_shards(tmp_path / "few", [6])
    write_shards(tmp_path / "many", [20])
    saves = SavesAt(tmp_path / "a.ckpt", "on_train_epoch_end", 0)
    trainer(max_epochs=3, callbacks=[saves]).fit(whole := OnFew(), Both())

    trainer(max_epochs=3).fit(resumed := OnFew(), Both(), ckpt_path=tmp_path / "a.ckpt")

    assert resumed.order == whole.order[20:]


def test_a_checkpoint_is_not_evaluated_on_the_samples_that_its_filter_trained_on(tmp_path, run):
    def fold(score, **options):
        filters = {"train_filter": f"score != {score}", "val_filter": f"score == {score}"}
        return module(table, table, **filters, allow=[], **options)

    table = write_table(tmp_path / "data", 20)
    first = run.fit(fold(0))

    assert run.validate(module(None, table, val_filter="score == 0")).validated == first.validated
    for leak in (partial(run.validate, fold(1)), partial(run.fit, fold(1, **GO_ON))):
        with pytest.raises(ConfigError, match="trained on 2 of the 2 val samples"):
            leak()


@pytest.mark.parametrize(("val_split", "count"), [(0, 12), (0.25, 9)])
def test_a_checkpoint_is_not_evaluated_on_its_training_folder_unless_the_name_says_so(tmp_path, run, val_split, count):
    run.fit(module(folders := write_folders(tmp_path / "data", 12), val_split=val_split))

    with pytest.raises(ConfigError, match=f"trained on {count} of the 12"):
        run.validate(module(None, folders))
    assert len(run.validate(module(None, {"train": folders})).validated) == 12


def test_data_that_is_assigned_between_the_calls_of_one_trainer_keeps_its_held_out_samples(tmp_path):
    dm = module(write_folders(tmp_path / "a", 24), val_split=0.25)
    (fitter := trainer()).fit(model := Model(), dm)
    dm.train_dir = write_files(write_folders(tmp_path / "b", 24), {f"ant/{n}.png": png(n) for n in range(9)})

    fitter.validate(model, dm, verbose=False)
    fitter.fit_loop.max_epochs = 2
    fitter.fit(model, dm)

    assert len(model.validated) == 6
    assert not model.validated.keys() & model.trained.keys()


def test_a_field_changes_the_checkpoints_recipe_and_a_deleted_file_stays_excluded(tmp_path, run):
    train, val = write_folders(tmp_path / "train", 12), write_folders(tmp_path / "val", 3, first=20)
    first = run.fit(module(train, val, recipe="clip", exclude=["ant/s00000.png"]))
    (train / "ant/s00000.png").unlink()

    assert run.fit(dm := module(train, val, recipe={"flip_p": 1}, **GO_ON)).images == first.images
    assert dm.recipe == {"name": "clip", "flip_p": 1}


def test_a_new_trainer_keeps_the_labels_and_held_out_samples_of_the_same_model(tmp_path):
    dm = module(write_folders(tmp_path / "a", 24), val_split=0.25, batch_size=1)
    trainer().fit(model := Model(), dm)
    dm.train_dir = write_files(write_folders(tmp_path / "b", 24), {f"aphid/{n}.png": png(n) for n in range(8)})

    trainer().fit(model, dm)
    trainer().fit(fresh := Model(), dm)

    assert (len(model.validated), len(fresh.validated)) == (6, 8)
    assert [{label for name, label in own.trained.items() if "bee" in name} for own in (model, fresh)] == [{1}, {2}]


def test_a_datamodule_from_a_checkpoint_refuses_another_split_of_its_data(tmp_path, run):
    run.fit(module(write_folders(tmp_path / "data", 24), val_split=0.25))
    load = partial(ImageDataModule.load_from_checkpoint, run.path, **WEIGHTS_ONLY)

    with pytest.raises(ConfigError, match="split_seed=0"):
        trainer().validate(Model(), load(split_seed=5), verbose=False)
    trainer().fit(model := Model(), load(train_dir=write_folders(tmp_path / "other", 12, first=50)))
    assert len(model.validated) == 3


def test_what_is_assigned_at_an_epochs_end_is_in_its_checkpoint(tmp_path, run):
    class Assigns(pl.Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.datamodule.image_size = 10 + trainer.current_epoch
            trainer.datamodule.exclude = [key(0)]
            trainer.save_checkpoint(tmp_path / f"{trainer.current_epoch}.ckpt")

    paths = write_shards(tmp_path / "train", [12]), write_shards(tmp_path / "val", [3], first=20)
    (fitter := trainer(max_epochs=3, callbacks=[Assigns()])).fit(model := Model(), dm := module(*paths))

    fitter.validate(model, dm, ckpt_path=tmp_path / "0.ckpt", verbose=False)
    trainer(max_epochs=2).fit(resumed := Model(), module(*paths), ckpt_path=tmp_path / "0.ckpt")

    assert [len(own.images[key(20)][0]) for own in (model, resumed)] == [10, 10]
    assert key(0) not in resumed.trained


def test_a_trained_sample_that_comes_into_a_held_out_group_is_refused(tmp_path, run):
    def data(patient_of, **options):
        files = {f"{key(n)}.png": png(n) for n in patient_of}
        rows = "".join(f"{key(n)}.png,{n % 2},p{patient}\n" for n, patient in patient_of.items())
        table = write_files(tmp_path / "set", {**files, "rows.csv": "file,label,patient\n" + rows}) / "rows.csv"
        return module(table, val_split=0.2, split_by="patient", batch_size=1, **options)

    patients = {n: n // 2 for n in range(20)}
    first = run.fit(data(patients))
    held = patients[number(min(first.validated))]
    grown = patients | {20: held, 21: 100}
    assert run.fit(data(grown, **GO_ON)).validated.keys() == {*first.validated, f"{key(20)}.png"}

    for moved in (number(min(first.trained)), 21):
        with pytest.raises(ConfigError, match="1 samples have come into groups that the checkpoint holds out"):
            run.fit(data(grown | {moved: held}, **GO_ON))
        with pytest.raises(ConfigError, match="Give each its earlier 'patient'"):
            run.validate(data(grown | {moved: held}))
    assert len(run.validate(data(grown | {21: held}, exclude=[f"{key(21)}.png"])).validated) == len(first.validated) + 1


def test_the_classes_of_a_probe_beside_training_without_labels_are_kept(tmp_path, run):
    def data(name, classes, **options):
        val = write_files(tmp_path / name, {f"{folder}/1.png": png(ord(folder[-1])) for folder in classes})
        return module(shards, val, target_type={"train": "none", "val": "c2i"}, **options)

    shards = write_shards(tmp_path / "set", [6])
    run.fit(data("all", ["a", "b", "c"]))

    assert run.validate(data("some", ["b", "c"])).validated == {"b/1.png": 1, "c/1.png": 2}
    assert run.validate(data("others", ["b", "c", "d"])).validated == {"b/1.png": 0, "c/1.png": 1, "d/1.png": 2}
    assert run.fit(data("more", ["a", "ad", "b", "c"], **GO_ON)).validated == {
        "a/1.png": 0,
        "b/1.png": 1,
        "c/1.png": 2,
        "ad/1.png": 3,
    }


@pytest.mark.parametrize("container", WRITERS)
def test_a_second_fit_reads_the_data_as_it_is_by_then(tmp_path, container):
    dm = module(WRITERS[container](tmp_path / "data", 6))
    trainer().fit(Model(), dm)
    WRITERS[container](tmp_path / "data", 12)
    trainer().fit(model := Model(), dm)

    assert sorted(map(number, model.trained)) == list(range(12))


def test_the_last_summary_of_a_resume_on_grown_data_has_the_checkpoints_split(tmp_path, run, monkeypatch):
    run.fit(module(write_folders(tmp_path / "data", 24), val_split=0.25))
    monkeypatch.setattr("wdsmodule.lightning.image.rank_zero_info", (lines := []).append)
    run.fit(module(write_folders(tmp_path / "data", 48), val_split=0.25, **GO_ON))

    assert re.findall(r"(\d+) samples", lines[-1]) == ["42", "6"]
