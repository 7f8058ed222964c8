"""Where a value lies: in the sample itself or in what is joined to it, in which field, and where within that."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from wdsmodule.errors import Ambiguous, ConfigError, SampleError, listed
from wdsmodule.formats.names import (
    SAFETENSORS,
    STORED_TARGET,
    UNNAMED_TARGET,
    FieldKind,
    alternatives,
    column_name,
    field_kind,
    is_media,
    is_media_field,
    spellings,
)
from wdsmodule.formats.source import ALL_BYTES
from wdsmodule.sample import BadSample, Limits, Sample
from wdsmodule.schema.fields import ABSENT, Fields

MAIN_SOURCE = 0  # the number of the source that a sample comes from; its joins are numbered from 1
_ORIGINAL = "original_"  # the prefix under which a main source's value stays when a joined value replaces it
_LESS_PLAIN_NAMES = ("class_name", "synset", "category")


@dataclass(frozen=True)
class Place:
    source: int
    field: str = ""
    path: str = ""

    def locate(self, fields: Fields) -> tuple[str, str] | None:
        """Return the field as this sample spells it, and the path within it."""
        present = fields.present(self.field)
        return None if present is None else (present, self.path)

    def value(self, fields: Fields, field: str, path: str, *, is_file: bool) -> Any:
        """Return what lies where `locate` has said, or else ABSENT."""
        return fields.value(field, path, is_file=is_file)

    def may_mean(self, field: str) -> bool:
        return field in spellings(self.field)


@dataclass(frozen=True)
class OnlyFile(Place):
    """A sample's one image or array, whatever its suffix. The fields `besides` belong to other columns."""

    kinds: tuple[FieldKind, ...] = ()
    besides: tuple[str, ...] = ()

    def locate(self, fields: Fields) -> tuple[str, str] | None:
        field = only_field(tuple(fields.sample.fields), self.kinds, "image_key", self.besides)
        return None if field is None else (field, "")

    def may_mean(self, field: str) -> bool:
        return field_kind(field) in self.kinds and field not in self.besides


@dataclass(frozen=True)
class UsualTarget(Place):
    """The places where a target usually lies, in order. A schema keeps this only if no probed sample has one."""

    noun: str = ""
    json_names: tuple[str, ...] = ()
    besides: tuple[str, ...] = ()

    def locate(self, fields: Fields) -> tuple[str, str] | None:
        names = tuple(fields.sample.fields)
        if field := self.among(names):
            return field, ""
        field = only_field(names, ("json",), "target_key")
        if field is None or not isinstance(document := fields.document(field), dict):
            return None
        paths = _target_names(tuple(document), self.json_names, self.besides)
        if len(paths) > 1:
            choices = [f"{field}:{path}" for path in paths]
            raise Ambiguous(f"has several {self.noun}s. Set target_key to one of {choices}.")
        names_a_file = paths == [UNNAMED_TARGET] and is_media(str(document[UNNAMED_TARGET]))  # as a mask's column does
        return (field, paths[0]) if paths and not names_a_file else None

    def among(self, fields: tuple[str, ...]) -> str | None:
        """Return the field that holds nothing but the target, if there is one."""
        stored = f"{STORED_TARGET}.npy"
        if stored in fields and stored not in self.besides:
            return stored
        return only_field(fields, (self.noun,), "target_key", self.besides)

    def may_mean(self, field: str) -> bool:
        return field_kind(field) in (self.noun, "json") or field in spellings(STORED_TARGET)


@lru_cache(maxsize=1024)
def only_field(
    fields: tuple[str, ...], kinds: tuple[str, ...], option: str, besides: tuple[str, ...] = ()
) -> str | None:
    """Return the field of the first of `kinds` that occurs. Among several, `option` has to choose."""
    for kind in kinds:
        candidates = [field for field in fields if field_kind(field) == kind and field not in besides]
        candidates = [field for field in candidates if not field.endswith(SAFETENSORS)] or candidates
        if len(candidates) > 1:
            raise Ambiguous(f"has several {kind} fields. Set {option} to one of {listed(candidates)}.")
        if candidates:
            return candidates[0]
    return None


