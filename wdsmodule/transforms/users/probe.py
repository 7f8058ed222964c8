"""Trying a fast way against the transform as it is written, so that no release of a library can make it wrong."""

from __future__ import annotations

import copy
from random import Random
from typing import Any

import numpy as np
import torch

from wdsmodule.forking import use_one_thread
from wdsmodule.sample import Shape
from wdsmodule.seeding import GlobalSeeds, globals_preserved
from wdsmodule.transforms.geometry import mirrored
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.users.pipeline import Pairs, Pipeline, Values, cut_of
from wdsmodule.transforms.views import View

_MOST_LEVELS_APART = 2  # of 255, between our resize and the library's
_SCALES = ((1.1, 1.5), (1.9, 1.2), (1.3, 1.3), (1.2, 1.7))  # of each probe's height and width, to the cut's longer side
_LEAST_SIDE = 64
_SIDE_FOR_LARGE_CROPS = 1024


class CannotProbe(Exception):
    """The transform as it is written gives nothing to compare with. The message says why."""


def check_fast_way(fast_type: type[Pipeline], written_type: type[Pipeline], transform: Any, pairs: Pairs) -> None:
    """Raise CannotProbe, or else any error if the fast way fails or gives other values.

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


def _copied(transform: Any) -> Any:
    try:
        return copy.deepcopy(transform)
    except Exception as error:
        raise CannotProbe(f"it cannot be copied for a probe ({error!r})") from error


def _sample(size: Shape, pairs: Pairs, number: int) -> Values:
    """Noise shows a shift by one pixel. It keeps clear of black and white, where resizes may clip in either pass."""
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
    """Compare our cut with the library's, and go on from the library's: Equalize and the like magnify one level."""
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
