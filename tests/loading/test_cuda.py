"""The CUDA path on a real GPU. `make gpu-test` runs these."""

import gc
import time
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torchvision import transforms

from tests.helpers.making import encoded, npy, photo, write_shards
from tests.helpers.reading import assert_odd_tensors_on, module, odd_tensors
from tests.helpers.training import trainer
from wdsmodule.loading.feeder import READY_BATCHES

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.timeout(120),
]

GPU_CYCLES_PER_MS = 2_000_000
FLOAT_TRANSFORM = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor(), torch.clone])


def sample(number):
    return {
        "jpg": encoded(photo(number), "JPEG"),
        "cls": number % 3,
        "txt": f"caption {number}",
        "json": {"score": number / 4},
        "latent.npy": npy(np.full((4, 8, 8), number, np.float16)),
    }


def lengths(captions):
    return {"input_ids": [[len(caption), 1] for caption in captions]}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), [40, 56], sample)


def small(shards, **options):
    return module(shards, shards, **{"batch_size": 8, "image_size": 32, "num_workers": 2, **options})


def assert_same(found, expected):
    for batch, reference in zip(found, expected, strict=True):
        assert batch["key"] == reference["key"]
        tensors = [{n: v for n, v in b.items() if n not in ("key", "caption")} for b in (batch, reference)]
        torch.testing.assert_close(*tensors, rtol=0, atol=2e-6, check_device=False)  # mixup rounds differently


KINDS = {
    "torchvision_v1": {"recipe": "torchvision_v1", "extras": ["json:score"]},
    "noise": {"recipe": "trivial_augment", "random_erasing_p": 0.7},
    "zeros and mixing": {"recipe": "torchvision_v2", "random_erasing_p": 0.7},
    "deit": {"recipe": "deit"},
    "buckets": {"recipe": "aspect_buckets", "image_size": 128},
    "tokens": {"recipe": "adm", "target_type": "t2i", "tokenizer": lengths, "target_dropout": 0.3},
    "arrays": {"image_key": "latent.npy"},
    "float transform": {"train_transform": FLOAT_TRANSFORM, "val_transform": FLOAT_TRANSFORM},
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_on_the_gpu_equal_those_on_the_cpu(shards, kind, workers):
    expected = list(small(shards, **KINDS[kind], num_workers=0).train_dataloader())
    found = list(small(shards, **KINDS[kind], num_workers=workers).train_dataloader().to("cuda"))

    assert all(batch["image"].is_cuda for batch in found)
    assert_same(found, expected)


def nested(samples):
    return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)


@pytest.mark.parametrize("workers", [0, 2])
def test_tensors_of_every_kind_keep_their_kind(shards, workers):
    odd, jagged = (
        next(iter(small(shards, collate_fn=own, num_workers=workers).train_dataloader().to("cuda")))
        for own in (odd_tensors, nested)
    )

    assert_odd_tensors_on(torch.device("cuda"), odd)
    assert (jagged.is_cuda, [len(row) for row in jagged.unbind()]) == (True, [2, 3])


def test_unmixed_pixels_are_equal_to_the_last_bit(shards):
    options = {"recipe": "torchvision_v1", "random_erasing_p": 0.5}
    on_cpu, on_gpu = (small(shards, **options).train_dataloader().to(device) for device in ("cpu", "cuda"))

    assert all(a["image"].equal(b["image"].cpu()) for a, b in zip(on_cpu, on_gpu, strict=True))


def test_a_batch_stays_whole_while_a_slow_gpu_still_has_to_read_it(shards):
    """The loop drops each batch long before the GPU gets to it, so memory that is reused too early would show."""
    expected = [batch["image"] for batch in small(shards, num_workers=0).train_dataloader()]
    copies = []
    for batch in small(shards).train_dataloader().to("cuda"):
        torch.cuda._sleep(50 * GPU_CYCLES_PER_MS)
        copies.append(batch["image"].clone())
        del batch

    assert all(copy.cpu().equal(image) for copy, image in zip(copies, expected, strict=True))


def test_the_model_waits_for_a_batch_that_is_still_being_finished(shards, monkeypatch):
    expected = [batch["image"] for batch in small(shards, num_workers=0).train_dataloader()]
    divide = torch.div
    monkeypatch.setattr(torch, "div", lambda *values: torch.cuda._sleep(30 * GPU_CYCLES_PER_MS) or divide(*values))
    copies = [batch["image"].clone() for batch in small(shards).train_dataloader().to("cuda")]

    assert all(copy.cpu().equal(image) for copy, image in zip(copies, expected, strict=True))


