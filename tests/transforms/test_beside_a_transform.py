"""What evaluation, the recipe and the sizes do beside a user's transform."""

import random
import weakref

import albumentations as A
import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.helpers.making import photo, png, write_shards
from tests.helpers.reading import module, only_batch
from wdsmodule import ConfigError

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
STATISTICS = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)
END = [v1.ToTensor(), v1.Normalize(*STATISTICS)]
BICUBIC = v1.InterpolationMode.BICUBIC
LEVELS = 2.1 / 255 / 0.2


def by_albumentations(*steps):
    return lambda image: torch.from_numpy(A.Compose(steps)(image=np.asarray(image))["image"]).permute(2, 0, 1)


TRAINING_AND_EVALUATION = {
    "v1": (
        v1.Compose([v1.RandomResizedCrop(28, interpolation=BICUBIC), v1.ColorJitter(0.4), *END, v1.RandomErasing()]),
        v1.Compose([v1.Resize(32, BICUBIC), v1.CenterCrop(28), *END]),
    ),
    "v2": (
        v2.Compose([v2.Resize((20, 30)), v2.RandomApply([v2.GaussianBlur(3)]), v2.Grayscale(3), *END]),
        v1.Compose([v1.Resize((20, 30)), v1.Grayscale(3), *END]),
    ),
    "steps that always run": 2 * [v1.Compose([v1.RandomHorizontalFlip(1), v1.RandomRotation((90, 90)), *END])],
    "a padded crop": (v1.Compose([v1.RandomCrop(32, padding=4), *END]), v1.Compose([v1.CenterCrop(32), *END])),
    "views": ([v1.Compose([v1.RandomCrop(size), *END]) for size in (32, 8)], v1.Compose([v1.CenterCrop(32), *END])),
    "timm": (
        timm.data.create_transform(
            28,
            is_training=True,
            auto_augment="rand-m9",
            interpolation="bicubic",
            mean=STATISTICS[0],
            std=STATISTICS[1],
            re_prob=1.0,
        ),
        v1.Compose([v1.Resize(32, BICUBIC), v1.CenterCrop(28), *END]),
    ),
    "albumentations": (
        A.Compose([A.RandomResizedCrop(size=(28, 28)), A.HorizontalFlip(), A.Normalize(*STATISTICS)]),
        by_albumentations(A.SmallestMaxSize(32), A.CenterCrop(28, 28), A.Normalize(*STATISTICS)),
    ),
}


@pytest.fixture
def pictures(tmp_path):
    def sample(number):
        Image.fromarray(photo(number)).save(path := tmp_path / "image.png")
        return {"png": path.read_bytes(), "cls": number % 2}

    return write_shards(tmp_path / "data", [4], sample)


def evaluated_as(transform):
    return torch.stack([transform(Image.fromarray(photo(number))) for number in range(4)])


@pytest.mark.parametrize("name", TRAINING_AND_EVALUATION)
def test_evaluation_follows_a_lone_train_transform(pictures, name):
    training, evaluation = TRAINING_AND_EVALUATION[name]

    images = only_batch(module(pictures, pictures, train_transform=training).val_dataloader())["image"]

    torch.testing.assert_close(images, evaluated_as(evaluation), atol=LEVELS, rtol=0)


@pytest.mark.parametrize("name", ["v1", "timm", "albumentations"])
def test_denormalize_undoes_a_lone_train_transform(pictures, name):
    dm = module(pictures, pictures, train_transform=TRAINING_AND_EVALUATION[name][0])

    assert dm.denormalize(torch.zeros(3, 1, 1)).flatten().tolist() == pytest.approx(STATISTICS[0])


def test_a_recipe_that_may_be_named_for_its_mixing_must_normalise_as_the_transform_does(pictures):
    given = {"train_transform": TRAINING_AND_EVALUATION["v1"][0], "batch_size": 2}

    with pytest.raises(ConfigError, match="give only fields of the recipe"):
        module(pictures, pictures, **given, recipe="deit").setup()
    dm = module(pictures, pictures, **given, recipe={"mixup_alpha": 0.8}, val_resize_size=30, val_batch_size=4)
    expected = evaluated_as(v1.Compose([v1.Resize(30, BICUBIC), v1.CenterCrop(28), *END]))
    torch.testing.assert_close(only_batch(dm.val_dataloader())["image"], expected, atol=LEVELS, rtol=0)


def test_a_lone_val_transform_may_scale_as_the_default_recipe_does(pictures):
    plain = v1.Compose([v1.CenterCrop(8), v1.ToTensor()])

    assert only_batch(module(pictures, pictures, val_transform=plain).val_dataloader())["image"].equal(
        evaluated_as(plain)
    )


def test_sizes_and_a_recipe_that_are_set_for_evaluation_hold(pictures):
    training = TRAINING_AND_EVALUATION["v1"][0]
    sized = module(pictures, pictures, train_transform=training, val_crop_size=40, val_resize_size=48)
    named = module(pictures, pictures, train_transform=training, recipe="adm", val_crop_size=8)

    expected = evaluated_as(v1.Compose([v1.Resize(48, BICUBIC), v1.CenterCrop(40), *END]))
    torch.testing.assert_close(only_batch(sized.val_dataloader())["image"], expected, atol=LEVELS, rtol=0)
    assert only_batch(named.val_dataloader())["image"].equal(
        only_batch(module(None, pictures, recipe="adm").val_dataloader())["image"]
    )


