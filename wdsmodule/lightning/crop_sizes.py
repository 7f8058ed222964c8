"""Crop sizes that were changed during a run, carried through a checkpoint."""

from __future__ import annotations

from wdsmodule.lightning.arguments import Arguments
from wdsmodule.lightning.saved_values import plain

SIZES = ("image_size", "train_crop_size", "val_crop_size", "val_resize_size")

Sizes = dict[str, int | None]


class CropSizes:
    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._at_start = self._now()

    def _now(self) -> Sizes:
        return {name: plain(self._arguments[name]) for name in SIZES}

    def begin_run(self) -> None:
        self._at_start = self._now()

    def state(self) -> dict[str, Sizes]:
        return {"at start": self._at_start, "now": self._now()}

    def restore(self, state: dict[str, Sizes] | None) -> None:
        """A user who resumes with other sizes than the run began with means those."""
        if state is None or self._now() not in (state["at start"], state["now"]):
            return
        self._at_start = dict(state["at start"])
        for name, size in state["now"].items():
            if size != self._arguments[name]:
                self._arguments[name] = size
