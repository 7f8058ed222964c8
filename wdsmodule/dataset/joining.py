"""A source whose samples have the fields of other data too.

Joined text and values replace the sample's own, which stay as `original_<name>`. An image or array never replaces
another: it is then named after its join, as in `masks.png`. It may always be asked for by that name.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache

import numpy as np
from numpy.typing import NDArray

from wdsmodule.dataset.fields import Fields
from wdsmodule.dataset.join_side import JoinSide, join_key, key_hashes, key_scan, wanted_for_key
from wdsmodule.dataset.scan import can_scan
from wdsmodule.dataset.targets import TARGETS
from wdsmodule.errors import Ambiguous, ConfigError, SampleError, warn
from wdsmodule.formats.names import STORED_TARGET, fields_named, is_media_field
from wdsmodule.formats.rearranged import Rearranged
from wdsmodule.formats.source import ALL_BYTES, ReadOptions, Source, UnopenedSource, Wanted, everything
from wdsmodule.formats.written import was_made_from
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids
from wdsmodule.sample import BadSample, Sample
from wdsmodule.storage.file import File

_ORIGINAL = "original_"
_WRITTEN_TARGETS = ("cls", "txt", f"{STORED_TARGET}.npy", STORED_TARGET)  # copies of the primary's own
_NAMED_IN_ERROR = 3


def primary_options(options: ReadOptions, sides: Sequence[JoinSide]) -> ReadOptions:
    """An `image_key` that a join serves must not choose a column of the primary's table."""
    asked = fields_named(options.reading.image_key)
    served = {name for side in sides for field in side.field_names for name in (field, f"{side.name}.{field}")}
    return options.changed(image_key=None) if asked & served else options


@dataclass(eq=False)
class FoundWithJoins:
    primary: UnopenedSource
    sides: Sequence[JoinSide]
    options: ReadOptions
    _joined: tuple[Source, Source] | None = None

    @property
    def origin(self) -> str:
        return self.primary.origin

    @property
    def kind(self) -> str:
        return self.primary.kind

    @property
    def shards(self) -> Sequence[File]:
        return self.primary.shards

    @property
    def listed_classes(self) -> Sequence[str] | None:
        return self.primary.listed_classes

    def open(self, *, recount: bool = False) -> Source:
        return self._with_joins(self.primary.open(recount=recount))

    def open_if_counted(self) -> Source | None:
        source = self.primary.open_if_counted()
        return None if source is None else self._with_joins(source)

    def stream(self, classes: Sequence[str] | None) -> None:
        return None

    def first_shard(self) -> FoundWithJoins:
        return FoundWithJoins(self.primary.first_shard(), self.sides, self.options)

    def _with_joins(self, source: Source) -> Source:
        if self._joined is None or self._joined[0] is not source:
            joined: Source = JoinedSource(source, self.sides, self.options)
            left_out = [ids for side in self.sides if len(ids := _unmatched(source, side, self.options))]
            if left_out:
                keep = np.ones(len(source), bool)
                keep[np.concatenate(left_out)] = False
                joined = Rearranged(joined, ids=np.flatnonzero(keep))
            self._joined = source, joined
        return self._joined[1]


class _Verdict(IntEnum):
    NO_MATCH = 0
    ONE_MATCH = 1
    SEVERAL_MATCHES = 2
    SHARED_KEY = 3  # the primary itself repeats it


def _unmatched(source: Source, side: JoinSide, options: ReadOptions) -> Ids:
    """Refuse a join that cannot be right, and return the ids that it leaves out."""
    join = side.join
    if side.is_written and not all(was_made_from(written, source) for written in side.sources):
        warn(
            f"{side.origin} was written from other data than {source.origin}, or from images that have changed since. "
            "Unless the keys still name the same images, write it again."
        )
    if not can_scan(source, options) and join.unmatched != "skip":
        return np.empty(0, np.int64)  # too large to look at in advance, so each sample is checked when it is read
    scan = key_scan(source, options, join.on)

    def verdicts() -> NDArray[np.int8]:
        hashes = key_hashes(scan)
        counts = np.minimum(side.matches(hashes), _Verdict.SEVERAL_MATCHES).astype(np.int8)
        if join.on is None and not source.contents.names_files:
            _, inverse, uses = np.unique(hashes, return_inverse=True, return_counts=True)
            counts[(uses[inverse] > 1) & (counts == _Verdict.ONE_MATCH)] = _Verdict.SHARED_KEY
        return counts

    slot = digest_of("latest match", source.origin, side.origin, join.on)
    found = options.cache.array(digest_of("match", scan.key, side.revision), verdicts, slot=slot, length=len(source))

    def named(verdict: _Verdict) -> str:
        ids = np.flatnonzero(found == verdict)
        keys = [sample.key for sample in source.read(ids[:_NAMED_IN_ERROR], lambda field: 0)]
        return f"{len(ids):,} of the {len(source):,} samples of {source.origin}, such as {keys},"

    if (found == _Verdict.SEVERAL_MATCHES).any():
        samples = named(_Verdict.SEVERAL_MATCHES)
        raise ConfigError(f"{samples} have several matches in {side.origin}. Keep one for each key.")
    if (found == _Verdict.SHARED_KEY).any():
        samples = named(_Verdict.SHARED_KEY)
        raise ConfigError(f"{samples} share their keys, so {side.origin} cannot pair them. Join on a unique field.")
    if (found == _Verdict.ONE_MATCH).all():
        return np.empty(0, np.int64)
    theirs = [fields.sample.key for fields in side.example_fields[:_NAMED_IN_ERROR]]
    finding = f"{named(_Verdict.NO_MATCH)} have no match in {side.origin}, whose keys look like {theirs}"
    if join.unmatched == "raise":
        raise ConfigError(
            f"{finding}. Set the Join's unmatched to 'skip' or 'keep', or its on to a field of both sides "
            "('name' for shards that `pack` wrote)."
        )
    warn(f"{finding}. They are {'left out' if join.unmatched == 'skip' else 'kept without its fields'}.")
    return np.flatnonzero(found == _Verdict.NO_MATCH) if join.unmatched == "skip" else np.empty(0, np.int64)


