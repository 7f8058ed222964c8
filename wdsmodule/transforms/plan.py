"""What a pipeline's known steps have drawn for one image. No such step looks at a pixel, so all can draw first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from wdsmodule.errors import ConfigError
from wdsmodule.sample import Box, Shape, scaled
from wdsmodule.transforms import operations
from wdsmodule.transforms.coordinates import Coordinates
from wdsmodule.transforms.geometry import View
from wdsmodule.transforms.operations import Affine, Fill, Operation, Planes
from wdsmodule.transforms.resizing import Filter, Resizing, pillow_filters_down_first

if TYPE_CHECKING:  # it imports torch, without which the commands start faster
    from wdsmodule.transforms.finish import Patch

Form = Literal["pil", "tensor", "tv_tensor"]  # in which the pipeline as it is written would hold the image


@dataclass(slots=True)
class Plan(View):
    """Leading crops, a resize and flips become the view, so that only what they keep is decoded."""

    first_size: Shape = (0, 0)
    size: Shape = (0, 0)  # after the steps so far
    channels: int = 3
    form: Form = "pil"
    is_view_settled: bool = False  # no further crop or resize joins the view
    is_view_resized: bool = False
    has_resized_tensor: bool = False  # in the view
    operations: list[Operation] = field(default_factory=list)  # that follow the view
    moves: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # steps of v2 and their draws, for the masks
    # Each makes one addition again: to coordinates, or to the plan of a pair that is so many times as large.
    history: list[Callable[[Any, int], None]] = field(default_factory=list)
    rest: Sequence[Any] = ()  # the steps that have not drawn; the first is to run as it is written
    patches: Sequence[Patch] | None = None  # that the ending erases, once it has drawn

    @classmethod
    def of(cls, size: Shape, channels: int = 3, form: Form = "pil") -> Plan:
        return cls(size, is_exact=True, first_size=size, size=size, channels=channels, form=form)

    @property
    def is_tensor(self) -> bool:
        return self.form != "pil"

    def move(self, coordinates: Coordinates) -> None:
        for addition in self.history:
            addition(coordinates, 1)

    def scaled(self, factor: int) -> Plan:
        if self.rest:
            raise cannot_scale(self.rest[0])
        plan = Plan.of(scaled(self.first_size, factor), form=self.form)
        for addition in self.history:
            addition(plan, factor)
        return plan

    def _append(self, operation: Callable[..., Planes], *settings: Any) -> None:
        self.operations.append((lambda planes: operation(planes, *settings)) if settings else operation)
        self.is_view_settled = True

    def add(self, operation: Callable[..., Planes], *settings: Any) -> None:
        """Add an operation that leaves each pixel in its place, or else an `Affine`."""
        if isinstance(operation, Affine):
            self.add_move(operation)
            return
        self._append(operation, *settings)
        added = self.operations[-1]
        self.history.append(lambda other, _: other.add(added))

    def add_move(self, move: Affine) -> None:
        self.history.append(lambda other, factor: other.add_move(move.scaled(factor)))
        self._append(move)

    def drop_small_boxes(self, least_side: float, least_area: float) -> None:
        self.history.append(lambda other, _: other.drop_small_boxes(least_side, least_area))

    def add_mirror(self) -> None:
        self.history.append(lambda other, _: other.add_mirror())
        if self.operations:
            self._append(operations.mirror)
        else:
            self.flipped = not self.flipped

    def add_upside_down(self) -> None:
        self.history.append(lambda other, _: other.add_upside_down())
        self._append(operations.upside_down)

    def add_crop(self, box: Box, fill: Fill = (0,), mode: str = "constant") -> None:
        """Where `box` reaches beyond the image, that is padded."""
        if box == (0, 0, *self.size):
            return
        self.history.append(lambda other, factor: other.add_crop(box.scaled(factor), fill, mode))
        inside = box.clipped(self.size)
        if inside != box and mode != "constant":
            self._append(operations.crop_beyond_edges, box, mode)
        elif self.is_view_settled or self.region is not None or not inside.height * inside.width:
            self._append(operations.crop, box, fill)
        else:
            self._crop_view(inside)
            if inside != box:
                self._append(operations.crop, box.relative_to(inside), fill)
        self.size = box.height, box.width

    def _crop_view(self, box: Box) -> None:
        left = self.size[1] - box.columns.stop if self.flipped else box.left
        outer_top, outer_left = (self.crop.top, self.crop.left) if self.crop else (0, 0)
        self.crop = Box(outer_top + box.top, outer_left + left, box.height, box.width)

    def add_resize(self, size: Shape, filter: Filter) -> None:
        if size == self.size:
            return
        self.history.append(lambda other, factor: other.add_resize(scaled(size, factor), filter))
        down_first = not self.is_tensor and pillow_filters_down_first(self.size, size)
        if self.is_view_settled or self.is_view_resized:
            self._append(operations.resize, Resizing(self.size, size, filter, down_first))
        else:
            self.region, self.crop = self.crop, None
            self.resized, self.interpolation, self.down_first = size, filter, down_first
            self.is_view_resized, self.has_resized_tensor = True, self.is_tensor
        self.size = size


def cannot_scale(step: Any) -> ConfigError:
    return ConfigError(
        f"{getattr(step, '__name__', type(step).__name__)} cannot move a column that has a scale. Give a recipe, or "
        "for images a Compose of torchvision's crops, resizes, flips, rotations and colour changes that converts last."
    )
