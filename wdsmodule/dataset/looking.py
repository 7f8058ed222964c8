"""The one look at a source's samples, and which fields it shows to be the image and the target."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from wdsmodule.config.sections import Reading
from wdsmodule.dataset.joined_data import JoinedData, as_records, read_records
from wdsmodule.dataset.keys import JoinOutline, places_named
from wdsmodule.dataset.places import OWN, OnlyFile, Place, Record, UsualTarget, only_field
from wdsmodule.dataset.scan import measured
from wdsmodule.dataset.schema import Choice, Column
from wdsmodule.errors import Ambiguous, ConfigError, listed
from wdsmodule.formats.names import MEDIA_KINDS, STORED_TARGET, field_kind, fields_named, is_media_field, spellings
from wdsmodule.formats.source import ALL_BYTES, Contents, Source, Stream, Wanted
from wdsmodule.ids import chunks, spread
from wdsmodule.kinds.images import Array, Image, ImageOrArray
from wdsmodule.kinds.targets import Target
from wdsmodule.sample import BadSample, Sample

_MOST_SAMPLES = 48
_LEAST_SAMPLES = 4
_NEIGHBOURS = 8
_ENOUGH_BYTES = 64 << 20


@dataclass(frozen=True)
class Look:
    origin: str
    contents: Contents
    records: Sequence[Record] = ()  # none if they cannot be had without a download
    is_of_first_shard: bool = False
    neighbours: Sequence[Sample] = ()  # the first ones, which show what samples that lie far apart cannot
    samples: int | None = None

    def field_sets(self, source: int = OWN) -> list[tuple[str, ...]]:
        """Return the combinations of fields that are known to occur in the source, or in one of its joins."""
        seen = [fields.sample.fields for record in self.records if (fields := record.sources[source])]
        return list(dict.fromkeys(map(tuple, [*(self.contents.field_sets if source == OWN else ()), *seen])))


def look_at(source: Source, joins: Sequence[JoinedData], reading: Reading) -> Look:
    ids = spread(source.within_reach, _MOST_SAMPLES)
    wanted = [_wanted(reading)] * (1 + len(joins))
    groups = (ids[places] for places in chunks(0, len(ids), _LEAST_SAMPLES))
    records = _enough(
        record for group in groups for record in read_records(source, joins, group, wanted, reading.limits)
    )
    first = np.arange(0 if source.contents.is_costly_to_scan else min(source.within_reach, _NEIGHBOURS))
    return Look(
        source.origin,
        source.contents,
        records,
        is_of_first_shard=source.within_reach < len(source),
        neighbours=[sample for sample in source.read(first, lambda field: 0) if isinstance(sample, Sample)],
        samples=len(source),
    )


def look_at_stream(origin: str, stream: Stream, reading: Reading) -> Look:
    with closing(stream.read(0, _wanted(reading))) as samples:
        records = _enough(as_records([sample], reading.limits)[0] for sample in islice(samples, _MOST_SAMPLES))
    return Look(origin, stream.contents, records, is_of_first_shard=True)


def _wanted(reading: Reading) -> Wanted:
    """Leave out the fields of no known kind that no argument names, such as videos."""
    named = fields_named(reading.image_key, reading.target_key, *reading.extras, *reading.pairs.values())
    return lambda field: ALL_BYTES if field_kind(field) != "other" or any(name.endswith(field) for name in named) else 0


def _enough(records: Iterable[Record | BadSample]) -> list[Record]:
    """Keep the good ones, and stop early where they are large."""
    kept, size = [], 0
    for record in records:
        if isinstance(record, Record):
            kept.append(record)
            size += sum(len(data) for own in record.sources if own for data in own.sample.fields.values())
        if size > _ENOUGH_BYTES and len(kept) >= _LEAST_SAMPLES:
            break
    return kept


def _first_files(fields: Sequence[str], besides: Collection[str]) -> list[str]:
    """Return the fields that could be a sample's image: images before arrays."""
    free = [field for field in fields if field not in besides]
    return next(filter(None, ([own for own in free if field_kind(own) == kind] for kind in MEDIA_KINDS)), [])


def is_own_image(name: str, look: Look, besides: Collection[str]) -> bool:
    return any(_first_files(fields, besides) in ([own] for own in spellings(name)) for fields in look.field_sets())