@lru_cache(maxsize=256)
def _target_names(present: tuple[str, ...], known: tuple[str, ...], besides: tuple[str, ...]) -> list[str]:
    """Return the JSON names that may hold the target.

    `label` beside `class_name` is one thing said twice, so only `label` is returned. `caption` beside `text` may be two
    different things, so both are returned.
    """
    if STORED_TARGET in present and STORED_TARGET not in besides:
        return [STORED_TARGET]
    unnamed = [name for name in present if column_name(name) == UNNAMED_TARGET]
    return plainest_names(present, known) or unnamed[:1]


def plainest_names(present: Iterable[str], known: Collection[str]) -> list[str]:
    names = [name for name in present if column_name(name) in known]
    return [name for name in names if column_name(name) not in _LESS_PLAIN_NAMES] or names


class WantedFields(dict[str, int]):
    """How many bytes to read of each field of one source: the most that any place in that field needs."""

    def __init__(self, needs: Iterable[tuple[Place, int]]) -> None:
        self._needs = list(needs)

    __call__ = dict.__getitem__

    def __missing__(self, field: str) -> int:
        most = max((most for place, most in self._needs if place.may_mean(field)), default=0)
        self[field] = ALL_BYTES if most and field.endswith(".gz") else most
        return self[field]


@dataclass(slots=True)
class Cell:
    """One sample's value in one column, and where it was found."""

    value: Any
    source: int = MAIN_SOURCE
    field: str = ""  # empty for a target that is missing
    path: str = ""
    weighted: Sequence[tuple[float, Cell]] = ()  # all that training draws from, if the column has weights

    @property
    def key(self) -> str:
        return f"{self.field}:{self.path}" if self.path else self.field


class Record:
    """A sample with its joins.

    `fields` are those of the main source. `sources` lists them first, and then the fields of the sample's match in each
    join, or None for a join without a match.
    """

    __slots__ = ("fields", "sources")

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self.sources: list[Fields | None] = [fields]

    @property
    def sample(self) -> Sample:
        return self.fields.sample

    def find(self, places: Iterable[Place], *, is_file: bool = False) -> Cell | None:
        """Return the value at the first place that has one. A joined null hides the value that it replaces."""
        null_location = None
        for place in places:
            fields = self.sources[place.source]
            if fields is None or (location := place.locate(fields)) is None or location == null_location:
                continue
            value = self.document() if location == ("json", "") else place.value(fields, *location, is_file=is_file)
            if value is None:
                null_location = location
            elif value is not ABSENT:
                return Cell(value, place.source, *location)
        return None

    def data(self, cell: Cell) -> bytes:
        """Return the whole field that a cell was read from."""
        fields = self.sources[cell.source]
        assert fields is not None
        return fields.data(cell.field)

    def document(self) -> Any:
        """Return the sample's JSON, in which joined values replace the main source's values of the same name."""
        merged = self.fields.document("json") if self.sample.fields.get("json") else {}
        for fields in self.sources[MAIN_SOURCE + 1 :]:
            if fields is not None and fields.sample.fields.get("json"):
                joined = fields.document("json")
                if not isinstance(joined, dict) or not isinstance(merged, dict):
                    raise SampleError("has JSON that is no object, and so cannot be joined")
                joined = {name: value for name, value in joined.items() if not name.startswith(STORED_TARGET)}
                originals = {_ORIGINAL + name: value for name, value in merged.items() if name in joined}
                merged = originals | merged | joined
        return merged


def measured(record: Record | BadSample, measure: Callable[[Record], Any]) -> Any:
    """Return `measure(record)`, or None if the sample is bad or turns out to be."""
    if isinstance(record, BadSample):
        return None
    try:
        return measure(record)
    except SampleError:
        return None
    except Ambiguous as error:
        raise error.at(record.sample.origin, record.sample.key) from None


