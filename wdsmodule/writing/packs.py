"""The output of `pack`: a directory of shards for each split, which one task or several write.

Each shard is one part of the workspace.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

from wdsmodule.errors import ConfigError, SampleError, listed
from wdsmodule.formats.names import is_shard
from wdsmodule.formats.sidecars import MANIFEST, UNFINISHED
from wdsmodule.formats.written import WRITING
from wdsmodule.sample import BadSample
from wdsmodule.storage.sharing import DRAFT_PATTERN
from wdsmodule.writing.tars import END_OF_TAR, Shard, files_of_shards, listed_as_ours
from wdsmodule.writing.team import Team
from wdsmodule.writing.workspace import Workspace, taken_over

SAMPLES_PER_ROUND = 2048  # of each task
_FOLDERS = ("", "train", "val")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}

S = TypeVar("S", bound=Sized)
Report = dict[str, Any]
Encode = Callable[[Sequence[range]], Iterator[bytes | BadSample]]  # gives a result for each place
Watch = Callable[[int, BadSample | None], None]  # is told of each place, and raises SampleError to stop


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
class Progress:
    """The shards of one split, up to the first that is missing."""

    shards: list[Shard] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    done: int = 0  # the number of inputs that the shards and the skipped samples account for


class PackOutput:
    """`jobs` has a digest of the input and the options for each split, by its folder in `out`."""

    def __init__(self, out: Path, jobs: Mapping[str, str], pattern: str, size: ShardSize) -> None:
        if not re.fullmatch(r"[^%/.][^%/]*%\d*d[^%/]*\.tar|%\d*d[^%/]*\.tar", pattern):
            raise ConfigError(f"{pattern!r} is no shard name pattern. Give one number and .tar, as in shard-%06d.tar.")
        self.out = out
        self.workspace = Workspace(out / WRITING)
        self._jobs = jobs
        self._job = {f"pack of {folder or 'all'}": job for folder, job in jobs.items()}
        self._pattern = pattern
        self._size = size

    def _is_continued(self) -> bool:
        earlier = self.workspace.job()
        return earlier is not None and all(earlier.get(name) == job for name, job in self._job.items())

    def _legacy_journal(self, folder: str) -> _LegacyJournal | None:
        journal = _LegacyJournal.load(self.out / folder)
        return journal if journal and journal.can_continue(self.out / folder, self._jobs.get(folder, "-")) else None

    def was_begun(self) -> bool:
        """Say whether this release or an earlier one has left this job unfinished."""
        return self._is_continued() or any(map(self._legacy_journal, self._jobs))

    def finish_placing(self, *, overwrite: bool) -> Report | None:
        """Return the report of a run that was killed after it had written everything."""
        plan = self.workspace.plan()
        if plan is None or not self._is_continued() or (overwrite and self.workspace.lost_file(plan)):
            return None
        self.workspace.place(plan)
        return plan.about

    def in_the_way(self, *, overwrite: bool) -> list[Path]:
        """Return the files to be replaced, or refuse if that was not asked for or they are not of our making."""
        for directory in (self.out, *(self.out / folder for folder in self._jobs)):
            if directory.is_file():
                raise ConfigError(f"{directory} is a file. Give a directory to write to.")
        may_replace = overwrite or self._is_continued()
        if self.workspace.job() is not None and not may_replace:
            raise ConfigError(
                f"{self.out} is unfinished, and was begun with other input or options. Go back to those, or pass "
                "--overwrite to start again."
            )
        # Left beside the new one, an earlier pack with or without splits would be read in its place.
        folders = [folder for folder in _FOLDERS if folder in self._jobs or _is_pack(self.out / folder)]
        return [
            path
            for folder in folders
            if self._legacy_journal(folder) is None
            for path in self._earlier_pack(self.out / folder, may_replace=may_replace)
        ]

    def _earlier_pack(self, directory: Path, *, may_replace: bool) -> list[Path]:
        """Return the files of an earlier pack in the order to remove them.

        The manifest and the journal come last, so that after a kill they still show that the shards are ours.
        """
        shards = sorted(path for path in directory.glob("*") if is_shard(path.name))
        ours = listed_as_ours(directory, shards, by_sample_writer=False)
        if journal := _LegacyJournal.load(directory):
            ours |= {*journal.claimed, *(shard[0] for shard in journal.shards)}
        if plan := self.workspace.plan():
            ours |= {Path(target).name for _, target, _ in plan.moves if (self.out / target).parent == directory}
        present = [*shards, *filter(Path.exists, [directory / MANIFEST, directory / UNFINISHED])]
        foreign = [path.name for path in shards if path.name not in ours]
        if present and (foreign or not may_replace):
            remedy = "" if foreign else ", or pass --overwrite to replace them"
            shown = listed(foreign or [path.name for path in present], 3)
            raise ConfigError(f"{directory} already holds {shown}. Choose an empty directory{remedy}.")
        return present

    def begin(self, in_the_way: Sequence[Path]) -> tuple[str, dict[str, Progress]]:
        """Return the mark of this job's parts, and how far each split is."""
        if not self._is_continued() or self.workspace.plan():
            self.workspace.begin(self._job)
        directories = {self.out / folder for folder in self._jobs}
        emptied = {path.parent for path in in_the_way}
        for directory in directories | emptied:
            directory.mkdir(exist_ok=True)
            (directory / UNFINISHED).touch()  # for readers that are given only this split's folder
        for path in in_the_way:
            if path.name != UNFINISHED:
                path.unlink(missing_ok=True)
        for directory in emptied:
            (directory / UNFINISHED).write_bytes(b"")  # it may hold the legacy journal of another job
            if directory not in directories:
                self._unmark(directory)
        return self.workspace.run(), self._progress()

    def _progress(self) -> dict[str, Progress]:
        """Find each split's finished shards. Only sizes are checked, as reading them would take as long as copying."""
        written = {
            (part.entries[0].about["folder"], int(part.ids[0])): part
            for part in self.workspace.parts(verify=lambda name: False)
        }
        progress_of = {}
        for folder in self._jobs:
            progress = progress_of[folder] = Progress()
            if journal := self._legacy_journal(folder):
                progress.skipped, progress.done = journal.skipped, journal.done
                for name, samples, size, digest in journal.shards:
                    progress.shards.append(Shard(self.out / folder / name, samples, size - len(END_OF_TAR), digest))
            while part := written.get((folder, len(progress.shards))):
                (entry,) = part.entries
                progress.shards.append(Shard(part.path, entry.about["samples"], entry.size, entry.checksum))
                progress.skipped += entry.about["skipped"]
                progress.done += entry.about["samples"] + len(entry.about["skipped"])
        return progress_of

    def write(
        self, team: Team, run: str, folder: str, progress: Progress, inputs: int, encode: Encode, watch: Watch
    ) -> None:
        """All tasks call this, and take turns at the shards that follow `progress`."""
        samples = _encoded_by(team, self.workspace, range(progress.done, inputs), encode)
        try:
            self._write(team, run, folder, len(progress.shards), _watched(samples, progress.done, watch))
        except SampleError:
            team.gathered(None)  # all tasks stop at the same sample, and none writes any more
            team.on_first(partial(self._stop, folder))
            raise
        team.gathered(None)  # all shards are written

    def _write(self, team: Team, run: str, folder: str, number: int, samples: Iterator[Any]) -> None:
        cutter = _ShardCutter(samples, self._size)
        if not number and not cutter.has_more:
            raise SampleError(f"No input is readable. The first: {cutter.take_skipped()[0]}.")
        while cutter.has_more:
            if number % team.size == team.rank:
                with self.workspace.new_part(run).appending([number]) as (write, about):
                    count = 0
                    for sample in cutter.shard():
                        write(bytes(sample))
                        count += 1
                    about |= {"folder": folder, "samples": count, "skipped": list(map(asdict, cutter.take_skipped()))}
            else:
                for _ in cutter.shard():
                    pass
                cutter.take_skipped()
            number += 1

    def _stop(self, folder: str) -> None:
        """Keep a split's shards up to the first that lacks a sample, so that the next run tries that sample again."""
        parts = self.workspace.parts(verify=lambda name: False)
        of_split = [part for part in parts if part.entries[0].about["folder"] == folder]
        for part in dropwhile(lambda part: not part.entries[0].about["skipped"], of_split):
            part.journal.unlink()
            part.path.unlink()
        if parts or any(map(self._legacy_journal, self._jobs)):
            return
        for unmarked in self._jobs:
            self._unmark(self.out / unmarked)
        self.workspace.clear()

    def finish(self, run: str, inputs: Mapping[str, int], **about: Any) -> Report:
        """`about` goes into the manifests."""
        progress_of = self._progress()
        if self.workspace.run() != run or any(progress_of[folder].done != count for folder, count in inputs.items()):
            raise taken_over(self.out)
        files, removals = dict[Path, Path](), list(self.out.glob(DRAFT_PATTERN))
        for folder, progress in progress_of.items():
            directory = self.out / folder
            files |= files_of_shards(self.workspace, directory, self._pattern, progress.shards, **about)
            removals += [*directory.glob(DRAFT_PATTERN), directory / UNFINISHED]
        report = {
            **_totals([shard for progress in progress_of.values() for shard in progress.shards]),
            "splits": {folder: _totals(progress.shards) for folder, progress in progress_of.items() if folder},
            "skipped": [sample for progress in progress_of.values() for sample in progress.skipped],
        }
        self.workspace.finish(self._job, files, removals, report)
        return report

    def _unmark(self, directory: Path) -> None:
        (directory / UNFINISHED).unlink(missing_ok=True)
        if directory != self.out:
            with suppress(OSError):
                directory.rmdir()  # an empty folder would be taken for a split


