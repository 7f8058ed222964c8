"""The kinds that a Column may have. To add one, write its class and give it a line in `COLUMN_KINDS`."""

from __future__ import annotations

from wdsmodule.config import rules
from wdsmodule.config.columns import Column
from wdsmodule.errors import ConfigError
from wdsmodule.kinds.boxes import Boxes
from wdsmodule.kinds.kind import Kind, Plain
from wdsmodule.kinds.pairs import Mask, PairedImage
from wdsmodule.kinds.points import Points
from wdsmodule.kinds.targets import Caption, Label, MultiLabel, Value

COLUMN_KINDS: dict[str, type[Kind]] = {
    "image": PairedImage,
    "mask": Mask,
    "label": Label,
    "multilabel": MultiLabel,
    "value": Value,
    "caption": Caption,
    "boxes": Boxes,
    "points": Points,
    "plain": Plain,
}


def kind_of(name: str, column: Column) -> Kind:
    kind = COLUMN_KINDS[rules.one_of(*COLUMN_KINDS)(f"columns[{name!r}].kind", column.kind)]
    if idle := [option for option in column.options if option not in kind.options]:
        raise ConfigError(f"{name!r} is of the kind {column.kind!r}, which takes no {idle[0]}. Unset it.")
    return kind.of(name, column)
