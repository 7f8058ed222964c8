"""A look at a few samples, so that a wrong key is refused before the first step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np

from wdsmodule.config.keys import drawn_from
from wdsmodule.dataset.arrays import load_array
from wdsmodule.dataset.fields import Fields, MissingField
from wdsmodule.dataset.reader import Reader, media_of
from wdsmodule.errors import Ambiguous, ConfigError, SampleError
from wdsmodule.formats.names import field_kind
from wdsmodule.formats.source import ReadOptions, Source
from wdsmodule.hashing import digest_of
from wdsmodule.ids import spread
from wdsmodule.sample import BadSample

_PROBE_VERSION = 3
_MOST_SAMPLES = 48
_LEAST_SAMPLES = 4  # even if the first has everything, a few more may show an ambiguity


@dataclass(frozen=True)
class Probe:
    """Why the image, the target and the extras were found in none of the samples looked at, if so."""

    no_image: str | None = None
    no_target: str | None = None
    no_extras: str | None = None

    def refuse_missing(self, *, needs_target: bool) -> None:
        for reason in (self.no_image, self.no_target if needs_target else None, self.no_extras):
            if reason:
                raise ConfigError(reason)


def probe(source: Source, options: ReadOptions) -> Probe:
    """The result is cached for shards, so that a warm start opens none. Remote shards are not fetched for it."""
    reader = Reader.of(options, source.contents)
    reader.check_unambiguous(source.origin, source.contents.field_sets)
    if not len(source) or (source.storage.remote and not source.fingerprints.content):
        return Probe()
    if not source.storage.shards:
        return _look(source, reader)
    key = digest_of("probe", _PROBE_VERSION, source.revision(), options.reading.digest(), options.reading.extras)
    if (about := options.cache.recall(key)) is None:
        about = asdict(_look(source, reader))
        options.cache.remember(key, about)
        options.cache.supersede(
            digest_of("latest probe", source.origin, options.reading.digest(), options.reading.extras), key
        )
    return Probe(**about)


def _look(source: Source, reader: Reader) -> Probe:
    reading = reader.options.reading
    extras = reading.extras

    def find_image(fields: Fields) -> None:
        name, inner = reader.image(fields)
        if field_kind(name) == "array":
            load_array(fields.data(name), inner, fields.limits)

    def find_others(fields: Fields) -> None:
        """A sample may lack a key that is drawn from, but one that none has is misspelt."""
        for key in extras:
            fields.get(key, "extras")
        for key in (*reading.pairs.values(), *drawn_from(reader.image_key)):
            media_of(fields, key)

    def find_target(fields: Fields) -> None:
        reader.target.find(fields)
        for key in drawn_from(reading.target_key):
            fields.get(key, "target_key")

    checks: dict[str, Callable[[Fields], object]] = {
        "no_image": find_image,
        "no_target": find_target,
        "no_extras": find_others,
    }
    passed: set[str] = set()
    reasons: dict[str, str] = {}
    wanted = reader.wanted(keys=("json", *extras))
    reach = int(source.block_sizes[source.block_sizes > 0][0]) if source.storage.staged else len(source)
    for looked_at, number in enumerate(spread(reach, _MOST_SAMPLES)):
        if len(passed) == len(checks) and looked_at >= _LEAST_SAMPLES:
            break
        (sample,) = source.read(np.array([number]), wanted)
        if isinstance(sample, BadSample):
            continue
        for name, check in checks.items():
            if missing := _missing(check, reader.fields(sample)):
                reasons.setdefault(name, missing)
            else:
                passed.add(name)
    return Probe(**{name: reason for name, reason in reasons.items() if name not in passed})


def _missing(check: Callable[[Fields], object], fields: Fields) -> str | None:
    sample = fields.sample
    try:
        check(fields)
    except MissingField as error:
        return f"{sample.origin}: sample {sample.key!r} {error}."
    except Ambiguous as error:
        raise error.at(sample.origin, sample.key) from None
    except SampleError:
        pass  # the field is there, and only this sample is bad
    return None
