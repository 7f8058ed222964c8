"""What scans find in remote or very many shards, kept for each shard so that it outlives the shard's copy.

One pass makes every scan that the arguments foresee, and a table beside a shard may stand in for the shard. What has
been decided from those values is compared with each remote shard when that is first read.
"""

from __future__ import annotations

import io
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Literal, Protocol
from uuid import uuid4

import numpy as np
from deflate import gzip_compress, gzip_decompress

from wdsmodule.dataset.shard_tables import InTable, can_read_tables, values_from_table
from wdsmodule.errors import ConfigError, ShardError
from wdsmodule.forking import cached_property
from wdsmodule.formats.index_folder import VARIABLE, IndexFolder, indexing
from wdsmodule.formats.shard_list import ShardSource
from wdsmodule.formats.source import Source
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, chunks, locate, starts_of
from wdsmodule.parallel import cores, map_processes, map_threads, progress
from wdsmodule.sample import GIB
from wdsmodule.storage.cache import StoredRecords
from wdsmodule.storage.records import Damaged, Records, Rows, opened
from wdsmodule.storage.service import Access

log = logging.getLogger("wdsmodule")

MOST_HELD_SAMPLES = 20_000_000  # beyond these, no process holds a value for each sample of local shards either
_MOST_BYTES_AT_START = 100 * GIB
_MOST_TABLES_AT_START = 2000
_DOWNLOADS_AT_ONCE = 4
_WORTH_PROCESSES = 64  # shards
_MOST_EXCUSED = 0.05  # of the first shard's values
_CHUNK = 2048
_INDEX = "`wdsmodule index CONFIG --out DIR`"

_Survey = dict[str, bytes]  # of one shard: each scan's compressed values by its key; empty where a table has none
_Witness = Literal["table", "shard"]


class ShardScan(Protocol):
    @property
    def what(self) -> str: ...

    @property
    def portable_key(self) -> str:
        """Names what is measured, and not where."""

    @property
    def in_table(self) -> InTable | None: ...

    def measured(self, ids: Ids) -> list[Any]: ...


@dataclass(frozen=True)
class Claim:
    """Something that was decided from a scan's values, and that each shard has to bear out."""

    version: str
    scan: ShardScan
    holds: Callable[[int, list[Any]], bool]  # takes a shard's number and its true values


def is_kept_by_shard(source: Source) -> bool:
    """Say whether no process is to hold a value for each of a source's samples."""
    return _has_a_block_for_each_shard(source) and (source.storage.remote or len(source) > MOST_HELD_SAMPLES)


def is_surveyed(source: Source, access: Access) -> bool:
    if is_kept_by_shard(source):
        return True
    return _has_a_block_for_each_shard(source) and _index_of(source, access).is_in_use


def _has_a_block_for_each_shard(source: Source) -> bool:
    return len(source.shards) == len(source.block_sizes) > 0


def _index_of(source: Source, access: Access) -> IndexFolder:
    """Local shards are not compared with their index, so that must be of the very same files."""
    return IndexFolder(source.shards, access, revision=None if source.storage.remote else source.revision())


