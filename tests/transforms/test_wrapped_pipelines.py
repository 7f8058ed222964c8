"""Albumentations draws from generators of its own, which are seeded wherever a user's code keeps the pipeline."""

from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType

import albumentations as A
import numpy as np
import pytest
import torch

from tests.helpers.making import key, noise, png, write_shards
from tests.helpers.reading import global_batches, train_loaders

SAMPLES = 24
SHARED = A.Compose([A.RandomCrop(4, 4)])
AUGMENTATIONS = ModuleType("augmentations")
AUGMENTATIONS.train = A.Compose([A.RandomCrop(4, 4)])


def cropped(pipeline, image):
    return torch.from_numpy(pipeline(image=np.asarray(image))["image"].copy()).float()


def with_a_global(image):
    return cropped(SHARED, image)


class Views:
    def __init__(self):
        self.pipelines = [A.Compose([A.RandomCrop(4, 4)]) for _ in range(2)]

    def __call__(self, image):
        first, second = (cropped(pipeline, image) for pipeline in self.pipelines)
        return first - second


class Cropping(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, number):
        return {"__key__": key(number), "image": with_a_global(noise(0))}


@dataclass(slots=True)
class Slotted:
    pipeline: object

    def __call__(self, image):
        return cropped(self.pipeline, image)


def closure():
    pipeline = A.Compose([A.RandomCrop(4, 4)])
    return lambda image: cropped(pipeline, image)


class Settings:
    pipeline = A.Compose([A.RandomCrop(4, 4)])

    @staticmethod
    def crop(image):
        return with_a_global(image)


class DerivedSettings(Settings):
    pass


@cache
def cached_pipeline():
    return A.Compose([A.RandomCrop(4, 4)])


cached_pipeline()


def cut_by_a_global(image, **_):
    return SHARED(image=image)["image"]


class InAModuleNamedDatasets:
    __module__ = "datasets.pets"

    def __call__(self, image):
        return with_a_global(image)


class StepOfSteps(A.ImageOnlyTransform):
    def __init__(self):
        super().__init__(p=1)
        self.transforms = [A.RandomCrop(4, 4)]

    def apply(self, image, **_):
        return self.transforms[0](image=image)["image"]


PLACES = {
    "a module named datasets": {"train_transform": InAModuleNamedDatasets()},
    "a list in a step of the user's": {"train_transform": A.Compose([StepOfSteps()])},
    "a class": {"train_transform": lambda image: cropped(Settings.pipeline, image)},
    "a base class": {"train_transform": lambda image: cropped(DerivedSettings.pipeline, image)},
    "a static method": {"train_transform": lambda image: Settings.crop(image)},
    "a cached function": {"train_transform": lambda image: cropped(cached_pipeline(), image)},
    "a Lambda": {"train_transform": A.Compose([A.Lambda(image=cut_by_a_global)])},
    "a global": {"train_transform": with_a_global},
    "another module": {"train_transform": lambda image: cropped(AUGMENTATIONS.train, image)},
    "slots": {"train_transform": Slotted(SHARED)},
    "a closure": {"train_transform": closure()},
    "a partial": {"train_transform": partial(cropped, SHARED)},
    "two in an object": {"train_transform": Views()},
    "a sample_transform": {"sample_transform": lambda sample: {**sample, "image": with_a_global(noise(0))}},
    "a Dataset": {},
}


@pytest.mark.parametrize("place", PLACES)
def test_its_draws_follow_the_sample_and_not_the_process(tmp_path, place):
    data = write_shards(tmp_path, [SAMPLES], lambda n: {"png": png(0)}) if PLACES[place] else Cropping()
    options = {**PLACES[place], "target_type": "none"}
    alone = global_batches(train_loaders(1, data, **options), epochs=2)

    assert global_batches(train_loaders(2, data, **options, num_workers=1), epochs=2) == alone
    assert len({pixels for step in alone for _, pixels in step}) > SAMPLES
