"""Labels from the folders inside an archive, as from those of a directory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wdsmodule.formats.names import field_kind
from wdsmodule.sample import BadSample, Sample


def path_parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def carries_labels(fields: Iterable[str]) -> bool:
    return any(field_kind(field) in ("label", "json") for field in fields)


@dataclass(frozen=True)
class ClassFolders:
    names: Sequence[str]
    depth: int  # the number of folders above them

    @classmethod
    def among(cls, folders: Iterable[str], named_classes: Sequence[str] = ()) -> ClassFolders | None:
        """Take the first level at which the samples' folders differ, unless the user has named only a deeper one's."""
        paths = [parts for parts in map(path_parts, folders) if parts]
        if not paths:
            return None
        levels = [set(names) for names in zip(*paths, strict=False)]
        shared = next((depth for depth, names in enumerate(levels) if len(names) > 1), len(levels))
        depth = min(shared, max(map(len, paths)) - 1)
        named = [depth for depth, names in enumerate(levels) if names & set(named_classes)]
        if named and named[0] > depth:
            depth = named[0]
        return cls(sorted({parts[depth] for parts in paths if len(parts) > depth}), depth)

    @classmethod
    def named(cls, names: Sequence[str], key: str) -> ClassFolders | None:
        """Take the first level at which one sample's folder has one of `names`."""
        depth = next((depth for depth, folder in enumerate(path_parts(key)[:-1]) if folder in names), None)
        return None if depth is None else cls(names, depth)

    def label(self, sample: Sample | BadSample) -> None:
        parts = path_parts(sample.key)
        if isinstance(sample, Sample) and len(parts) > self.depth + 1:
            sample.folder = parts[self.depth]
