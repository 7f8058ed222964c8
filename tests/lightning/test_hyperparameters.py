"""The arguments reach `hparams`, loggers and checkpoints, and a checkpoint builds the DataModule again."""

import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from omegaconf import OmegaConf

from tests.helpers.making import CLASSES, png, write_files, write_folders, write_shards
from tests.helpers.reading import identities, module, noisy
from tests.helpers.training import WEIGHTS_ONLY, Recorder, trainer
from wdsmodule import (
    ConfigError,
    DeiTRecipe,
    GenericDataModule,
    ImageDataModule,
    ImageFolderDataModule,
    ImageNetDataModule,
    Limits,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*ImageNet-1k has")


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [12], name="train-{}.tar")


def checkpoint_of(dm, tmp_path, model=None, **options):
    fitter = trainer(**options)
    fitter.fit(model or Recorder(tmp_path / "log"), dm)
    fitter.save_checkpoint(path := tmp_path / "last.ckpt")
    return path


def first_epoch(dm):
    loader = dm.train_dataloader()
    loader.set_epoch(7)
    return [identities(batch) for batch in loader]


def test_hparams_and_attributes_are_one_store(shards):
    dm = module(shards, train_transform=noisy)
    hparams = dm.hparams
    hparams.batch_size = 4
    dm.seed = 3
    hparams.update(val_crop_size=16)

    assert (dm.batch_size, hparams["seed"], dm.val_crop_size) == (4, 3, 16)
    assert hparams.train_transform is noisy
    assert len(dm.train_dataloader()) == 3
    with pytest.raises(ConfigError, match="batch_size=0"):
        dm.hparams.batch_size = 0


SMALL = {"batch_size": 6, "num_workers": 0, "output": "dict"}
BUILDERS = {
    "named recipe": lambda data: module(data, recipe="clip", limits=Limits(retries=1), train_filter=["cls >= 0"]),
    "recipe object": lambda data: module(data, recipe=DeiTRecipe(mixup_alpha=0.3, scale=(0.5, 1), repeats=1)),
    "timm": lambda data: module(data, recipe="timm:resnet18.a1_in1k"),
    "generic": lambda data: GenericDataModule(data, image_size=16, train_crop_size=8, **SMALL),
    "imagenet": lambda data: ImageNetDataModule(data, image_size=8, **SMALL),
    "folders": lambda data: ImageFolderDataModule(write_folders(data / "folders", 12), image_size=8, **SMALL),
}


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_checkpoint_rebuilds_the_datamodule(kind, shards, tmp_path):
    dm = BUILDERS[kind](shards)
    dm.seed = 5
    rebuilt = type(dm).load_from_checkpoint(checkpoint_of(dm, tmp_path), **WEIGHTS_ONLY)

    assert dict(rebuilt.hparams) == dict(dm.hparams)
    assert first_epoch(rebuilt) == first_epoch(dm)


def test_what_a_checkpoint_cannot_hold_is_named_and_can_be_given_again(shards, tmp_path):
    dm = module(shards, train_transform=noisy, target_transform=abs)
    path = checkpoint_of(dm, tmp_path)
    with pytest.raises(ConfigError, match="lacks train_transform and target_transform"):
        ImageDataModule.load_from_checkpoint(path, **WEIGHTS_ONLY)
    rebuilt = ImageDataModule.load_from_checkpoint(path, train_transform=noisy, target_transform=abs, **WEIGHTS_ONLY)

    assert first_epoch(rebuilt) == first_epoch(dm)


class Clashing(Recorder):
    def __init__(self, log, batch_size=99, num_classes=7, num_workers=0):
        super().__init__(log)
        self.save_hyperparameters("batch_size", "num_classes", "num_workers")


@pytest.mark.filterwarnings("ignore:.*seems to hold a secret")
def test_the_logger_gets_plain_settings_without_secrets_or_clashes(shards, tmp_path, server):
    write_files(shards, {"sizes.json": {"train-0.tar": 12}})
    dm = module(f"{server.url}/shards/train-0.tar?token=hunter2", num_classes=3, recipe=DeiTRecipe(repeats=1))
    logger = pl.loggers.CSVLogger(tmp_path)
    path = checkpoint_of(dm, tmp_path, Clashing(tmp_path / "log"), logger=logger)
    text = Path(logger.log_dir, "hparams.yaml").read_text()
    logged = yaml.safe_load(text)

    assert (logged["batch_size"], logged["data/batch_size"], logged["data/num_classes"]) == (99, 6, 3)
    assert (logged["num_workers"], logged["image_size"], logged["recipe"]["name"]) == (0, 8, "deit")
    assert "hunter2" not in text + repr(torch.load(path, weights_only=True))
    with pytest.raises(ConfigError, match="lacks train_dir"):
        ImageDataModule.load_from_checkpoint(path, **WEIGHTS_ONLY)


