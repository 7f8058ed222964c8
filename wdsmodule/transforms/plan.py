"""What a pipeline's known steps have drawn for one image. No such step looks at a pixel, so all can draw first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from wdsmodule.sample import Box, Shape
from wdsmodule.transforms import operations
from wdsmodule.transforms.finish import Patch
from wdsmodule.transforms.geometry import View
from wdsmodule.transforms.operations import Affine, Fill, Operation, Planes
from wdsmodule.transforms.resizing import Filter, Resizing, pillow_filters_down_first

Form = Literal["pil", "tensor", "tv_tensor"]  # in which the pipeline as it is written would hold the image


@dataclass(slots=True)
class Plan(View):
    """Leading crops, a resize and flips become the view, so that only what they keep is decoded."""

    size: Shape = (0, 0)  # after the steps so far
    channels: int = 3
    form: Form = "pil"
    is_view_settled: bool = False  # no further crop or resize joins the view
    is_view_resized: bool = False
    has_resized_tensor: bool = False  # in the view
    operations: list[Operation] = field(default_factory=list)  # that follow the view
    moves: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # steps of v2 and their draws, for the masks
    rest: Sequence[Any] = ()  # the steps that have not drawn; the first is to run as it is written
    patches: Sequence[Patch] | None = None  # that the ending erases, once it has drawn

    @classmethod
    def of(cls, size: Shape, channels: int = 3, form: Form = "pil") -> Plan:
        return cls(size, is_exact=True, size=size, channels=channels, form=form)

    @property
    def is_tensor(self) -> bool:
        return self.form != "pil"

    def add(self, operation: Callable[..., Planes], *settings: Any) -> None:
        self.operations.append(lambda planes: operation(planes, *settings))
        self.is_view_settled = True

    def add_move(self, move: Affine) -> None:
        self.operations.append(move)
        self.is_view_settled = True

    def add_mirror(self) -> None:
        if self.operations:
            self.add(operations.mirror)
        else:
            self.flipped = not self.flipped

    def add_crop(self, box: Box, fill: Fill = (0,), mode: str = "constant") -> None:
        """Where `box` reaches beyond the image, that is padded."""
        if box == (0, 0, *self.size):
            return
        inside = box.clipped(self.size)
        if inside != box and mode != "constant":
            self.add(operations.crop_beyond_edges, box, mode)
        elif self.is_view_settled or self.region is not None or not inside.height * inside.width:
            self.add(operations.crop, box, fill)
        else:
            self._crop_view(inside)
            if inside != box:
                self.add(operations.crop, box.relative_to(inside), fill)
        self.size = box.height, box.width

    def _crop_view(self, box: Box) -> None:
        left = self.size[1] - box.columns.stop if self.flipped else box.left
        outer_top, outer_left = (self.crop.top, self.crop.left) if self.crop else (0, 0)
        self.crop = Box(outer_top + box.top, outer_left + left, box.height, box.width)

    def add_resize(self, size: Shape, filter: Filter) -> None:
        if size == self.size:
            return
        down_first = not self.is_tensor and pillow_filters_down_first(self.size, size)
        if self.is_view_settled or self.is_view_resized:
            self.add(operations.resize, Resizing(self.size, size, filter, down_first))
        else:
            self.region, self.crop = self.crop, None
            self.resized, self.interpolation, self.down_first = size, filter, down_first
            self.is_view_resized, self.has_resized_tensor = True, self.is_tensor
        self.size = size
