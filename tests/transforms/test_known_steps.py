"""Each known step, with any settings and among any others, gives its library's draws and pixels."""

import io
import random

import numpy as np
import pytest
import timm.data
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from tests.helpers.making import encoded, photo, write_shards
from tests.helpers.reading import module, only_batch, samples_with_their_seeds
from wdsmodule.transforms.compiled import MODULE_OF_KERNEL, kernels
from wdsmodule.transforms.geometry import Decoded
from wdsmodule.transforms.known_steps import KNOWN_STEPS, library_name
from wdsmodule.transforms.user_pipeline import Pairs
from wdsmodule.transforms.user_transform import UserTransform

MEAN, STD = (0.5, 0.4, 0.3), (0.5, 1.0, 0.25)
SIZES = [(96, 128), (200, 70), (33, 47), (64, 64), (45, 90), (81, 80)]
MODE = v1.InterpolationMode


def sample(n):
    pixels = photo(n, *SIZES[n]) // (1 + n % 2)  # a dull one gives autocontrast something to do
    return {"jpg": encoded(pixels, "JPEG", quality=97), "mask.png": encoded(photo(n + 9, *SIZES[n])[..., 0] // 50)}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("photos"), [len(SIZES)], lambda n: {**sample(n), "cls": 0})


def stored(n, field="jpg"):
    return Image.open(io.BytesIO(sample(n)[field]))


def timm_policy(one_of, make, *policies):
    filters = one_of({}, *({"interpolation": method} for method in (Image.NEAREST, Image.BILINEAR, Image.BICUBIC)))
    return make(one_of(*policies), {"translate_const": 9, "img_mean": (124, 116, 104), **filters})


def makers(T, one_of):
    """Return a maker of each known step, by its name. `T` is the version of torchvision for steps that both have."""

    def resizing():
        return {"interpolation": one_of(MODE.BILINEAR, MODE.BICUBIC, MODE.LANCZOS)}

    def moving():
        return {"interpolation": one_of(MODE.NEAREST, MODE.BILINEAR, MODE.BICUBIC), "fill": one_of(0, 77)}

    def padding():
        return one_of({}, {"fill": 200}, *({"padding_mode": mode} for mode in ("edge", "reflect", "symmetric")))

    def p():
        return one_of(0.5, 1.0)

    def inner():
        return [T.RandomInvert(0.7), T.Pad(2), T.RandomHorizontalFlip()]

    return {
        "Resize": lambda: one_of(
            T.Resize(one_of(40, [50], (31, 60)), **resizing()), T.Resize(30, max_size=50), v2.Resize(None, max_size=70)
        ),
        "RandomResize": lambda: v2.RandomResize(30, 90, **resizing()),
        "RandomShortestSize": lambda: v2.RandomShortestSize([30, 60], one_of(None, 100), **resizing()),
        "ScaleJitter": lambda: v2.ScaleJitter((90, 80), (0.9, 2), **resizing()),
        "RandomResizedCrop": lambda: T.RandomResizedCrop(
            one_of(32, (24, 40)), one_of((0.08, 1), (0.95, 1)), one_of((0.75, 1.33), (3, 4)), **resizing()
        ),
        "timm.RandomResizedCropAndInterpolation": lambda: timm.data.RandomResizedCropAndInterpolation(
            one_of(32, (24, 40)), interpolation=one_of("bilinear", "bicubic", "random")
        ),
        "CenterCrop": lambda: T.CenterCrop(one_of(21, (30, 75), 101)),
        "RandomCrop": lambda: one_of(
            T.RandomCrop(20, one_of(None, 4, (1, 5), (1, 2, 3, 4)), **padding()),
            T.RandomCrop((40, 70), one_of(None, 3), pad_if_needed=True, fill=9),
            T.RandomCrop(16, padding=30),
        ),
        "Pad": lambda: T.Pad(one_of(3, (1, 5), (1, 2, 3, 4)), **padding()),
        "RandomHorizontalFlip": lambda: T.RandomHorizontalFlip(p()),
        "RandomVerticalFlip": lambda: T.RandomVerticalFlip(p()),
        "RandomRotation": lambda: T.RandomRotation(
            one_of(30, (90, 90), (180, 180)), center=one_of(None, (5, 9)), **moving()
        ),
        "RandomAffine": lambda: T.RandomAffine(
            one_of(0, 20),
            one_of(None, (0.2, 0.1)),
            one_of(None, (0.7, 1.3)),
            one_of(None, 9, (0, 9, -5, 5)),
            **moving(),
        ),
        "ColorJitter": lambda: T.ColorJitter(one_of(0, 0.4), one_of(0, 0.4), one_of(0, 0.9), one_of(0, 0.1, 0.5)),
        "RandomPhotometricDistort": lambda: v2.RandomPhotometricDistort(p=p()),
        "Grayscale": lambda: T.Grayscale(one_of(1, 3)),
        "RandomGrayscale": lambda: T.RandomGrayscale(p()),
        "RGB": v2.RGB,
        "GaussianBlur": lambda: T.GaussianBlur(one_of(1, 3, (5, 9), 23), one_of((0.1, 2), 5)),
        "RandomInvert": lambda: T.RandomInvert(p()),
        "RandomPosterize": lambda: T.RandomPosterize(one_of(1, 5, 8), p()),
        "RandomSolarize": lambda: T.RandomSolarize(one_of(0, 99.5, 128, 255), p()),
        "RandomAutocontrast": lambda: T.RandomAutocontrast(p()),
        "RandomEqualize": lambda: T.RandomEqualize(p()),
        "RandomAdjustSharpness": lambda: T.RandomAdjustSharpness(one_of(0, 0.6, 2), p()),
        "TrivialAugmentWide": lambda: T.TrivialAugmentWide(one_of(31, 7), **moving()),
        "RandAugment": lambda: T.RandAugment(one_of(1, 4), one_of(9, 30), **moving()),
        "AutoAugment": lambda: T.AutoAugment(one_of(*v1.AutoAugmentPolicy), **moving()),
        "timm.RandAugment": lambda: timm_policy(
            one_of, timm.data.rand_augment_transform, "rand-m9-mstd0.5-inc1", "rand-m7-n4-p1", "rand-mmax30-m20-t3aw"
        ),
        "timm.AutoAugment": lambda: timm_policy(one_of, timm.data.auto_augment_transform, "v0", "originalr-mstd0.5"),
        "Compose": lambda: T.RandomApply([T.Compose(inner())], 1),
        "RandomApply": lambda: T.RandomApply(one_of(inner(), torch.nn.ModuleList(inner())), p()),
        "RandomChoice": lambda: T.RandomChoice(inner(), one_of(None, [1, 5, 2])),
        "RandomOrder": lambda: T.RandomOrder(inner()),
        "Identity": v2.Identity,
        "ToImage": v2.ToImage,
        "PILToTensor": T.PILToTensor,
        "timm.MaybePILToTensor": lambda: timm.data.MaybePILToTensor(),
        "ToDtype": lambda: v2.ToDtype(torch.uint8, scale=True),
    }


IS_OLD_TIMM = not hasattr(timm.data, "MaybePILToTensor")  # it has ToNumpy in that place, which runs as written
NAMES = [name for name in makers(v1, None) if not (IS_OLD_TIMM and name == "timm.MaybePILToTensor")]
CONVERSIONS = ("ToImage", "PILToTensor", "timm.MaybePILToTensor")
# These may need three channels, or a larger image than an earlier step leaves.
NOT_IN_CHAINS = (*CONVERSIONS, "Grayscale", "GaussianBlur", "timm.RandAugment", "timm.AutoAugment")
ON_TENSORS = [name for name in NAMES if KNOWN_STEPS[name].takes_tensors]
RESIZES = [name for name in NAMES if "Resize" in name or name in ("RandomShortestSize", "ScaleJitter")]


def chooser(data):
    return lambda *choices: data.draw(st.sampled_from(choices))


def levels_apart(shards, pipeline, std=(1,)):
    """Return how far each value of each sample is from the pipeline's own."""
    gaps = []
    for number, batch, seeds in samples_with_their_seeds(shards, pipeline, image_key="jpg"):
        seeds.apply()
        expected = v2.functional.to_image(pipeline(stored(number))).as_subclass(torch.Tensor)
        expected = expected / 255 if expected.dtype == torch.uint8 else expected
        assert batch["image"][0].shape == expected.shape
        gaps.append(((batch["image"][0] - expected) * 255 * torch.tensor(std)[:, None, None]).abs().flatten())
    return torch.cat(gaps)


def fast_way(pipeline):
    return UserTransform(pipeline, Pairs()).pipelines["image"]


def test_every_known_step_is_drawn():
    for_boxes = {"SanitizeBoundingBoxes", "ClampBoundingBoxes", "ConvertBoundingBoxFormat"}  # in test_boxes_and_points

    assert set(makers(v1, None)) | for_boxes == set(KNOWN_STEPS)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=8)
@given(st.data())
def test_a_step_is_within_a_level_of_its_librarys(shards, name, data):
    one_of = chooser(data)
    step = makers(one_of(v1, v2), one_of)[name]()
    gaps = levels_apart(shards, pipeline := v1.Compose([step]))

    assert (fast_way(pipeline).has_known_steps, fast_way(pipeline).unknown_steps) == (True, [])
    assert gaps.max() < 1.01
    assert (gaps > 0.01).float().mean() < 0.001


@pytest.mark.parametrize("name", ON_TENSORS)
@settings(max_examples=5)
@given(st.data())
def test_a_step_of_v2_is_close_to_its_librarys_on_tensors(shards, name, data):
    step = makers(v2, chooser(data))[name]()
    if getattr(step, "interpolation", None) == MODE.LANCZOS:
        step.interpolation = MODE.BICUBIC
    gaps = levels_apart(shards, v2.Compose([v2.ToImage(), step]))

    # A jitter is up to four operations in a row, and torch's resize has coarser weights than Pillow's.
    assert gaps.max() < (3.01 if "Jitter" in name or "Distort" in name or name in RESIZES else 1.01)
    assert (gaps > 1.01).float().mean() < 0.001


def blurred_by_chance(image):
    """An unknown step, which draws from two global generators."""
    return image.filter(ImageFilter.GaussianBlur(random.random() + float(torch.rand(()))))


def erasers(T, one_of):
    return one_of(
        [],
        [T.RandomErasing(0.8, value=one_of(0, 0.5, "random", (0.1, 0.2, 0.3)))],
        [T.RandomErasing(1, scale=(0.9, 1))],  # which seldom finds a box
        [timm.data.random_erasing.RandomErasing(0.8, mode=one_of("const", "rand", "pixel"), max_count=3, device="cpu")],
    )


@settings(max_examples=120)
@given(st.data())
def test_any_chain_of_known_and_unknown_steps_gives_its_own_result(shards, data):
    one_of = chooser(data)
    T = one_of(v1, v2)
    unknown = [lambda: blurred_by_chance, lambda: T.RandomApply([blurred_by_chance, T.RandomHorizontalFlip()])]
    known = [make for name, make in makers(T, one_of).items() if name not in NOT_IN_CHAINS]
    steps = [one_of(*known, *unknown * 3)() for _ in range(one_of(2, 3, 5))]
    pipeline = v1.Compose([*steps, v1.ToTensor(), *erasers(T, one_of), v1.Normalize(MEAN, STD), *erasers(T, one_of)])

    assert (levels_apart(shards, pipeline, STD) > 0.01).float().mean() < 0.001
    assert fast_way(pipeline).end is not None


@settings(max_examples=40)
@given(st.data())
def test_masks_follow_any_chain_of_v2(shards, data):
    one_of = chooser(data)
    names = [name for name in NAMES if name not in NOT_IN_CHAINS and "Augment" not in name and "timm" not in name]
    steps = [makers(v2, one_of)[one_of(*names)]() for _ in range(one_of(1, 2, 4))]
    for step in steps:
        if hasattr(step, "interpolation"):
            step.interpolation = MODE.BILINEAR
    pipeline = v2.Compose(steps)
    for number, batch, seeds in samples_with_their_seeds(
        shards, pipeline, image_key="jpg", paired_masks={"m": "mask.png"}
    ):
        seeds.apply()
        image, mask = pipeline(
            v2.functional.to_image(stored(number)), tv_tensors.Mask(np.array(stored(number, "mask.png")))
        )

        assert batch["m"][0].tolist() == mask.tolist()
        assert (batch["image"][0] * 255 - image).abs().median() < 1.01


@pytest.mark.parametrize(
    "settings",
    [
        {"is_training": True, "auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.6, "re_mode": "pixel"},
        {
            "is_training": True,
            "interpolation": "random",
            "vflip": 0.5,
            "grayscale_prob": 0.3,
            "gaussian_blur_prob": 0.5,
        },
        {"is_training": True, "auto_augment": "3a", "color_jitter": 0.3, "use_prefetcher": True},
        {"crop_pct": 0.9, "interpolation": "bicubic"},
        {"crop_mode": "squash"},
    ],
)
def test_timms_transforms_are_known_throughout(shards, settings):
    pipeline = timm.data.create_transform(32, mean=MEAN, std=STD, **settings)

    assert (levels_apart(shards, pipeline, (1,) if "use_prefetcher" in settings else STD) > 0.01).float().mean() < 0.001
    assert fast_way(pipeline).start
    assert fast_way(pipeline).unknown_steps == (["ToNumpy"] if IS_OLD_TIMM and "use_prefetcher" in settings else [])


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor(), v1.Resize((50, 40)), v1.RandomHorizontalFlip(), v1.RandomCrop(38, padding=2)],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.RandomResizedCrop(24)],
    ],
)
def test_moves_after_the_conversion_to_float_are_within_a_level_or_two(shards, steps):
    pipeline = v1.Compose([*steps, v1.Normalize(MEAN, STD)])

    assert levels_apart(shards, pipeline, STD).max() < (1.01 if len(steps) == 4 else 2)
    assert fast_way(pipeline).start


