"""Running a user's transform as it is written.

The fast pipelines are in user_torchvision.py and user_albumentations.py. The helpers that they share are here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.errors import ConfigError
from wdsmodule.sample import Shape
from wdsmodule.seeding import UsersGenerators
from wdsmodule.transforms.finish import Normalisation, Pending, PixelColumns
from wdsmodule.transforms.geometry import View, cut_of
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.operations import as_image, planes_of

SCALING = Normalisation()  # to [0, 1]
Values = dict[str, Any]  # of one sample, by column


@dataclass(frozen=True)
class Pairs:
    """The columns that have to move with the image."""

    images: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    are_in_other_splits: bool = False  # if so, the transform gets this split's images in the same form as theirs
    boxes: tuple[str, ...] = ()
    points: tuple[str, ...] = ()
    scaled_images: tuple[str, ...] = ()  # these never go through the transform: they replay its plan

    @property
    def names(self) -> list[str]:
        """Those that go through the transform."""
        return [*self.images, *self.masks, *self.boxes, *self.points]

    @property
    def have_coordinates(self) -> bool:
        return bool(self.boxes or self.points)

    def __bool__(self) -> bool:
        return bool(self.images or self.masks or self.boxes or self.points)


class Pipeline:
    """`draw` and `run` are called in turn for each sample, after the global generators have been seeded.

    This class runs the transform as it is written. A subclass that takes over any part of it is fast, and is used
    only once it has passed the probe.
    """

    start: str | None = None  # names the leading steps that our decoding stands in for
    why_no_start = "it is no Compose of torchvision or Albumentations"
    end: Normalisation | None = None  # replaces the trailing steps, and is applied after the batch's transfer
    statistics: Normalisation | None = None  # what the results are normalised with, if that is known
    shape: Shape | None = None  # of every image after the leading steps, if it is always the same
    result_shape: Shape | None = None  # of every result, if the probe has found them alike
    fixed_start: str | None = None  # describes leading steps that draw nothing, as a key for cached cuts
    may_move = True  # False if it is known to keep every pixel's place from one draw to the next
    has_known_steps = False  # which our operations stand in for
    unknown_steps: Sequence[str] = ()  # the names of those that run as they are written among known ones
    kernel_names: Sequence[str] = ("split_channels",)
    tolerance = 1e-4  # of the results, against those of the transform as it is written
    draws_plans = False
    erasing_p = 0.0  # of the erasing that `end` includes
    draws_with_torch_alone = False  # so the other global generators need no seed

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        self.transform = transform
        self.pairs = pairs
        self._generators = UsersGenerators(transform)

    @property
    def is_fast(self) -> bool:
        return bool(self.start or self.end or self.fixed_start or self.has_known_steps)

    def check_pairs(self) -> None:
        raise self._cannot_move_pairs(self.transform)

    def _cannot_move_pairs(self, step: Any) -> ConfigError:
        return ConfigError(
            f"{name_of(step)} cannot move {self.pairs.names} together with the image. Give a "
            "Compose of Albumentations or of torchvision.transforms.v2, with their own steps. Or use "
            "sample_transform, which gets the image and its pairs as a dict."
        )

    def draw(self, size: Shape, seed: int) -> View:
        """Return what to decode of an image. `seed` is for a library that has generators of its own."""
        return View(size)

    def has_drawn_all(self, view: View) -> bool:
        """Say whether `run` will draw nothing, so that another pipeline may draw before it."""
        return False

    def make_comparable(self) -> None:
        """Adapt the probe's copy of the transform where the fast way differs from it without harm."""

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
        last = "scaling" if self.end == SCALING else "normalising"
        unknown = (
            f", running {' and '.join(self.unknown_steps)} as written" if self.start and self.unknown_steps else ""
        )
        return start + unknown + (f", and {last} after the transfer" if self.end else "")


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
            values[name], pixel_columns[name] = planes, Pending(normalisation)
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
    return planes_of(np.atleast_3d(pixels))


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
