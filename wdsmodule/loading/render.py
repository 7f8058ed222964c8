"""One example to one row of a batch: each column rendered by its kind, and the image taken through the recipe."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from random import Random
from typing import Any

import numpy as np

from wdsmodule.config.columns import MOVING_KINDS, columns_in
from wdsmodule.config.sections import SPLITS
from wdsmodule.config.split_config import Config
from wdsmodule.doubts import Notice
from wdsmodule.errors import Ambiguous, SampleError
from wdsmodule.forking import cached_property
from wdsmodule.kinds.boxes import Boxes
from wdsmodule.kinds.images import Array
from wdsmodule.kinds.kind import Kind, OpenPicture, RenderSettings, SampleContext
from wdsmodule.kinds.objects import Objects
from wdsmodule.kinds.pairs import Mask, PairedImage
from wdsmodule.kinds.points import Points
from wdsmodule.kinds.targets import Label, MultiLabel, Target, Value
from wdsmodule.sample import BadSample, Shape
from wdsmodule.schema.columns import Example, Schema
from wdsmodule.schema.places import Cell
from wdsmodule.seeding import (
    DRAWS_OF_KEYS,
    DRAWS_OF_USERS_CODE,
    GlobalSeeds,
    UsersGenerators,
    globals_preserved,
    seed_globals,
)
from wdsmodule.transforms.compiled import kernels
from wdsmodule.transforms.cutters import Cutter
from wdsmodule.transforms.finish import Pending, PixelColumns
from wdsmodule.transforms.geometry import Framing, View
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.split_recipe import framing_for, recipe_for
from wdsmodule.transforms.user_pipeline import Pairs

GEOMETRY = ("original_size", "crop_top_left", "target_size")
_Geometry = dict[str, Sequence[int]]
Cutters = Mapping[str, Cutter]  # by column
_UNCACHED_CUTTERS: Cutters = defaultdict(Cutter)


@dataclass(slots=True)
class Row:
    origin: str
    key: str
    values: dict[str, Any]  # by column
    pixel_columns: PixelColumns
    view: View | None  # None for an array
    geometry: _Geometry | None  # with aspect-ratio buckets
    dropped: bool
    seed: int
    notice: Notice | None
    is_padding: bool = False


@dataclass(frozen=True)
class Rendering:
    """What the samples of one split become."""

    config: Config
    schemas: Sequence[Schema]  # of its sources
    recipe: Recipe
    framing: Framing
    num_classes: int | None = None  # known where mixing or dropout needs it
    may_mix: bool = True  # in training, if the recipe does
    open_picture: OpenPicture | None = None  # `bench` passes one that is timed

    @classmethod
    def of(cls, config: Config, schemas: Sequence[Schema]) -> Rendering:
        training, flips = config.split == "train", schemas[0].target_kind.flips_by_default
        framing = framing_for(config.images, training=training, flips_by_default=flips)
        pairs = _pairs_of(config, _shared_kinds(schemas))
        gets_arrays = any(isinstance(schema.image.kind, Array) for schema in schemas)
        recipe = recipe_for(config.images, training=training, pairs=pairs, gets_arrays=gets_arrays)
        kernels.cache_dir = config.caching.cache_dir
        recipe.cut_shapes([])  # a transform is probed here, once, and refused if it cannot move the pairs
        return cls(config, schemas, recipe, framing)

    @property
    def training(self) -> bool:
        return self.framing.training

    @property
    def pads(self) -> bool:
        return self.config.batches.pad_evaluation and not self.training

    @property
    def shape(self) -> Shape:
        return self.framing.shape

    @cached_property
    def bucket_tiers(self) -> list[list[Shape]] | None:
        return self.recipe.bucket_tiers(self.framing.crop_size)

    @cached_property
    def bucket_shapes(self) -> list[Shape] | None:
        return [shape for tier in self.bucket_tiers for shape in tier] if self.bucket_tiers else None

    @cached_property
    def kinds(self) -> Mapping[str, Kind]:
        """The columns that all sources have, each with the kind that collates the values of them all."""
        return _shared_kinds(self.schemas)

    @cached_property
    def objects(self) -> Objects | None:
        owners = {column.name: column.owner for column in self.schemas[0].columns if column.owner}
        return Objects(self.kinds, owners) or None

    @cached_property
    def mixed_columns(self) -> dict[str, int]:
        """The labels and values, each with its number of classes if it becomes soft targets, and else with 0."""
        labels = {name: kind.labeler.count or 0 for name, kind in self.kinds.items() if isinstance(kind, Label)}
        labels |= {"target": self.num_classes or 0} if "target" in labels else {}
        return labels | {name: 0 for name, kind in self.kinds.items() if isinstance(kind, (MultiLabel, Value))}

    @property
    def target_kind(self) -> Target:
        return self.schemas[0].target_kind

    @cached_property
    def paired_images(self) -> list[str]:
        return [name for name, kind in self.kinds.items() if kind.gives_pixels]

    @cached_property
    def masks(self) -> list[str]:
        """Those that are stacked."""
        return [name for name, kind in self.kinds.items() if isinstance(kind, Mask) and not kind.is_ragged]

    @cached_property
    def image_columns(self) -> list[str]:
        """The image, or its views, and then the paired images."""
        views = self.recipe.view_columns or ["image"]
        return [*(views.values() if isinstance(views, dict) else views), *self.paired_images]

    @cached_property
    def _pixel_columns_of_pairs(self) -> PixelColumns:
        """The normalisation of each paired image. It is empty with a user's transform, which decides that itself."""
        normalisation = None if self.recipe.is_users_code else self.recipe.normalisation
        return dict.fromkeys(self.paired_images, Pending(normalisation)) if normalisation else {}

    @cached_property
    def _settings(self) -> RenderSettings:
        open_picture = self.open_picture or self.schemas[0].open_picture
        return RenderSettings(self.recipe, self.framing, self.config.images.stored_augmentations, open_picture)

    @cached_property
    def _pipeline_generators(self) -> UsersGenerators:
        batches = self.config.batches
        return UsersGenerators(batches.sample_transform, batches.collate_fn, batches.target_transform)

    @cached_property
    def _target_generators(self) -> UsersGenerators:
        return UsersGenerators(self.config.batches.target_transform)

    def load_kernels(self, others: Sequence[str] = ()) -> None:
        """Load the kernels that workers need for images. Any other kernel is loaded where it is first called."""
        kernels.load([*others, *self.recipe.kernel_names(self.framing), "unfilter", "normalise"])

    def seed_users_code(self, seed: int) -> None:
        """Call this before `sample_transform` or `collate_fn`."""
        seed_globals(seed + DRAWS_OF_USERS_CODE)
        self._pipeline_generators.seed(seed + DRAWS_OF_USERS_CODE)

    def _context(self, shape: Shape, seed: int, cutters: Cutters, number: int) -> SampleContext:
        rng = Random(seed)
        # Drawn first and always, so that turning a caption option on leaves the pixels as they were.
        choice, dropout = rng.random(), rng.random()
        return SampleContext(self._settings, shape, rng, choice if self.training else 0.0, cutters, number, dropout)

    def _cells(self, example: Example, seed: int) -> Mapping[str, Cell]:
        return _drawn_cells(example.cells, seed) if self.training else example.cells

    def begun(
        self, examples: Sequence[object], shape: Shape, seeds: Sequence[int], cutters: Cutters, ids: list[int]
    ) -> dict[int, SampleContext]:
        """Open a batch's images and draw their views, by place. A sample that is left out begins in `row`.

        Between two decodings the same work takes longer, since the processor's caches lose its code.
        """
        contexts = {}
        for place, example in enumerate(examples):
            if not isinstance(example, Example):
                continue
            context = self._context(shape, seeds[place], cutters, ids[place])
            with suppress(SampleError, Ambiguous):  # `row` meets the same, and knows what to do
                self.kinds["image"].begin(self._cells(example, seeds[place])["image"].value, context)
                if context.view is None or not self.recipe.has_drawn_all(context.view):
                    break
                contexts[place] = context
        return contexts

    def row(
        self,
        example: Example | BadSample,
        shape: Shape,
        seed: int,
        cutters: Cutters = _UNCACHED_CUTTERS,
        number: int = 0,
        begun: SampleContext | None = None,
    ) -> Row | BadSample:
        if isinstance(example, BadSample):
            return example
        context = begun or self._context(shape, seed, cutters, number)
        rng, batches = context.rng, self.config.batches
        try:
            values = self._rendered(self._cells(example, seed), context)
            geometry = _geometry(example, context) if self.bucket_shapes else None
        except (SampleError, Ambiguous) as error:
            return _as_bad_sample(error, example)

        # The user's own code runs out here, where nothing that it raises is taken for a bad sample.
        pixel_columns = self.recipe.apply(values, context.view, rng) | self._pixel_columns_of_pairs
        if self.objects:
            self.objects.scatter(values)
        dropped = self.training and context.dropout < batches.target_dropout
        if not batches.runs_users_code:
            self._target_generators.seed(seed + DRAWS_OF_USERS_CODE)
            if batches.target_transform is not None:
                GlobalSeeds.draw(rng).apply()
            values["target"] = self.final_target(values["target"], dropped=dropped)
        sample = example.sample
        doubt = context.doubt and context.doubt.at(f"{sample.origin}: sample {sample.key!r}")
        notice = doubt or sample.notice or context.notice
        return Row(sample.origin, sample.key, values, pixel_columns, context.view, geometry, dropped, seed, notice)

    def _rendered(self, cells: Mapping[str, Cell], context: SampleContext) -> dict[str, Any]:
        values = {name: kind.render(cells[name].value, context) for name, kind in self.kinds.items()}
        if self.objects:
            self.objects.gather(values, context.image_size)
        return values

    def final_target(self, target: Any, *, dropped: bool) -> Any:
        if dropped:
            target = self.target_kind.dropped(target, self.num_classes)
        target_transform = self.config.batches.target_transform
        return target if target_transform is None else target_transform(target)

    def fault(self, example: Example | BadSample, shape: Shape) -> BadSample | None:
        """Say whether `row` would find a sample bad, without running any transform of the user's."""
        if isinstance(example, BadSample):
            return example
        try:
            with globals_preserved():
                context = SampleContext(self._settings, shape, Random(0), 0.0, _UNCACHED_CUTTERS, 0)
                self._rendered(example.cells, context)
            if self.bucket_shapes:
                _geometry(example, context)
        except (SampleError, Ambiguous) as error:
            return _as_bad_sample(error, example)
        return None


