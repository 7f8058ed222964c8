"""A map-style Dataset in the place of a path."""

import os
import random
from itertools import islice

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from tests.helpers.making import CLASSES, Pictures, flat, noise, png, write_files, write_folders, write_shards
from tests.helpers.reading import generic, logs, module, numbers, only_batch, read, targets
from wdsmodule import AspectBucketsRecipe, ConfigError
from wdsmodule.tools.inputs import load_datamodule


class Items(torch.utils.data.Dataset):
    def __init__(self, item, samples=3):
        self.item, self.samples = item, samples

    def __len__(self):
        return self.samples

    def __getitem__(self, n):
        return self.item(n)


FORMS = {
    "PIL": lambda n: Image.fromarray(noise(n)),
    "array": noise,
    "tensor": lambda n: torch.from_numpy(noise(n)).permute(2, 0, 1),
    "bytes": png,
    "undecoded": lambda n: {"bytes": png(n), "path": None},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gets_the_recipe(tmp_path, form):
    (batch,) = module(None, Items(lambda n: (FORMS[form](n), torch.tensor(n)))).val_dataloader()
    (expected,) = module(None, write_shards(tmp_path, [3])).val_dataloader()

    assert batch["image"].equal(expected["image"])
    assert batch["target"].tolist() == [0, 1, 2]


def test_float_tensors_pass_as_arrays():
    latents = torch.randn(3, 4, 2, 2)

    assert next(iter(module(None, TensorDataset(latents, torch.arange(3))).val_dataloader()))["image"].equal(latents)


def test_torchvisions_own_gives_its_classes_and_a_corrupt_file_is_a_bad_sample(tmp_path):
    write_files(write_folders(tmp_path, 6), {"bee/s00001.png": b"not an image"})
    found, dm = read(torchvision.datasets.ImageFolder(tmp_path))

    assert (dm.classes, [label for label, _ in found], len(dm.bad_samples)) == (CLASSES, [0, 0, 1, 2, 2], 1)


def test_an_error_of_the_datasets_own_stops_the_run():
    with pytest.raises(FileNotFoundError, match="my own"):
        targets(Items(lambda n: open("/my own")))  # noqa: SIM115


class OpensLazily(Pictures):
    handle = None

    def __getitem__(self, n):
        self.handle = self.handle or os.getpid()
        assert self.handle == os.getpid(), "the handle was opened before the fork"
        return super().__getitem__(n)


def test_a_file_that_is_opened_on_first_use_is_opened_in_each_worker():
    assert sorted(numbers(module(OpensLazily(12), num_workers=2).train_dataloader())) == list(range(12))


def test_a_resume_notices_another_length():
    list(islice(first := module(Pictures(24)).train_dataloader(), 1))
    (second := module(Pictures(30)).train_dataloader()).load_state_dict(first.state_dict())

    with pytest.raises(ConfigError, match="24 samples before, 30 samples now"):
        list(second)


def test_by_class_path(tmp_path):
    pictures = {"class_path": "tests.helpers.making.Pictures", "init_args": {"samples": 7}}
    folder = str(write_folders(tmp_path / "folder", 3))
    data = {"train_dir": pictures, "val_dir": {"object": pictures, "folder": folder}, "num_workers": 0}
    dm = load_datamodule(write_files(tmp_path, {"config.yaml": {"data": data}}) / "config.yaml")

    assert (len(dm.train_ds), {name: len(own) for name, own in dm.val_ds.items()}) == (7, {"object": 7, "folder": 3})


class Computed(torch.utils.data.Dataset):
    def __init__(self, item, count=4):
        self.item, self.count = item, count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return self.item(number)


def drawing(number):
    return {"image": noise(number), "draws": np.array([random.random(), np.random.rand(), float(torch.rand(()))])}


def test_its_draws_differ_by_sample_epoch_and_seed_and_not_by_workers():
    def draws(seed, workers):
        loader = generic(Computed(drawing), extras=["draws"], seed=seed, num_workers=workers).train_dataloader()
        return torch.cat([batch["draws"] for _ in range(2) for batch in loader])

    first = draws(0, 0)

    assert len(torch.cat([first, draws(1, 0)]).unique()) == 2 * 2 * 4 * 3
    assert torch.equal(first, draws(0, 2))


def test_its_arrays_keep_their_type_and_values():
    large = 2**40 + 1
    data = Computed(lambda n: {"image": noise(n), "ids": torch.tensor([large, n]), "pair": np.float64([n, 0.1])}, 2)
    batch = only_batch(generic(None, data, target_type="value", target_key="ids", extras=["pair"]).val_dataloader())

    assert (batch["target"].dtype, batch["target"].tolist()) == (torch.int64, [[large, 0], [large, 1]])
    assert batch["pair"].tolist() == [[0, 0.1], [1, 0.1]]


def test_items_after_the_second_are_logged_with_a_way_to_get_them():
    data = Computed(lambda n: (noise(n), n % 2, 10 * n))
    with logs(r"gives 3 items.*extras=\['2'\]"):
        list(module(None, data).val_dataloader())
    batch = only_batch(module(None, data, extras=["2"]).val_dataloader())

    assert (batch["target"].tolist(), batch["2"].tolist()) == ([0, 1, 0, 1], [0, 10, 20, 30])


def test_two_of_one_class_and_length_have_their_own_buckets():
    wide, tall = Computed(lambda n: noise(n, 8, 16), 1), Computed(lambda n: noise(n, 16, 8), 1)
    dm = generic(wide, tall, recipe=AspectBucketsRecipe(buckets=[(4, 8), (8, 4)]))
    shapes = [only_batch(loader)["image"].shape[-2:] for loader in (dm.train_dataloader(), dm.val_dataloader())]

    assert shapes == [(4, 8), (8, 4)]


def test_further_values_are_copied_and_pictures_among_them_keep_their_pixels():
    class Reusing(torch.utils.data.Dataset):
        buffer = np.zeros(2, np.int64)

        def __len__(self):
            return 2

        def __getitem__(self, number):
            self.buffer[:] = number
            pixels = np.full((8, 8, 3), 255 * number, np.uint8)
            return {"image": pixels, "code": self.buffer, "thumb": Image.new("L", (1, 1), number), "control": pixels}

    dm = generic(None, Reusing(), extras=["code", "thumb"], paired_images={"again": "control"})
    batch = only_batch(dm.val_dataloader())

    assert (batch["code"].tolist(), batch["thumb"].tolist()) == ([[0, 0], [1, 1]], [[[0]], [[1]]])
    assert torch.equal(batch["again"], batch["image"])


def image_folder(root, *classes, transform=None):
    write_files(root, {f"{name}/{n}.png": flat(name) for name in classes for n in range(2)})
    return ImageFolder(root, transform)


def test_torchs_wrappers_keep_the_classes_of_their_datasets(tmp_path):
    train, val = image_folder(tmp_path / "train", "blue", "lime", "red"), image_folder(tmp_path / "val", "lime", "red")
    found, dm = read(Subset(Subset(val, [0, 1, 2]), [2, 0]), train=ConcatDataset([Subset(train, [0, 3]), train]))

    assert dm.classes == ["blue", "lime", "red"]
    assert found == [(2, (255, 0, 0)), (1, (0, 255, 0))]


def test_concatenated_datasets_are_labelled_by_the_names_of_their_classes(tmp_path):
    both = image_folder(tmp_path / "a", "lime", "red") + image_folder(tmp_path / "b", "blue", "lime")

    assert read(both)[0][::2] == [(1, (0, 255, 0)), (2, (255, 0, 0)), (0, (0, 0, 255)), (1, (0, 255, 0))]
    with pytest.raises(ConfigError, match="joins Datasets whose classes differ"):
        read(Subset(both, [0, 7]))


def test_a_subclass_that_makes_its_own_items_keeps_its_own_labels(tmp_path):
    class Reversed(Subset):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, 1 - label

        __getitems__ = None

    found, dm = read(Reversed(image_folder(tmp_path, "lime", "red"), [0, 2]))

    assert (dm.classes, [label for label, _ in found]) == (["0", "1"], [1, 0])


def test_a_named_recipe_is_refused_for_a_dataset_that_makes_its_own_tensors(tmp_path):
    data = image_folder(tmp_path, "lime", "red", transform=ToTensor())
    with pytest.raises(ConfigError, match=r"makes its own tensors.*leave recipe unset"):
        module(None, data, recipe="torchvision_v1").val_dataloader()

    assert only_batch(module(None, data).val_dataloader())["image"].equal(torch.stack([image for image, _ in data]))
