"""From a key that the user wrote, such as "json:label" or "masks.png", to the places that it may mean.

Joined text and values replace the sample's own, which stay as `original_<name>`. An image or array never stands in
for another. A join's field can always be asked for after the join's name, as in `masks.png`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wdsmodule.errors import ConfigError
from wdsmodule.formats.names import STORED_TARGET, alternatives, is_media_field, spellings
from wdsmodule.schema.places import ORIGINAL, OWN, Place


@dataclass(frozen=True)
class JoinOutline:
    """What keys need to know of a join."""

    origin: str
    name: str  # which no other join of the split has
    short_name: str  # of its folder or file
    fields: frozenset[str]
    lists: frozenset[str]  # in its JSON
    is_written: bool  # by SampleWriter

    @property
    def hidden(self) -> tuple[str, ...]:
        """Its copies of the sample's own target, which must not replace that."""
        return (*spellings(STORED_TARGET), *(("cls", "txt") if self.is_written else ()))

    def field(self, name: str) -> str | None:
        return next((field for field in spellings(name) if field in self.fields), None)

    def prefixed(self, name: str) -> str | None:
        """Return the field that a name means which begins with this join's."""
        prefix, _, rest = name.partition(".")
        return self.field(rest) if prefix in (self.name, self.short_name) else None


def is_served(key: str | None, joins: Sequence[JoinOutline]) -> bool:
    names = [name for name, _ in alternatives(key or "")]
    return any(join.field(name) or join.prefixed(name) or name in join.lists for name in names for join in joins)


def places_named(
    key: str, joins: Sequence[JoinOutline] = (), prefers_own: Callable[[str], bool] = lambda name: False
) -> tuple[Place, ...]:
    """`prefers_own` decides for an image or array that a join has under a name which the sample may have too."""
    places: list[Place] = []
    numbered = list(enumerate(joins, start=OWN + 1))
    for (name, path), typed in zip(alternatives(key), key.split(";"), strict=True):
        named = {number: field for number, join in numbered if (field := join.prefixed(name))}
        holders = named or {number: field for number, join in numbered if (field := join.field(name))}
        are_files = any(map(is_media_field, holders.values()))
        if are_files and not named and prefers_own(name):
            places.append(Place(OWN, name, path))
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
    offering = [number for number, join in enumerate(joins, OWN + 1) if not {name, path} & set(join.hidden)]
    sources = [*reversed(offering), OWN]
    places = [Place(source, name, path) for source in sources]
    if name != "json":
        places += [Place(source, "json", typed) for source in sources]
    if joins and (path or name).startswith(ORIGINAL):
        (own_name, own_path), *_ = alternatives(own_typed := typed.replace(ORIGINAL, "", 1))
        places += _places_of_value(own_name, own_path, own_typed, ())
    return places


def _refuse_several(key: str, holders: dict[int, str], joins: Sequence[JoinOutline]) -> None:
    if len({joins[number - 1].origin for number in holders}) > 1:
        choices = [f"{joins[number - 1].name}.{field}" for number, field in holders.items()]
        raise ConfigError(f"The key {key!r} fits several joins. Write one of {choices} instead.")
