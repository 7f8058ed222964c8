"""The probe: images of noise that go through a user's pipeline as it is written, and through the fast way."""

from __future__ import annotations

import copy
from contextlib import suppress
from random import Random
from typing import Any

import numpy as np
import torch

from wdsmodule.forking import use_one_thread
from wdsmodule.sample import Shape
from wdsmodule.seeding import GlobalSeeds, globals_preserved
from wdsmodule.transforms.compiled import kernels
from wdsmodule.transforms.coordinates import COORDINATES, Coordinates
from wdsmodule.transforms.geometry import View, cut_of
from wdsmodule.transforms.jpeg import Pixels
from wdsmodule.transforms.user_pipeline import Pairs, Pipeline, Values

_MOST_LEVELS_APART = 2  # of 255, between our resize and the library's
_SCALES = ((1.1, 1.5), (1.9, 1.2), (1.3, 1.3), (1.2, 1.7))  # of each probe's height and width, to the cut's longer side
_LEAST_SIDE = 64
_SIDE_FOR_LARGE_CROPS = 1024
_PROBED_PIXELS = 1 << 19  # in each round of the probe, within its least and most rounds
_PROBED_BOXES = 6
_MOST_ROUNDS = 6
# An operation may round a few values otherwise, and a later one may magnify that for a few of those.
_MOST_ROUNDED, _MOST_MAGNIFIED = 0.02, 0.001  # as shares of all values
_ROUNDING = 4 / 255


class CannotProbe(Exception):
    """The transform as it is written gives nothing to compare with. The message says why."""


def check_fast_way(
    fast_type: type[Pipeline], written_type: type[Pipeline], transform: Any, pairs: Pairs
) -> Shape | None:
    """Raise if the fast pipeline fails or gives other values, or CannotProbe if there is nothing to compare with.

    Return the size of the results, as `size_of_results` does.

    Each way gets a copy of the transform, so steps that count, draw or open files leave the user's object as it was.
    The probes and their seeds are fixed, so all ranks and all resumes take the same way.
    """
    with globals_preserved(), use_one_thread(), torch.device("cpu"):
        fast = fast_type(_copied(transform), pairs)
        kernels.load(fast.kernel_names)
        side = max(_LEAST_SIDE, *fast.shape or (0,))
        takes_chances = fast.has_known_steps and fast.may_move
        rounds = min(max(_PROBED_PIXELS // side**2, 1), _MOST_ROUNDS) if takes_chances else 1
        try:
            cases = _results_as_written(written_type(_copied(transform), pairs), side, rounds)
        except CannotProbe:  # a step further on may need a larger image
            cases = _results_as_written(written_type(_copied(transform), pairs), max(side, _SIDE_FOR_LARGE_CROPS))
        for sample, seeds, expected in cases:
            _check_close(_fast_result(fast, sample, seeds), expected, fast)
    return _common_size(cases)


def _check_close(found: Values, expected: Values, fast: Pipeline) -> None:
    rounding = _ROUNDING / min(fast.statistics.std if fast.statistics else [1])
    if COORDINATES in expected:
        _check_boxes(found[COORDINATES], expected[COORDINATES])
    for name, image in expected.items():
        if name == COORDINATES:
            continue
        is_image = isinstance(image, torch.Tensor) and name not in fast.pairs.masks and found[name].shape == image.shape
        if is_image and all(
            (~torch.isclose(found[name], image, atol=gap, rtol=1e-4)).float().mean() <= share
            for gap, share in ((fast.tolerance, _MOST_ROUNDED), (rounding, _MOST_MAGNIFIED))
        ):
            continue
        torch.testing.assert_close(found[name], image, atol=1e-4, rtol=1e-4)


def _check_boxes(found: Coordinates, expected: Coordinates) -> None:
    """torchvision's boxes are a pixel off its own pixels where CenterCrop pads, and a later resize magnifies that."""
    _, ours, theirs = np.intersect1d(found.box_numbers, expected.box_numbers, return_indices=True)
    torch.testing.assert_close(found.boxes[ours], expected.boxes[theirs], atol=max(found.size) / 32, rtol=0)


def size_of_results(written_type: type[Pipeline], transform: Any, pairs: Pairs) -> Shape | None:
    """Return None if the results differ in size, or are no images."""
    for side in (_LEAST_SIDE, _SIDE_FOR_LARGE_CROPS):
        with globals_preserved(), use_one_thread(), torch.device("cpu"), suppress(CannotProbe):
            return _common_size(_results_as_written(written_type(_copied(transform), pairs), side))
    return None


def _common_size(cases: list[tuple[Values, GlobalSeeds, Values]]) -> Shape | None:
    shapes = {tuple(getattr(results["image"], "shape", ())) for _, _, results in cases}
    return shape[1:] if len(shapes) == 1 and len(shape := shapes.pop()) == 3 else None


def _copied(transform: Any) -> Any:
    try:
        return copy.deepcopy(transform)
    except Exception as error:
        raise CannotProbe(f"it cannot be copied for a probe ({error!r})") from error


def _sample(size: Shape, pairs: Pairs, number: int) -> Values:
    """Make a sample of noise, which shows a shift by one pixel. It avoids black and white, where resizes may clip."""
    rng = np.random.default_rng(number)
    images = {name: rng.integers(48, 208, (*size, 3), np.uint8) for name in ("image", *pairs.images)}
    sample: Values = images | {name: rng.integers(0, 2, size, np.uint8) for name in pairs.masks}
    if pairs.have_coordinates:
        corners = np.sort(rng.random((_PROBED_BOXES, 2, 2)), axis=1) * size[::-1]
        points = corners[:, 0] if pairs.points else np.empty((0, 2))
        sample[COORDINATES] = Coordinates(size, corners.reshape(-1, 4), points)
    return sample


def _results_as_written(written: Pipeline, side: int, rounds: int = 1) -> list[tuple[Values, GlobalSeeds, Values]]:
    written.make_comparable()
    cases = []
    for number, (height_scale, width_scale) in enumerate(_SCALES * rounds):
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
    values = copy.deepcopy(cuts)
    for name in pipeline.pairs.images:
        values[name] = (values[name][:, ::-1] if view.flipped else values[name]).transpose(2, 0, 1)
    pixel_columns = pipeline.run(values, view, seeds.numpy)
    for name in pipeline.pairs.masks:
        values[name] = values[name].astype(float)  # only the values count, since the batch gives them a type of its own
    for name, pending in pixel_columns.items():
        values[name] = torch.from_numpy(pending.finished(values[name]))
    return values
