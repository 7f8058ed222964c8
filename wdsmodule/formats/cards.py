"""The splits that a data set declares: in the README of a Hub repository, or in the output of `save_to_disk`."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml
from fsspec.utils import glob_translate

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.sidecars import MALFORMED
from wdsmodule.storage.fetch import read_sidecar
from wdsmodule.storage.location import Location
from wdsmodule.storage.service import Access
from wdsmodule.text import decode_text

README, SAVED_SPLITS = "README.md", "dataset_dict.json"
_FRONT_MATTER = re.compile(r"\A\s*---\s*?\n(.*?)^---", re.DOTALL | re.MULTILINE)
# Only this key is parsed, since the others may list thousands of class names.
_CONFIGS = re.compile(r"^configs:.*\n(?:[-\s#].*\n|\n)*", re.MULTILINE)
_WHOLE_FOLDER = re.compile(r"([^*?\[]+)/(?:\*\*/)?\*{1,2}(?:\.\w+)?")

Patterns = Mapping[str, Sequence[str]]  # by the name of the split


@dataclass(frozen=True)
class Card:
    root: Location  # the directory that the patterns start from
    configurations: Mapping[str, Patterns]
    default: str | None

    @property
    def default_patterns(self) -> Patterns:
        return self.configurations[self.default] if self.default else {}

    def split_names(self, files: Sequence[Location], where: Location) -> dict[Location, str]:
        """Return the split of each of `files` that the card lists. `where` is the path that has given those files."""
        readings = {name: self._matched(patterns, files) for name, patterns in self.configurations.items()}
        readings = {name: reading for name, reading in readings.items() if reading}
        if self.default in readings and not where.is_glob:
            return readings[self.default]
        merged = {file: split for reading in readings.values() for file, split in reading.items()}
        is_one_reading = all(reading == merged for reading in readings.values())
        do_not_clash = all(reading.items() <= merged.items() for reading in readings.values())
        if is_one_reading or (where.is_glob and do_not_clash):
            return merged
        example = next(iter(self.configurations[next(iter(readings))].values()))[0]
        raise ConfigError(
            f"{where} holds several configurations, {listed(readings)}. Add the folder of one to the path, or give "
            f"each split's pattern from the README, such as {self.root}/{example}."
        )

    def _matched(self, patterns: Patterns, files: Sequence[Location]) -> dict[Location, str]:
        prefix = self.root.path.rstrip("/") + "/"
        matched: dict[Location, str] = {}
        for split, globs in patterns.items():
            is_match = re.compile("|".join(map(_as_expression, globs))).match
            matched |= {file: split for file in files if is_match(file.path.removeprefix(prefix))}
        return matched

    def split_folders(self) -> dict[Location, str]:
        """Return the split of each folder, or nothing unless every split has folders of its own."""
        folders: dict[Location, str] = {}
        for split, globs in self.default_patterns.items():
            for glob in globs:
                whole = _WHOLE_FOLDER.fullmatch(glob)
                if whole is None or folders.setdefault(self.root.child(whole[1]), split) != split:
                    return {}
        return folders


def _as_expression(glob: str) -> str:
    """Older cards write `data/**.tar`, which fsspec no longer takes."""
    return glob_translate("/".join(part if part == "**" else part.replace("**", "*") for part in glob.split("/")))


def card_in(directory: Location, access: Access) -> Card | None:
    if (readme := read_sidecar(directory.child(README), access, "the data's splits")) and (
        card := _card_of_readme(directory, decode_text(readme)[0].replace("\r\n", "\n"))
    ):
        return card
    with suppress(*MALFORMED):
        saved = json.loads(read_sidecar(directory.child(SAVED_SPLITS), access, "the data's splits") or b"")
        return Card(directory, {"saved": {split: [f"{split}/**"] for split in saved["splits"]}}, "saved")
    return None


def _card_of_readme(directory: Location, text: str) -> Card | None:
    front_matter = _FRONT_MATTER.match(text)
    block = front_matter and _CONFIGS.search(front_matter[1])
    if not block:
        return None
    try:
        entries = yaml.safe_load(block[0])["configs"]
        configurations = {str(entry["config_name"]): _patterns(entry) for entry in entries if entry.get("data_files")}
    except (yaml.YAMLError, *MALFORMED):
        return None  # such as the bare list of names that older cards have
    defaults = [str(entry["config_name"]) for entry in entries if entry.get("default") or len(entries) == 1]
    return Card(directory, configurations, next(filter(configurations.__contains__, [*defaults, "default"]), None))


def _patterns(configuration: dict[str, Any]) -> Patterns:
    """Files that are listed without a split are for training."""
    files = configuration["data_files"]
    if isinstance(files, list) and isinstance(files[0], dict):
        files = {entry["split"]: entry["path"] for entry in files}
    by_split = files if isinstance(files, dict) else {"train": files}
    folder = configuration.get("data_dir") or ""
    return {
        str(split): [_inside(folder, glob) for glob in ([globs] if isinstance(globs, str) else globs)]
        for split, globs in by_split.items()
    }


def _inside(folder: str, glob: str) -> str:
    """A card must not lead outside its repository."""
    path = posixpath.normpath(posixpath.join(folder, glob))
    if path.startswith(("/", "..")):
        raise ValueError(path)
    return path
