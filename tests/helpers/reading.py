"""Ways to see what a loader delivers."""

import logging.handlers
import random
import re
import warnings
import zlib
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from wdsmodule import AspectBucketsRecipe, DataWarning, GenericDataModule, ImageDataModule
from wdsmodule.formats.detection import find
from wdsmodule.formats.source import ReadOptions
from wdsmodule.loading.driver import FixedDriver
from wdsmodule.sampling.schedule import Ranks, Task
from wdsmodule.seeding import GlobalSeeds

BUCKETS = AspectBucketsRecipe(buckets=[(8, 8), (6, 10), (10, 6)])


def module(train=None, val=None, **options):
    """A DataModule with small, dict batches, and no workers unless asked. One set may serve as both splits."""
    batch = {} if "per_device_batch_size" in options else {"batch_size": 6}
    is_one_set = train is not None and train is val
    size = {} if any(options.get(f"{split}_transform") is not None for split in ("train", "val")) else {"image_size": 8}
    defaults = {**batch, **size, "num_workers": 0, "output": "dict", "allow": ["overlap"] * is_one_set}
    return ImageDataModule(train, val, **{**defaults, **options})


@contextmanager
def logs(pattern):
    """Expect a line in the package's log, and no warning. Give the lines that match."""
    records, lines = logging.handlers.BufferingHandler(capacity=10**6), []
    logging.getLogger("wdsmodule").addHandler(records)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", DataWarning)
            yield lines
    finally:
        logging.getLogger("wdsmodule").removeHandler(records)
    lines += [record.getMessage() for record in records.buffer if re.search(pattern, record.getMessage())]
    assert lines, f"{pattern!r} is not in {[record.getMessage() for record in records.buffer]}"


def number(key):
    return int(re.search(r"s(\d{5})", key)[1])


def numbers(batches):
    return [number(key) for batch in batches for key in batch["key"]]


def identities(batch):
    """Each sample's number, and a checksum of its pixels."""
    images = batch["image"].float().numpy()
    return [(number(key), zlib.crc32(image.tobytes())) for key, image in zip(batch["key"], images, strict=True)]


def as_rank(dm, rank, size, nodes=1):
    """Make `dm` act as one rank of several, without processes."""
    dm.plain_driver = FixedDriver(Ranks(rank, size, nodes))
    return dm


def train_loaders(size, *paths, nodes=1, **options):
    return [as_rank(module(*paths, **options), rank, size, nodes).train_dataloader() for rank in range(size)]


def global_batches(loaders, epochs=1):
    """Each step's samples over all ranks, sorted."""
    steps = (step for _ in range(epochs) for step in zip(*loaders, strict=True))
    return [sorted(chain.from_iterable(map(identities, step))) for step in steps]


def ids_of(steps):
    return [sample for step in steps for sample, _ in step]


def read(path, target_type="c2i", train=None, **options):
    """Return validation's targets and mean colours, and the DataModule."""
    dm = GenericDataModule(train, path, target_type, **{"image_size": 8, "num_workers": 0, **options})
    dm.setup("validate")
    found = []
    for images, targets in dm.val_dataloader():
        found += zip(targets.tolist() if torch.is_tensor(targets) else targets, colours(images), strict=True)
    return found, dm


def targets(path, target_type="c2i", **options):
    return [target for target, _ in read(path, target_type, **options)[0]]


def samples(path, **options):
    source = find(path, ReadOptions(main_field=options.pop("image_key", None), **options), None)[0].open()
    return [(sample.key, sample.fields) for sample in source.read(np.arange(len(source)))]


def noisy(image):
    tensor = v2.functional.to_image(v2.RandomCrop(8)(image)).float()
    return tensor + random.random() + np.random.rand()


def generic(train=None, val=None, **options):
    """As `module`, with values in [-1, 1], no target unless asked, and all of validation in one batch."""
    recipe = {} if options.get("train_transform") and options.get("val_transform") else {"recipe": "adm"}
    defaults = {"target_type": "none", **recipe, "batch_size": 1, "val_batch_size": 64}
    return module(train, val, **{**defaults, **options})


def only_batch(loader):
    (batch,) = loader
    return batch


def samples_with_their_seeds(shards, transform, **options):
    """Return each sample alone, with the seeds that its transform got."""
    loader = module(None, shards, val_transform=transform, val_batch_size=1, **options).val_dataloader()
    for number, batch in enumerate(loader):
        rng = random.Random(loader.schedule().step(Task(0, number, len(loader))).seeds[0])
        rng.random(), rng.random()
        yield number, batch, GlobalSeeds.draw(rng)


def colours(images):
    """The mean colour of each image in [-1, 1]."""
    return list(map(tuple, ((images.mean(dim=(2, 3)) + 1) * 127.5).round().int().tolist()))


def odd_tensors(samples):
    """A collate_fn whose tensors lose something if they are only copied."""
    images = torch.stack([sample["image"] for sample in samples])
    return {
        "channels last": images.contiguous(memory_format=torch.channels_last),
        "mask": tv_tensors.Mask(images[:, 0] > 0),
        "sparse": torch.eye(3).to_sparse(),
        "packed": torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False),
        "bfloat16": torch.tensor([0.5, 2], dtype=torch.bfloat16),
    }


def assert_odd_tensors_on(device, batch):
    packed = batch.pop("packed")
    assert {own.device.type for own in (*batch.values(), packed.data, packed.sorted_indices)} == {device.type}
    assert (packed.batch_sizes.tolist(), type(batch["mask"]), batch["sparse"].is_sparse) == (
        [2, 1],
        tv_tensors.Mask,
        True,
    )
    assert batch["channels last"].is_contiguous(memory_format=torch.channels_last)