@pytest.mark.parametrize(
    ("options", "finding"),
    [
        ({"train_crop_size": 9}, "does not give the train_crop_size of 9"),
        ({"image_size": 9}, "does not give the image_size of 9"),
        ({"random_erasing_p": 0.5}, "random_erasing_p has no effect"),
        ({"val_transform": v1.CenterCrop(8), "recipe": "clip"}, "the recipe has no effect"),
        ({"val_transform": v1.CenterCrop(8), "val_resize_size": 300}, "val_resize_size has no effect"),
    ],
)
def test_an_argument_that_a_transform_leaves_idle_is_refused(pictures, options, finding):
    given = {"train_transform": v1.RandomCrop(8), "batch_size": 2}
    module(pictures, pictures, **given, image_size=8).setup()

    with pytest.raises(ConfigError, match=finding):
        module(pictures, pictures, **given, **options).setup()


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"val_filter": "cls == 1", "predict_dir": "."}, "predict_filter"), ({"val_size": 2, "test_dir": "."}, "val_dir")],
)
def test_an_argument_for_a_split_without_data_is_refused(options, remedy):
    with pytest.raises(ConfigError, match=remedy):
        module(**options)


@pytest.mark.parametrize("end", [[], END, [v1.ToTensor(), v1.Lambda(lambda image: 2 * image)]])
@pytest.mark.parametrize("way", ["mixup_alpha", "cutmix_alpha"])
def test_a_recipe_mixes_what_a_transform_gives(tmp_path, way, end):
    def sample(number):
        Image.new("RGB", (16, 16), ("black", "white")[number % 2]).save(path := tmp_path / "image.png")
        return {"png": path.read_bytes(), "cls": number % 2}

    transform = v1.Compose([v1.RandomCrop((8, 12)), *end])
    dm = module(write_shards(tmp_path / "data", [24], sample), train_transform=transform, recipe={way: 1.0})
    as_tensor = transform if end else v1.ToTensor()
    black, white = (as_tensor(Image.new("RGB", (16, 16), colour)).mean() for colour in ("black", "white"))

    batches = list(dm.train_dataloader())

    shares = torch.cat([batch["target"][:, 1] for batch in batches])
    means = torch.cat([batch["image"].mean((1, 2, 3)) for batch in batches])
    torch.testing.assert_close(means, black + shares * (white - black), atol=1e-4, rtol=0)
    assert ((shares > 0.01) & (shares < 0.99)).any()


def test_a_recipe_repeats_beside_a_transform(tmp_path):
    dm = module(write_shards(tmp_path, [24]), train_transform=v1.RandomCrop(8), recipe={"repeats": 3})

    assert len({key for batch in dm.train_dataloader() for key in batch["key"]}) == 8


def test_uint8_views_are_scaled_as_a_single_one_is(pictures):
    def both(image):
        return [np.array(image), np.array(image)[..., 0]]

    view, mask = only_batch(module(None, pictures, val_transform=both).val_dataloader())["image"]

    assert view.equal(evaluated_as(v1.ToTensor()))
    assert mask.dtype == torch.uint8


class Noisy:
    def __init__(self):
        self.generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.of_torch = torch.Generator().manual_seed(0)

    def __call__(self, image):
        return torch.tensor([*(own.random() for own in self.generators), torch.rand((), generator=self.of_torch)])


def draws(loader):
    return torch.cat([batch["image"] for batch in loader])


def test_generators_of_the_users_differ_for_each_sample_and_follow_the_seed(tmp_path):
    shards = write_shards(tmp_path, [12], lambda n: {"png": png(0), "cls": n % 2})

    alone, in_workers, other_seed = (
        draws(module(shards, train_transform=Noisy(), **options).train_dataloader())
        for options in ({}, {"num_workers": 2}, {"seed": 1})
    )

    assert alone.equal(in_workers)
    assert len(torch.cat([alone, other_seed]).unique()) == 2 * 12 * 4


@pytest.mark.parametrize("workers", [0, 1])
def test_validation_repeats_its_draws_and_each_prediction_has_new_ones(tmp_path, workers):
    shards = write_shards(tmp_path, [12])

    def passes(split, seed):
        dm = module(None, shards, predict_dir=shards, val_transform=Noisy(), seed=seed, num_workers=workers)
        return torch.stack([draws(getattr(dm, f"{split}_dataloader")()) for _ in range(3)])

    assert len(passes("val", 0).unique()) == 12 * 4
    assert len(torch.cat([passes("predict", 0), passes("predict", 1)]).unique()) == 2 * 3 * 12 * 4
    assert passes("predict", 1).equal(passes("predict", 1))


def test_loading_in_the_training_process_leaves_the_users_generators_as_they_were(tmp_path):
    noisy = Noisy()
    noisy.gone = weakref.proxy(Noisy())

    draws(module(write_shards(tmp_path, [6]), train_transform=noisy).train_dataloader())

    assert noisy(None).equal(Noisy()(None))