def test_a_loader_resumes_at_the_batch_after_the_last_one_handed_over(shards):
    expected = list(small(shards, recipe="deit").train_dataloader())
    first, second = (small(shards, recipe="deit").train_dataloader().to("cuda") for _ in range(2))
    begun = list(islice(first, 3))
    second.load_state_dict(first.state_dict())

    assert_same([*begun, *second], expected)


@contextmanager
def synchronising_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_synchronises_the_device(shards, kind):
    dm = small(shards, **KINDS[kind])
    with synchronising_forbidden():
        batches = [*dm.train_dataloader().to("cuda"), *dm.val_dataloader().to("cuda")]
        with pytest.raises(RuntimeError, match="synchronizing"):
            batches[0]["image"].sum().item()


def test_device_memory_stays_bounded_when_the_loop_never_waits_for_the_gpu(shards):
    loader = small(shards, recipe="adm", image_size=512, num_workers=6, train_size=8 * 60).train_dataloader()
    batch_bytes = 8 * 3 * 512 * 512 * 4
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for batch in loader.to("cuda"):
        torch.cuda._sleep(60 * GPU_CYCLES_PER_MS)
        batch["image"].sum()

    # About READY_BATCHES + 5 are in use. The allocator rounds up and keeps some; without a bound there would be 60.
    assert torch.cuda.memory_reserved() - before <= 3 * (READY_BATCHES + 5) * batch_bytes
    loader.close()


def test_closing_frees_the_waiting_batches(shards):
    gc.collect()
    before = torch.cuda.memory_allocated()
    loader = small(shards).train_dataloader().to("cuda")
    next(iter(loader))
    time.sleep(0.5)
    waiting = torch.cuda.memory_allocated()
    loader.close()

    assert waiting > before == torch.cuda.memory_allocated()


@pytest.mark.parametrize("workers", [0, 2])
def test_cuda_as_the_default_device_changes_nothing(shards, workers):
    options = {"train_transform": FLOAT_TRANSFORM, "num_workers": workers}
    expected = list(small(shards, **options).train_dataloader())
    torch.set_default_device("cuda")
    try:
        found = list(small(shards, **options).train_dataloader().to("cuda"))
    finally:
        torch.set_default_device("cpu")  # after None, torch 2.7 can no longer tell its default

    assert_same(found, expected)


class Keeper(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(batch)
        return (self.weight * batch["image"].mean()).sum()

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_a_trainer_with_nccl_trains_validates_and_resumes(shards, tmp_path):
    loader = small(shards).train_dataloader()
    expected = [*loader, *loader]
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
    options = {"accelerator": "cuda", "strategy": "ddp", "max_epochs": 2}
    whole, rest = Keeper(), Keeper()
    try:
        trainer(**options, callbacks=[saving], enable_checkpointing=True).fit(whole, small(shards))
        assert torch.distributed.get_backend() == "nccl"
        trainer(**options).fit(rest, small(shards), ckpt_path=tmp_path / "step=5.ckpt")
    finally:
        torch.distributed.destroy_process_group()

    assert_same(whole.trained, expected)
    assert_same(rest.trained, expected[5:])
    assert_same(whole.validated, 2 * list(small(shards).val_dataloader()))


def test_a_hook_before_the_transfer_gets_a_pinned_host_batch(shards):
    class Hooked(Keeper):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert batch["image"].is_pinned()
            assert batch["target"].numpy().max() < 3
            return batch

    trainer(accelerator="cuda").fit(model := Hooked(), small(shards))

    assert model.trained[0]["image"].is_cuda
    assert_same(model.trained, list(small(shards).train_dataloader()))


def test_workers_start_beside_garbage_that_holds_cuda_tensors(shards):
    def collecting(image):
        gc.collect()
        return FLOAT_TRANSFORM(image)

    loader = small(shards, train_transform=collecting, train_size=16).train_dataloader()
    gc.disable()
    try:
        garbage = [next(iter(small(shards, num_workers=0).train_dataloader().to("cuda")))]
        garbage.append(garbage)
        del garbage
        assert len(list(loader)) == 2
    finally:
        gc.enable()
