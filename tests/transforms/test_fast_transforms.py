"""A pipeline that is given the fast way has the draws and the pixels that it has when it is run as it is written."""

import io
import pickle
from random import Random

import albumentations as A
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.helpers.making import encoded, photo, write_files, write_shards
from tests.helpers.reading import module, only_batch, samples_with_their_seeds
from wdsmodule import ConfigError, cache
from wdsmodule.lightning.summary import summary
from wdsmodule.transforms.user_pipeline import Pairs
from wdsmodule.transforms.user_transform import UserTransform

MEAN, STD = (0.5, 0.4, 0.3), (0.5, 1.0, 0.25)
SIZES = [(96, 128), (200, 70), (33, 47), (300, 280), (40, 160), (64, 64)]
PAIRS = {"paired_masks": {"mask": "mask.png"}, "paired_images": {"control": "cond.jpg"}, "image_key": "jpg"}


def sample(n):
    mask = photo(n + 9, *SIZES[n])[..., 0] // 50
    pictures = {name: encoded(photo(n + len(name), *SIZES[n]), "JPEG", quality=97) for name in ("jpg", "cond.jpg")}
    return {**pictures, "mask.png": encoded(mask), "cls": n % 3}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("photos"), [len(SIZES)], sample)


def stored(n, field):
    return Image.open(io.BytesIO(sample(n)[field]))


def samples_of(shards, transform, **options):
    return samples_with_their_seeds(shards, transform, **{"image_key": "jpg", **options})


def scaled(result):
    tensor = v2.functional.to_image(result)
    return (tensor / 255 if tensor.dtype == torch.uint8 else tensor).as_subclass(torch.Tensor)


def levels_apart(found, expected, std):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return float(((found - expected) * torch.tensor(std)[:, None, None]).abs().max() * 255)


@st.composite
def torchvision_pipelines(draw, only_v2=False):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    T = v2 if only_v2 else one_of(v1, v2)
    size, method = (
        one_of(16, 31, (24, 40)),
        one_of(*[T.InterpolationMode(own) for own in ("bilinear", "bicubic", "nearest")]),
    )
    start = one_of(
        [T.RandomResizedCrop(size, interpolation=method)],
        [T.Resize(one_of(45, (41, 50), 12), method), T.CenterCrop(size)],
        [T.Resize(45, method), T.RandomCrop(size)],
        [T.Resize(size, method)],
        [T.Resize(20, max_size=30)],
        [T.CenterCrop(one_of(size, 50))],
        [T.RandomCrop(one_of(size, 50), pad_if_needed=True)],
        [T.RandomCrop(size, padding=3)],
        [],
    )
    flip = one_of([], [T.RandomHorizontalFlip()], [T.RandomHorizontalFlip(1)])
    between = one_of([], [T.RandomVerticalFlip()], [T.RandomRotation(30), T.RandomInvert()], [T.RandomGrayscale(0.5)])
    is_tensor_first = T is v2 and one_of(False, True)
    scaling = [v2.ToDtype(torch.float32, scale=True)]
    if not is_tensor_first:
        scaling = one_of([v2.ToImage(), *scaling]) if T is v2 else [T.ToTensor()]
        scaling = one_of(scaling, [T.PILToTensor(), T.ConvertImageDtype(torch.float32)])
    normalize = [*scaling, T.Normalize(MEAN, STD)]
    end = one_of([], scaling, normalize, normalize, *([] if only_v2 else [[*normalize, T.RandomErasing(1)]]))
    steps = [*[v2.ToImage()] * is_tensor_first, *start, *flip, *between, *end]
    return T.Compose(steps or [T.RandomInvert()]), STD if len(end) >= len(normalize) else (1, 1, 1)


@settings(max_examples=120)
@given(torchvision_pipelines())
def test_torchvision_gives_its_own_draws_and_nearly_its_own_pixels(shards, drawn):
    pipeline, std = drawn
    for number, batch, seeds in samples_of(shards, pipeline):
        seeds.apply()

        assert levels_apart(batch["image"][0], scaled(pipeline(stored(number, "jpg"))), std) < 2.01


