"""Fixed crops match independent references, and random ones their distributions."""

import math
from collections import Counter
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import beta, chisquare, ks_2samp, kstest
from torchvision import transforms
from torchvision.transforms.autoaugment import _apply_op

from tests.helpers.making import encoded, flat, photo, write_files, write_shards
from tests.helpers.reading import module, numbers
from tests.helpers.references import REFERENCES, levels_apart
from wdsmodule import (
    ADMRandomCropRecipe,
    ConfigError,
    DeiTRecipe,
    ImageDataModule,
    Limits,
    TorchvisionV1Recipe,
    TorchvisionV2Recipe,
)
from wdsmodule.sample import Box
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms import geometry
from wdsmodule.transforms.augment import LEVELS, draw_trivial, trivial_augmentation
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.finish import Finishing, Mixing, Normalisation, draw_mix
from wdsmodule.transforms.geometry import View
from wdsmodule.transforms.operations import planes_of

UNLIKELY = 1e-3


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    sizes = [(375, 500), (500, 333), (224, 224), (101, 640), (1100, 1301), (60, 47)]
    files = {f"{n}.jpg": encoded(photo(n, *size), "JPEG", quality=95) for n, size in enumerate(sizes)}
    return write_files(tmp_path_factory.mktemp("photos"), files)


@pytest.mark.parametrize("recipe", REFERENCES)
def test_validation_is_within_two_levels_of_the_reference(photos, recipe):
    assert max(levels_apart(photos, recipe)) <= 2


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("box", [Box(10, 20, 300, 230), Box(0, 0, 90, 120), Box(200, 100, 175, 400)])
def test_a_training_crop_is_pillows(photos, box, interpolation):
    picture = Picture((photos / "0.jpg").read_bytes(), Limits(), exif_transpose=True)
    mode = transforms.InterpolationMode(interpolation)
    with Image.open(photos / "0.jpg") as image:
        expected = transforms.functional.resized_crop(image, box.top, box.left, box.height, box.width, [176, 176], mode)

    assert np.abs(View((176, 176), interpolation, box).cut(picture) - np.asarray(expected, int)).max() <= 2


@pytest.mark.parametrize("side", [200, 400, 800])
def test_a_crop_from_a_reduced_decode_stays_close_to_pillows(photos, side):
    picture = Picture((photos / "4.jpg").read_bytes(), Limits(), exif_transpose=True)
    with Image.open(photos / "4.jpg") as image:
        expected = transforms.functional.resized_crop(image, 16, 24, side, side, [32, 32])
    errors = np.abs(View((32, 32), region=Box(16, 24, side, side)).cut(picture) - np.asarray(expected, int))

    assert errors.mean() < 1
    assert errors.max() <= 6


def same_distribution(ours, theirs):
    return all(ks_2samp(a, b).pvalue > UNLIKELY for a, b in zip(np.transpose(ours), np.transpose(theirs), strict=True))


@pytest.mark.parametrize("shape", [(375, 500), (40, 700)])
@pytest.mark.parametrize("scale", [(0.08, 1.0), (0.9, 1.0)])
def test_crop_boxes_follow_torchvisions_distribution(shape, scale):
    rng, image, ratio = Random(0), torch.empty(1, *shape), (3 / 4, 4 / 3)
    torch.manual_seed(0)
    boxes = [geometry.random_box(*shape, scale, ratio, rng) for _ in range(1500)]
    theirs = [transforms.RandomResizedCrop.get_params(image, scale, ratio) for _ in range(1500)]

    assert same_distribution([(box.top, box.left, box.height, box.width) for box in boxes], theirs)


def test_erased_boxes_follow_torchvisions_distribution():
    rng, image = Random(0), torch.empty(3, 176, 176)
    torch.manual_seed(0)
    boxes = [geometry.erasing_box(176, 176, rng) for _ in range(2000)]
    theirs = [transforms.RandomErasing.get_params(image, (0.02, 0.33), (0.3, 3.3), [0])[:4] for _ in range(2000)]

    assert same_distribution([(box.top, box.left, box.height, box.width) for box in boxes], theirs)


SPACE = transforms.TrivialAugmentWide()._augmentation_space(LEVELS)


@pytest.mark.parametrize("name", SPACE)
@pytest.mark.parametrize("look", ["photo", "dull", "flat"])
def test_each_operation_is_torchvisions(name, look):
    pixels = {"photo": photo(3, 48, 56), "dull": photo(3, 48, 56) // 4 + 90, "flat": np.full((9, 9, 3), 77, np.uint8)}[
        look
    ]
    magnitudes, signed = SPACE[name]
    for level in range(LEVELS) if magnitudes.ndim else [0]:
        for sign in (1, -1):
            magnitude = (round(float(magnitudes[level]), 4) if magnitudes.ndim else 0.0) * (sign if signed else 1)
            expected = _apply_op(Image.fromarray(pixels), name, magnitude, transforms.InterpolationMode.BILINEAR, None)
            ours = trivial_augmentation(name, sign * level / 30, pixels.shape[:2])(planes_of(pixels)).transpose(1, 2, 0)

            assert np.abs(ours - np.asarray(expected, int)).max() <= 1, (level, sign)