class PerGpu(ImageDataModule):
    """Its `batch_size` means something else than ours, and it settles `train_dir` itself."""

    def __init__(self, root, batch_size=2, **kwargs):
        super().__init__(f"{root}/train-0.tar", batch_size=3 * batch_size, num_workers=0, output="dict", **kwargs)


class SavesAfter(ImageDataModule):
    def __init__(self, root, batch_size=2, image_size=8):
        super().__init__(root, batch_size=3 * batch_size, image_size=image_size, num_workers=0, output="dict")
        self.save_hyperparameters()


class SavesBefore(ImageDataModule):
    def __init__(self, root, batch_size=2, image_size=8):
        self.save_hyperparameters()
        size = 3 * self.hparams.batch_size
        super().__init__(root, batch_size=size, image_size=image_size, num_workers=0, output="dict")


@pytest.mark.parametrize("kind", [PerGpu, SavesAfter, SavesBefore])
def test_a_subclass_is_rebuilt_from_the_arguments_of_its_own_constructor(kind, shards, tmp_path):
    dm = kind(str(shards), batch_size=2, image_size=16)
    rebuilt = kind.load_from_checkpoint(checkpoint_of(dm, tmp_path), **WEIGHTS_ONLY)

    assert (dm.hparams.root, dm.hparams.batch_size, dm.hparams.recipe) == (str(shards), 2, "trivial_augment")
    assert (rebuilt.batch_size, rebuilt.image_size) == (6, 16)
    assert first_epoch(rebuilt) == first_epoch(dm)


class Labels(Recorder):
    def predict_step(self, batch):
        return [self.trainer.datamodule.classes[label] for label in batch["target"]]


@pytest.mark.parametrize("how", ["ckpt_path", "ckpt_path with the old config", "load_from_checkpoint"])
def test_predicting_takes_the_class_names_from_the_checkpoint(how, tmp_path):
    training = write_folders(tmp_path / "train", 12)
    path = checkpoint_of(module(training), tmp_path)
    shutil.rmtree(training)
    photos = write_files(tmp_path / "photos", {"cat/1.png": png(1)})
    if how == "load_from_checkpoint":
        dm, path = ImageDataModule.load_from_checkpoint(path, predict_dir=photos, **WEIGHTS_ONLY), None
    else:
        dm = module(training if "config" in how else None, predict_dir=photos)

    assert trainer().predict(Labels(tmp_path), dm, ckpt_path=path) == [["cat"]]
    assert (dm.classes, dm.num_classes) == (CLASSES, 3)


def test_fine_tuning_on_other_data_takes_that_datas_classes(tmp_path):
    path = checkpoint_of(module(write_folders(tmp_path / "train", 12)), tmp_path)
    other = write_files(tmp_path / "other", {"owl/1.png": png(1), "yak/2.png": png(2)})

    assert ImageDataModule.load_from_checkpoint(path, train_dir=other, **WEIGHTS_ONLY).classes == ["owl", "yak"]


def test_omegaconf_mappings_and_lists_are_taken_as_they_are(shards, tmp_path):
    arguments = {
        "train_dir": [str(shards)],
        "val_dir": {"one": str(shards), "two": [str(shards)]},
        "limits": {"max_pixels": 1000},
        "recipe": {"name": "torchvision_v1", "scale": [0.5, 1.0], "mean": [0, 0, 0]},
        "classes": CLASSES,
        "extras": ["cls"],
        "allow": ["overlap"],
        "image_size": 8,
        **SMALL,
    }
    dm = ImageDataModule(**OmegaConf.create(arguments))
    saved = torch.load(checkpoint_of(dm, tmp_path), weights_only=True)["datamodule_hyper_parameters"]

    assert dm.limits == Limits(max_pixels=1000)
    assert first_epoch(dm) == first_epoch(ImageDataModule(**arguments))
    assert (saved["val_dir"], saved["recipe"]) == (arguments["val_dir"], arguments["recipe"])
