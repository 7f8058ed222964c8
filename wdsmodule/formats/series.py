"""Shards that are numbered as one series, such as `train-00003-of-00010.parquet`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from wdsmodule.doubts import Doubt
from wdsmodule.errors import listed
from wdsmodule.formats.sidecars import MALFORMED
from wdsmodule.formats.source import ReadOptions
from wdsmodule.storage.fetch import read_sidecar
from wdsmodule.storage.location import Location

_NUMBERED = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<total>\d{5})\b.*")
_NAME_THEM = "name the shards to read with a pattern."


def current_series(shards: Sequence[Location], where: Location, options: ReadOptions) -> list[Location]:
    """Leave out the shards of an earlier save, and doubt a series with gaps. A pattern is taken as it is."""
    if where.is_glob:
        return list(shards)
    by_stem: dict[str, dict[int, list[Location]]] = {}
    for shard in shards:
        if match := _NUMBERED.fullmatch(shard.path):
            by_stem.setdefault(match["stem"], {}).setdefault(int(match["total"]), []).append(shard)
    stale = set[Location]()
    for stem, by_total in by_stem.items():
        members = [shard for series in by_total.values() for shard in series]
        if len(by_total) > 1 and (saved := _saved_names(members[0].parent, options)):
            stale.update(shard for shard in members if shard.name not in saved)
        current = {total: series for total, series in by_total.items() if not stale.issuperset(series)}
        place = f"{members[0].parent}: the shards {stem.rpartition('/')[2]}-*"
        if len(current) > 1:
            finding = f"{place} are of series of {listed(current)} files, so some are left from an earlier save."
            options.doubts.settle([Doubt("unclear_split", finding, f"Remove those, or {_NAME_THEM}")])
        for total, series in current.items():
            if len(current) == 1 and len(series) < total:
                finding = f"{place} are numbered up to {total:,}, and {len(series):,} of them are there."
                options.doubts.settle([Doubt("lost_samples", finding, f"Fetch the others, or {_NAME_THEM}")])
    return [shard for shard in shards if shard not in stale]


def _saved_names(directory: Location, options: ReadOptions) -> set[str]:
    """`save_to_disk` lists its files, and leaves those of an earlier save where they are."""
    with suppress(*MALFORMED):
        state = json.loads(read_sidecar(directory.child("state.json"), options.access) or b"")
        return {entry["filename"] for entry in state["_data_files"]}
    return set()
