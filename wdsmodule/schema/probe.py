"""The one look at a source's samples, local or remote. All that is inferred about them rests on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from wdsmodule.config.sections import Reading
from wdsmodule.formats.names import field_kind, fields_named
from wdsmodule.formats.source import ALL_BYTES, Contents, Source, Stream, Wanted
from wdsmodule.ids import Ids, chunks, spread, starts_of
from wdsmodule.kinds.located import RESIZED_FROM
from wdsmodule.sample import BadSample, Sample
from wdsmodule.schema.columns import SourceColumn
from wdsmodule.schema.places import MAIN_SOURCE, Record, as_records

PROBED_SAMPLES = 48
_LEAST_SAMPLES = 4
_NEIGHBOURS = 8
_MOST_UNLIKE_SHARDS = 3
_ENOUGH_BYTES = 64 << 20


@dataclass(frozen=True)
class Probe:
    origin: str
    contents: Contents
    records: Sequence[Record]  # the probed samples, without the bad ones
    neighbours: Sequence[Sample] = ()  # the first few samples, among which a mask may lie next to its photo
    samples: int | None = None
    types_of: Callable[[SourceColumn], Iterable[str]] | None = (
        None  # a column's types in all samples, if a scan is cheap
    )

    def field_sets(self, source: int = MAIN_SOURCE) -> list[tuple[str, ...]]:
        """Return the combinations of fields that are known to occur in the source, or in one of its joins."""
        seen = [fields.sample.fields for record in self.records if (fields := record.sources[source])]
        return list(dict.fromkeys(map(tuple, [*(self.contents.field_sets if source == MAIN_SOURCE else ()), *seen])))


_ReadRecords = Callable[[Ids, Wanted], list[Record | BadSample]]  # reads samples together with their joins


def probe_source(source: Source, read: _ReadRecords, reading: Reading) -> Probe:
    ids, wanted = _probed_ids(source), _wanted(reading)
    groups = (ids[places] for places in chunks(0, len(ids), _LEAST_SAMPLES))
    records = _enough(record for group in groups for record in read(group, wanted))
    first = np.arange(0 if source.contents.is_costly_to_scan else min(source.cheap_samples, _NEIGHBOURS))
    neighbours = [sample for sample in source.read(first, lambda field: 0) if isinstance(sample, Sample)]
    return Probe(source.origin, source.contents, records, neighbours, len(source))


def _probed_ids(source: Source) -> Ids:
    """Spread them over the source. Of shards that must be fetched or expanded, take the first and a few unlike it."""
    ids = spread(source.cheap_samples, PROBED_SAMPLES)
    starts, sizes = starts_of(source.block_sizes), source.block_sizes
    unlike = [block for block in source.storage.varied_blocks if starts[block] >= source.cheap_samples]
    further = [starts[block] + spread(sizes[block], _LEAST_SAMPLES) for block in unlike[:_MOST_UNLIKE_SHARDS]]
    return np.concatenate([ids, *further])


def probe_stream(origin: str, stream: Stream, reading: Reading) -> Probe:
    with closing(stream.read(0, _wanted(reading))) as samples:
        records = _enough(as_records([sample], reading.limits)[0] for sample in islice(samples, PROBED_SAMPLES))
    return Probe(origin, Contents(is_complete=False), records)


def _wanted(reading: Reading) -> Wanted:
    """Leave out the fields of no known kind that no argument names, such as videos."""
    named = fields_named(reading.image_key, reading.target_key, RESIZED_FROM, *reading.keys_of())
    return lambda field: ALL_BYTES if field_kind(field) != "other" or any(name.endswith(field) for name in named) else 0


def _enough(records: Iterable[Record | BadSample]) -> list[Record]:
    """Return the records that are not bad, and stop reading early if they are large."""
    kept, size = [], 0
    for record in records:
        if isinstance(record, Record):
            kept.append(record)
            size += sum(len(data) for fields in record.sources if fields for data in fields.sample.fields.values())
        if size > _ENOUGH_BYTES and len(kept) >= _LEAST_SAMPLES:
            break
    return kept
