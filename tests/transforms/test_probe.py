"""A library may change under us. A pipeline then gives what it gives when it is called, and the user is told."""

import re
import threading
from random import Random

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.helpers.making import encoded, noise, npy, write_shards
from tests.helpers.reading import module, only_batch, samples_with_their_seeds
from wdsmodule import ConfigError, DataWarning
from wdsmodule.lightning.summary import summary

MEAN, STD = (0.5, 0.4, 0.3), (0.5, 1.0, 0.25)
SAMPLES = 8


def pixels(number):
    return noise(number, 40, 56)


def mask(number):
    return pixels(number + 1)[..., 0] // 64


@pytest.fixture
def shards(tmp_path):
    return write_shards(
        tmp_path, [SAMPLES], lambda n: {"png": encoded(pixels(n)), "mask.png": encoded(mask(n)), "cls": 0}
    )


def way_of(shards, transform, **options):
    loader = module(shards, train_transform=transform, image_key="png", **options).train_dataloader()
    return summary("train", loader, None)


def wrap(monkeypatch, kind, method, wrapper):
    """Change a method, as a later release might. `wrapper` gets the old one first."""
    old = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *arguments, **options: wrapper(old, *arguments, **options))


def keep_the_first_steps(monkeypatch):
    def construct(old, compose, steps, **options):
        old(compose, steps, **options)
        compose.plan = list(steps)

    def call(old, compose, **data):
        compose.transforms = compose.plan
        return old(compose, **data)

    wrap(monkeypatch, A.Compose, "__init__", construct)
    wrap(monkeypatch, A.Compose, "__call__", call)


def draw_once_more(monkeypatch):
    wrap(monkeypatch, A.Compose, "__call__", lambda old, self, **data: (self.py_random.random(), old(self, **data))[1])


def rename_the_mean(monkeypatch):
    wrap(monkeypatch, A.Normalize, "__init__", lambda old, self, *given: (old(self, *given), delattr(self, "mean"))[0])


def normalise_otherwise(monkeypatch):
    wrap(monkeypatch, A.Normalize, "apply", lambda old, *given, **drawn: old(*given, **drawn) * 1.01)


@pytest.mark.parametrize("change", [keep_the_first_steps, draw_once_more, rename_the_mean, normalise_otherwise])
def test_a_changed_albumentations_is_run_as_it_is_written(shards, monkeypatch, change):
    change(monkeypatch)
    pipeline = A.Compose([A.RandomResizedCrop((16, 24)), A.HorizontalFlip(), A.Normalize(MEAN, STD), A.ToTensorV2()])
    with pytest.warns(DataWarning, match="Your Compose is run as it is written") as caught:
        found = list(samples_with_their_seeds(shards, pipeline, image_key="png", paired_masks={"mask": "mask.png"}))

    assert sum(warning.category is DataWarning for warning in caught) == 1
    assert len(found) == SAMPLES
    for number, batch, seeds in found:
        pipeline.set_random_state(np.random.default_rng(seeds.numpy), Random(seeds.numpy))
        expected = pipeline(image=pixels(number), mask=mask(number))
        assert batch["image"][0].equal(expected["image"])
        assert batch["mask"][0].tolist() == expected["mask"].tolist()


TORCHVISIONS_CHANGES = {
    "a crop moves by a pixel": (
        v1.CenterCrop,
        "forward",
        lambda old, self, image: old(self, image.crop((2, 0, *image.size))),
    ),
    "a resize has another filter": (
        v1.Resize,
        "forward",
        lambda old, _, image: old(v1.Resize(24, Image.NEAREST), image),
    ),
    "a flip draws twice": (v1.RandomHorizontalFlip, "forward", lambda old, *given: (torch.rand(1), old(*given))[1]),
    "three pixels differ": (
        v1.CenterCrop,
        "forward",
        lambda old, *given: (image := old(*given), image.paste("white", (0, 0, 3, 1)))[0],
    ),
    "scaling is by 256": (v1.ToTensor, "__call__", lambda old, *given: old(*given) * 255 / 256),
    "a Compose does more than its steps": (v1.Compose, "__call__", lambda old, *given: old(*given).flip(0)),
}