@settings(max_examples=60)
@given(torchvision_pipelines(only_v2=True))
def test_v2_moves_pairs_and_masks_as_it_moves_tv_tensors(shards, drawn):
    pipeline, std = drawn
    for number, batch, seeds in samples_of(shards, pipeline, **PAIRS):
        seeds.apply()
        images = [v2.functional.to_image(stored(number, field)) for field in ("jpg", "cond.jpg")]
        image, control, mask = pipeline(*images, tv_tensors.Mask(np.array(stored(number, "mask.png"))))

        assert levels_apart(batch["image"][0], scaled(image), std) < 2.01
        assert levels_apart(batch["control"][0], scaled(control), std) < 2.01
        assert (batch["mask"].dtype, batch["mask"][0].tolist()) == (torch.int64, mask.tolist())


@st.composite
def albumentations_pipelines(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    start = one_of(
        [A.RandomResizedCrop((24, 40))],
        [A.RandomResizedCrop((16, 16), p=0.5)],
        [A.RandomCrop(20, 31)],
        [A.RandomCrop(50, 50, pad_if_needed=True)],
        [A.CenterCrop(31, 20)],
        [A.SmallestMaxSize(40), A.CenterCrop(32, 32)],
        [A.Resize(20, 30)],
        [],
    )
    between = one_of([A.HorizontalFlip()], [A.Affine(rotate=(-30, 30)), A.RandomBrightnessContrast()], [A.GaussNoise()])
    end = one_of(
        [], [A.Normalize(MEAN, STD)], [A.Normalize(0, 2, 100)], [A.ToFloat()], [A.Normalize(normalization="image")]
    )
    return A.Compose([*start, *between, *end, *one_of([], [A.ToTensorV2()])], additional_targets={"control": "image"})


@settings(max_examples=80)
@given(albumentations_pipelines(), st.booleans())
def test_albumentations_gives_its_own_pixels_and_masks(shards, pipeline, has_pairs):
    fields = {"image": "jpg", "control": "cond.jpg", "mask": "mask.png"} if has_pairs else {"image": "jpg"}
    for number, batch, seeds in samples_of(shards, pipeline, **PAIRS if has_pairs else {}):
        pipeline.set_random_state(np.random.default_rng(seeds.numpy), Random(seeds.numpy))
        expected = pipeline(**{name: np.array(stored(number, field)) for name, field in fields.items()})

        for name in fields:
            value = torch.as_tensor(expected[name]).long() if name == "mask" else scaled(expected[name])
            torch.testing.assert_close(batch[name][0], value, atol=1e-5, rtol=1e-5)


class Subclassed(v1.RandomResizedCrop):
    pass


NORMALIZE = [v1.ToTensor(), v1.Normalize(MEAN, STD)]


@pytest.mark.parametrize(
    ("transform", "way"),
    [
        (v1.Compose([v1.RandomResizedCrop(8), *NORMALIZE]), "only what RandomResizedCrop needs, and normalising after"),
        (
            v1.Compose([v1.Resize(9), v1.CenterCrop(8), np.array, *NORMALIZE]),
            "CenterCrop needs, running array as written, and",
        ),
        (A.Compose([A.RandomResizedCrop((8, 8)), A.Normalize()]), "only what RandomResizedCrop needs, and normalising"),
        (v1.Compose([Subclassed(8), *NORMALIZE]), "on whole images, as it begins with Subclassed"),
        (v1.Resize((8, 8), v1.InterpolationMode.NEAREST), "on whole images, as its Resize has the filter nearest)"),
        (np.array, "on whole images, as it is no Compose"),
    ],
)
def test_the_line_at_setup_says_which_way_is_taken(shards, transform, way):
    line = summary("train", module(shards, train_transform=transform, image_key="jpg").train_dataloader(), None)

    assert way in line


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(40), v1.CenterCrop(32), v1.RandomHorizontalFlip(), *NORMALIZE],
        [A.SmallestMaxSize(40), A.CenterCrop(32, 32), A.HorizontalFlip(), A.Normalize(MEAN, STD)],
    ],
)
def test_a_fixed_start_is_cached_and_its_statistics_are_known(shards, steps):
    pipeline = (A if isinstance(steps[0], A.BasicTransform) else v1).Compose(steps)
    plain, dm = (
        module(None, shards, val_transform=pipeline, image_key="jpg", cache_decoded=own) for own in (False, True)
    )
    expected = only_batch(plain.val_dataloader())["image"]
    unnormalised = only_batch(
        module(None, shards, val_transform=type(pipeline)(steps[:3]), image_key="jpg").val_dataloader()
    )

    assert [only_batch(dm.val_dataloader())["image"].equal(expected) for _ in range(2)] == [True, True]
    assert cache()["by_kind"]["decoded pixels"] >= 6 * 3 * 32 * 32
    torch.testing.assert_close(dm.denormalize(expected), unnormalised["image"])


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"sample_transform": dict}])
def test_several_transforms_give_the_views_that_a_loop_over_them_gives(shards, options):
    large, small = v1.Compose([v1.RandomResizedCrop(24), *NORMALIZE]), v2.RandomResizedCrop(8)

    def images(transform):
        dm = module(shards, train_transform=transform, image_key="jpg", **options)
        return only_batch(dm.train_dataloader())["image"]

    expected = images(lambda image: [large(image), large(image), small(image)])
    named = images({"first": large, "second": large, "small": small})
    twice = images([A.RandomCrop(8, 8)] * 2)

    assert list(named) == ["first", "second", "small"]
    for found in (images([large, large, small]), named.values()):
        assert max(float((own - other).abs().max()) for own, other in zip(found, expected, strict=True)) < 8.1 / 255
    assert not twice[0].equal(twice[1])


