"""The work in progress: files that ranks append to, each with a journal of the samples that it holds whole.

A journal's line is written after the bytes that it accounts for, and has their checksum. So whatever a kill or a
crash leaves, the lines that still hold say exactly what is done.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from uuid import uuid4

import xxhash

from wdsmodule.parallel import map_threads
from wdsmodule.storage.sharing import published

_JOB = "job.json"


@dataclass
class PartFile:
    path: Path
    ids: list[int] = field(default_factory=list)
    size: int = 0

    @property
    def journal(self) -> Path:
        return self.path.with_suffix(".journal")

    def append(self, ids: list[int], content: bytes) -> None:
        with open(self.path, "ab") as file:
            file.write(content)
        line = {"ids": ids, "bytes": len(content), "checksum": xxhash.xxh3_64_hexdigest(content)}
        with open(self.journal, "a") as journal:
            print(json.dumps(line), file=journal)
        self.ids += ids
        self.size += len(content)

    @classmethod
    def load(cls, journal: Path, *, verify: bool) -> PartFile:
        """With `verify`, cut the journal back to the lines whose bytes are there."""
        part, lines = cls(journal.with_suffix(".part")), journal.read_text().split("\n")[:-1]
        kept = []
        with suppress(ValueError, FileNotFoundError), open(part.path, "rb") as file:
            for line in lines:
                entry = json.loads(line)
                if verify and xxhash.xxh3_64_hexdigest(file.read(entry["bytes"])) != entry["checksum"]:
                    break
                part.ids += entry["ids"]
                part.size += entry["bytes"]
                kept.append(line + "\n")
        if verify:
            with published(journal) as rewritten:
                rewritten.write("".join(kept).encode())
        return part


class Workspace:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def job(self) -> dict[str, str] | None:
        """Return what the unfinished run was of, if there is one."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return json.loads((self.directory / _JOB).read_bytes())
        return None

    def note_job(self, job: Mapping[str, str]) -> None:
        with published(self.directory / _JOB) as file:
            file.write(json.dumps(job).encode())

    def new_part(self) -> PartFile:
        return PartFile(self.directory / f"{uuid4().hex}.part")

    def parts(self, *, verify: bool = False) -> list[PartFile]:
        """Return them in the order of their samples."""
        journals = sorted(self.directory.glob("*.journal"))
        parts = map_threads(partial(PartFile.load, verify=verify), journals, threads=8)
        return sorted((part for part in parts if part.ids), key=lambda part: part.ids[0])

    def remove(self) -> None:
        """The job's file goes first, so that no kill leaves a job with some of its parts gone."""
        (self.directory / _JOB).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.directory)