@pytest.mark.parametrize(
    "step",
    [v1.Resize(40, MODE.BICUBIC), v1.Resize(40, antialias=False), v1.Pad(2, fill=0.5), v1.ColorJitter(0.5)],
    ids=str,
)
def test_steps_that_give_other_values_on_floats_stay_behind_the_conversion(shards, step):
    assert levels_apart(shards, v1.Compose([v1.ToTensor(), step])).max() == 0


def test_noise_on_tensors_keeps_the_fast_way():
    steps = [v2.ToImage(), v2.RandomResizedCrop(24), v2.ToDtype(torch.float32, scale=True), v2.GaussianNoise()]

    assert fast_way(v2.Compose(steps)).start == "RandomResizedCrop"


@pytest.mark.parametrize("name", [name for name in NAMES if KNOWN_STEPS[name].kernels])
@settings(max_examples=3)
@given(st.data())
def test_a_step_names_the_kernels_that_it_calls(name, data):
    """Otherwise each worker would compile the others for itself."""
    pipeline, called = fast_way(v1.Compose([makers(v1, chooser(data))[name]()])), set()
    with pytest.MonkeyPatch.context() as patched:
        for kernel in MODULE_OF_KERNEL.keys() & vars(kernels).keys():
            call = getattr(kernels, kernel)
            patched.setattr(kernels, kernel, lambda *rest, kernel=kernel, call=call: called.add(kernel) or call(*rest))
        for seed in range(40):
            view = pipeline.draw((60, 70), seed)
            pipeline.run({"image": view.cut(Decoded(photo(0, 60, 70)))}, view, seed)

    assert called <= set(pipeline.kernel_names)


