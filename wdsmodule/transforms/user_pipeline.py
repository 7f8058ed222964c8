"""Running a user's transform as it is written, and the probe that checks a faster pipeline against that.

The fast pipelines are in user_torchvision.py and user_albumentations.py. The helpers that they share are here.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.errors import ConfigError
from wdsmodule.forking import use_one_thread
from wdsmodule.sample import Box, Shape
from wdsmodule.seeding import GlobalSeeds, UsersGenerators, globals_preserved
from wdsmodule.transforms.finish import Normalisation, PixelColumns
from wdsmodule.transforms.geometry import View, as_image, mirrored
from wdsmodule.transforms.jpeg import Pixels

SCALING = Normalisation()  # to [0, 1]
Values = dict[str, Any]  # of one sample, by column

_MOST_LEVELS_APART = 2  # of 255, between our resize and the library's
_SCALES = ((1.1, 1.5), (1.9, 1.2), (1.3, 1.3), (1.2, 1.7))  # of each probe's height and width, to the cut's longer side
_LEAST_SIDE = 64
_SIDE_FOR_LARGE_CROPS = 1024


@dataclass(frozen=True)
class Pairs:
    """The columns that have to move with the image."""

    images: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    are_in_other_splits: bool = False  # if so, the transform gets this split's images in the same form as theirs

    def __bool__(self) -> bool:
        return bool(self.images or self.masks)


class Pipeline:
    """`draw` and `run` are called in turn for each sample, after the global generators have been seeded.

    This class runs the transform as it is written. A subclass that sets `start`, `end` or `fixed_start` is fast, and
    is used only once it has passed the probe.
    """

    start: str | None = None  # names the leading steps that our decoding stands in for
    why_no_start = "it is no Compose of torchvision or Albumentations"
    end: Normalisation | None = None  # replaces the trailing steps, and is applied after the batch's transfer
    statistics: Normalisation | None = None  # what the results are normalised with, if that is known
    shape: Shape | None = None  # of every image after the leading steps, if it is always the same
    fixed_start: str | None = None  # describes leading steps that draw nothing, as a key for cached cuts
    may_move = True  # False if it is known to keep every pixel's place from one draw to the next

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        self.transform = transform
        self.pairs = pairs
        self._generators = UsersGenerators(transform)

    @property
    def is_fast(self) -> bool:
        return bool(self.start or self.end or self.fixed_start)

    def check_pairs(self) -> None:
        raise self._cannot_move_pairs(self.transform)

    def _cannot_move_pairs(self, step: Any) -> ConfigError:
        return ConfigError(
            f"{name_of(step)} cannot move {[*self.pairs.images, *self.pairs.masks]} together with the image. Give a "
            "Compose of Albumentations or of torchvision.transforms.v2, without that step. Or use "
            "sample_transform, which gets the image and its pairs as a dict."
        )

    def draw(self, size: Shape, seed: int) -> View:
        """Return what to decode of an image. `seed` is for a library that has generators of its own."""
        return View(size)

    def librarys_cut(self, pixels: Pixels, view: View) -> Pixels:
        """Return what the library's own steps give in the place of `view.cut`, which may round otherwise."""
        return cut_of(pixels, view)

    def run(self, values: Values, view: View, seed: int) -> PixelColumns:
        """Replace the image, which is what `view` has cut, and its pairs by their results."""
        self._generators.seed(seed)
        return with_results(values, {"image": self.transform(as_image(values["image"]))})

    def run_on_array(self, values: Values, seed: int) -> PixelColumns:
        self._generators.seed(seed)
        values["image"] = self.transform(torch.from_numpy(values["image"].copy()))
        return {}

    @property
    def way(self) -> str:
        """Say which parts are taken over, for the line at setup."""
        start = f"decoding only what {self.start} needs" if self.start else f"on whole images, as {self.why_no_start}"
        return start + (", and normalising after the transfer" if self.end else "")