def test_operations_strengths_and_signs_are_equally_likely():
    rng = Random(0)
    names, strengths = zip(*(draw_trivial(rng) for _ in range(20_000)), strict=True)
    tallies = [Counter(names), Counter(map(abs, strengths)), Counter(s > 0 for s in strengths if s)]

    assert [len(tally) for tally in tallies] == [len(SPACE), 31, 2]
    assert all(chisquare(list(tally.values())).pvalue > UNLIKELY for tally in tallies)


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """Images that grow brighter from left to right."""
    ramp = encoded(np.tile(np.arange(40, 200, 10, np.uint8)[None, :, None], (16, 1, 3)))
    return write_shards(tmp_path_factory.mktemp("ramps"), [600], lambda n: {"png": ramp, "cls": n % 3, "txt": "x"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "target_type", "share"),
    [
        ("torchvision_v1", "c2i", 0.5),
        ("adm", "c2i", 0.5),
        ("adm", "t2i", 0),
        ("adm_random_crop", "none", 0.5),
        ("clip", "c2i", 0),
        (TorchvisionV1Recipe(flip_p=0.2), "t2i", 0.2),
    ],
)
def test_flips(ramps, recipe, target_type, share):
    (batch,) = module(ramps, recipe=recipe, target_type=target_type, batch_size=600).train_dataloader()
    flipped = (batch["image"][:, 0, 0, 0] > batch["image"][:, 0, 0, -1]).float().mean()

    assert flipped == pytest.approx(share, abs=0.07 if share else 0)


@pytest.mark.parametrize("value", ["random", "zero"])
def test_erasing_is_per_image_and_after_normalising(tmp_path, value):
    shards = write_shards(tmp_path, [400], lambda _: {"png": flat("white"), "cls": 0})
    recipe = TorchvisionV1Recipe(erasing_value=value)
    (batch,) = module(shards, recipe=recipe, image_size=16, random_erasing_p=0.25, batch_size=400).train_dataloader()
    red = batch["image"][:, 0]
    erased = (red - (1 - 0.485) / 0.229).abs() > 1e-4

    assert erased.any(dim=(1, 2)).float().mean() == pytest.approx(0.25, abs=0.07)
    assert [float(red[erased].mean()), float(red[erased].std())] == pytest.approx([0, int(value == "random")], abs=0.06)


@pytest.mark.parametrize(
    ("recipe", "train", "val", "soft"),
    [
        ("trivial_augment", 176, 224, False),
        ("torchvision_v1", 224, 224, False),
        ("torchvision_v2", 176, 224, True),
        ("deit", 224, 224, True),
        ("clip", 224, 224, False),
        ("adm", 256, 256, False),
        ("adm_random_crop", 256, 256, False),
    ],
)
def test_default_sizes_and_targets(tmp_path, recipe, train, val, soft):
    dm = ImageDataModule(write_shards(tmp_path, [4]), tmp_path, 4, 0, recipe=recipe, allow="overlap")
    ((images, targets),), ((val_images, labels),) = dm.train_dataloader(), dm.val_dataloader()

    assert (images.shape, val_images.shape) == ((4, 3, train, train), (4, 3, val, val))
    assert (targets.shape, labels.shape) == ((4, 3) if soft else (4,), (4,))


