"""Lightning's callbacks, `all_gather`, and tensor parallelism in other loops."""

import json
from types import SimpleNamespace

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from accelerate import Accelerator
from pytorch_lightning import callbacks

from tests.helpers.making import labelled, write_shards
from tests.helpers.processes import free_port, run
from tests.helpers.reading import as_rank, module, numbers
from tests.helpers.training import Recorder, UnifiedRecorder, trainer
from wdsmodule import ConfigError, for_accelerate


class Normed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Flatten(), torch.nn.Linear(192, 2))
        self.head = torch.nn.Linear(2, 1)
        self.seen = []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, len(batch["key"])))
        return self.head(self.backbone(batch["image"])).mean()

    def validation_step(self, batch):
        self.log("loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD([weight for weight in self.parameters() if weight.requires_grad], 0.01)


CALLBACKS = {
    "BackboneFinetuning": lambda: callbacks.BackboneFinetuning(1),
    "DeviceStatsMonitor": callbacks.DeviceStatsMonitor,
    "EarlyStopping": lambda: callbacks.EarlyStopping("loss", patience=1),
    "GradientAccumulationScheduler": lambda: callbacks.GradientAccumulationScheduler({1: 2}),
    "LearningRateMonitor": callbacks.LearningRateMonitor,
    "ModelCheckpoint": lambda: callbacks.ModelCheckpoint(every_n_train_steps=2),
    "ModelPruning": lambda: callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"]),
    "ModelSummary": callbacks.ModelSummary,
    "OnExceptionCheckpoint": lambda: callbacks.OnExceptionCheckpoint("."),
    "StochasticWeightAveraging": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1),
    "Timer": lambda: callbacks.Timer("00:01:00:00"),
    "TQDMProgressBar": callbacks.TQDMProgressBar,
    "WeightAveraging": lambda: callbacks.WeightAveraging(),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in CALLBACKS if hasattr(callbacks, name)])
def test_a_callback_sees_the_epochs_that_it_sees_with_a_dataloader(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shards = write_shards(tmp_path / "data", [18])
    dm = module(shards, shards)
    stock = [torch.utils.data.DataLoader(samples, 6) for samples in (dm.train_ds, dm.val_ds)]
    options = {"max_epochs": 3, "enable_checkpointing": True, "enable_progress_bar": True}

    def seen(*data):
        fitter = trainer(callbacks=[CALLBACKS[name]()], logger=pl.loggers.CSVLogger("."), **options)
        fitter.fit(model := Normed(), *data)
        return model.seen, fitter.global_step

    assert seen(dm) == seen(*stock)


@pytest.mark.parametrize(("package", "model"), [(pl, Recorder), (lightning.pytorch, UnifiedRecorder)])
def test_a_prediction_writer_gets_the_indices_of_the_samples_in_each_batch(tmp_path, package, model):
    class Writer(package.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, batch_indices, batch, *_):
            pairs.append((batch_indices, numbers([batch])))

    pairs = []
    shards = write_shards(tmp_path / "data", [30], lambda n: {"png": b"cut"} if n == 7 else labelled(n))

    trainer(package=package, callbacks=[Writer()]).predict(model(tmp_path), module(predict_dir=shards))

    assert len(pairs) == 5
    assert all(indices == delivered for indices, delivered in pairs)


@pytest.mark.parametrize("options", [{}, {"sample_transform": dict}, {"num_workers": 1}])
def test_padded_batches_are_equal_on_all_ranks_and_mark_their_repeats(tmp_path, options):
    shards = write_shards(tmp_path, [23], lambda n: {**labelled(n), "png": b"cut"} if n == 7 else labelled(n))
    loaders = [
        as_rank(module(None, shards, pad_evaluation=True, **options), rank, 2).val_dataloader() for rank in (0, 1)
    ]

    batches = [batch for step in zip(*loaders, strict=True) for batch in step]

    assert {(len(batch["image"]), len(batch["target"]), len(batch["key"])) for batch in batches} == {(3, 3, 3)}
    is_padding = torch.cat([batch["padding"] for batch in batches]).tolist()
    kept = [number for number, pads in zip(numbers(batches), is_padding, strict=True) if not pads]
    assert sorted(kept) == [number for number in range(23) if number != 7]


class Gathering(Recorder):
    def validation_step(self, batch):
        targets, padding = self.all_gather(batch["target"]), self.all_gather(batch["padding"])
        self.log("samples", float(len(targets[~padding])), reduce_fx="sum")


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_all_gather_works_on_padded_batches(tmp_path):
    dm = module(None, write_shards(tmp_path / "data", [23]), pad_evaluation=True)

    assert trainer(2).validate(Gathering(tmp_path), dm, verbose=False) == [{"samples": 23}]


TENSOR_PARALLEL = """
import json, os, sys
from types import SimpleNamespace
import torch
from accelerate import Accelerator
from lightning_fabric.strategies.model_parallel import _setup_device_mesh
from wdsmodule import ImageDataModule, for_accelerate

shards, loop, group = sys.argv[1], sys.argv[2], int(sys.argv[3])
accelerator = Accelerator(cpu=True)
dm = ImageDataModule(shards, shards, 4, 0, image_size=8, output="dict", allow="overlap")
train, val = dm.train_dataloader(), dm.val_dataloader()
if loop == "fabric":
    _setup_device_mesh(4 // group, group, 4, torch.device("cpu"))
else:  # Accelerate itself sets up tensor parallelism only on GPUs
    accelerator.state.parallelism_config = SimpleNamespace(tp_size=group, cp_size=1)
    train, val = (for_accelerate(loader, accelerator) for loader in (train, val))
    assert sum(len(accelerator.gather_for_metrics(batch["target"])) for batch in val) == 12
with open(f"{shards}/{os.environ['RANK']}.keys", "w") as file:
    json.dump([key for batch in train for key in batch["key"]], file)
torch.distributed.barrier()
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("loop", "group"), [("fabric", 2), ("fabric", 4), ("accelerate", 2)])
def test_the_ranks_of_a_tensor_parallel_group_get_the_same_batches(tmp_path, loop, group):
    shards = write_shards(tmp_path / "data", [12])
    (script := tmp_path / "loop.py").write_text(TENSOR_PARALLEL)

    run(
        "-m", "torch.distributed.run", "--nproc-per-node=4", f"--master-port={free_port()}", script, shards, loop, group
    )

    keys = [json.loads((shards / f"{rank}.keys").read_text()) for rank in range(4)]
    assert all(keys[rank] == keys[rank - rank % group] for rank in range(4))
    trained = [key for of_group in keys[::group] for key in of_group]
    assert len(trained) == len(set(trained)) == 12


@pytest.fixture
def accelerator():
    yield (made := Accelerator(cpu=True))
    made.state._reset_state(reset_partial_state=True)  # or the ranks that later tests fork would each be alone


def test_deepspeed_is_told_each_ranks_batch_size(tmp_path, monkeypatch, accelerator):
    config = {"train_micro_batch_size_per_gpu": "auto"}
    monkeypatch.setattr(type(accelerator.state), "deepspeed_plugin", SimpleNamespace(deepspeed_config=config))
    shards = write_shards(tmp_path, [12])

    for_accelerate(as_rank(module(shards), 0, 2).train_dataloader(), accelerator)

    assert config == {"train_micro_batch_size_per_gpu": 3}
    with pytest.raises(ConfigError, match="is 3, but each rank gets 6"):
        for_accelerate(module(shards).train_dataloader(), accelerator)
