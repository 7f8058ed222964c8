"""The labels of ImageNet's original validation tar, which lie in the development kit beside it."""

from __future__ import annotations

import io
import tarfile
from pathlib import Path

import numpy as np

from wdsmodule.errors import ConfigError, required, reraise_if_foreign
from wdsmodule.formats.rearranged import Rearranged, keys_of
from wdsmodule.formats.source import Source

TRAIN_TAR, VAL_TAR = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"
_DEVKIT = "ILSVRC2012_devkit_t12"
_GROUND_TRUTH, _META = "data/ILSVRC2012_validation_ground_truth.txt", "data/meta.mat"


def labelled_by_devkit(source: Source) -> Source | None:
    file, *others = source.shards
    if others or file.location.name != VAL_TAR or file.location.kind != "local":
        return None
    devkit = Path(file.location.parent.url, _DEVKIT)
    try:
        truth, meta = _devkit_files(devkit)
        synset_of_id = _synsets(meta, devkit)
        synsets = [synset_of_id[int(line)] for line in truth.split()]
    except FileNotFoundError:
        raise ConfigError(
            f"{file.location} has no labels of its own. Download {_DEVKIT}.tar.gz into the same directory."
        ) from None
    except ConfigError:
        raise
    except Exception as error:  # tarfile, gzip and scipy each have their own
        reraise_if_foreign(error)
        raise ConfigError(f"{devkit}.tar.gz is damaged ({error!r}). Download it again.") from None
    if len(synsets) != len(source):
        raise ConfigError(
            f"{file.location} holds {len(source):,} images, but the development kit labels {len(synsets):,}, "
            "so they cannot be paired. Download both again."
        )
    classes = sorted(synset_of_id.values())
    labels = np.empty(len(source), np.int64)
    labels[np.argsort(list(keys_of(source)))] = np.searchsorted(classes, synsets)  # its lines follow the sorted names
    return Rearranged(source, classes=classes, labels=labels)


def _devkit_files(devkit: Path) -> list[bytes]:
    if devkit.is_dir():
        return [(devkit / name).read_bytes() for name in (_GROUND_TRUTH, _META)]
    with tarfile.open(f"{devkit}.tar.gz") as archive:
        members = [archive.extractfile(f"{_DEVKIT}/{name}") for name in (_GROUND_TRUTH, _META)]
        return [member.read() for member in members if member]


def _synsets(meta: bytes, devkit: Path) -> dict[int, str]:
    """The kit's ids start at 1, and are not in the order of the synsets."""
    loadmat = required("scipy.io", devkit, "imagenet").loadmat
    synsets = np.atleast_1d(loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"])
    return {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets if row["num_children"] == 0}