@pytest.mark.parametrize(("recipe", "repeats"), [("torchvision_v2", 4), ("deit", 3)])
def test_repeats_keep_the_epochs_length_and_differ_in_their_pixels(tmp_path, recipe, repeats):
    loader = module(write_shards(tmp_path, [48]), recipe=recipe, batch_size=12).train_dataloader()
    epochs = [list(loader) for _ in range(2)]

    assert [Counter(Counter(numbers(epoch)).values()) for epoch in epochs] == [{repeats: 48 // repeats}] * 2
    assert set(numbers(epochs[0])) != set(numbers(epochs[1]))
    assert len({image.numpy().tobytes() for batch in epochs[0] for image in batch["image"]}) > 44


def mix(images, labels, recipe, num_classes, seed):
    share, box = draw_mix(recipe.mixup_alpha, recipe.cutmix_alpha, images.shape[2:], Random(seed))
    mixing = Mixing(recipe.mix_partner, share, box, {"target": num_classes}, recipe.label_smoothing)
    mixing.apply_on_host(images.numpy())
    return images, torch.from_numpy(mixing.mixed_columns({"target": labels}, len(labels))["target"])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [TorchvisionV2Recipe(), DeiTRecipe()])
def test_mixed_targets_say_how_much_of_each_image_there_is(recipe):
    partner, cuts, shares = 3, 0, []
    for seed in range(1000):
        images = torch.eye(4)[:, :, None, None].repeat(1, 1, 32, 32)
        images, targets = mix(images, torch.arange(4), recipe, 4, seed)
        smoothed = images.mean(dim=(2, 3)) * (1 - recipe.label_smoothing) + recipe.label_smoothing / 4

        assert targets.allclose(smoothed, atol=1e-5)
        assert images[0, 0] + images[0, partner] == pytest.approx(1)
        if images[0, 0].std() > 1e-4:
            cuts += 1
        else:
            shares.append(float(images[0, 0, 0, 0]))

    assert cuts / 1000 == pytest.approx(0.5, abs=0.06)
    assert kstest(shares, beta(recipe.mixup_alpha, recipe.mixup_alpha).cdf).statistic < 0.08


@pytest.mark.parametrize("peer", ["torchvision", "timm"])
def test_cutmix_follows_its_sources_distribution(peer):
    from timm.data import Mixup
    from torchvision.transforms import v2

    torch.manual_seed(0), np.random.seed(0)
    recipe, labels = TorchvisionV2Recipe(mixup_alpha=0), torch.arange(2)
    theirs = v2.CutMix(num_classes=2) if peer == "torchvision" else Mixup(0, 1.0, label_smoothing=0, num_classes=2)
    ours = [mix(torch.zeros(2, 1, 64, 64), labels, recipe, 2, seed)[1][0].tolist() for seed in range(1000)]

    assert same_distribution(ours, [theirs(torch.zeros(2, 1, 64, 64), labels)[1][0].tolist() for _ in range(1000)])


def test_deits_augmentation_is_timms():
    from timm.data import create_transform

    settings = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "separate": True}
    _, theirs, _ = create_transform(224, is_training=True, **settings)
    for seed in range(30):
        GlobalSeeds.draw(Random(seed)).apply()
        expected = theirs(Image.fromarray(pixels := photo(seed, 224, 224)))
        planes = DeiTRecipe().draw_augmentation((224, 224), Random(seed))(planes_of(pixels))

        assert np.array_equal(planes.transpose(1, 2, 0), expected)


def test_adm_random_crop_draws_every_short_side_and_offset():
    rng = Random(0)
    tops = Counter(ADMRandomCropRecipe().train_view((64, 64), (16, 16), rng).crop.top for _ in range(2000))
    sides = range(16, math.ceil(16 / 0.8) + 1)
    expected = [2000 / len(sides) * sum(1 / (side - 15) for side in sides if side - 16 >= top) for top in range(5)]

    assert chisquare([tops[top] for top in range(5)], expected).pvalue > UNLIKELY


@pytest.mark.parametrize("partner", ["previous", "opposite"])
@pytest.mark.parametrize("cut", [None, Box(3, 5, 20, 30)], ids=["mixup", "cutmix"])
@pytest.mark.parametrize("with_noise", [False, True])
def test_a_device_finishes_a_batch_as_the_host_does(partner, cut, with_noise):
    pixels = np.stack([photo(n).transpose(2, 0, 1) for n in range(3)])
    finishing = Finishing(
        Normalisation((0.4, 0.5, 0.6), (0.2, 0.3, 0.4)),
        erased=[(0, Box(1, 2, 9, 7)), (2, Box(40, 0, 5, 60))],
        mixing=Mixing(partner, 0.3, cut, columns={}, label_smoothing=0),
    )
    noise = np.random.default_rng(0).standard_normal(3 * (9 * 7 + 5 * 60), np.float32) if with_noise else None
    finishing.apply_on_host(pixels, noise, on_host := np.empty(pixels.shape, np.float32))
    on_device = finishing.apply_on_device(
        torch.from_numpy(pixels),
        torch.from_numpy(noise) if with_noise else None,
        torch.from_numpy(finishing.normalisation.coefficients()),
    )

    assert np.abs(on_device.numpy() - on_host).max() < 1e-6


def test_batches_arrive_on_the_device_asked_for(tmp_path):
    dm = module(write_shards(tmp_path, [6]), recipe="torchvision_v2", random_erasing_p=1.0)
    (batch,) = dm.train_dataloader().to("meta")

    assert (batch["image"].device.type, batch["target"].device.type) == ("meta", "meta")


@pytest.mark.parametrize("fields", [{"scale": (1, 0.5)}, {"std": (0, 1, 1)}, {"augment": "best"}, {"repeats": 0}])
def test_a_setting_that_cannot_work_is_refused(fields):
    with pytest.raises(ConfigError, match=f"{next(iter(fields))}=.*cannot work"):
        TorchvisionV1Recipe(**fields)
