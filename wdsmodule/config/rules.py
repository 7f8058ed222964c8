"""What one argument may be. A rule refuses a wrong value, and returns a right one in its frozen form."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import MISSING, dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from wdsmodule.errors import ConfigError
from wdsmodule.text import decode_text

Rule = Callable[[str, Any], Any]  # takes the argument's name and a value that is not None

PathName = str | Path


@dataclass(frozen=True, eq=False)
class DatasetObject:
    """A user's map-style Dataset, given in the place of a path. It is compared by identity."""

    dataset: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DatasetObject) and other.dataset is self.dataset

    def __hash__(self) -> int:
        return id(self.dataset)


class FrameObject(DatasetObject):
    """A DataFrame of pandas or polars, or a pyarrow Table, given in the place of a path. It is compared by identity."""


def frame_library(value: object) -> str | None:
    """Return the library that a DataFrame or Table belongs to, without importing any."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}
    known = {("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table")}
    return next((library for library, _ in kinds & known), None)


DataEntry = PathName | DatasetObject
DataPaths = DataEntry | Sequence[DataEntry]


def _impossible(name: str, value: object, remedy: str) -> ConfigError:
    return ConfigError(f"{name}={value!r:.200} is not possible. {remedy}.")


def anything(name: str, value: Any) -> Any:
    return value


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise _impossible(name, value, "Give True or False")
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _impossible(name, value, "Give a string")
    return value


def whole_number(least: int) -> Rule:
    def rule(name: str, value: Any) -> int:
        if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
            raise _impossible(name, value, f"Give a whole number, {least} or more")
        return int(value)

    return rule


def size(name: str, value: Any) -> int | tuple[int, int]:
    """Accept a side, or a height and a width. A square is always its side."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return whole_number(1)(name, value)
    if len(value) != 2:
        raise _impossible(name, value, "Give one side, or a height and a width")
    height, width = list_of(whole_number(1))(name, value)
    return height if height == width else (height, width)


def share(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise _impossible(name, value, "Give a share from 0 to 1")
    return float(value)


def size_in_gib(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not float(value) > 0:
        raise _impossible(name, value, "Give a positive size in GiB")
    return float(value)


def one_of(*choices: object) -> Rule:
    def rule(name: str, value: Any) -> Any:
        if value not in choices:
            raise _impossible(name, value, f"Use one of {choices}")
        return value

    return rule


def function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise ConfigError(f"{name}={value!r} is not callable. Give one function or object there.")
    return value


def functions(name: str, value: Any) -> Any:
    """Accept one function, or a list or dict of functions."""
    if type(value).__name__ in ("ModuleList", "ModuleDict"):
        raise ConfigError(f"{name} is a {type(value).__name__}, which cannot be called. Give a plain list or dict.")
    if isinstance(value, Mapping) and value and not callable(value):
        if set(value) <= {"train", "val", "test", "predict"}:
            raise ConfigError(
                f"{name} takes a mapping of views, and not of splits. Set train_transform and val_transform."
            )
        return {view: function(f"{name}[{view!r}]", transform) for view, transform in value.items()}
    is_list = isinstance(value, (list, tuple)) and value and not callable(value)
    return list_of(function)(name, value) if is_list else function(name, value)


def _items(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        raise ConfigError(f"{name} is one string. Give a list: [{value!r}].")
    if not isinstance(value, Iterable):
        raise _impossible(name, value, "Give a list")
    return tuple(value)


def list_of(rule: Rule) -> Rule:
    return lambda name, value: tuple(rule(f"{name}[{place}]", item) for place, item in enumerate(_items(name, value)))


def one_or_list_of(rule: Rule) -> Rule:
    return lambda name, value: list_of(rule)(name, [value] if isinstance(value, str) else value)


def class_name_or_label(name: str, value: Any) -> Any:
    if not isinstance(value, (str, Integral)):
        raise _impossible(name, value, "Give a class's name or label")
    return value


def text_of(name: str, file: str) -> str:
    try:
        content = Path(os.path.expandvars(file)).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(
            f"{name}={file!r} is one string, and no file that can be read ({error.strerror}). "
            "Give a list, or a file with one name on each line."
        ) from None
    return decode_text(content)[0].strip()


def lines_in(file: str, text: str, *, allows_gaps: bool = False) -> tuple[str, ...]:
    lines = tuple(line.strip() for line in text.splitlines())
    if "" in lines and not allows_gaps:
        raise ConfigError(f"{file} has an empty line after {lines[lines.index('') - 1]!r}. Give one name on each line.")
    return tuple(filter(None, lines))


def weights(name: str, value: Any) -> tuple[float, ...]:
    numbers = _items(name, value)
    if not all(isinstance(number, Real) and 0 <= float(number) < math.inf for number in numbers) or not sum(numbers):
        raise _impossible(name, list(numbers), "Give numbers of 0 or more, not all 0")
    return tuple(map(float, numbers))


def separator(name: str, value: Any) -> str:
    if not text(name, value):
        raise ConfigError(f"{name} is empty. Give the text between captions, such as '\\n'.")
    return value


def mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} is a {type(value).__name__}. Give a mapping.")
    return dict(value)


def instance_of(kind: Any) -> Rule:
    """Accept an object of a dataclass, or a mapping of its fields."""

    def rule(name: str, value: Any) -> Any:
        if isinstance(value, kind):
            return value
        known = [field.name for field in fields(kind)]
        needed = [field.name for field in fields(kind) if field.default is MISSING]
        if not isinstance(value, Mapping) or not set(needed) <= set(value) <= set(known):
            required = f", which needs {' and '.join(needed)}" if needed else ""
            raise _impossible(name, value, f"Give a {kind.__name__}, or a mapping with some of {known}{required}")
        return kind(**value)

    return rule


def path(name: str, value: Any) -> PathName:
    if not isinstance(value, (str, os.PathLike)):
        raise ConfigError(f"{name} is a {type(value).__name__}. Give a path or URL.")
    return value if isinstance(value, str) else Path(value)


def _is_dataset(value: object) -> bool:
    is_indexed = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    is_list_of_paths = isinstance(value, (str, bytes, Sequence, Mapping)) or hasattr(value, "dtype")
    return is_indexed and not is_list_of_paths


def _data_entry(name: str, value: Any) -> DataEntry:
    if isinstance(value, DatasetObject):
        return value
    if frame_library(value):
        return FrameObject(value)
    if _is_dataset(value):
        return DatasetObject(value)
    if not isinstance(value, (str, os.PathLike)):
        raise ConfigError(
            f"{name} is a {type(value).__name__}. Give a path, a URL, a DataFrame, or a Dataset that has a length."
        )
    return path(name, value)


def data_paths(name: str, value: Any) -> tuple[DataEntry, ...]:
    if isinstance(value, Mapping):
        raise ConfigError(f"{name} is a mapping. Give a list, with train_weights to mix.")
    is_list = not frame_library(value) and (isinstance(value, (Sequence, Set, ValuesView)) or hasattr(value, "dtype"))
    if isinstance(value, Iterator):
        raise ConfigError(f"{name} is an iterator, which can be read only once. Give a list.")
    return tuple(_data_entry(name, entry) for entry in (value if is_list and not isinstance(value, str) else [value]))


def named_data_paths(name: str, value: Any) -> dict[str | None, tuple[DataEntry, ...]]:
    """Return the paths of each evaluation set by its name. A set that was given without a name has the name None."""
    named = value if isinstance(value, Mapping) else {None: value}
    return {key: data_paths(name, entries) for key, entries in named.items()}
