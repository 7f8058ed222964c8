"""The names by which arguments and cached schemas ask for a kind."""

from __future__ import annotations

from typing import Literal

from wdsmodule.config import rules
from wdsmodule.config.sections import Reading
from wdsmodule.kinds.images import Array, Image, ImageOrArray, StoredImage
from wdsmodule.kinds.numeric_targets import MultiLabel, Value
from wdsmodule.kinds.pairs import Mask, PairedImage
from wdsmodule.kinds.plain import Plain
from wdsmodule.kinds.targets import Caption, Label, NoTarget, Target

TargetType = Literal["c2i", "t2i", "none", "multilabel", "value"]
TARGETS: dict[TargetType, type[Target]] = {
    "c2i": Label,
    "t2i": Caption,
    "none": NoTarget,
    "multilabel": MultiLabel,
    "value": Value,
}
PAIRS = {"paired_images": PairedImage, "paired_masks": Mask}  # by the argument that names their columns
KINDS = (ImageOrArray, Image, Array, StoredImage, Plain, *TARGETS.values(), *PAIRS.values())


def target_kind(reading: Reading) -> Target:
    kind = TARGETS[rules.one_of(*TARGETS)("target_type", reading.target_type)]
    return Caption(reading.caption_separator) if kind is Caption else kind()