class _Decoded:
    """Stands for a picture that has been decoded whole."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        self.height, self.width = self.size = pixels.shape[0], pixels.shape[1]

    def pixels(self, box: Box | None = None, reduce: int = 1) -> Pixels:
        return self._pixels if box is None else self._pixels[box.rows, box.columns]


def cut_of(pixels: Pixels, view: View) -> Pixels:
    return view.cut(_Decoded(pixels))  # type: ignore[arg-type]


def name_of(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)


def with_inner_steps(steps: Sequence[Any]) -> list[Any]:
    return [inner for step in steps for inner in (step, *with_inner_steps(getattr(step, "transforms", ())))]


def with_results(values: Values, results: Values, normalisation: Normalisation = SCALING) -> PixelColumns:
    """Store a transform's results in `values`, and return the columns of uint8, which are still to be normalised."""
    pixel_columns = {}
    for name, result in results.items():
        if (planes := planes_in(result)) is None:
            values[name] = _with_images_scaled(result)
        else:
            values[name], pixel_columns[name] = planes, normalisation
    return pixel_columns


def planes_in(result: Any) -> Pixels | None:
    if isinstance(result, Image.Image):
        return _planes(result)
    if isinstance(result, np.ndarray) and result.dtype == np.uint8 and result.ndim in (2, 3):
        return np.atleast_3d(result).transpose(2, 0, 1)
    if isinstance(result, torch.Tensor) and result.dtype == torch.uint8 and result.ndim == 3:
        return result.numpy()
    return None


def _planes(image: Image.Image) -> Pixels:
    pixels = np.asarray(image if image.mode in ("RGB", "RGBA", "L") else image.convert("RGB"))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def _with_images_scaled(value: Any) -> Any:
    """Turn each image in nested results into floats in [0, 1], which a result of one image also becomes.

    An array with other than three channels may be a mask, and stays as it is.
    """
    if (planes := planes_in(value)) is not None and (isinstance(value, Image.Image) or len(planes) == 3):
        return torch.from_numpy(planes.astype(np.float32, order="C") / 255)
    if type(value) is dict:
        return {name: _with_images_scaled(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_images_scaled, value))
    return value


def normalisation_of(mean: Any, std: Any, white: float = 255) -> Normalisation | None:
    """Return None for statistics that the library would refuse, or that are no plain numbers for each channel."""
    try:
        means, stds = np.broadcast_arrays(*(np.atleast_1d(np.asarray(given, np.float64)) for given in (mean, std)))
    except (TypeError, ValueError):
        return None
    if means.ndim > 1 or not stds.all():
        return None
    return Normalisation(tuple((means * white / 255).tolist()), tuple((stds * white / 255).tolist()))


def fits(normalisation: Normalisation, planes: Pixels | None) -> bool:
    return planes is not None and len(normalisation.mean) in (1, len(planes))


def movable_mask(mask: NDArray[Any]) -> NDArray[Any]:
    """Return a copy in a type that both libraries can resize and flip, and that holds a fill such as -100."""
    narrow = np.int16 if mask.dtype in (np.uint8, bool) else np.int32
    return mask.astype(np.float32 if mask.dtype.kind == "f" else narrow, order="C")


class CannotProbe(Exception):
    """The transform as it is written gives nothing to compare with. The message says why."""


def check_fast_way(fast_type: type[Pipeline], written_type: type[Pipeline], transform: Any, pairs: Pairs) -> None:
    """Raise if the fast pipeline fails or gives other values, or CannotProbe if there is nothing to compare with.

    Each way gets a copy of the transform, so steps that count, draw or open files leave the user's object as it was.
    The probes and their seeds are fixed, so all ranks and all resumes take the same way.
    """
    with globals_preserved(), use_one_thread(), torch.device("cpu"):
        fast = fast_type(_copied(transform), pairs)
        side = max(_LEAST_SIDE, *fast.shape or (0,))
        try:
            cases = _results_as_written(written_type(_copied(transform), pairs), side)
        except CannotProbe:  # a step further on may need a larger image
            cases = _results_as_written(written_type(_copied(transform), pairs), max(side, _SIDE_FOR_LARGE_CROPS))
        for sample, seeds, expected in cases:
            torch.testing.assert_close(_fast_result(fast, sample, seeds), expected, atol=1e-4, rtol=1e-4)


