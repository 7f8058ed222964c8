"""The scans that the arguments may come to need, which one pass over remote shards makes together."""

from __future__ import annotations

from wdsmodule.config.split_config import Config
from wdsmodule.dataset.buckets import shape_scan, size_scan
from wdsmodule.dataset.dataset import ProbedSource
from wdsmodule.dataset.folds import group_scan
from wdsmodule.dataset.scan import Scan
from wdsmodule.dataset.selection import filter_scan, label_scan
from wdsmodule.kinds.images import Array
from wdsmodule.kinds.targets import Classified


def foreseen_scans(probed: ProbedSource, config: Config) -> list[Scan]:
    """Sizes are always among them, so that turning buckets on later needs no second pass."""
    selection, inference = config.selection, probed.inference
    scans = [filter_scan(probed, condition) for condition in selection.filter_of(config.split)]
    if isinstance(inference.image.kind, Array):
        scans.append(shape_scan(probed, training=config.split == "train"))
    else:
        scans.append(size_scan(probed, config.reading.exif_transpose))
    if isinstance(inference.target.kind, Classified):
        scans.append(label_scan(probed))
    if selection.split_by is not None and config.split == "train":
        scans.append(group_scan(probed, selection.split_by))
    return scans
