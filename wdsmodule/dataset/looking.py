"""The one look at a source's samples, from which its schema is settled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from wdsmodule.config.sections import Reading
from wdsmodule.dataset.joined_data import JoinedData, as_records, read_records
from wdsmodule.dataset.places import OWN, Record
from wdsmodule.formats.names import field_kind, fields_named
from wdsmodule.formats.source import ALL_BYTES, Contents, Source, Stream, Wanted
from wdsmodule.ids import chunks, spread
from wdsmodule.sample import BadSample

_MOST_SAMPLES = 48
_LEAST_SAMPLES = 4
_ENOUGH_BYTES = 64 << 20


@dataclass(frozen=True)
class Look:
    origin: str
    contents: Contents
    records: Sequence[Record] = ()  # none if they cannot be had without a download
    is_of_first_shard: bool = False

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
    return Look(source.origin, source.contents, records, is_of_first_shard=source.within_reach < len(source))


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
