"""The shipped configs, and those of released versions, under LightningCLI."""

import csv
import inspect
import json
import zlib
from pathlib import Path

import lightning.pytorch.cli
import pytest
import torch
import yaml

import train_example
from examples.digits import write_digits
from tests.helpers.making import png, rich, write_files, write_folders, write_shards
from tests.helpers.processes import REPOSITORY, run, run_in_session
from tests.helpers.training import UnifiedRecorder, recorded
from wdsmodule import ConfigError, ImageDataModule, pack
from wdsmodule.tools.inputs import load_datamodule

BASE = REPOSITORY / "configs/base.yaml"
SHIPPED = sorted(set((REPOSITORY / "configs").glob("*.yaml")) - {BASE})
DATA_OVERLAYS = [REPOSITORY / f"configs/data/{name}.yaml" for name in ("digit_folds", "digit_shards", "imagenet")]
RELEASED = sorted(REPOSITORY.glob("tests/promised/configs/*/*.yaml"))
LATENT_FOLDERS = [*REPOSITORY.glob("tests/promised/configs/*/latents"), REPOSITORY / "configs/latents"]
LATENT_CONFIGS = list({tuple(map(Path.read_text, sorted(own.iterdir()))): own for own in LATENT_FOLDERS}.values())
CONFIGS = list({path.read_text(): path for path in [*RELEASED, *SHIPPED]}.values())
ONE_STEP = [
    *("--trainer.accelerator=cpu", "--trainer.devices=1", "--trainer.strategy=auto", "--trainer.precision=32"),
    *("--trainer.max_steps=1", "--trainer.logger=false", "--trainer.enable_checkpointing=false"),
    *("--trainer.num_sanity_val_steps=1", "--data.batch_size=4", "--data.num_workers=0"),
]

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(ImageNet-1k has|args parameter is intended)")]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    root = tmp_path_factory.mktemp("configs")
    write_digits(root / "data/digits")
    for split in ("train", "val"):
        pack(root / "data/digits" / split, root / "data/shards" / split, cache_dir=root / "cache")
    write_shards(root / "imagenet_shards", [8], name="imagenet1k-train-{:04d}.tar")
    write_shards(root / "imagenet_shards", [4], name="imagenet1k-validation-{:02d}.tar")
    names = [f"{split}/n{label:08d}/0.JPEG" for split in ("train", "val") for label in range(1000)]
    write_files(root / "imagenet_folders", dict.fromkeys(names, png(0)))
    return root


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: str(path.relative_to(REPOSITORY)))
def test_every_config_trains_a_step(config, prepared, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(prepared / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMAGENET", str(prepared / config.stem))
    without_download = ["--model.pretrained=false", "--trainer.limit_val_batches=1"] * (config.stem == "finetune")
    with_checkpoints = ["--trainer.enable_checkpointing=true"] * (config.stem == "folds")
    cli = train_example.main(["fit", f"--config={config}", *ONE_STEP, *without_download, *with_checkpoints])

    assert cli.trainer.global_step == 1
    assert torch.isfinite(cli.trainer.callback_metrics["train_loss"])
    default_lr = inspect.signature(type(cli.model)).parameters["lr"].default
    assert cli.model.lr == yaml.safe_load(config.read_text())["model"].get("init_args", {}).get("lr", default_lr)
    assert (tmp_path / f"samples/{config.stem}.png").exists() == (
        config.stem in ("c2i", "t2i", "control", "img2dataset")
    )


@pytest.mark.parametrize(
    ("name", "epochs", "has_learnt"),
    [
        ("super_resolution", 4, lambda metrics: metrics["val_error"] < 0.8 * metrics["val_bicubic_error"]),
        ("embedding", 3, lambda metrics: metrics["val_precision_at_1"] > 0.9 and metrics["train_loss"] < 0.1),
    ],
)
def test_the_small_models_learn(name, epochs, has_learnt, prepared, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(prepared / "data")
    monkeypatch.chdir(tmp_path)
    cli = train_example.main(["fit", f"--config={REPOSITORY}/configs/{name}.yaml", f"--trainer.max_epochs={epochs}"])

    assert has_learnt(cli.trainer.callback_metrics), cli.trainer.callback_metrics


def test_each_configs_data_gives_the_same_batches_over_any_other(prepared, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(prepared / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMAGENET", str(prepared / "imagenet_shards"))
    overlays = [*DATA_OVERLAYS, *(path for path in SHIPPED if path.stem != "imagenet_folders")]

    def first_batches(*configs):
        dm = load_datamodule(*configs)
        dm.batch_size, dm.num_workers = 4, 0
        return next(iter(dm.train_dataloader())), next(iter(dm.val_dataloader()), None)

    def as_plain(batches):
        return json.dumps(batches, default=lambda tensor: zlib.crc32(tensor.numpy().tobytes()))

    for overlay in overlays:
        alone = as_plain(first_batches(overlay))
        assert [under.name for under in overlays if as_plain(first_batches(under, overlay)) != alone] == []


@pytest.mark.parametrize("data", DATA_OVERLAYS, ids=lambda path: path.stem)
def test_the_base_trains_with_each_data_overlay_and_all_options(data, prepared, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(prepared / "data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IMAGENET", str(prepared / "imagenet_shards"))
    configs = [BASE, DATA_OVERLAYS[0], data, *sorted(REPOSITORY.glob("configs/options/*.yaml"))]

    cli = train_example.main(["fit", *(f"--config={path}" for path in configs), *ONE_STEP])

    assert torch.isfinite(cli.trainer.callback_metrics["train_loss"])
    assert cli.datamodule.recipe == {"name": "torchvision_v2", "flip_p": 0.0}
    assert (cli.datamodule.fold is None) == (data != DATA_OVERLAYS[0])


def test_another_data_file_swaps_the_experiment_and_soft_targets_train(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = f"class_path: wdsmodule.ImageDataModule\ninit_args: {{train_dir: {prepared}/imagenet_shards, recipe: deit}}"
    write_files(tmp_path, {"data.yaml": data})
    cli = train_example.main(
        ["fit", "--model=Classifier", "--model.arch=small", "--data=data.yaml", "--data.image_size=16", *ONE_STEP]
    )

    assert cli.model.hparams.num_classes == 3
    assert next(iter(cli.datamodule.train_dataloader()))[1].shape == (4, 3)
    assert torch.isfinite(cli.trainer.callback_metrics["train_loss"])


@pytest.mark.parametrize("package", ["torchvision.transforms", "torchvision.transforms.v2"])
def test_torchvisions_transforms_compose_by_class_path(package, prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = f"""
        class_path: wdsmodule.ImageDataModule
        init_args:
          train_dir: {prepared}/imagenet_shards
          train_transform:
            class_path: torchvision.transforms.v2.Compose
            init_args:
              transforms:
                - {{class_path: {package}.RandomResizedCrop, init_args: {{size: 10}}}}
                - {{class_path: {package}.RandomHorizontalFlip}}
    """
    path = write_files(tmp_path, {"data.yaml": data}) / "data.yaml"
    cli = train_example.main(["fit", "--model=Classifier", "--model.arch=small", f"--data={path}", *ONE_STEP])
    inspected = load_datamodule(path)
    inspected.batch_size, inspected.num_workers = 4, 0

    for dm in (cli.datamodule, inspected):
        assert next(iter(dm.train_dataloader()))[0].shape == (4, 3, 10, 10)


def test_the_unified_packages_cli_takes_the_same_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shards = write_shards(tmp_path / "shards", [8])
    data = ["--data=wdsmodule.GenericDataModule", f"--data.train_dir={shards}", "--data.output=dict"]
    arguments = ["fit", f"--model.log={tmp_path / 'log'}", *data, *ONE_STEP]
    lightning.pytorch.cli.LightningCLI(UnifiedRecorder, ImageDataModule, subclass_mode_data=True, args=arguments)

    assert [len(step) for step in recorded(tmp_path / "log")] == [4]


def test_the_demo_counts_each_held_out_digit_once_and_warns_of_nothing(prepared):
    config = REPOSITORY / "configs/demo.yaml"
    output = run(REPOSITORY / "train_example.py", "fit", "--config", config, "--trainer.max_epochs=1", cwd=prepared)

    assert output.splitlines()[-1].endswith("over 360 samples")
    assert not [line for line in output.splitlines() if "Warning" in line]


@pytest.mark.parametrize(
    ("data", "finding"),
    [
        ("{train_dir: x, recipe: ADM}", "There is no recipe 'ADM'"),
        ("{class_path: GenericDataModule, init_args: {val_split: 2}}", "val_split=2"),
        ("{train_dri: x}", "train_dri"),
        ("[]", "no data section"),
    ],
)
def test_a_mistake_in_a_config_is_named_with_its_file(data, finding, tmp_path):
    with pytest.raises(ConfigError, match=f"(?s)bad.yaml.*{finding}"):
        load_datamodule(write_files(tmp_path, {"bad.yaml": f"data: {data}"}) / "bad.yaml")


def test_a_named_recipes_field_is_overridden_on_the_command_line(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = f"class_path: wdsmodule.ImageDataModule\ninit_args: {{train_dir: {prepared}/imagenet_shards, recipe: deit}}"
    write_files(tmp_path, {"data.yaml": data})
    model = ["--model=Classifier", "--model.arch=small"]
    cli = train_example.main(["fit", *model, "--data=data.yaml", "--data.recipe.mixup_alpha=0.1", *ONE_STEP])

    for dm in (cli.datamodule, load_datamodule("config.yaml")):
        assert dm.recipe == {"name": "deit", "mixup_alpha": 0.1}
    assert dict(cli.datamodule.hparams)["recipe"]["name"] == "deit"


def test_the_example_scores_each_validation_set_apart(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sets = {"ants": write_files(tmp_path / "ants", {"ant/1.png": png(1)}), "all": write_folders(tmp_path / "all", 7)}
    data = ["--data=ImageDataModule", f"--data.train_dir={sets['all']}", "--data.image_size=8", "--data.allow=overlap"]
    named = json.dumps({name: str(path) for name, path in sets.items()})
    cli = train_example.main(
        ["fit", "--model=Classifier", "--model.arch=small", *data, f"--data.val_dir={named}", *ONE_STEP]
    )
    metrics = cli.trainer.callback_metrics

    assert (metrics["val_samples/ants"], metrics["val_samples/all"]) == (1, 7)
    assert metrics["val_accuracy/ants"] in (0, 1)


@pytest.mark.parametrize("configs", LATENT_CONFIGS, ids=lambda path: str(path.relative_to(REPOSITORY)))
def test_the_latent_example_encodes_on_two_ranks_and_trains_from_the_result(configs, prepared, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/digits").symlink_to(prepared / "data/digits")
    monkeypatch.chdir(tmp_path)
    encoding = ["predict", f"--config={configs}/encode.yaml", "--trainer.strategy=ddp_fork"]
    assert run_in_session(train_example.main, encoding).exitcode == 0
    cli = train_example.main(["fit", f"--config={configs}/train.yaml", *ONE_STEP])
    latent, text = cli.datamodule.train_ds[0]

    assert (len(cli.datamodule.train_ds), latent.shape, text.shape) == (1437, (4, 4, 4), (32,))
    assert torch.isfinite(cli.trainer.callback_metrics["train_loss"])
    assert (tmp_path / "samples/latent.png").exists()


def test_the_generative_arguments_in_yaml(tmp_path):
    shards = write_shards(tmp_path / "shards", [6], rich)
    table = write_files(tmp_path, {"new.csv": "score,long\n" + "".join(f"{n},new {n}\n" for n in range(6))}) / "new.csv"
    text = f"""
        train_dir: {shards}
        batch_size: 6
        num_workers: 0
        image_key: png
        target_type: t2i
        target_key: {{long: 1, txt: 0}}
        join:
          - {{path: {table}, on: score}}
          - {{class_path: wdsmodule.Join, init_args: {{path: {shards}, unmatched: keep}}}}
          - {shards}
    """
    dm = load_datamodule(write_files(tmp_path, {"data.yaml": text}) / "data.yaml")

    assert sorted(next(iter(dm.train_dataloader()))[1]) == [f"new {n}" for n in range(6)]


@pytest.mark.slow
def test_the_folds_config_predicts_each_digit_once_with_a_model_that_has_not_seen_its_group(
    prepared, tmp_path, monkeypatch
):
    (tmp_path / "data").symlink_to(prepared / "data")
    monkeypatch.chdir(tmp_path)
    groups = {
        row["file_name"]: row["run"] for row in csv.DictReader(Path("data/digits/grouped.csv").read_text().splitlines())
    }
    keys = []
    for fold in range(5):
        flags = [
            f"--config={REPOSITORY}/configs/folds.yaml",
            f"--data.fold={fold}",
            f"--trainer.default_root_dir={fold}/run",
        ]
        flags += ["--data.num_workers=0", "--trainer.max_steps=1", "--trainer.enable_progress_bar=false"]
        train_example.main(["fit", *flags])
        train_example.main(
            ["predict", *flags, f"--ckpt_path={fold}/run/checkpoints/model.ckpt", f"--trainer.callbacks.out={fold}.csv"]
        )
        keys.append([row["key"] for row in csv.DictReader(Path(f"{fold}.csv").read_text().splitlines())])

    assert sorted(key for own in keys for key in own) == sorted(groups)
    assert sum(len({groups[key] for key in own}) for own in keys) == len(set(groups.values()))
