"""The `classes` argument, in the forms in which people hold a class list."""

from __future__ import annotations

import ast
import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import EnumMeta
from itertools import dropwhile
from numbers import Integral, Real
from typing import Any

import yaml

from wdsmodule.config import rules
from wdsmodule.errors import ConfigError, listed

_PLACEHOLDER = re.compile(r"unused-\d+")
_MOST_LABELS_PER_NAME = 100
_HOLDING_KEYS = ("id2label", "label2id", "class_to_idx", "names", "classes", "labels", "categories")
_HEADER = re.compile(
    r"[\s,;]*((class|label|category)?[_ ]?(id|idx|index|names?)?(es|s)?([\s,;]+|$)){1,2}", re.IGNORECASE
)
_SYNSET_AND_WORDS = re.compile(r"(n\d{8})[\s:,].*")
_NUMBER_FIRST = re.compile(r"(?P<label>\d+)(?:\s*[,;:]\s*|\s+)(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+?)(?:\s*[,;:]\s*|\s+)(?P<label>\d+)")
_FORMS = "Give the names in the order of their labels, or a mapping between names and labels."


class NamesOfFile(tuple[str, ...]):
    """Names from lines of text, with what only the data can settle about them."""

    whole_lines: tuple[str, ...] = ()  # if a number or words were taken off each; folders may be named with them
    may_have_header: bool = False


def whole_lines(names: Sequence[str] | None) -> tuple[str, ...]:
    return names.whole_lines if isinstance(names, NamesOfFile) else ()


def placeholder(label: int) -> str:
    """Name a label that no class has."""
    return f"unused-{label}"


def is_placeholder(name: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(name))


def class_names(argument: str, value: Any) -> tuple[str, ...]:
    """Return the names in the order of their labels. A name may repeat, as "crane" does in ImageNet.

    >>> class_names("classes", {"bee": 2, "ant": 0})
    ('ant', 'unused-1', 'bee')
    """
    place = argument
    if isinstance(value, (str, os.PathLike)):
        place, value = os.fspath(value), _content(argument, os.fspath(value))
    if not (names := value if isinstance(value, NamesOfFile) else tuple(_names(place, value))):
        raise ConfigError(f"{place} is empty. {_FORMS}")
    return names


def _names(place: str, value: Any) -> list[str]:
    if isinstance(value, (set, frozenset)):
        raise ConfigError(f"{place} is a set, whose order differs from one process to the next. Give a sorted list.")
    if isinstance(value, EnumMeta):
        value = {name: member.value for name, member in value.__members__.items()}  # type: ignore[var-annotated]
    if type(value).__name__ == "ClassLabel":
        value = value.names
    if isinstance(value, Mapping):
        return _of_mapping(place, value)
    if not isinstance(value, Iterable) or isinstance(value, (str, bytes)) or rules.frame_library(value):
        raise ConfigError(f"{place} is a {type(value).__name__}. {_FORMS}")
    items = list(value)
    if items and all(isinstance(item, Mapping) and item.keys() >= {"id", "name"} for item in items):  # as in COCO
        return _by_label(place, [(item["id"], item["name"]) for item in items])
    return [_name(place, item) for item in items]


def _name(place: str, item: Any) -> str:
    item = item.item() if getattr(item, "ndim", None) == 0 else item
    if not isinstance(item, (str, Real)):
        raise ConfigError(f"{place} holds {item!r:.80} where a name should be. {_FORMS}")
    return str(item)


def _are_labels(items: Iterable[Any], *, may_be_text: bool) -> bool:
    return all(isinstance(item, Integral) or (may_be_text and str(item).isdecimal()) for item in items)


def _of_mapping(place: str, mapping: Mapping[Any, Any]) -> list[str]:
    for key in _HOLDING_KEYS:  # as in a model's config.json, YOLO's data.yaml or COCO's annotations
        if isinstance(mapping.get(key), (list, Mapping)):
            return _names(place, mapping[key])
    keys, values = list(mapping), list(mapping.values())
    if _are_labels(keys, may_be_text=False) and _are_labels(values, may_be_text=False):
        raise ConfigError(f"{place} maps numbers to numbers, so either side may be the labels. Write names as text.")
    if _are_labels(values, may_be_text=not _are_labels(keys, may_be_text=True)):
        return _by_label(place, list(zip(values, keys, strict=True)))
    if _are_labels(keys, may_be_text=True):
        # imagenet_class_index.json gives the synset, and then a word for it.
        names = [value[0] if isinstance(value, (list, tuple)) and value else value for value in values]
        return _by_label(place, list(zip(keys, names, strict=True)))
    if all(isinstance(value, str) for value in values):  # descriptions, such as the words for each synset
        return [_name(place, key) for key in keys]
    raise ConfigError(f"{place} is a mapping with labels on neither side. {_FORMS}")