def _shared_kinds(schemas: Sequence[Schema]) -> dict[str, Kind]:
    by_source = [{column.name: column.kind for column in schema.columns} for schema in schemas]
    shared = [name for name in by_source[0] if all(name in kinds for kinds in by_source)]
    return {
        name: reduce(lambda merged, kind: merged.merged(kind), (kinds[name] for kinds in by_source)) for name in shared
    }


def _pairs_of(config: Config, kinds: Mapping[str, Kind]) -> Pairs:
    def named(wanted: type[Kind], *, is_scaled: bool = False) -> tuple[str, ...]:
        names = (name for name, kind in kinds.items() if isinstance(kind, wanted))
        return tuple(name for name in names if (getattr(kinds[name], "factor", 1) > 1) == is_scaled)

    of_splits = [{name: value.get(split) for name, value in config.by_split.items()} for split in SPLITS]
    columns = [column for arguments in (vars(config.reading), *of_splits) for _, _, column in columns_in(arguments)]
    are_in_any_split = any(column.kind in MOVING_KINDS and (column.scale or 1) == 1 for column in columns)
    scaled_images = named(PairedImage, is_scaled=True)
    return Pairs(named(PairedImage), named(Mask), are_in_any_split, named(Boxes), named(Points), scaled_images)


def _geometry(example: Example, context: SampleContext) -> _Geometry | None:
    """Return the sizes and the crop of a sample.

    An array has them in its JSON: each value as a pair, or as a list with a pair for each stored augmentation.
    """
    if context.view is not None:
        return dict(zip(GEOMETRY, (context.image_size, context.view.crop_top_left, context.view.shape), strict=True))
    document = example.record.document()
    if not isinstance(document, dict) or not document.keys() >= set(GEOMETRY):
        return None
    try:
        stored = {name: np.array(document[name], np.int64).reshape(-1, 2) for name in GEOMETRY}
        return {name: pairs[context.copy_number % len(pairs)].tolist() for name, pairs in stored.items()}
    except (ValueError, TypeError, ZeroDivisionError):
        raise SampleError(f"has values for {list(GEOMETRY)} that are not pairs of numbers") from None


def _drawn_cells(cells: Mapping[str, Cell], seed: int) -> Mapping[str, Cell]:
    """Settle which of several weighted fields are the image and the target this time."""
    if not cells["image"].weighted and not cells["target"].weighted:
        return cells
    rng = Random(seed + DRAWS_OF_KEYS)
    return {name: _drawn(cell, rng.random()) for name, cell in cells.items()}


def _drawn(cell: Cell, draw: float) -> Cell:
    if not cell.weighted:
        return cell
    ends = list(accumulate(weight for weight, _ in cell.weighted))
    return cell.weighted[min(bisect_right(ends, draw * ends[-1]), len(ends) - 1)][1]


def _as_bad_sample(error: SampleError | Ambiguous, example: Example) -> BadSample:
    if isinstance(error, Ambiguous):
        raise error.at(example.sample.origin, example.sample.key) from None
    return BadSample(example.sample.origin, example.sample.key, str(error))
