"""A user's transform, or several for as many views, as one more recipe."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from wdsmodule.errors import ConfigError
from wdsmodule.forking import cached_property
from wdsmodule.sample import Box, Shape
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms.finishing import Normalisation, PixelColumns
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.users.pipeline import Pairs, Pipeline, Values
from wdsmodule.transforms.views import Framing, View


def library_of(transform: Any) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(transform).__mro__}
    return next((name for name in ("albumentations", "torchvision") if name in packages), None)


def _pipeline_of(transform: Any, pairs: Pairs) -> Pipeline:
    """Each library is imported only for a transform that comes from it."""
    if library_of(transform) == "albumentations":
        from wdsmodule.transforms.users.albumentations_pipeline import AlbumentationsPipeline

        return AlbumentationsPipeline(transform, pairs)
    if library_of(transform) == "torchvision":
        from wdsmodule.transforms.users.torchvision_pipeline import TorchvisionPipeline

        return TorchvisionPipeline(transform, pairs)
    return Pipeline(transform, pairs)


@dataclass(frozen=True)
class UserTransform(Recipe):
    """Replaces all that a recipe would do."""

    transform: Any
    pairs: Pairs = Pairs()  # noqa: RUF009

    is_users_code = True
    mean = (0.0, 0.0, 0.0)
    std = (1.0, 1.0, 1.0)

    @cached_property
    def pipelines(self) -> Mapping[str, Pipeline]:
        """By the column that each makes."""
        pipeline = _pipeline_of(self.transform, self.pairs)
        if self.pairs:
            pipeline.check_pairs()
        return {"image": pipeline}

    @property
    def normalisation(self) -> Normalisation | None:
        known = {pipeline.statistics for pipeline in self.pipelines.values()}
        return known.pop() if len(known) == 1 else None

    @property
    def way(self) -> str:
        return f"your transform ({self.pipelines['image'].way})"

    @property
    def decodes_parts(self) -> bool:
        return any(pipeline.start for pipeline in self.pipelines.values())

    def moves_at_random(self, framing: Framing) -> bool:
        return any(pipeline.may_move for pipeline in self.pipelines.values())

    def fixed_cut(self, framing: Framing) -> object:
        return self.pipelines["image"].fixed_start

    def cut_shapes(self, shapes: list[Shape]) -> list[Shape]:
        return [pipeline.shape for pipeline in self.pipelines.values() if pipeline.shape]

    def train_view(self, size: Shape, shape: Shape, rng: Random) -> View:
        return View(size)

    def centre_view(self, size: Shape, shape: Shape, short_side: int) -> View:
        return View(size)

    def draw(self, size: Shape, shape: Shape, framing: Framing, rng: Random) -> View:
        seed = _seeded(rng)
        view = self.pipelines["image"].draw(size, seed)
        view.seed = seed
        return view

    def apply(self, values: Values, view: View | None, rng: Random) -> PixelColumns:
        pipeline = self.pipelines["image"]
        if view is None:
            pixel_columns = pipeline.run_on_array(values, _seeded(rng))
        else:
            pixel_columns = pipeline.run(values, view, view.seed)
        for name in self.pairs.masks:
            values[name] = values[name].astype(np.float32 if values[name].dtype.kind == "f" else np.int64)
        return pixel_columns


class SeveralViews(UserTransform):
    """Its `transform` is a list or a dict. They run in turn on one decoded image, as a loop over them would."""

    @cached_property
    def view_columns(self) -> list[str] | dict[str, str]:  # type: ignore[override]
        if isinstance(self.transform, Mapping):
            return {name: f"image[{name}]" for name in self.transform}
        return [f"image[{number}]" for number in range(len(self.transform))]

    @cached_property
    def pipelines(self) -> Mapping[str, Pipeline]:
        if self.pairs:
            raise ConfigError(
                "Pairs follow one view, but a list or dict of transforms makes several. Give one Compose."
            )
        named = self.transform.items() if isinstance(self.transform, Mapping) else enumerate(self.transform)
        return {f"image[{name}]": _pipeline_of(transform, self.pairs) for name, transform in named}

    @property
    def way(self) -> str:
        return f"{len(self.pipelines)} views of each image by your transforms"

    @property
    def decodes_parts(self) -> bool:
        return False

    def fixed_cut(self, framing: Framing) -> None:
        return None

    def draw(self, size: Shape, shape: Shape, framing: Framing, rng: Random) -> View:
        return View(size)

    def apply(self, values: Values, view: View | None, rng: Random) -> PixelColumns:
        image, first_seed, pixel_columns = values.pop("image"), _seeded(rng), {}
        for seed, (name, pipeline) in enumerate(self.pipelines.items(), start=first_seed):
            own = {"image": image}
            if view is None:
                pipeline.run_on_array(own, seed)
            else:
                own_view = pipeline.draw(view.resized, seed)
                own["image"] = own_view.cut(_Decoded(image))  # type: ignore[arg-type]
                if normalisation := pipeline.run(own, own_view, seed).get("image"):
                    pixel_columns[name] = normalisation
            values[name] = own["image"]
        return pixel_columns


class _Decoded:
    """Stands for a picture that has been decoded whole."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        self.height, self.width = self.size = pixels.shape[0], pixels.shape[1]

    def pixels(self, box: Box | None = None, reduce: int = 1) -> Pixels:
        return self._pixels if box is None else self._pixels[box.rows, box.columns]


def _seeded(rng: Random) -> int:
    """Seed the global generators, and return the seed for those of Albumentations."""
    seeds = GlobalSeeds.draw(rng)
    seeds.apply()
    return seeds.numpy
