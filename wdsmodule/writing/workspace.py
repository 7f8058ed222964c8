"""The states of an output, and the steps between them. A kill at any point leaves one of these.

absent    There is no job.json. The output is whole, or there is none.
writing   job.json says what is being written. Tasks add parts, and readers refuse the output.
placing   A plan says which files go where. Carrying it out can be repeated, and ends by deleting it.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import xxhash

from wdsmodule.errors import DataError, DiskFull
from wdsmodule.formats.written import JOB
from wdsmodule.ids import Ids
from wdsmodule.parallel import map_threads
from wdsmodule.storage.sharing import published

Job = Mapping[str, str]  # digests of all that decides the output, by the names that messages give them
_RUN = "run"  # job.json's key for the prefix of this job's parts, which tells them from a replaced job's
_READERS = 8

_HASH_BY_DIGITS = {16: xxhash.xxh3_64_hexdigest, 32: xxhash.xxh3_128_hexdigest}  # release 0.2 wrote 16 digits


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
    """Work in progress: a file that one task appends to, with a journal of what it holds whole.

    A journal's line is written after the bytes that it accounts for, and has their checksum. So whatever a kill or a
    crash leaves, the lines that match the file say exactly what is done.
    """

    path: Path
    entries: list[Entry] = field(default_factory=list)
    count: int = 0  # of ids

    @property
    def journal(self) -> Path:
        return self.path.with_suffix(".journal")

    @property
    def size(self) -> int:
        """The number of bytes that the journal accounts for."""
        return self.entries[-1].start + self.entries[-1].size if self.entries else 0

    @property
    def ids(self) -> Ids:
        return np.concatenate([entry.ids for entry in self.entries])

    @contextmanager
    def appending(self, ids: Sequence[int]) -> Iterator[tuple[Callable[[bytes], None], dict[str, Any]]]:
        """Give a function to write with, and a dict for what else the journal should say of those bytes."""
        entry, digest = Entry(np.array(ids, np.int64), self.size), xxhash.xxh3_128()
        with open(self.path, "r+b" if self.entries else "xb") as file:  # never remakes a part that another job removed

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


@dataclass
class Plan:
    """Paths start from the directory that holds the workspace, so an unfinished output may be moved."""

    job: dict[str, str]
    moves: list[tuple[str, str, int]] = field(default_factory=list)  # from, to, bytes
    removals: list[str] = field(default_factory=list)  # what is left of an earlier output
    about: dict[str, Any] = field(default_factory=dict)  # what a rerun would otherwise read from the parts


class Workspace:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._base = directory.parent
        self._plan_path = directory.with_name(f"{directory.name}.plan")  # it outlasts the directory

    def _job_file_contents(self) -> dict[str, str] | None:
        try:
            return json.loads((self.directory / JOB).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError:  # a crash has emptied it, so no job is the same
            return {}

    def job(self) -> Job | None:
        """Return the job that the unfinished output belongs to, or None if nothing is unfinished."""
        plan = self.plan()
        return plan.job if plan else self._job_file_contents()

    def run(self) -> str:
        """Return what the names of this job's parts begin with. Release 0.2 had no such mark."""
        return (self._job_file_contents() or {}).get(_RUN, "")

    def begin(self, job: Job) -> None:
        """Drop all that is unfinished, and go to `writing`."""
        if plan := self.plan():
            self._remove([target for _, target, _ in plan.moves] + plan.removals)
        self._plan_path.unlink(missing_ok=True)
        run = uuid4().hex[:8]
        with published(self.directory / JOB) as file:
            file.write(json.dumps({**job, _RUN: run}).encode())
        for path in self.directory.iterdir():
            if path.name != JOB and not path.name.startswith(run):
                path.unlink(missing_ok=True)

    def new_part(self, run: str) -> PartFile:
        return PartFile(self.directory / f"{run}{uuid4().hex}.part")

    def new_file(self, suffix: str) -> Path:
        """Name a file that has no journal, and that only a plan can make part of the output."""
        return self.directory / f"{uuid4().hex}{suffix}"

    def parts(self, verify: Callable[[str], bool]) -> list[PartFile]:
        """Return this run's parts in the order of their first ids. `verify` picks by name the parts to checksum."""
        prefix = self.run() or "[0-9a-f]" * 8
        journals = sorted(self.directory.glob(f"{prefix}*.journal"))
        parts = map_threads(lambda journal: PartFile.load(journal, verify=verify(journal.stem)), journals, _READERS)
        return sorted((part for part in parts if part.count), key=lambda part: part.entries[0].ids[0])

    def plan(self) -> Plan | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            return Plan(**json.loads(self._plan_path.read_bytes()))
        return None

    def finish(self, job: Job, files: Mapping[Path, Path], removals: list[Path], about: dict[str, Any]) -> None:
        """Go through `placing` to `absent`. `files` has the source of each file of the output."""
        moves = [
            (self._relative(source), self._relative(target), source.stat().st_size) for target, source in files.items()
        ]
        plan = Plan(dict(job), moves, [self._relative(path) for path in removals if path not in files], about)
        if (earlier_plan := self.plan()) is None:  # the job may be running twice
            draft = self.new_file(".json")  # in the workspace, so that a draft which a kill leaves is removed with it
            draft.write_text(json.dumps(asdict(plan)))
            draft.replace(self._plan_path)
        self.place(earlier_plan or plan)

    def lost_file(self, plan: Plan) -> Path | None:
        """Return a file of the output that is whole neither where it was written nor where it belongs."""
        for source, target, size in plan.moves:
            existing = [path for path in (self._base / source, self._base / target) if path.exists()]
            if not existing or existing[0].stat().st_size != size:
                return self._base / target
        return None

    def place(self, plan: Plan) -> None:
        if lost := self.lost_file(plan):
            raise DataError(f"{lost} was written, but is gone or cut short. Run this again with overwrite.")
        for source, target, _ in plan.moves:
            with suppress(FileNotFoundError):  # it was moved before the kill
                os.replace(self._base / source, self._base / target)
        self._remove(plan.removals)
        self.clear()
        self._plan_path.unlink(missing_ok=True)

    def clear(self) -> None:
        (self.directory / JOB).unlink(missing_ok=True)
        shutil.rmtree(self.directory, ignore_errors=True)  # NFS keeps a file that is open anywhere

    def _relative(self, path: Path) -> str:
        return str(path.relative_to(self._base))

    def _remove(self, names: list[str]) -> None:
        for name in names:
            (self._base / name).unlink(missing_ok=True)

    @contextmanager
    def explaining_errors(self, out: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise DiskFull(
                    f"{out} cannot be written: {error.strerror}. Make room and run this again; what is done is kept."
                ) from None
            if error.errno == errno.ENOENT and Path(error.filename or "").parent == self.directory:
                raise taken_over(out) from None
            raise


def taken_over(out: Path) -> DataError:
    return DataError(
        f"{out} was finished or begun anew by another job, or some node does not see it. "
        "Give a place that all nodes share, and that no other job writes to."
    )