class Surveys:
    """The surveys of one source's shards."""

    def __init__(self, source: Source, access: Access, revision: str, *, has_joins: bool = False) -> None:
        self.foresee: Callable[[], Sequence[ShardScan]] = list
        self._source = source
        self._access, self._cache, self._task = access, access.cache, indexing.get()
        # Unless a shard's values depend on more than that shard, they outlast any change to the others.
        self._whole = revision if has_joins or not isinstance(source, ShardSource) else ""
        self._index = _index_of(source, access)
        self._starts_afresh = self._task.recounts or (self._task.is_command and self._index.is_of_other_files)
        self._starts = starts_of(source.block_sizes)
        self._takes_table: dict[str, bool] = {}
        self._completed: set[str] = set()
        self._shared_out: set[str] = set()
        self._made_anew: set[str] = set()
        self._claims: dict[str, Claim] = {}
        self._confirmed: set[int] = set()

    @cached_property
    def _foreseen(self) -> Sequence[ShardScan]:
        return self.foresee()

    def _in_index(self, *key: object) -> str:
        return digest_of(*key, self._whole, self._source.storage.layout)

    # One shard's values

    def values(self, scan: ShardScan, shard: int) -> list[Any]:
        """Return the values that every node finds: an index's, or a table's if that serves, or the shard's."""
        if not self._source.block_sizes[shard]:
            return []
        found = self._at_hand(scan, shard) or self._from_table(scan, shard) or self._from_shard(scan, shard)
        return _unpacked(found)

    def witness_of(self, scan: ShardScan) -> object:
        """Name where `values` come from."""
        return self._index.version_of(self._in_index(scan.portable_key)) or self._takes_tables(scan)

    def _at_hand(self, scan: ShardScan, shard: int) -> bytes | None:
        key = scan.portable_key
        if self._believes_index(scan) and (found := self._in_folder(shard).get(key)):
            return found
        of_table = self._load("table", shard).get(key) if self._takes_tables(scan) else b""
        return self._load("shard", shard).get(key) if of_table == b"" else of_table

    def _believes_index(self, scan: ShardScan) -> bool:
        if self._starts_afresh:
            return scan.portable_key in self._completed
        return self._index.is_written or self._is_in_index(scan)

    def _is_in_index(self, scan: ShardScan) -> bool:
        return not self._starts_afresh and self._index.version_of(self._in_index(scan.portable_key)) is not None

    def _in_folder(self, shard: int) -> _Survey:
        return _survey_in(self._index.read(f"{self._in_index()}-{shard}") or b"")

    def _from_table(self, scan: ShardScan, shard: int) -> bytes | None:
        return self._surveyed("table", scan, shard) if self._takes_tables(scan) else None

    def _from_shard(self, scan: ShardScan, shard: int) -> bytes:
        return self._surveyed("shard", scan, shard)

    def _surveyed(self, witness: _Witness, scan: ShardScan, shard: int) -> bytes:
        """Return a scan's part of a survey. If that is lacking, it is added together with all foreseen ones."""
        survey = self._load(witness, shard)
        if scan.portable_key not in survey:
            lacking = {each.portable_key: each for each in (scan, *self._foreseen) if each.portable_key not in survey}
            found = self._read(witness, list(lacking.values()), shard)
            survey |= {key: _packed(values) for key, values in zip(lacking, found, strict=True)}
            self._cache.checked(self._cache.store(self._key(witness, shard), partial(_rows_of, survey)))
        return survey[scan.portable_key]

    def _read(self, witness: _Witness, scans: list[ShardScan], shard: int) -> Sequence[list[Any] | None]:
        start, stop = self._starts[shard : shard + 2].tolist()
        if witness == "table":
            wanted = [scan.in_table for scan in scans]
            return values_from_table(self._source.shards[shard], stop - start, wanted, self._access)
        return [[value for ids in chunks(start, stop, _CHUNK) for value in scan.measured(ids)] for scan in scans]

    def _key(self, witness: _Witness, shard: int) -> str:
        place = [self._whole, shard] if self._whole else self._source.shards[shard].identity
        return digest_of("survey", witness, place, int(self._source.block_sizes[shard]), self._source.storage.layout)

    def _load(self, witness: _Witness, shard: int) -> _Survey:
        stored = self._cache.load(self._key(witness, shard))
        return {} if stored is None else _survey_in(stored.where)

    def _takes_tables(self, scan: ShardScan) -> bool:
        source, key = self._source, scan.portable_key
        may_have_tables = source.kind == "shards" and source.shards[0].location.kind in ("http", "fsspec")
        if scan.in_table is None or self._whole or not may_have_tables:
            return False
        if key not in self._takes_table:
            verdict = digest_of("tables are right", source.revision(), key)
            if self._task.recounts:
                self._cache.forget(verdict)
            judge = partial(self._is_first_table_right, scan)
            self._takes_table[key] = can_read_tables() and self._cache.permanent_value(verdict, judge)
        return self._takes_table[key]

    def _is_first_table_right(self, scan: ShardScan) -> bool:
        """The probe has fetched the first shard already. Where that has no value, its sample may be bad."""
        first = int(np.flatnonzero(self._source.block_sizes)[0])
        if self._task.recounts or not (of_table := self._surveyed("table", scan, first)):
            return False
        pairs = zip(_unpacked(of_table), _unpacked(self._from_shard(scan, first)), strict=True)
        known = [(claimed, true) for claimed, true in pairs if true is not None]
        if not known and any(value is not None for value in _unpacked(of_table)):
            raise ConfigError(
                f"{self._source.origin} has its {scan.what} only in the tables beside the shards, and not in the "
                "samples. Join a local copy of those tables."
            )
        unlike = [(claimed, true) for claimed, true in known if not is_same(claimed, true)]
        assert scan.in_table is not None
        are_excused = all(is_same(claimed, scan.in_table.stored_as(true)) for claimed, true in unlike)
        return bool(known) and are_excused and len(unlike) <= _MOST_EXCUSED * len(known)

    # The pass

    def complete(self, scan: ShardScan) -> None:
        """Survey all shards that lack a scan."""
        if scan.portable_key not in self._completed:
            self._survey(scan, np.flatnonzero(self._source.block_sizes).tolist())
            self._completed.add(scan.portable_key)

    def read_shards(self) -> None:
        """Make the foreseen scans from the shards themselves, while those are in the cache."""
        for shard, scan in product(range(len(self._source.shards)), self._foreseen):
            self._from_shard(scan, shard)

    def share_out(self, scan: ShardScan) -> None:
        """Each task of `wdsmodule index` takes its share, and writes it to the index. All must call this alike."""
        if not self._task.is_command or scan.portable_key in self._shared_out:
            return
        self._shared_out.add(scan.portable_key)
        share = list(filter(self._task.takes, np.flatnonzero(self._source.block_sizes).tolist()))
        self._survey(scan, share)
        scans = {each.portable_key: each for each in (scan, *self._foreseen)}
        lacking = {key for shard in share if self._index.is_written for key in self._published(scans, shard)}
        lacking = lacking.union(*self._task.gathered(lacking))
        if self._index.is_written:
            self._index.announce(dict.fromkeys(map(self._in_index, scans.keys() - lacking), uuid4().hex))
        self._completed |= scans.keys() - lacking if self._index.is_written else {scan.portable_key}

    def _published(self, scans: dict[str, ShardScan], shard: int) -> set[str]:
        """Write what is at hand of a shard to the index, and return the keys of the other scans."""
        found = {key: values for key, scan in scans.items() if (values := self._at_hand(scan, shard))}
        earlier = self._in_folder(shard)
        if (survey := found if self._starts_afresh else earlier | found) != earlier:
            Records.write(_rows_of(survey), (content := io.BytesIO()).write)
            self._index.write(f"{self._in_index()}-{shard}", content.getvalue())
        return scans.keys() - found.keys()

    def _survey(self, scan: ShardScan, shards: list[int]) -> None:
        lacking = [] if self._is_in_index(scan) else [shard for shard in shards if not self._at_hand(scan, shard)]
        if lacking and self._takes_tables(scan):
            self._refuse_at_start(scan, len(lacking) > _MOST_TABLES_AT_START, f"{len(lacking):,} tables")
            served = self.each(partial(self._is_served_by_table, scan), lacking, f"Reading {scan.what} from tables")
            lacking = [shard for shard, is_served in zip(lacking, served, strict=True) if not is_served]
        if lacking:
            self._read_shards(scan, lacking)

    def _is_served_by_table(self, scan: ShardScan, shard: int) -> bool:
        return bool(self._from_table(scan, shard) or self._at_hand(scan, shard))

    def _read_shards(self, scan: ShardScan, shards: list[int]) -> None:
        storage, limit, read = self._source.storage, self._cache.bounded.limit, partial(self._from_shard, scan)
        if not storage.staged:
            for _ in self.each(read, shards, f"Reading {scan.what}"):
                pass
            return
        sizes = [block.cache_bytes if (block := storage.staged[shard]) else 0 for shard in shards]
        if storage.cache_bytes > limit:
            self._refuse_at_start(scan, sum(sizes) > _MOST_BYTES_AT_START, f"{sum(sizes) / GIB:,.0f} GiB")
        if storage.cache_bytes > limit and self._task.is_first:
            log.warning(f"{self._source.origin}: {sum(sizes) / GIB:.3g} GiB are read once, for their {scan.what}.")
        at_once = max(1, min(_DOWNLOADS_AT_ONCE, limit // (2 * max(1, *sizes))))
        with progress(f"Reading {scan.what}", sum(sizes) >> 20, "MiB", shown=self._task.is_first) as bar:
            for size, _ in zip(sizes, map_threads(read, shards, at_once), strict=True):
                bar.update(size >> 20)

    def _refuse_at_start(self, scan: ShardScan, is_too_much: bool, amount: str) -> None:
        if is_too_much and not self._task.is_command:
            hint = "" if can_read_tables() else " With pyarrow installed, tables beside the shards are read instead."
            raise ConfigError(
                f"{self._source.origin} gives its {scan.what} only by a download of {amount}, which is too much for a "
                f"job's start. Run {_INDEX} once, under torchrun or srun if you like, and train with {VARIABLE}=DIR."
                + hint
            )

    def each(self, job: Callable[[int], Any], shards: Sequence[int], title: str) -> Iterator[Any]:
        """Yield a job's result for each shard, from all cores if they are many."""
        processes = self._task.processes or cores() if len(shards) >= _WORTH_PROCESSES else 1
        results = (
            map_processes(job, shards, processes) if processes > 1 else map_threads(job, shards, _DOWNLOADS_AT_ONCE)
        )
        with progress(title, len(shards), "shard", shown=self._task.is_first) as bar:
            for result in results:
                bar.update()
                yield result

    # What follows from all shards

    def result(self, key: str, rows: Callable[[], Rows], *, slot: str) -> StoredRecords:
        """Return the records that `rows` makes, from an index or the cache if they are there. `key` is portable."""
        name, local_key = self._in_index(key), digest_of(key, self._whole or self._source.revision())
        if self._task.is_command and key not in self._made_anew:
            self._made_anew.add(key)
            self._make_for_all(name, local_key, rows, slot)
        if version := self._index.version_of(name):
            return self._cache.get(digest_of(name, version), partial(self._copied, name, rows), slot=slot)
        return self._cache.get(local_key, rows, slot=slot)

    def _make_for_all(self, name: str, local_key: str, rows: Callable[[], Rows], slot: str) -> None:
        versions = {}
        if self._task.is_first:
            if self._task.recounts:
                self._cache.forget(local_key)
            stored = self._cache.get(local_key, rows, slot=slot)
            versions[name] = stored.records.digest
            if self._index.is_written:
                with opened(stored.where) as (read_at, size):
                    self._index.write(name, read_at(size, 0))
        if self._index.is_written:
            self._index.announce(versions)
        self._task.gathered(None)

    def _copied(self, name: str, make: Callable[[], Rows]) -> Rows:
        try:
            with opened(self._index.read(name) or b"") as (read_at, size):
                records = Records.load(read_at, size)
                rows = records.read(read_at, range(records.count))
        except Damaged:
            return (yield from make())
        yield from rows
        return records.about

    # Comparing with the shards

    def claim(self, claim: Claim) -> None:
        if self._source.storage.remote and claim.version not in self._claims:
            self._claims[claim.version] = claim
            self._confirmed.clear()

    def confirm(self, ids: Ids) -> None:
        """Raise unless the shards of `ids` bear out all claims. One process of a node looks, once."""
        for shard in set(locate(self._starts, ids)[0].tolist()) - self._confirmed if self._claims else ():
            key = digest_of("confirmed", self._key("shard", shard), sorted(self._claims))
            self._cache.permanent_value(key, partial(self._compare, shard))
            self._confirmed.add(shard)

    def _compare(self, shard: int) -> None:
        for claim in self._claims.values():
            if not claim.holds(shard, _unpacked(self._from_shard(claim.scan, shard))):
                raise ShardError(
                    f"{self._source.shards[shard].location} has other {claim.scan.what} than its table or an index "
                    f"says. Run {_INDEX} with --recount, which reads the shards themselves, and train with "
                    f"{VARIABLE}=DIR."
                )


def _packed(values: list[Any] | None) -> bytes:
    return b"" if values is None else bytes(gzip_compress(json.dumps(values).encode(), 1))


def _unpacked(packed: bytes) -> list[Any]:
    return json.loads(gzip_decompress(packed))


def _rows_of(survey: _Survey) -> Rows:
    yield from survey.values()
    return {"scans": list(survey)}


def _survey_in(where: str | bytes) -> _Survey:
    with suppress(Damaged), opened(where) as (read_at, size):
        records = Records.load(read_at, size)
        return dict(zip(records.about["scans"], records.read(read_at, range(records.count)), strict=True))
    return {}


def is_same(claimed: Any, true: Any) -> bool:
    if isinstance(claimed, float) and isinstance(true, (int, float)):
        return bool(np.isclose(claimed, true, rtol=1e-6, equal_nan=True))  # a table may hold float32
    return claimed == true or (claimed is None and true != true)