@pytest.mark.parametrize(
    "transform", [None, v2.Compose([v2.ToDtype(torch.int32), v2.RandomHorizontalFlip(1)]), A.HorizontalFlip(p=1)]
)
def test_masks_move_with_images_that_keep_their_depth(tmp_path, transform):
    scan = np.arange(48, dtype=np.uint16).reshape(6, 8) * 1000
    shards = write_shards(tmp_path, [2], lambda n: {"png": encoded(scan), "mask.png": encoded(scan // 1000), "cls": 0})
    dm = module(None, shards, image_mode="stored", paired_masks={"mask": "mask.png"}, val_transform=transform)
    batch, expected = only_batch(dm.val_dataloader()), scan if transform is None else scan[:, ::-1]

    assert batch["image"].tolist() == [[expected.tolist()]] * 2
    assert batch["mask"].tolist() == [(expected // 1000).tolist()] * 2


@pytest.mark.parametrize(
    ("transform", "finding"),
    [
        (v1.Compose([v1.RandomCrop(8)]), "RandomCrop cannot move"),
        (v2.Compose([v2.RandomCrop(8), v2.RandomApply([v2.RandAugment()])]), "RandAugment cannot move"),
        (v2.Compose([v2.RandomCrop(8), np.array]), "array cannot move"),
        (np.array, "array cannot move"),
        ([v2.RandomCrop(8)] * 2, "Pairs follow one view"),
    ],
)
def test_a_transform_that_cannot_move_pairs_is_refused(shards, transform, finding):
    with pytest.raises(ConfigError, match=finding):
        module(shards, train_transform=transform, **PAIRS).setup("fit")


@pytest.mark.parametrize("transform", [v2.Compose([v2.RandomCrop(8), v2.ToImage()]), A.Compose([A.RandomCrop(8, 8)])])
def test_a_recognised_pipeline_can_go_to_a_spawned_worker(transform):
    recipe = UserTransform(transform, Pairs(masks=("mask",)))

    assert recipe.way == pickle.loads(pickle.dumps(recipe)).way


def test_bare_images_to_predict_on_reach_a_pipeline_as_those_with_masks_do(tmp_path, shards):
    scaling = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
    pipeline = v2.Compose([scaling, v2.Pad(2, fill={tv_tensors.Image: 0.5, "others": 9}), v2.Resize((8, 8))])
    bare = write_files(tmp_path, {f"{n}.jpg": sample(n)["jpg"] for n in range(6)})
    dm = module(None, shards, predict_dir=bare, val_transform=pipeline, **PAIRS)

    assert only_batch(dm.predict_dataloader())["image"].equal(only_batch(dm.val_dataloader())["image"])
