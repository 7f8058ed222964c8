"""What the two forms of SampleWriter's output have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from wdsmodule.kinds.targets import Target
from wdsmodule.writing.outputs import Values
from wdsmodule.writing.parts import PartFile
from wdsmodule.writing.workspace import Workspace


@dataclass(frozen=True)
class Prediction:
    """One sample to store."""

    id: int
    key: str
    target: Any  # as it is decoded, or None
    values: Values


@dataclass(frozen=True)
class Origin:
    """What is known of the data that was predicted on."""

    target: Target
    classes: Sequence[str] | None
    provenance: list[dict[str, Any]]


class Store(Protocol):
    out: Path
    workspace: Workspace

    def earlier_output(self) -> list[Path]:
        """Return the files that finishing would replace. Raise if they are not SampleWriter's to replace."""

    def encoded(self, entry: Prediction, origin: Origin, repeat: int) -> bytes:
        """`repeat` counts the earlier samples of the same key in the part."""

    def rows_in(self, content: bytes) -> list[bytes]:
        """Cut what was appended into what `encoded` gave."""

    def decoded(self, row: bytes) -> Values: ...

    def files(self, parts: list[PartFile], origin: Origin) -> dict[Path, Path]:
        """Make the output's files in the workspace, and return the source of each. No sample is in two parts."""