def _by_label(place: str, pairs: Sequence[tuple[Any, Any]]) -> list[str]:
    if not _are_labels((label for label, _ in pairs), may_be_text=True):
        raise ConfigError(f"{place} has labels that are not whole numbers. {_FORMS}")
    labels = [int(label) for label, _ in pairs]
    if shared := [label for label, count in Counter(labels).items() if count > 1]:
        raise ConfigError(
            f"{place} is a mapping that gives several classes the labels {listed(shared, 3)}. Give each its own, and "
            "merge them with target_transform."
        )
    if labels and not 0 <= min(labels) <= max(labels) < _MOST_LABELS_PER_NAME * len(labels):
        raise ConfigError(
            f"{place} is a mapping whose numbers run from {min(labels):,} to {max(labels):,}, which are no labels "
            f"of {len(labels):,} classes. {_FORMS}"
        )
    name_of = {label: _name(place, name) for label, (_, name) in zip(labels, pairs, strict=True)}
    return [name_of.get(label, placeholder(label)) for label in range(max(labels, default=-1) + 1)]


def _content(argument: str, file: str) -> Any:
    text, suffix = rules.text_of(argument, file), file.rpartition(".")[2].lower()
    if re.search(r"[\x00-\x08]", text):
        raise ConfigError(f"{file} is no text, and a pickle is never loaded. Save the names as JSON, or one a line.")
    if text.startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    if suffix in ("yaml", "yml"):
        with suppress(yaml.YAMLError):
            return yaml.load(text, yaml.BaseLoader)  # under which a class called "no" stays text
    if suffix in ("json", "yaml", "yml") or re.match(r"[\[{]\s*[\n'\"]|\{", text):
        raise ConfigError(f"{file} is no valid JSON or YAML. Correct it, or write one name on each line.")
    is_table = suffix in ("csv", "tsv")
    lines = _rows_of_table(text) if is_table else list(rules.lines_in(file, text))
    lines = list(dropwhile(lambda line: line.startswith("# "), lines))
    has_header = is_table and bool(lines) and _is_header(lines[0], "".join(lines[1:2]))
    names = NamesOfFile(_of_lines(file, lines[has_header:], is_table=is_table))
    names.may_have_header = is_table and not has_header and len(names) == len(lines) and list(names[:1]) == lines[:1]
    if not is_table and len(lines) > 1 and list(names) != lines:
        names.whole_lines = tuple(lines)
    return names


def _rows_of_table(text: str) -> list[str]:
    """Return each row with tabs between its cells, and without quotes or empty cells at its end."""
    first = text.partition("\n")[0]
    separator = next((mark for mark in "\t;" if mark in first), ",")
    rows = (
        "\t".join(map(str.strip, row)).rstrip()
        for row in csv.reader(io.StringIO(text, newline=None), delimiter=separator)
    )
    return list(filter(None, rows))


def _is_header(line: str, following: str) -> bool:
    """pandas writes "0" above a Series without a name, and nothing above its index."""
    return bool(_HEADER.fullmatch(line)) or line.startswith("\t") or (line == "0" and not following.isdecimal())


def _of_lines(file: str, lines: list[str], *, is_table: bool) -> list[str]:
    if not lines:
        return []
    if len(lines) == 1:
        return [name.strip() for name in lines[0].split("\t" if is_table else ",")]
    if all(synsets := list(map(_SYNSET_AND_WORDS.fullmatch, lines))):
        return [match[1] for match in synsets if match]
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = [match for match in map(pattern.fullmatch, lines) if match]
        pairs = [(int(match["label"]), match["name"].strip('"')) for match in matches]
        labels = sorted(label for label, _ in pairs)
        are_numbered = labels in (list(range(len(lines))), list(range(1, len(lines) + 1)))
        # In "grade 0" and "grade 1", the number is part of the name.
        are_named = 2 * len({name for _, name in pairs}) > len(lines)
        if len(pairs) == len(lines) and (are_numbered or is_table) and are_named:
            return _by_label(file, pairs)
    if is_table and any("\t" in line for line in lines):
        raise ConfigError(f"{file} has several columns, and none of labels. Keep the names, with or without labels.")
    return lines