def _watched(samples: Iterator[S | BadSample], first_place: int, watch: Watch) -> Iterator[S | BadSample]:
    for place, sample in enumerate(samples, first_place):
        watch(place, sample if isinstance(sample, BadSample) else None)
        yield sample


def _is_pack(directory: Path) -> bool:
    return directory.is_dir() and any(is_shard(name) or name == UNFINISHED for name in os.listdir(directory))


def _totals(shards: Sequence[Shard]) -> Report:
    return {
        "samples": sum(shard.samples for shard in shards),
        "shards": len(shards),
        "bytes": sum(shard.size + len(END_OF_TAR) for shard in shards),
    }


class _ShardCutter(Generic[S]):
    """Cuts samples into shards. It looks one good sample ahead, so bad samples count with the shard before them."""

    def __init__(self, samples: Iterator[S | BadSample], size: ShardSize) -> None:
        self._samples = samples
        self._size = size
        self._skipped: list[BadSample] = []
        self._upcoming = self._next_good()

    def _next_good(self) -> S | None:
        for sample in self._samples:
            if not isinstance(sample, BadSample):
                return sample
            self._skipped.append(sample)
        return None

    @property
    def has_more(self) -> bool:
        return self._upcoming is not None

    def shard(self) -> Iterator[S]:
        count, size = 0, len(END_OF_TAR)
        while (sample := self._upcoming) is not None:
            if count and (count >= self._size.samples or size + len(sample) > self._size.bytes):
                return
            yield sample
            count, size = count + 1, size + len(sample)
            self._upcoming = self._next_good()

    def take_skipped(self) -> list[BadSample]:
        skipped, self._skipped = self._skipped, []
        return skipped


