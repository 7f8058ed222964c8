"""A user's transform, or several for as many views, as one more recipe, and the choice of the pipeline that runs it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any, Literal

from wdsmodule.errors import ConfigError, warn
from wdsmodule.forking import cached_property
from wdsmodule.sample import Box, Shape
from wdsmodule.seeding import GlobalSeeds
from wdsmodule.transforms.evaluation_transform import evaluation_transform
from wdsmodule.transforms.finish import Normalisation, Pending, PixelColumns
from wdsmodule.transforms.geometry import Decoded, Framing, View
from wdsmodule.transforms.plan import cannot_scale
from wdsmodule.transforms.probe import CannotProbe, check_fast_way, size_of_results
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.user_pipeline import Pairs, Pipeline, Values, name_of


@dataclass(frozen=True)
class UserTransform(Recipe):
    """A user's transform, which replaces all that a recipe would do to a single image."""

    transform: Any
    pairs: Pairs = Pairs()  # noqa: RUF009
    gets_arrays: bool = False  # arrays are not decoded, and so have no fast pipeline
    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0
    label_smoothing: float = 0.0
    mix_partner: Literal["previous", "opposite"] = "previous"
    repeats: int = 1

    is_users_code = True
    mean = (0.0, 0.0, 0.0)
    std = (1.0, 1.0, 1.0)

    @property
    def _transforms(self) -> Mapping[str, Any]:
        """The transforms, by the column that each makes."""
        return {"image": self.transform}

    @cached_property
    def pipelines(self) -> Mapping[str, Pipeline]:
        pipeline_of = _pipeline_as_written if self.gets_arrays else _fastest_pipeline
        distinct = {id(transform): transform for transform in self._transforms.values()}
        pipelines = {identity: pipeline_of(transform, self.pairs) for identity, transform in distinct.items()}
        if self.pairs.scaled_images and not all(pipeline.draws_plans for pipeline in pipelines.values()):
            raise cannot_scale(self.transform)
        return {name: pipelines[id(transform)] for name, transform in self._transforms.items()}

    @cached_property
    def normalisation(self) -> Normalisation | None:
        known = {_known_normalisation(transform, self.pairs) for transform in self._transforms.values()}
        return known.pop() if len(known) == 1 else None

    @cached_property
    def output_size(self) -> Shape | None:
        """The height and width of the results, of the first view among several, if a probe finds them all alike."""
        transform = next(iter(self._transforms.values()))
        return (
            None if self.gets_arrays else size_of_results(_written_and_fast_types(transform)[0], transform, self.pairs)
        )

    @property
    def known_size(self) -> Shape | None:
        """The `output_size` of a library's pipeline. A function of the user's is not run only to describe it."""
        return self.output_size if library_of(next(iter(self._transforms.values()))) else None

    @property
    def way(self) -> str:
        return f"your transform ({self.pipelines['image'].way})"

    @property
    def decodes_parts(self) -> bool:
        return any(pipeline.start for pipeline in self.pipelines.values())

    def kernel_names(self, framing: Framing) -> list[str]:
        return [name for pipeline in self.pipelines.values() for name in pipeline.kernel_names]

    def noise_p(self, framing: Framing) -> float:
        return max(pipeline.erasing_p for pipeline in self.pipelines.values())

    def moves_at_random(self, framing: Framing) -> bool:
        return any(pipeline.may_move for pipeline in self.pipelines.values())

    def fixed_cut(self, framing: Framing) -> object:
        return self.pipelines["image"].fixed_start

    def result_shapes(self, shapes: list[Shape]) -> list[Shape]:
        return [pipeline.result_shape for pipeline in self.pipelines.values() if pipeline.result_shape]

    def cut_shapes(self, shapes: list[Shape]) -> list[Shape]:
        return [pipeline.shape for pipeline in self.pipelines.values() if pipeline.shape]

    @cached_property
    def _draws_with_torch_alone(self) -> bool:
        return all(pipeline.draws_with_torch_alone for pipeline in self.pipelines.values())

    def _seeded(self, rng: Random) -> int:
        """Seed the global generators, and return the seed for the generators of Albumentations."""
        seeds = GlobalSeeds.draw(rng)
        seeds.apply(torch_alone=self._draws_with_torch_alone)
        return seeds.numpy

    def train_view(self, size: Shape, shape: Shape, rng: Random) -> View:
        return View(size)

    def centre_view(self, size: Shape, shape: Shape, short_side: int) -> View:
        return View(size)

    def draw(self, size: Shape, shape: Shape, framing: Framing, rng: Random) -> View:
        seed = self._seeded(rng)
        view = self.pipelines["image"].draw(size, seed)
        view.seed = seed
        return view

    def has_drawn_all(self, view: View) -> bool:
        return self.pipelines["image"].has_drawn_all(view)

    def apply(self, values: Values, view: View | None, rng: Random) -> PixelColumns:
        pipeline = self.pipelines["image"]
        if view is None:
            return pipeline.run_on_array(values, self._seeded(rng))
        pixel_columns = pipeline.run(values, view, view.seed)
        for name in self.pairs.scaled_images:
            pixel_columns[name] = Pending(pixel_columns["image"].normalisation)
        return pixel_columns


@dataclass(slots=True)
class _SharedView(View):
    """What several views need of an image together."""

    views: list[View] = field(default_factory=list)  # of those pipelines that could draw before the decoding


