"""Telling the splits apart where one directory or pattern holds several."""

from __future__ import annotations

from wdsmodule.errors import ConfigError, listed, warn
from wdsmodule.formats.names import split_folders, split_of
from wdsmodule.storage.location import Location


def own_split_by(tags: list[str | None], places: list[Location], split: str | None, where: Location) -> list[Location]:
    """Keep the places of `split`. `tags` has each place's split, if it has one."""
    present = sorted({tag for tag in tags if tag})
    if split is None:
        return places
    if len(present) < 2:
        if present and None in tags:
            warn(
                f"{where} has shards with and without {present[0]!r} in their names, "
                f"and {split} takes them all. If they are different splits, give each its own pattern."
            )
        return places
    if split == "predict":
        split = "test" if "test" in present else "val"
    if split not in present:
        raise ConfigError(f"{where} holds the splits {present} but not {split!r}. Name the shards with a pattern.")
    if untagged := [place.name for place, tag in zip(places, tags, strict=True) if tag is None]:
        warn(f"{where} has shards of several splits, and these belong to none and are left out: {listed(untagged, 5)}.")
    return [place for place, tag in zip(places, tags, strict=True) if tag == split]


def split_tags(places: list[Location]) -> list[str | None]:
    """Return each place's split by its name or, if only the folders tell several splits apart, by its folder."""
    by_name = [split_of(place.name) for place in places]
    if _has_several(by_name):
        return by_name
    directories = [place.path.rstrip("/").rpartition("/")[0] for place in places]
    name_of_directory = {path: place.parent.name for path, place in dict(zip(directories, places, strict=True)).items()}
    parents = [name_of_directory[path] for path in directories]
    split_of_folder = {name: split_of(name) for name in split_folders(set(parents))}
    by_folder = [split_of_folder.get(name) for name in parents]
    return by_folder if _has_several(by_folder) else by_name


def _has_several(tags: list[str | None]) -> bool:
    return len(set(tags) - {None}) > 1