@pytest.mark.parametrize("change", TORCHVISIONS_CHANGES)
def test_a_changed_torchvision_is_run_as_it_is_written(shards, monkeypatch, change):
    wrap(monkeypatch, *TORCHVISIONS_CHANGES[change])
    steps = [v1.Resize(24), v1.CenterCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    pipeline = v1.Compose(steps)
    with pytest.warns(DataWarning, match="the fast way gives other values on a probe image"):
        found = list(samples_with_their_seeds(shards, pipeline, image_key="png"))
        line = way_of(shards, pipeline)

    assert "on whole images, as the fast way gives other values" in line
    assert len(found) == SAMPLES
    for number, batch, seeds in found:
        seeds.apply()
        assert batch["image"][0].equal(pipeline(Image.fromarray(pixels(number))))


def test_a_change_that_shows_only_in_masks_is_found(shards, monkeypatch):
    def forward(old, step, sample):
        moved = old(step, sample)
        return {**moved, "mask": tv_tensors.Mask(moved["mask"].flip(-1))}

    wrap(monkeypatch, v2.RandomCrop, "forward", forward)
    pipeline = v2.Compose([v2.RandomCrop(16), v2.ToDtype(torch.float32, scale=True)])
    with pytest.warns(DataWarning, match="is run as it is written"):
        found = list(samples_with_their_seeds(shards, pipeline, image_key="png", paired_masks={"mask": "mask.png"}))

    for number, batch, seeds in found:
        seeds.apply()
        sample = {"image": v2.functional.to_image(pixels(number)), "mask": tv_tensors.Mask(mask(number))}
        assert batch["mask"][0].tolist() == pipeline(sample)["mask"].tolist()


def test_a_crop_that_strays_only_on_the_data_stops_the_run_and_the_remedy_works(shards, monkeypatch):
    def call(old, compose, **data):
        if data["image"].shape == pixels(0).shape:
            compose.py_random.random()
        return old(compose, **data)

    wrap(monkeypatch, A.Compose, "__call__", call)
    with pytest.raises(ConfigError, match=r"did not cut where it was foreseen to\. Make A\.NoOp\(\) the first step"):
        list(samples_with_their_seeds(shards, A.Compose([A.RandomCrop(8, 8)]), image_key="png"))
    pipeline = A.Compose([A.NoOp(), A.RandomCrop(8, 8)])

    for number, batch, seeds in samples_with_their_seeds(shards, pipeline, image_key="png"):
        pipeline.set_random_state(np.random.default_rng(seeds.numpy), Random(seeds.numpy))
        expected = pipeline(image=pixels(number))["image"].transpose(2, 0, 1)
        assert (batch["image"][0] * 255).round().tolist() == expected.tolist()


class Counting:
    """It has a state and a generator of its own."""

    def __init__(self):
        self.calls, self.rng = 0, np.random.default_rng()

    def __call__(self, image):
        self.calls += 1
        return image.rotate(self.rng.uniform(0, 90))


@pytest.mark.parametrize(
    "step",
    [v1.RandomEqualize(1), v1.RandomSolarize(128, 1), v1.RandomPosterize(2, 1), v1.TrivialAugmentWide(), Counting()],
    ids=lambda step: type(step).__name__,
)
def test_steps_that_magnify_a_level_or_have_a_state_keep_the_fast_way(shards, step):
    pipeline = v1.Compose([v1.RandomResizedCrop(224), step, v1.ToTensor(), v1.Normalize(MEAN, STD)])

    assert re.search("decoding only what RandomResizedCrop needs, .*and normalising after", way_of(shards, pipeline))


def test_a_large_crop_further_on_keeps_the_fast_end(shards):
    pipeline = A.Compose([A.HorizontalFlip(), A.RandomCrop(512, 512), A.Normalize()])

    assert "normalising after the transfer" in way_of(shards, pipeline)


def test_the_probe_leaves_the_users_steps_and_generators_as_they_were(shards):
    step, before = Counting(), torch.get_rng_state()
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        way_of(shards, v1.Compose([v1.RandomResizedCrop(8), step, v1.ToTensor()]), seed=1)
        assert torch.get_num_threads() == threads + 1
    finally:
        torch.set_num_threads(threads)

    assert step.calls == 0
    assert torch.get_rng_state().equal(before)


class Locking:
    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, image):
        return image


def only_for_the_data(image):
    if image.size != (56, 40):
        raise ValueError("No face was found")
    return image


@pytest.mark.parametrize(("step", "reason"), [(Locking(), "it cannot be copied"), (only_for_the_data, "No face")])
def test_a_pipeline_that_cannot_be_probed_is_run_as_it_is_written(shards, step, reason):
    pipeline = v1.Compose([step, v1.ToTensor(), v1.Normalize(MEAN, STD)])
    dm = module(None, shards, val_transform=pipeline, image_key="png", val_batch_size=SAMPLES)
    images = only_batch(dm.val_dataloader())["image"]

    assert reason in way_of(shards, pipeline)
    assert images.equal(torch.stack([pipeline(Image.fromarray(pixels(n))) for n in range(SAMPLES)]))
    assert (dm.denormalize(images)[3] * 255).round().permute(1, 2, 0).tolist() == pixels(3).tolist()


def test_a_transform_of_arrays_is_never_given_a_probe_image(tmp_path):
    seen = []
    shards = write_shards(tmp_path, [2], lambda n: {"npy": npy(np.full((5, 2, 2), n, np.float32)), "cls": 0})
    steps = [v2.Lambda(lambda array: seen.append(array.shape) or array), v2.ToDtype(torch.float32, scale=True)]
    only_batch(module(None, shards, val_transform=v2.Compose(steps)).val_dataloader())

    assert seen == [(5, 2, 2)] * 2
