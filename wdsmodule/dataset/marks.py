"""A small number for each sample, such as its bucket or a filter's verdict, and the choice of samples that follows.

Of surveyed shards they stay in the cache, with a row for each shard, and only their counts are held.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash
from deflate import gzip_compress, gzip_decompress
from numpy.typing import ArrayLike, NDArray

from wdsmodule.dataset.scan import Scan
from wdsmodule.dataset.surveys import Claim, Surveys
from wdsmodule.hashing import digest_of, key_of
from wdsmodule.ids import ByBlock, Ids
from wdsmodule.storage.cache import StoredRecords
from wdsmodule.storage.records import Rows

Convert = Callable[[list[Any]], ArrayLike]  # from a scan's values to marks; part of the key, as a scan's `measure` is


@dataclass(frozen=True)
class Marks:
    """The marks of all samples of a source."""

    of_id: ByBlock
    counts: NDArray[np.int32]  # by block, and then by mark
    surveys: Surveys | None = None

    def count(self, mark: int) -> int:
        return int(self.counts[:, mark].sum(dtype=np.int64))


@dataclass(frozen=True)
class _Stored:
    records: StoredRecords
    make: Callable[[], Rows]

    def row(self, dtype: str, number: int) -> NDArray[Any]:
        return np.frombuffer(gzip_decompress(self.records.read([number], self.make, "The data")[0]), dtype)

    @property
    def digest(self) -> str:
        return self.records.records.digest


def _row(values: ArrayLike, dtype: str) -> bytes:
    return bytes(gzip_compress(np.asarray(values, dtype).tobytes(), 1))


def counted(blocks: Iterable[NDArray[Any]], kinds: int) -> NDArray[np.int32]:
    return np.array([np.bincount(block, minlength=kinds) for block in blocks], np.int32)


def marks_of(scan: Scan, convert: Convert, kinds: int) -> Marks:
    """`convert` gives numbers below `kinds`."""
    if scan.surveys is None:
        values = scan.column(convert, "int16")
        return Marks(ByBlock.of(values), counted([values], kinds))
    make, sizes = partial(_rows_of_marks, scan, scan.surveys, convert, kinds), scan.source.block_sizes
    key = key_of(scan.portable_key, convert, kinds)
    scan.surveys.share_out(scan)
    stored = _Stored(scan.surveys.result(key, make, slot=scan.slot(convert)), make)
    of_id = ByBlock(sizes, partial(stored.row, "<i2"), stored.digest)
    scan.surveys.claim(Claim(digest_of(key, stored.digest), scan, partial(_agrees, scan, of_id, convert)))
    return Marks(of_id, stored.row("<i4", len(sizes)).reshape(-1, kinds), scan.surveys)


def _rows_of_marks(scan: Scan, surveys: Surveys, convert: Convert, kinds: int) -> Rows:
    surveys.complete(scan)
    mark, counts = partial(_marks_of_shard, scan, surveys, convert), []
    for marks in surveys.each(mark, range(len(scan.source.block_sizes)), f"Sorting by {scan.what}"):
        counts.append(np.bincount(marks, minlength=kinds))
        yield _row(marks, "<i2")
    yield _row(counts, "<i4")
    return {}


def _marks_of_shard(scan: Scan, surveys: Surveys, convert: Convert, shard: int) -> NDArray[np.int16]:
    values = surveys.values(scan, shard)
    return np.asarray(convert(values) if values else [], np.int16)


def _agrees(scan: Scan, of_id: ByBlock, convert: Convert, shard: int, values: list[Any]) -> bool:
    """A sample without a value may be bad, which is for the loader to report."""
    has_value = np.array([value is not None for value in values])
    agrees = ~has_value | (np.asarray(convert(values)) == of_id.block(shard))
    if scan.in_table is not None and not agrees.all():
        agrees |= np.asarray(convert(list(map(scan.in_table.stored_as, values)))) == of_id.block(shard)
    return bool(agrees.all())


def ids_with_mark(all_marks: Sequence[Marks], mark: int, origin: str) -> Ids | ByBlock:
    """Return the ids that have `mark` in each of `all_marks`."""
    columns, surveys = [marks.of_id for marks in all_marks], all_marks[0].surveys
    if surveys is None:
        return np.flatnonzero(np.logical_and.reduce([np.asarray(column) == mark for column in columns]))
    make = partial(_rows_of_choice, columns, mark)
    stored = _Stored(surveys.result(key_of(make), make, slot=key_of("chosen", origin)), make)
    sizes = stored.row("<i8", len(columns[0].sizes))
    return ByBlock(sizes, partial(_chosen_in, stored, columns[0].starts), stored.records.records.about["ids"])


def _rows_of_choice(columns: Sequence[ByBlock], mark: int) -> Rows:
    sizes, digest = [], xxhash.xxh3_128()  # of the ids, as for those that are held
    for shard, start in enumerate(columns[0].starts[:-1].tolist()):
        is_chosen = np.logical_and.reduce([column.block(shard) == mark for column in columns])
        digest.update((start + np.flatnonzero(is_chosen)).tobytes())
        sizes.append(is_chosen.sum())
        yield _row(np.packbits(is_chosen), "u1")
    yield _row(sizes, "<i8")
    return {"ids": digest.hexdigest()}


def _chosen_in(stored: _Stored, starts: Ids, shard: int) -> Ids:
    return starts[shard] + np.flatnonzero(np.unpackbits(stored.row("u1", shard)))


def narrowed(marks: Marks, chosen: ByBlock | None, origin: str) -> Marks:
    """Return the marks of only some samples of surveyed shards."""
    if chosen is None:
        return marks
    assert marks.surveys is not None
    of_id = ByBlock(chosen.sizes, partial(_chosen_marks, marks.of_id, chosen), key_of(marks.of_id, chosen))
    make = partial(_rows_of_counts, of_id, kinds := marks.counts.shape[1])
    stored = _Stored(marks.surveys.result(key_of(make), make, slot=key_of("counts", origin)), make)
    return Marks(of_id, stored.row("<i4", 0).reshape(-1, kinds), marks.surveys)


def _chosen_marks(of_id: ByBlock, chosen: ByBlock, shard: int) -> NDArray[np.int16]:
    return of_id.block(shard)[chosen.block(shard) - of_id.starts[shard]]


def _rows_of_counts(of_id: ByBlock, kinds: int) -> Rows:
    yield _row(counted(map(of_id.block, range(len(of_id.sizes))), kinds), "<i4")
    return {}
