"""The work in progress: files that one task appends to, each with a journal of what it holds whole.

A journal's line is written after the bytes that it accounts for, and has their checksum. So whatever a kill or a
crash leaves, the lines that still hold say exactly what is done.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from wdsmodule.ids import Ids

_HASH_BY_DIGITS = {16: xxhash.xxh3_64_hexdigest, 32: xxhash.xxh3_128_hexdigest}  # release 0.2 wrote the first


@dataclass
class Entry:
    """One line of a journal."""

    ids: Ids
    start: int  # in the part's file
    size: int = 0
    checksum: str = ""
    about: dict[str, Any] = field(default_factory=dict)

    def line(self) -> str:
        return json.dumps({"ids": self.ids.tolist(), "bytes": self.size, "checksum": self.checksum, **self.about})

    @classmethod
    def of_line(cls, line: bytes, start: int) -> Entry:
        about = json.loads(line)
        return cls(np.array(about.pop("ids"), np.int64), start, about.pop("bytes"), about.pop("checksum"), about)


@dataclass
class PartFile:
    path: Path
    entries: list[Entry] = field(default_factory=list)
    count: int = 0  # of ids

    @property
    def journal(self) -> Path:
        return self.path.with_suffix(".journal")

    @property
    def size(self) -> int:
        """Of the bytes that the journal accounts for."""
        return self.entries[-1].start + self.entries[-1].size if self.entries else 0

    @property
    def ids(self) -> Ids:
        return np.concatenate([entry.ids for entry in self.entries])

    @contextmanager
    def appending(self, ids: Sequence[int]) -> Iterator[tuple[Callable[[bytes], None], dict[str, Any]]]:
        """Give a function to write with, and a dict for what else the journal should say of those bytes."""
        entry, digest = Entry(np.array(ids, np.int64), self.size), xxhash.xxh3_128()
        with open(self.path, "r+b" if self.entries else "xb") as file:  # one that another job has removed stays gone

            def write(content: bytes) -> None:
                file.write(content)
                digest.update(content)

            file.seek(entry.start)
            yield write, entry.about
            entry.size = file.tell() - entry.start
        entry.checksum = digest.hexdigest()
        with open(self.journal, "a") as journal:
            journal.write(entry.line() + "\n")
        self._add(entry)

    def _add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.count += len(entry.ids)

    def content(self, entry: Entry) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(entry.start)
            return file.read(entry.size)

    @classmethod
    def load(cls, journal: Path, *, verify: bool) -> PartFile:
        """Take the lines up to the first whose bytes are missing, or with `verify` are not what was written."""
        part = cls(journal.with_suffix(".part"))
        with suppress(ValueError, FileNotFoundError), open(part.path, "rb") as file:
            length = os.fstat(file.fileno()).st_size
            for line in journal.read_bytes().split(b"\n")[:-1]:
                entry = Entry.of_line(line, part.size)
                if entry.start + entry.size > length:
                    break
                if verify and _HASH_BY_DIGITS[len(entry.checksum)](file.read(entry.size)) != entry.checksum:
                    break
                part._add(entry)
        return part
