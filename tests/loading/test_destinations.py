"""Device placement and stream order, checked without a GPU: `meta` is the device, and streams write a log."""

import threading
from contextlib import contextmanager, nullcontext

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import SingleDeviceStrategy

from tests.helpers.making import write_shards
from tests.helpers.reading import assert_odd_tensors_on, module, odd_tensors
from tests.helpers.training import trainer
from wdsmodule import ImageDataModule
from wdsmodule.loading import device
from wdsmodule.loading.device import CudaDevice, Placement
from wdsmodule.loading.feeder import THREAD_NAME

META = torch.device("meta")


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [48])


class Cuda:
    """Stands in for `torch.cuda`, and refuses what would be a race or a wait on a GPU."""

    def __init__(self):
        self.local = threading.local()
        self.default = Stream()
        self.pinned, self.uploads, self.guarded = [], [], []

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    @contextmanager
    def stream(self, stream):
        self.local.stream = stream
        yield
        del self.local.stream

    def pinned_empty_like(self, tensor, dtype):
        self.pinned.append(torch.empty_like(tensor, dtype=dtype))
        return self.pinned[-1]

    def pin_memory(self, tensor):
        self.pinned.append(tensor.clone())
        return self.pinned[-1]

    def upload(self, tensor, non_blocking):
        assert non_blocking
        assert any(tensor is pinned for pinned in self.pinned)
        assert self.current_stream() is not self.default
        assert threading.current_thread().name == THREAD_NAME
        self.current_stream().queued += 1


class Stream:
    def __init__(self, device=None):
        self.queued, self.recorded, self.awaited = 0, [], []

    def record_event(self, event=None):
        event = event or Event()
        event.after = self.queued
        self.recorded.append(event)
        return event

    def wait_event(self, event):
        self.awaited.append(event)


class Event:
    def __init__(self, blocking=False):
        self.after = None

    def synchronize(self):
        assert threading.current_thread().name == THREAD_NAME


@pytest.fixture
def cuda(monkeypatch):
    fake, move = Cuda(), torch.Tensor.to

    def to(tensor, device=None, non_blocking=False, **others):
        if others:
            return move(tensor, device, **others)
        if device == META and tensor.device != META and tensor.layout == torch.strided:
            fake.upload(tensor, non_blocking)
        with torch._C.DisableTorchFunctionSubclass():
            moved = move(tensor, device)
        return moved if type(tensor) is torch.Tensor else moved.as_subclass(type(tensor))

    stand_ins = {"Stream": Stream, "Event": Event, "stream": fake.stream, "current_stream": fake.current_stream}
    for name, stand_in in {**stand_ins, "device": nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: fake.guarded.append((tensor, stream)))
    monkeypatch.setattr(device, "pinned_empty_like", fake.pinned_empty_like)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: fake.pin_memory(tensor))
    monkeypatch.setattr(Placement, "destination", lambda placement: CudaDevice(placement.device))
    return fake


def test_a_batch_is_a_few_transfers_on_a_side_stream_that_the_model_then_waits_for(shards, cuda):
    loader = module(shards, recipe="deit", random_erasing_p=1.0, num_workers=1).train_dataloader().to(META)
    for step, batch in enumerate(loader, start=1):
        transfers_awaited = cuda.default.awaited[-1].after

        assert transfers_awaited == 1 + 5 * step  # mean and std once; then pixels, noise, targets and the mixing
        for name in ("image", "target"):
            assert batch[name].device == META
            assert any(tensor is batch[name] and stream is cuda.default for tensor, stream in cuda.guarded)
    loader.close()

    assert len(cuda.default.awaited) == 8


def test_tensors_of_every_kind_keep_their_kind(shards, cuda):
    (batch,) = module(shards, batch_size=48, num_workers=1, collate_fn=odd_tensors).train_dataloader().to(META)

    assert_odd_tensors_on(META, batch)
    assert any(own.dtype == torch.bfloat16 and own.tolist() == [0.5, 2] for own in cuda.pinned)


class OnMeta(SingleDeviceStrategy):
    def __init__(self):
        super().__init__("cpu")

    @property
    def root_device(self):
        return META

    def setup_environment(self):
        pass

    def reduce(self, tensor, *arguments, **named):
        return torch.ones(())  # Lightning reads the total of the loaders' lengths, which a meta tensor does not hold

    def model_to_device(self):
        pass


class Model(pl.LightningModule):
    def predict_step(self, batch):
        return batch["image"].device


def before_transfer(self, batch, dataloader_idx):
    self.seen = batch["image"].device
    return batch


def own_transfer(self, batch, device, dataloader_idx):
    self.seen = batch["image"].device
    return {"image": batch["image"].to(device)}


HOOKS = {"on_before_batch_transfer": before_transfer, "transfer_batch_to_device": own_transfer}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("owner", ["model", "datamodule"])
def test_a_hook_before_the_transfer_gets_a_host_batch(shards, owner, hook):
    bases = {"model": Model, "datamodule": ImageDataModule}
    kinds = {**bases, owner: type("Hooked", (bases[owner],), {hook: HOOKS[hook]})}
    model, dm = kinds["model"](), kinds["datamodule"](predict_dir=shards, num_workers=1, output="dict", image_size=8)

    assert trainer(strategy=OnMeta()).predict(model, dm) == [META]
    assert {"model": model, "datamodule": dm}[owner].seen == torch.device("cpu")


def test_without_such_a_hook_the_loader_moves_the_batch(shards):
    class Strategy(OnMeta):
        def batch_to_device(self, batch, *arguments, **named):
            return batch

    assert trainer(strategy=Strategy()).predict(Model(), module(predict_dir=shards, batch_size=48)) == [META]
