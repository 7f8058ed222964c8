"""A directory of shards that is written whole shard by whole shard, and can be continued after a kill."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from zlib import adler32

import xxhash

from wdsmodule.errors import ConfigError, SampleError, listed
from wdsmodule.formats.names import is_shard
from wdsmodule.formats.sidecars import MANIFEST, UNFINISHED, directory_sidecar, write_manifest
from wdsmodule.formats.tar.headers import BLOCK
from wdsmodule.sample import BadSample
from wdsmodule.storage.location import literal
from wdsmodule.storage.services.service import Access
from wdsmodule.storage.sharing import DRAFT_PATTERN, published

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_MODE_AND_OWNER = b"0000444\0" + b"0000000\0" * 2
_HEADER_END = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_END = bytes(2 * BLOCK)


@dataclass(frozen=True)
class ShardSize:
    samples: float = float("inf")
    bytes: float = float("inf")

    @classmethod
    def parse(cls, size: int | str) -> ShardSize:
        """
        >>> ShardSize.parse("1000").samples, ShardSize.parse("2 MiB").bytes
        (1000, 2097152)
        """
        text = str(size).strip().lower()
        if text.isdecimal() and int(text):
            return cls(samples=int(text))
        if (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)b", text)) and float(match[1]):
            return cls(bytes=int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]))
        raise ConfigError(
            f"{size!r} is no shard size. Give a number of samples, such as 5000, or bytes, such as 500MB."
        )


@dataclass
class Journal:
    job: str  # a digest of the input and the options
    done: int = 0  # inputs that the finished shards account for
    shards: list[Any] = field(default_factory=list)  # name, samples, bytes, digest
    skipped: list[dict[str, str]] = field(default_factory=list)
    claimed: list[str] = field(default_factory=list)  # other shards of ours: the one being written, or an old pack's

    def advance(self, shard: list[Any], done: int, skipped: list[dict[str, str]], upcoming: str) -> None:
        self.shards.append(shard)
        self.skipped += skipped
        self.done = done
        self.claimed = [upcoming]


def _journal(directory: Path) -> Journal | None:
    with suppress(OSError, ValueError, TypeError):
        first, *later = (directory / UNFINISHED).read_bytes().split(b"\n")
        journal = Journal(**json.loads(first))
        for line in later[:-1]:  # what follows the last newline is nothing, or was cut by a kill
            journal.advance(**json.loads(line))
        return journal
    return None


def earlier_pack(directory: Path, *, overwrite: bool) -> list[Path]:
    """Return the files to be replaced, or refuse if that was not asked for or they are not of our making."""
    if not directory.is_dir():
        return []
    ours = {MANIFEST, UNFINISHED}
    present = sorted(path for path in directory.iterdir() if is_shard(path.name) or path.name in ours)
    if journal := _journal(directory):
        ours |= {*journal.claimed, *(shard[0] for shard in journal.shards)}
    listing = directory_sidecar(literal(str(directory)), Access())
    ours |= {p.name for p in present if p.name in listing.digests and listing.sizes.get(p.name) == p.stat().st_size}
    foreign = [path.name for path in present if path.name not in ours]
    if present and (foreign or not overwrite):
        remedy = "" if foreign else ", or pass --overwrite to replace them"
        shown = listed(foreign or [path.name for path in present], 3)
        raise ConfigError(f"{directory} already holds {shown}. Choose an empty directory{remedy}.")
    return present


class ShardWriter:
    def __init__(self, directory: Path, pattern: str, size: ShardSize, job: str) -> None:
        if not re.fullmatch(r"[^%/.][^%/]*%\d*d[^%/]*\.tar|%\d*d[^%/]*\.tar", pattern):
            raise ConfigError(f"{pattern!r} is no shard name pattern. Give one number and .tar, as in shard-%06d.tar.")
        self.directory, self._pattern, self._size = directory, pattern, size
        self._journal_path = directory / UNFINISHED
        self.journal = Journal(job, claimed=[pattern % 0])
        self._continues = False
        with suppress(OSError):
            earlier = _journal(directory)
            if (
                earlier
                and earlier.job == job
                and all((directory / s[0]).stat().st_size == s[2] for s in earlier.shards)
            ):
                self.journal, self._continues = earlier, True

    def in_the_way(self, *, overwrite: bool) -> list[Path]:
        if self.directory.is_file():
            raise ConfigError(f"{self.directory} is a file. Give a directory to write to.")
        return [] if self._continues else earlier_pack(self.directory, overwrite=overwrite)

    def begin(self, *, overwrite: bool) -> None:
        """The old journal goes last, and ours comes before any shard, so no kill leaves a part looking whole."""
        old = self.in_the_way(overwrite=overwrite)
        if not self._continues:
            self._save(Journal("", claimed=[path.name for path in old]))
        for path in [*old, *self.directory.glob(DRAFT_PATTERN)]:
            if path != self._journal_path:
                path.unlink()
        self._save(self.journal)

    def _save(self, journal: Journal) -> None:
        with published(self._journal_path) as file:
            file.write(json.dumps(vars(journal)).encode() + b"\n")

    def write(self, samples: Iterator[list[bytes] | BadSample]) -> None:
        """Write what follows `journal.done`."""
        journal = self.journal
        skipped: list[dict[str, str]] = []  # since the last finished shard

        def next_good() -> list[bytes] | None:
            for sample in samples:
                if not isinstance(sample, BadSample):
                    return sample
                skipped.append(asdict(sample))
                journal.done += 1
            return None

        pieces = next_good()
        while pieces is not None:
            name, count, size = self._pattern % len(journal.shards), 0, len(_END)
            digest = xxhash.xxh3_128()
            with published(self.directory / name) as file:
                while pieces is not None:
                    length = sum(map(len, pieces))
                    if count and (count >= self._size.samples or size + length > self._size.bytes):
                        break
                    file.write(content := b"".join(pieces))
                    digest.update(content)
                    count, size, journal.done = count + 1, size + length, journal.done + 1
                    pieces = next_good()
                file.write(_END)
            self._note_finished([name, count, size, digest.hexdigest()], skipped)
            skipped.clear()
        journal.skipped += skipped

    def _note_finished(self, shard: list[Any], skipped: list[dict[str, str]]) -> None:
        upcoming = self._pattern % (len(self.journal.shards) + 1)
        step: dict[str, Any] = {"shard": shard, "done": self.journal.done, "skipped": skipped, "upcoming": upcoming}
        self.journal.advance(**step)
        with open(self._journal_path, "ab") as file:
            file.write(json.dumps(step).encode() + b"\n")

    def finish(self, classes: Sequence[str] | None, label_field: str | None) -> None:
        write_manifest(self.directory / MANIFEST, self.journal.shards, classes, label_field)

    def close(self) -> None:
        self._journal_path.unlink()
        if self.directory.name in ("train", "val") and not any(self.directory.iterdir()):
            self.directory.rmdir()  # or it would be taken for a split


def member(name: str, data: bytes) -> list[bytes]:
    """Return a USTAR member with no time or owner. `tarfile` spends more on a header than on copying a photo."""
    if len(data) >= 8**11:
        raise SampleError(f"has {len(data):,} bytes in one field, more than a plain tar holds")
    start = name.encode().ljust(100, b"\0") + _MODE_AND_OWNER + b"%011o\0" % len(data) + b"00000000000\0"
    checksum = (adler32(start + b" " * 8 + _HEADER_END) & 0xFFFF) - 1  # the sum of these ASCII bytes
    return [start + b"%06o\0 " % checksum + _HEADER_END, data, bytes(-len(data) % BLOCK)]
