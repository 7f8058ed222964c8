"""ImageNet-1k's classes, the sets whose folders are named after its labels, and its development kit."""

from __future__ import annotations

import io
import re
import tarfile
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wdsmodule.errors import ConfigError, required, reraise_if_foreign
from wdsmodule.formats.source import Source, keys_of

TRAIN_TAR, VAL_TAR = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"
_DEVKIT = "ILSVRC2012_devkit_t12"
_GROUND_TRUTH, _META = "data/ILSVRC2012_validation_ground_truth.txt", "data/meta.mat"


@cache
def synsets() -> list[str]:
    """Return the WordNet ids of ILSVRC 2012, in the order of their labels."""
    return files("wdsmodule.schema").joinpath("imagenet_synsets.txt").read_text().split()


def synsets_of_numbers(folders: Sequence[str], classes: Sequence[str]) -> Sequence[str] | None:
    """ImageNet-V2 names its folders by label. Return the list that such numbers refer to, if `classes` are synsets."""
    are_numbers = all(name.isdecimal() for name in folders)
    are_synsets = 0 < len(classes) <= len(synsets()) and all(re.fullmatch(r"n\d+", name) for name in classes)
    if not are_numbers or not are_synsets:
        return None
    return synsets() if set(classes) <= set(synsets()) else classes


def devkit_labels(source: Source) -> tuple[list[str], NDArray[np.int64]] | None:
    """If `source` is the original validation tar, return the classes and each sample's label from the kit beside it."""
    file, *others = source.shards
    if others or file.location.name != VAL_TAR or file.location.kind != "local":
        return None
    devkit = Path(file.location.parent.url, _DEVKIT)
    try:
        truth, meta = _devkit_files(devkit)
        synset_of_id = _synsets_by_id(meta, devkit)
        synsets = [synset_of_id[int(line)] for line in truth.split()]
    except FileNotFoundError:
        raise ConfigError(
            f"{file.location} has no labels of its own. Download {_DEVKIT}.tar.gz into the same directory."
        ) from None
    except ConfigError:
        raise
    except Exception as error:  # tarfile, gzip and scipy each raise other types
        reraise_if_foreign(error)
        raise ConfigError(f"{devkit}.tar.gz is damaged ({error!r}). Download it again.") from None
    if len(synsets) != len(source):
        raise ConfigError(
            f"{file.location} holds {len(source):,} images, but the development kit labels {len(synsets):,}, "
            "so they cannot be paired. Download both again."
        )
    classes = sorted(synset_of_id.values())
    labels = np.empty(len(source), np.int64)
    # The kit's lines are in the order of the sorted file names.
    labels[np.argsort(list(keys_of(source)))] = np.searchsorted(classes, synsets)
    return classes, labels


def _devkit_files(devkit: Path) -> list[bytes]:
    if devkit.is_dir():
        return [(devkit / name).read_bytes() for name in (_GROUND_TRUTH, _META)]
    with tarfile.open(f"{devkit}.tar.gz") as archive:
        members = [archive.extractfile(f"{_DEVKIT}/{name}") for name in (_GROUND_TRUTH, _META)]
        return [member.read() for member in members if member]


def _synsets_by_id(meta: bytes, devkit: Path) -> dict[int, str]:
    """The kit's ids start at 1, and are not in the order of the synsets."""
    loadmat = required("scipy.io", devkit, "imagenet").loadmat
    synsets = np.atleast_1d(loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"])
    return {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets if row["num_children"] == 0}