@dataclass
class _LegacyJournal:
    """The journal that an earlier release kept in the UNFINISHED file of a pack. It is only read, to continue."""

    job: str  # a digest of the input and the options
    done: int  # inputs that the finished shards account for
    shards: list[Any]  # name, samples, bytes, digest
    skipped: list[dict[str, str]]
    claimed: list[str]  # further shards that are ours: the one being written, or an old pack's

    @classmethod
    def load(cls, directory: Path) -> _LegacyJournal | None:
        with suppress(OSError, ValueError, TypeError):
            first, *later = (directory / UNFINISHED).read_bytes().split(b"\n")
            journal = cls(**json.loads(first))
            for step in map(json.loads, later[:-1]):  # what follows the last newline is nothing, or was cut by a kill
                journal.shards.append(step["shard"])
                journal.skipped += step["skipped"]
                journal.done, journal.claimed = step["done"], [step["upcoming"]]
            return journal
        return None

    def can_continue(self, directory: Path, job: str) -> bool:
        with suppress(OSError):
            return self.job == job and all(
                (directory / name).stat().st_size == size for name, _, size, _ in self.shards
            )
        return False


@dataclass(slots=True)
class _Parked:
    """A sample in the file of the task that encoded it."""

    opened: Callable[[str], BinaryIO]
    name: str
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __bytes__(self) -> bytes:
        content = os.pread(self.opened(self.name).fileno(), self.size, self.start)
        if len(content) < self.size:
            raise OSError(f"{self.name} is shorter here than on the node that wrote it. Run this again.")
        return content


def _encoded_by(
    team: Team, workspace: Workspace, places: range, encode: Encode
) -> Iterator[bytes | _Parked | BadSample]:
    """Encode `places` with all tasks, and yield every sample in order. Use each sample before taking the next.

    Where a shard ends depends on the size of every sample before it. So in each round, every task encodes a stretch
    into a file of its own and tells the others the sizes. All tasks then cut the same shards, and each copies the
    samples of its shards from those files.
    """
    if team.size == 1:
        yield from encode([places])
        return
    per_round = SAMPLES_PER_ROUND * team.size
    rounds = [places[start : start + per_round] for start in range(0, len(places), per_round)]
    stretches = [ids[len(ids) * team.rank // team.size : len(ids) * (team.rank + 1) // team.size] for ids in rounds]
    results = encode(stretches)
    previous_file = None
    for stretch in stretches:
        path = workspace.new_file(".round")
        with open(path, "xb") as file:
            samples = islice(results, len(stretch))
            sizes = [sample if isinstance(sample, BadSample) else file.write(sample) for sample in samples]
        task_files = team.gathered((path.name, sizes))
        if previous_file is not None:
            previous_file.unlink()  # every task has left the previous round
        previous_file = path
        yield from _parked(workspace, task_files)
    for _ in results:  # lets the encoders end
        pass


def _parked(workspace: Workspace, task_files: list[tuple[str, list[int | BadSample]]]) -> Iterator[_Parked | BadSample]:
    with ExitStack() as files:
        opened = cache(lambda name: files.enter_context(open(workspace.directory / name, "rb")))
        for name, sizes in task_files:
            start = 0
            for size in sizes:
                if isinstance(size, BadSample):
                    yield size
                else:
                    yield _Parked(opened, name, start, size)
                    start += size
