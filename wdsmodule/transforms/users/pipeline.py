"""A transform that is run as it is written, and what the fast ways of known libraries have in common with that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from wdsmodule.errors import ConfigError
from wdsmodule.sample import Box, Shape
from wdsmodule.seeding import OwnGenerators
from wdsmodule.transforms.finishing import Normalisation, PixelColumns
from wdsmodule.transforms.geometry import as_image
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.views import View

SCALING = Normalisation()  # to [0, 1]
Values = dict[str, Any]  # of one sample, by column


@dataclass(frozen=True)
class Pairs:
    """The columns that have to move with the image."""

    images: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    are_in_other_splits: bool = False  # whose images the same transform has to get in the same form

    def __bool__(self) -> bool:
        return bool(self.images or self.masks)


class Pipeline:
    """`draw` and `run` are called in turn for each sample, after the global generators have been seeded.

    It runs the transform as it is written. A subclass that sets `start`, `end` or `fixed_start` is a fast way, and
    is used only once it has passed the probe.
    """

    start: str | None = None  # names the leading steps that our decoding stands in for
    why_no_start = "it is no Compose of torchvision or Albumentations"
    end: Normalisation | None = None  # stands for the trailing steps, and is applied after the batch has crossed
    statistics: Normalisation | None = None  # of its results, if they are known
    shape: Shape | None = None  # that its start gives every image
    fixed_start: str | None = None  # tells one start that draws nothing from another
    may_move = True  # False if it is known to keep every pixel's place from one draw to the next

    def __init__(self, transform: Any, pairs: Pairs) -> None:
        self.transform = transform
        self.pairs = pairs
        self._own_generators = OwnGenerators(transform)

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
        self._own_generators.seed(seed)
        return with_results(values, {"image": self.transform(as_image(values["image"]))})

    def run_on_array(self, values: Values, seed: int) -> PixelColumns:
        self._own_generators.seed(seed)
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


def with_results(values: Values, results: Values, normalisation: Normalisation = SCALING) -> PixelColumns:
    """Store a transform's images. Those of uint8 are still to be normalised, and others stay as they are."""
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
    """Give each PIL image among several the values that a lone one gets."""
    if isinstance(value, Image.Image):
        return torch.from_numpy(_planes(value).astype(np.float32, order="C") / 255)
    if type(value) is dict:
        return {name: _with_images_scaled(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_images_scaled, value))
    return value


def normalisation_of(mean: Any, std: Any, white: float = 255) -> Normalisation | None:
    """Return None for statistics that the library would refuse, or that are no plain numbers for each channel."""
    try:
        means, stds = np.broadcast_arrays(*(np.atleast_1d(np.array(own, np.float64)) for own in (mean, std)))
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