class SeveralViews(UserTransform):
    """`transform` is a list or a dict of transforms, which run in turn on one decoded image."""

    @cached_property
    def view_columns(self) -> list[str] | dict[str, str]:  # type: ignore[override]
        if isinstance(self.transform, Mapping):
            return {name: f"image[{name}]" for name in self.transform}
        return [f"image[{number}]" for number in range(len(self.transform))]

    @property
    def _transforms(self) -> Mapping[str, Any]:
        if self.pairs or self.pairs.scaled_images:
            raise ConfigError(
                "Pairs follow one view, but a list or dict of transforms makes several. Give one Compose."
            )
        named = self.transform.items() if isinstance(self.transform, Mapping) else enumerate(self.transform)
        return {f"image[{name}]": transform for name, transform in named}

    @property
    def way(self) -> str:
        return f"{len(self.pipelines)} views of each image by your transforms"

    @property
    def decodes_parts(self) -> bool:
        return all(pipeline.start for pipeline in self.pipelines.values())

    def fixed_cut(self, framing: Framing) -> None:
        return None

    def draw(self, size: Shape, shape: Shape, framing: Framing, rng: Random) -> View:
        """The pipelines draw in turn, so one that draws while it runs leaves open what the later ones need."""
        shared = _SharedView(size, seed=self._seeded(rng))
        for seed, pipeline in enumerate(self.pipelines.values(), start=shared.seed):
            shared.views.append(pipeline.draw(size, seed))
            if len(shared.views) < len(self.pipelines) and not pipeline.has_drawn_all(shared.views[-1]):
                return shared
        shared.crop = Box.around([view.source(size) for view in shared.views])
        return shared

    def has_drawn_all(self, view: View) -> bool:
        *_, last = self.pipelines.values()
        return isinstance(view, _SharedView) and view.crop is not None and last.has_drawn_all(view.views[-1])

    def apply(self, values: Values, view: View | None, rng: Random) -> PixelColumns:
        image = values.pop("image")
        first_seed = self._seeded(rng) if view is None else view.seed
        pixel_columns = {}
        for number, (name, pipeline) in enumerate(self.pipelines.items()):
            sample, seed = {"image": image}, first_seed + number
            if isinstance(view, _SharedView):
                drawn = view.views[number] if number < len(view.views) else pipeline.draw(view.resized, seed)
                sample["image"] = drawn.cut(Decoded(image, view.resized, view.crop))
                if pending := pipeline.run(sample, drawn, seed).get("image"):
                    pixel_columns[name] = pending
            else:
                pipeline.run_on_array(sample, seed)
            values[name] = sample["image"]
        return pixel_columns


def library_of(transform: Any) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(transform).__mro__}
    return next((name for name in ("albumentations", "torchvision") if name in packages), None)


def _written_and_fast_types(transform: Any) -> tuple[type[Pipeline], type[Pipeline]]:
    """Each library is imported only for a transform that comes from it."""
    if library_of(transform) == "albumentations":
        from wdsmodule.transforms import user_albumentations

        return user_albumentations.AlbumentationsPipeline, user_albumentations.FastAlbumentationsPipeline
    if library_of(transform) == "torchvision":
        from wdsmodule.transforms import user_torchvision

        return user_torchvision.TorchvisionPipeline, user_torchvision.FastTorchvisionPipeline
    return Pipeline, Pipeline


def _pipeline_as_written(transform: Any, pairs: Pairs) -> Pipeline:
    written_type, _ = _written_and_fast_types(transform)
    pipeline = written_type(transform, pairs)
    if pairs:
        pipeline.check_pairs()
    return pipeline


def _fastest_pipeline(transform: Any, pairs: Pairs) -> Pipeline:
    written_type, fast_type = _written_and_fast_types(transform)
    written = _pipeline_as_written(transform, pairs)
    try:
        fast = fast_type(transform, pairs)
        written.may_move, written.why_no_start = fast.may_move, fast.why_no_start
        if fast.is_fast:
            fast.result_shape = check_fast_way(fast_type, written_type, transform, pairs)
            return fast
    except CannotProbe as reason:
        written.why_no_start = str(reason)
    except Exception as error:  # a release that we have never seen may fail in any way
        finding = "gives other values" if isinstance(error, AssertionError) else f"fails with {error!r}"
        written.why_no_start = f"the fast way {finding} on a probe image"
        warn(
            f"Your {name_of(transform)} is run as it is written, which is right but slower, as "
            f"{written.why_no_start}. Unless a step of yours changes from call to call, "
            f"this release of {library_of(transform)} differs from those that wdsmodule knows."
        )
    return written


def _statistics_without_draws(transform: Any, pairs: Pairs) -> Normalisation | None:
    """Noise, or a step of timm's, may hide how the pixels are scaled."""
    fixed = evaluation_transform(transform)
    return _written_and_fast_types(fixed)[1](fixed, pairs).statistics


def _known_normalisation(transform: Any, pairs: Pairs) -> Normalisation | None:
    """Return what the results of `transform` are normalised with, if its steps tell."""
    _, fast_type = _written_and_fast_types(transform)
    with suppress(Exception):  # `_fastest_pipeline` meets the same error, and warns of it
        return fast_type(transform, pairs).statistics or _statistics_without_draws(transform, pairs)
    return None
