"""Which pipeline runs a transform: its library's fast way where that passes the probe, and else as it is written."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from wdsmodule.errors import warn
from wdsmodule.transforms.finishing import Normalisation
from wdsmodule.transforms.users.pipeline import Pairs, Pipeline, name_of
from wdsmodule.transforms.users.probe import CannotProbe, check_fast_way


def library_of(transform: Any) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(transform).__mro__}
    return next((name for name in ("albumentations", "torchvision") if name in packages), None)


def _written_and_fast_types(transform: Any) -> tuple[type[Pipeline], type[Pipeline]]:
    """Each library is imported only for a transform that comes from it."""
    if library_of(transform) == "albumentations":
        from wdsmodule.transforms.users import albumentations_pipeline

        return albumentations_pipeline.AlbumentationsPipeline, albumentations_pipeline.FastAlbumentationsPipeline
    if library_of(transform) == "torchvision":
        from wdsmodule.transforms.users import torchvision_pipeline

        return torchvision_pipeline.TorchvisionPipeline, torchvision_pipeline.FastTorchvisionPipeline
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
            check_fast_way(fast_type, written_type, transform, pairs)
            return fast
    except CannotProbe as reason:
        written.why_no_start = str(reason)
    except Exception as error:  # a release that we have never seen may fail in any way
        finding = "gives other values" if isinstance(error, AssertionError) else f"fails with {error!r}"
        written.why_no_start = f"the fast way {finding} on a probe image"
        warn(
            f"Your {name_of(transform)} is run as it is written, which is right but slower, as "
            f"{written.why_no_start}. If a step of yours has a generator of its own, let it draw from the global "
            f"ones. Otherwise this release of {library_of(transform)} differs from those that wdsmodule knows."
        )
    return written


def _known_normalisation(transform: Any, pairs: Pairs) -> Normalisation | None:
    """Return what its results are normalised with, if its steps tell."""
    _, fast_type = _written_and_fast_types(transform)
    with suppress(Exception):  # as in `fastest`, which tells of it
        return fast_type(transform, pairs).statistics
    return None
