"""The record of the samples that `val_split` has held out, by which a run keeps them when its data changes.

A checkpoint keeps the record, so its keys are a stored format.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from wdsmodule.config.sections import Selection
from wdsmodule.dataset.dataset import Dataset, Part
from wdsmodule.dataset.folds import Divided, divided_by, groups_of
from wdsmodule.dataset.selection import has_known_keys
from wdsmodule.formats.names import is_media_field
from wdsmodule.formats.source import ALL_BYTES
from wdsmodule.ids import Ids, spread
from wdsmodule.sample import Sample

HeldOutRecord = dict[str, Any]
_MOST_TRAINED_KEYS = 1_000_000  # each takes 11 bytes of a checkpoint
_WITNESSES = 16  # held-out samples whose content shows whether the keys still mean the same


def settings_of(selection: Selection) -> dict[str, Any]:
    return {name: getattr(selection, name) for name in ("val_split", "split_by", "fold", "split_seed")}


def record_of(divided: Divided, selection: Selection) -> HeldOutRecord:
    """The record has no "units" if keys cannot tell the held-out samples from the others."""
    record = {"settings": settings_of(selection)}
    trained, held = ([part for pair in divided for part in pair[side].filled_parts] for side in (0, 1))
    if not _can_tell_apart([*trained, *held], selection):
        return record
    units = np.unique(np.concatenate([_units(part, selection.split_by) for part in held]))
    if any(np.isin(_units(part, selection.split_by), units).any() for part in trained):
        return record
    return with_trained_keys({**record, "units": _as_text(units), "witnesses": _witnesses(held[0])}, divided)


def with_trained_keys(record: HeldOutRecord, divided: Divided) -> HeldOutRecord:
    """Add the keys that are trained on, by which a sample is noticed that is later given a held-out group."""
    trained, held = ([part for pair in divided for part in pair[side].filled_parts] for side in (0, 1))
    is_worth_it = record["settings"]["split_by"] is not None and sum(map(len, trained)) <= _MOST_TRAINED_KEYS
    if not is_worth_it or not all(map(_has_cheap_keys, [*trained, *held])):
        return record
    keys, held_keys = (np.concatenate([_units(part, None) for part in parts]) for parts in (trained, held))
    if np.isin(held_keys, keys).any():  # they repeat, and so tell nothing
        return record
    return {**record, "trained keys": _as_text(np.union1d(keys, _as_hashes(record.get("trained keys", ""))))}


def trained_among(held: Dataset, record: HeldOutRecord) -> int:
    trained = _as_hashes(record.get("trained keys", ""))
    parts = filter(_has_cheap_keys, held.filled_parts) if len(trained) else ()
    return sum(int(np.isin(_units(part, None), trained).sum()) for part in parts)


def _as_text(hashes: Ids) -> str:
    return b64encode(hashes.astype("<i8").tobytes()).decode()


def _as_hashes(text: str) -> Ids:
    return np.frombuffer(b64decode(text), "<i8")


def divided_as_recorded(
    datasets: Sequence[Dataset], selection: Selection, record: HeldOutRecord | None
) -> Divided | None:
    """Return None if the record does not fit. New samples are trained on, unless their group is held out."""
    parts = [part for dataset in datasets for part in dataset.filled_parts]
    if record is None or "units" not in record or record["settings"] != settings_of(selection):
        return None
    if not _can_tell_apart(parts, selection):
        return None
    marks = [is_held_out(part, record) for part in parts]
    return divided_by(datasets, marks, selection) if any(map(np.any, marks)) else None


def is_held_out(part: Part, record: HeldOutRecord) -> np.ndarray:
    return np.isin(_units(part, record["settings"]["split_by"]), _as_hashes(record["units"]))


def keys_of_other_images(record: HeldOutRecord, held: Dataset) -> Iterator[str]:
    """Find held-out keys that name other images than they did, as after the samples were numbered anew."""
    for part in filter(_has_cheap_keys, held.filled_parts) if record["witnesses"] else ():
        is_witness = np.isin(part.key_hashes(), list(map(int, record["witnesses"])))
        digests = _digests(part, np.flatnonzero(is_witness))
        yield from (key for hashed, (key, digest) in digests.items() if record["witnesses"][hashed] != digest)


def _can_tell_apart(parts: Sequence[Part], selection: Selection) -> bool:
    return selection.split_by is not None or all(map(_has_cheap_keys, parts))


def _has_cheap_keys(part: Part) -> bool:
    """Reading the keys of a user's Dataset would mean making every item."""
    is_users_dataset = part.source.contents.is_costly_to_scan and not part.source.shards
    return has_known_keys([part]) and not is_users_dataset


def _units(part: Part, split_by: str | None) -> Ids:
    """Return a hash of what is held out as a whole with each sample: its group, or else its key."""
    if split_by is not None:
        return groups_of(part, split_by)
    return part.key_hashes(as_stored=part.source.contents.names_files)


def _witnesses(part: Part) -> dict[str, str]:
    if not _has_cheap_keys(part):
        return {}
    places = np.arange(min(len(part), _WITNESSES)) if part.source.storage.remote else spread(len(part), _WITNESSES)
    return {hashed: digest for hashed, (_, digest) in _digests(part, places).items()}


def _digests(part: Part, places: Ids) -> dict[str, tuple[str, str]]:
    """Return the key and a digest of the image of some samples, by the hash of the key."""
    samples = part.source.read(part.source_ids(places), lambda field: ALL_BYTES if is_media_field(field) else 0)
    return {
        str(hashed): (sample.key, xxhash.xxh3_64_hexdigest(next(filter(None, sample.fields.values()), b"")))
        for hashed, sample in zip(part.key_hashes()[places].tolist(), samples, strict=True)
        if isinstance(sample, Sample)
    }