def as_records(samples: Sequence[Sample | BadSample], limits: Limits) -> list[Record | BadSample]:
    return [Record(Fields(sample, limits)) if isinstance(sample, Sample) else sample for sample in samples]


@dataclass(frozen=True)
class JoinOutline:
    """What must be known of a join to turn a user's key into places."""

    origin: str
    name: str  # unique among the joins of the split
    short_name: str  # of its folder or file
    fields: frozenset[str]
    lists: frozenset[str]  # the names of the lists in its JSON
    is_written: bool  # by SampleWriter

    @property
    def hidden(self) -> tuple[str, ...]:
        """The fields in which the join holds a copy of the main source's target, which they must not replace."""
        return (*spellings(STORED_TARGET), *(("cls", "txt") if self.is_written else ()))

    def field(self, name: str) -> str | None:
        return next((field for field in spellings(name) if field in self.fields), None)

    def prefixed(self, name: str) -> str | None:
        """Return the field that `name` means if it begins with this join's name, as `masks.png` does."""
        prefix, _, rest = name.partition(".")
        return self.field(rest) if prefix in (self.name, self.short_name) else None


def is_served(key: str | None, joins: Sequence[JoinOutline]) -> bool:
    """Say whether any join has a field or a JSON list that `key` names."""
    names = [name for name, _ in alternatives(key or "")]
    return any(join.field(name) or join.prefixed(name) or name in join.lists for name in names for join in joins)


def places_named(
    key: str, joins: Sequence[JoinOutline] = (), prefers_main: Callable[[str], bool] = lambda name: False
) -> tuple[Place, ...]:
    """Return the places that a user's key, such as "json:label" or "masks.png", may mean.

    Joined text and values replace those of the main source, which stay as `original_<name>`. An image or array never
    stands in for another: if a join has one under `name`, `prefers_main(name)` says whether to take the main source's
    instead. A join's field can always be asked for after the join's name, as in `masks.png`.
    """
    places: list[Place] = []
    numbered = list(enumerate(joins, start=MAIN_SOURCE + 1))
    for (name, path), typed in zip(alternatives(key), key.split(";"), strict=True):
        named = {number: field for number, join in numbered if (field := join.prefixed(name))}
        holders = named or {number: field for number, join in numbered if (field := join.field(name))}
        are_files = any(map(is_media_field, holders.values()))
        if are_files and not named and prefers_main(name):
            places.append(Place(MAIN_SOURCE, name, path))
        elif are_files or named:
            _refuse_several(typed, holders, joins)
            places += [Place(number, field, path) for number, field in holders.items()]
        else:
            if len({joins[number - 1].short_name for number in holders}) < len(holders) and name != "json":
                _refuse_several(typed, holders, joins)
            places += _places_of_value(name, path, typed.strip(), joins)
    return tuple(places)


def _places_of_value(name: str, path: str, typed: str, joins: Sequence[JoinOutline]) -> list[Place]:
    """A name is a field, or else a top-level JSON value such as a table's column."""
    offering = [number for number, join in enumerate(joins, MAIN_SOURCE + 1) if not {name, path} & set(join.hidden)]
    sources = [*reversed(offering), MAIN_SOURCE]
    places = [Place(source, name, path) for source in sources]
    if name != "json":
        places += [Place(source, "json", typed) for source in sources]
    if joins and (path or name).startswith(_ORIGINAL):
        original_key = typed.replace(_ORIGINAL, "", 1)
        original_name, original_path = alternatives(original_key)[0]
        places += _places_of_value(original_name, original_path, original_key, ())
    return places


def _refuse_several(key: str, holders: dict[int, str], joins: Sequence[JoinOutline]) -> None:
    if len({joins[number - 1].origin for number in holders}) > 1:
        choices = [f"{joins[number - 1].name}.{field}" for number, field in holders.items()]
        raise ConfigError(f"The key {key!r} fits several joins. Write one of {choices} instead.")