def detected_image(look: Look, joins: Sequence[JoinOutline], others: Sequence[Column]) -> Choice:
    """Take the only file that no other column takes. An extra may be the image too, if it has no rival."""
    places = [_only_file(source, look, others) for source in range(OWN, 1 + len(joins))]
    found = {
        field if place.source == OWN else f"{joins[place.source - 1].name}.{field}": place
        for place in places
        for fields in look.field_sets(place.source)
        if (field := only_field(fields, place.kinds, "image_key", place.besides))
    }
    first = _first_files(list(found), ())
    if len({found[field] for field in first}) > 1:
        raise Ambiguous(f"has several {field_kind(first[0])} fields. Set image_key to one of {listed(first)}.")
    place = found[first[0]] if first else places[OWN]
    if first and field_kind(first[0]) == "image" and _has_arrays_beside_images(place, look):
        place = OnlyFile(place.source, kinds=("image", "plugin image"), besides=place.besides)
    return Choice("", (place,))


def _only_file(source: int, look: Look, others: Sequence[Column]) -> OnlyFile:
    taken, extras = set(spellings(STORED_TARGET)), set[str]()
    for column in others:
        places = [place for choice in column.choices for place in choice.places if place.source == source]
        fields = {field for place in places for field in spellings(place.field)}
        (extras if column.argument == "extras" and source == OWN else taken).update(fields)
    for own in (_first_files(fields, taken) for fields in look.field_sets(source)):
        if len(own) > 1:
            taken |= extras & set(own)
    return OnlyFile(source, kinds=MEDIA_KINDS, besides=tuple(sorted(filter(is_media_field, taken))))


def _has_arrays_beside_images(place: OnlyFile, look: Look) -> bool:
    kinds = ({field_kind(own) for own in fields if place.may_mean(own)} for fields in look.field_sets(place.source))
    return any({"image", "array"} <= own for own in kinds)


def image_kind(column: Column, values: Sequence[Any], look: Look) -> ImageOrArray:
    """Judge by the values seen, and by the suffixes of all the samples that are known."""
    places = [place for choice in column.choices for place in choice.places if place.source == OWN]
    fields = {field for own in look.contents.field_sets for field in own if any(p.may_mean(field) for p in places)}
    kinds = {Array if field_kind(field) == "array" else Image for field in fields if is_media_field(field)}
    kinds = {*(kinds if "image" not in fields else ()), *(Image if isinstance(own, bytes) else Array for own in values)}
    return kinds.pop()() if len(kinds) == 1 else ImageOrArray()


def detected_target(look: Look, joins: Sequence[JoinOutline], kind: Target) -> Choice:
    hidden = [(), *(join.hidden for join in joins)]
    rules = [UsualTarget(n, noun=kind.noun, json_names=kind.json_names, besides=own) for n, own in enumerate(hidden)]
    own, *of_joins = [_target_keys(rule, look) for rule in rules]
    if not look.records:
        return Choice("", (rules[OWN],))

    origin, keys = look.origin, own
    for join, theirs in zip(joins, of_joins, strict=True):
        if keys and theirs and not set(keys) & set(theirs) and not join.is_written:
            # New captions that training passed over in silence would waste the run.
            raise ConfigError(
                f"{origin} has a {kind.noun} in {keys[0]!r}, and {join.name} one in {theirs[0]!r}. "
                f"Set target_key to {theirs[0]!r}, or to a mapping of keys to weights to draw from both."
            )
        if theirs and not keys:
            origin, keys = join.name, theirs
    places: tuple[Place, ...] = places_named(";".join(keys), joins) if keys else ()
    seen = {tuple(record.sample.fields) for record in look.records}
    if not keys or (look.is_of_first_shard and not set(look.field_sets()) <= seen):
        places += (rules[OWN],)  # for the samples that are unlike those looked at
    return Choice(";".join(keys), places)


def _target_keys(rule: UsualTarget, look: Look) -> list[str]:
    """Return the keys under which samples have their target. One that others have besides theirs is another value."""

    def key_in(record: Record) -> str | None:
        fields = record.sources[rule.source]
        found = fields and rule.locate(fields)
        return ":".join(filter(None, found)) if found else None

    of_records = [(record, measured(record, key_in)) for record in look.records]

    def is_another_value(key: str) -> bool:
        places = [Place(rule.source, *key.split(":", 1))]
        return any(own != key and measured(record, lambda own: own.find(places)) for record, own in of_records)

    keys = [*map(rule.among, look.field_sets(rule.source)), *(key for _, key in of_records)]
    return [key for key in dict.fromkeys(keys) if key and not is_another_value(key)]