class JoinedSource(Source):
    def __init__(self, primary: Source, sides: Sequence[JoinSide], options: ReadOptions) -> None:
        self.primary = primary
        self._sides = sides
        self._limits = options.limits
        reading = options.reading
        self._asked_for = fields_named(reading.image_key, reading.target_key, *reading.extras, *reading.pairs.values())
        uses = Counter(name for side in sides for name in side.field_names if is_media_field(name))
        self._contested = {name for name, count in uses.items() if count > 1}
        self.origin = primary.origin
        self.block_sizes = primary.block_sizes
        self.fingerprints = primary.fingerprints  # a join changes what a sample holds, and not when it comes
        self.storage = primary.storage
        serves_image = primary_options(options, sides) is not options
        self.contents = replace(
            primary.contents,
            field_sets=(),
            main_field=reading.image_key if serves_image else primary.contents.main_field,
        )
        self._refuse_two_targets(options)

    def _refuse_two_targets(self, options: ReadOptions) -> None:
        """New captions that training passed over in silence would waste the run."""
        reading = options.reading
        if reading.target_key or reading.target_type == "none" or self.storage.remote or not len(self):
            return
        target = TARGETS[reading.target_type](reading)

        def key_in(fields: Fields) -> str | None:
            with suppress(SampleError, Ambiguous):
                return target.find(fields).key or "(folder)"
            return None

        (first,) = self.primary.read(np.zeros(1, np.int64), lambda field: ALL_BYTES if target.wants(field) else 0)
        own = key_in(Fields(first, self._limits)) if isinstance(first, Sample) else None
        for side in self._sides:
            theirs = None if side.is_written else next(filter(None, map(key_in, side.example_fields)), None)
            if own and theirs and own != theirs and STORED_TARGET not in theirs:
                raise ConfigError(
                    f"{self.origin} has a {target.noun} in {own!r}, and {side.origin} one in {theirs!r}. "
                    f"Set target_key to {theirs!r}, or to a mapping of keys to weights to draw from both."
                )

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        for_keys = [wanted_for_key(side.join.on) for side in self._sides]

        @cache
        def wanted_of_primary(field: str) -> int:
            return max(wanted(field), wanted(_ORIGINAL + field), *(own(field) for own in for_keys))

        samples = self.primary.read(ids, wanted_of_primary)
        keys = [[self._key(sample, side) for sample in samples] for side in self._sides]
        for side, own_keys in zip(self._sides, keys, strict=True):
            wanted_of_side = cache(lambda field, name=side.name: max(wanted(field), wanted(f"{name}.{field}")))
            matches = side.read(own_keys, wanted_of_side)
            samples = [self._joined(sample, match, side) for sample, match in zip(samples, matches, strict=True)]
        return samples

    def _key(self, sample: Sample | BadSample, side: JoinSide) -> str:
        with suppress(SampleError):
            if isinstance(sample, Sample):
                return join_key(Fields(sample, self._limits), side.join.on)
        return "\0"  # which matches nothing

    def _joined(
        self, sample: Sample | BadSample, match: Sample | BadSample | None, side: JoinSide
    ) -> Sample | BadSample:
        if isinstance(sample, BadSample) or (match is None and side.join.unmatched == "keep"):
            return sample
        if not isinstance(match, Sample):
            reason = "has no match" if match is None else f"has a match that {match.reason}"
            return BadSample(sample.origin, sample.key, f"{reason} in {side.origin}")
        fields = sample.fields
        for name, data in match.fields.items():
            if side.is_written and name in _WRITTEN_TARGETS:
                continue
            own_name = f"{side.name}.{name}"
            if name == "json":
                try:
                    fields[name] = self._merged_json(sample, match)
                except SampleError as error:
                    return BadSample(sample.origin, sample.key, str(error))
            elif own_name in self._asked_for or (is_media_field(name) and (name in fields or name in self._contested)):
                fields[own_name] = data
            else:
                if name in fields:
                    fields[_ORIGINAL + name] = fields[name]
                fields[name] = data
        return sample

    def _merged_json(self, sample: Sample, match: Sample) -> bytes:
        own, theirs = sample.fields.get("json"), match.fields["json"]
        if not theirs or (not own and STORED_TARGET.encode() not in theirs):
            return theirs or own or b""
        joined = Fields(match, self._limits).document("json")
        document = Fields(sample, self._limits).document("json") if own else {}
        if not isinstance(joined, dict) or not isinstance(document, dict):
            raise SampleError("has JSON that is no object, and so cannot be joined")
        joined = {name: value for name, value in joined.items() if not name.startswith(STORED_TARGET)}
        originals = {_ORIGINAL + name: value for name, value in document.items() if name in joined}
        return json.dumps(originals | document | joined).encode()

    def revision(self, *, of_images: bool = False) -> str:
        sources = [self.primary, *(source for side in self._sides for source in side.sources)]
        joins = [(side.join.on, side.join.unmatched) for side in self._sides]
        return digest_of([source.revision(of_images=of_images) for source in sources], joins)


def without_joins(source: Source) -> Source:
    inner = source.whole if isinstance(source, Rearranged) else source
    return inner.primary if isinstance(inner, JoinedSource) else source