def size_of_results(written_type: type[Pipeline], transform: Any, pairs: Pairs) -> Shape | None:
    """Return None if the results differ in size, or are no images."""
    for side in (_LEAST_SIDE, _SIDE_FOR_LARGE_CROPS):
        with globals_preserved(), use_one_thread(), torch.device("cpu"), suppress(CannotProbe):
            cases = _results_as_written(written_type(_copied(transform), pairs), side)
            shapes = {tuple(getattr(results["image"], "shape", ())) for _, _, results in cases}
            return shape[1:] if len(shapes) == 1 and len(shape := shapes.pop()) == 3 else None
    return None


def _copied(transform: Any) -> Any:
    try:
        return copy.deepcopy(transform)
    except Exception as error:
        raise CannotProbe(f"it cannot be copied for a probe ({error!r})") from error


def _sample(size: Shape, pairs: Pairs, number: int) -> Values:
    """Make a sample of noise, which shows a shift by one pixel. It avoids black and white, where resizes may clip."""
    rng = np.random.default_rng(number)
    images = {name: rng.integers(48, 208, (*size, 3), np.uint8) for name in ("image", *pairs.images)}
    return images | {name: rng.integers(0, 2, size, np.uint8) for name in pairs.masks}


def _results_as_written(written: Pipeline, side: int) -> list[tuple[Values, GlobalSeeds, Values]]:
    cases = []
    for number, (height_scale, width_scale) in enumerate(_SCALES):
        size = round(side * height_scale), round(side * width_scale)
        sample, seeds = _sample(size, written.pairs, number), GlobalSeeds.draw(Random(number))
        seeds.apply()
        try:
            cases.append((sample, seeds, _result(written, sample, written.draw(size, seeds.numpy), seeds)))
        except Exception as error:
            raise CannotProbe(f"it fails on a probe image ({error!r})") from error
    return cases


def _fast_result(fast: Pipeline, sample: Values, seeds: GlobalSeeds) -> Values:
    """Compare our cut with the library's, and go on from the library's, as Equalize would magnify any rounding."""
    seeds.apply()
    view = fast.draw(sample["image"].shape[:2], seeds.numpy)
    cuts = {name: _checked_cut(fast, sample[name], view, seeds) for name in ("image", *fast.pairs.images)}
    return _result(fast, sample | cuts, view, seeds)


def _checked_cut(fast: Pipeline, pixels: Pixels, view: View, seeds: GlobalSeeds) -> Pixels:
    with globals_preserved():
        seeds.apply()
        librarys, ours = fast.librarys_cut(pixels, view), cut_of(pixels, view)
    torch.testing.assert_close(ours.astype(int), librarys.astype(int), atol=_MOST_LEVELS_APART, rtol=0)
    return librarys


def _result(pipeline: Pipeline, cuts: Values, view: View, seeds: GlobalSeeds) -> Values:
    """Return what the model would get. Paired images reach a pipeline flipped already, and with channels first."""
    values = {name: array.copy() for name, array in cuts.items()}
    for name in pipeline.pairs.images:
        values[name] = (mirrored(values[name]) if view.flipped else values[name]).transpose(2, 0, 1)
    pixel_columns = pipeline.run(values, view, seeds.numpy)
    for name in pipeline.pairs.masks:
        values[name] = values[name].astype(float)  # only the values count, since the batch gives them a type of its own
    for name, normalisation in pixel_columns.items():
        images = np.empty((1, *values[name].shape), np.float32)
        normalisation.apply_on_host(values[name][None], images)
        values[name] = torch.from_numpy(images[0])
    return values
