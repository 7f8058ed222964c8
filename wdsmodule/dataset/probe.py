"""A look at a few samples, so that a wrong key is refused before the first step."""

from __future__ import annotations

from dataclasses import asdict, dataclass

import numpy as np

from wdsmodule.dataset.arrays import load_array
from wdsmodule.dataset.fields import Fields, MissingField, Picker
from wdsmodule.errors import Ambiguous, ConfigError, SampleError
from wdsmodule.formats.names import field_kind
from wdsmodule.formats.source import Source
from wdsmodule.sample import BadSample
from wdsmodule.storage.cache import digest_of

_PROBE_VERSION = 1
_SAMPLES = 48


@dataclass(frozen=True)
class Probe:
    """Why the image, the target and the extras were found in none of the samples looked at, if so."""

    no_image: str | None = None
    no_target: str | None = None
    no_extras: str | None = None


def probe(source: Source, picker: Picker) -> Probe:
    """The result is cached for shards, so that a warm start opens none. Remote shards are not fetched for it."""
    options = picker.options
    picker.check_unambiguous(source.origin, source.field_sets)
    if not len(source) or (source.remote and not source.content):
        return Probe()
    if source.backend != "shards":
        return _look(source, picker)
    reading = [options.image_key, options.target_key, options.target_type, options.extras]
    key = digest_of("probe", _PROBE_VERSION, source.revision(), reading)
    if (about := options.cache.recall(key)) is None:
        options.cache.remember(key, about := asdict(_look(source, picker)))
    return Probe(**about)


def _look(source: Source, picker: Picker) -> Probe:
    options = picker.options
    span = int(source.block_sizes[source.block_sizes > 0][0]) if source.staged else len(source)
    ids = np.unique(np.linspace(0, span - 1, _SAMPLES).astype(np.int64))

    def image(fields: Fields) -> None:
        name, inner = picker.image(fields)
        if field_kind(name) == "array":
            load_array(fields.data(name), inner, options.limits)

    checks = [
        image,
        lambda fields: options.target_type == "none" or picker.target(fields),
        lambda fields: [fields.get(key, "extras") for key in options.extras],
    ]
    passed, reasons = set[int](), dict[int, str]()
    quota = picker.quota(keys=("json", *options.extras))
    for place in range(len(ids)):
        if len(passed) == len(checks) and place > 3:
            break
        (sample,) = source.read(ids[place : place + 1], quota)
        if isinstance(sample, BadSample):
            continue
        for number, check in enumerate(checks):
            try:
                check(Fields(sample, options.limits))
            except MissingField as error:
                reasons.setdefault(number, f"{sample.origin}: sample {sample.key!r} {error}.")
                continue
            except Ambiguous as error:
                raise error.at(sample.origin, sample.key) from None
            except SampleError:
                pass
            passed.add(number)
    return Probe(*(None if number in passed else reasons.get(number) for number in range(len(checks))))


def refuse_missing(found: Probe, *, needs_target: bool) -> None:
    if reason := found.no_image or (needs_target and found.no_target) or found.no_extras:
        raise ConfigError(reason)