@pytest.mark.parametrize("middle", [[], [blurred_by_chance], [v1.RandomApply([blurred_by_chance], 0.3)]])
@pytest.mark.parametrize("workers", [0, 1])
def test_views_in_a_batch_are_those_of_a_loop_over_each_sample(shards, middle, workers):
    end = [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomErasing(0.7, value="random")]
    views = [
        v1.Compose([v1.RandomResizedCrop(size, (0.05, 0.3)), *middle, v1.RandomInvert(), *end]) for size in (24, 9)
    ]

    def images(transform):
        dm = module(None, shards, val_transform=transform, val_batch_size=6, image_key="jpg", num_workers=workers)
        return only_batch(dm.val_dataloader())["image"]

    torch.testing.assert_close(images(views), images(lambda image: [view(image) for view in views]))
    torch.testing.assert_close(images(views[0]), images(lambda image: views[0](image)))


def test_a_subclass_of_timms_step_is_not_taken_for_it():
    class Mine(timm.data.RandomResizedCropAndInterpolation):
        pass

    assert (library_name(Mine(8)), library_name(Mine.__base__(8))) == (None, "timm.RandomResizedCropAndInterpolation")


def test_a_changed_policy_of_timms_holds_in_a_new_pipeline(shards):
    policy = timm.data.rand_augment_transform("rand-m9-n3-p1", {})
    levels_apart(shards, v1.Compose([policy]))
    policy.num_layers = 1

    assert levels_apart(shards, v1.Compose([policy])).max() < 1.01


def test_timms_empty_crop_of_a_tiny_image_is_black_as_in_timm(tmp_path):
    tiny = write_shards(tmp_path, [40], lambda n: {"png": encoded(photo(n, 1, 1 + n % 3) | 128), "cls": 0})
    crop = timm.data.RandomResizedCropAndInterpolation(8)
    found, expected = (
        only_batch(module(None, tiny, val_transform=transform, val_batch_size=40).val_dataloader())["image"]
        for transform in (v1.Compose([crop]), lambda image: crop(image))
    )

    assert found.equal(expected)
    assert 0 < found.flatten(1).any(dim=1).sum() < 40


def test_a_patched_draw_of_the_crop_is_followed(monkeypatch):
    monkeypatch.setattr(v1.RandomResizedCrop, "get_params", staticmethod(lambda *_: (0, 0, 5, 5)))

    assert "has been patched" in fast_way(v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])).way
