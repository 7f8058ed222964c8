"""The one budget for bad samples and for files that are left out.

A few strays are only logged. A large share or a whole class stops the run, on small sets too.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.scan import can_scan
from wdsmodule.dataset.selection import all_labels
from wdsmodule.doubts import Doubt, Doubts
from wdsmodule.errors import SampleError, listed
from wdsmodule.forking import cached_property
from wdsmodule.formats.source import LeftOut
from wdsmodule.ids import spread
from wdsmodule.kinds.labeler import UNKNOWN_CLASS
from wdsmodule.kinds.targets import Label
from wdsmodule.sample import BadSample

VERIFY = "`wdsmodule inspect --verify` lists them all"
TRAINING_SHARE, EVALUATION_SHARE = 0.05, 0.01
_TRAINING_STRAYS, _EVALUATION_STRAYS = 10, 5
_STRAYS_OF_TINY_SETS = 2
_SAMPLES_THAT_MAKE_A_CLASS = 5
_MOST_TRIED_OF_A_CLASS = 256


def tolerated(samples: int, *, training: bool) -> int:
    """Return how many of a set's samples may be lost.

    >>> [tolerated(samples, training=True) for samples in (4, 30, 100, 1000)]
    [2, 6, 10, 50]
    >>> [tolerated(samples, training=False) for samples in (4, 30, 100, 1000)]
    [2, 3, 5, 10]
    """
    share, strays = (TRAINING_SHARE, _TRAINING_STRAYS) if training else (EVALUATION_SHARE, _EVALUATION_STRAYS)
    of_small_set = min(strays, samples * strays // 50)  # a fifth in training, and a tenth in evaluation
    return max(int(share * samples), of_small_set, min(_STRAYS_OF_TINY_SETS, samples // 2))


def left_out_of(dataset: Dataset) -> list[LeftOut]:
    sources = {part.source.origin: part.source for part in dataset.parts}
    return [files for source in sources.values() for files in source.contents.left_out]


def _stored_samples(dataset: Dataset) -> int:
    return sum({id(part.source): len(part.source) for part in dataset.parts}.values())


def too_much_left_out(dataset: Dataset, *, training: bool) -> Iterator[Doubt]:
    if not (left_out := left_out_of(dataset)):
        return
    count, most = sum(files.samples for files in left_out), max(left_out, key=lambda files: files.samples)
    found = count + _stored_samples(dataset)
    by_folders = any(part.inference.layout.by_name for part in dataset.parts)
    if count > tolerated(found, training=training):
        finding = f"{dataset.origin}: {count:,} of the {found:,} samples that were found would be left out."
        yield Doubt("lost_samples", finding, f"For example, {most.names[0]!r} {most.reason}.")
    elif by_folders and (emptied := [files for files in left_out if files.folders]):
        finding = f"{emptied[0].origin}: all files of the classes {listed(emptied[0].folders, 5)} would be left out."
        yield Doubt("lost_samples", finding, f"Each {emptied[0].reason}.")


class Losses:
    """Counts the distinct bad samples among the `samples` that are read of a data set, or of a stream.

    `is_good` tries the sample of an id. `count_all` adds to the count of all ranks and returns it, or gives None.
    """

    def __init__(
        self,
        dataset: Dataset | None,
        samples: int,
        doubts: Doubts,
        is_good: Callable[[int], bool],
        *,
        training: bool,
        is_shuffled: bool,
        count_all: Callable[[Sequence[BadSample]], int | None] = lambda new: None,
    ) -> None:
        self._dataset = dataset
        self._samples = samples
        self._stored = _stored_samples(dataset) if dataset else 0
        self._left_out = sum(files.samples for files in left_out_of(dataset)) if dataset else 0
        self._doubts = doubts
        self._is_good = is_good
        self._training = training
        self._is_shuffled = is_shuffled
        self._count_all = count_all
        self._bad: dict[BadSample, None] = {}
        self._read = self._bad_reads = 0
        self._unknown_classes = Counter[str]()
        self._readable_classes: set[int] = set()

    def add(self, bad: Sequence[BadSample], ids: Sequence[int], read: int) -> None:
        """Raise SampleError once too much is lost. A stream gives no `ids`."""
        self._read += read
        if not bad or "lost_samples" in self._doubts.allow:
            return
        new = [sample for sample in dict.fromkeys(bad) if sample not in self._bad]
        self._bad |= dict.fromkeys(new)
        self._bad_reads += len(bad)
        self._check_share(self._count_all(new) or len(self._bad))
        self._check_rate()
        self._check_unknown_classes(new)
        for number, sample in zip(ids, bad, strict=False):
            self._check_class_of(number, sample)

    def _stop(self, finding: str, example: BadSample) -> None:
        remedy = f"For example, {example}. Mend the data, or the argument that reads it; {VERIFY}."
        doubt = Doubt("lost_samples", finding, remedy)
        raise SampleError(f"{doubt}{self._doubts.offer([doubt])}")

    def _check_share(self, count: int) -> None:
        if self._dataset is None:
            return
        # Where only a part of the data is read, only that part of the left-out files counts.
        part = min(1.0, self._samples / self._stored)
        left_out = int(part * self._left_out)
        if count + left_out > (most := tolerated(self._samples + left_out, training=self._training)):
            lost = f"{count + left_out:,} of {self._samples + left_out:,} samples are bad or left out"
            self._stop(f"{self._dataset.origin}: at least {lost}, and only {most:,} may be.", next(iter(self._bad)))

    def _check_rate(self) -> None:
        """A shuffled pass shows its true share early. In stored order, the bad samples may just lie together."""
        is_short_stream = self._dataset is None and len(self._bad) > _STRAYS_OF_TINY_SETS  # which repeats its samples
        count = self._bad_reads if is_short_stream else len(self._bad)
        if self._is_shuffled and count - 4 * math.sqrt(count) > TRAINING_SHARE * self._read:
            finding = f"{count:,} of the {self._read:,} samples read are bad, which is over {TRAINING_SHARE:.0%}."
            self._stop(finding, next(iter(self._bad)))

    def _check_unknown_classes(self, new: Sequence[BadSample]) -> None:
        for sample in filter(lambda sample: UNKNOWN_CLASS.match(sample.reason), new):
            self._unknown_classes[sample.reason] += 1
            if self._unknown_classes[sample.reason] >= _SAMPLES_THAT_MAKE_A_CLASS:
                self._stop("Several samples have one label that is no class, so a whole class would be lost.", sample)

    @cached_property
    def _labels(self) -> np.ndarray | None:
        """Each sample's label, unless reading them all would take a download or the images."""
        dataset = self._dataset
        if dataset is None or not isinstance(dataset.target_kind, Label) or dataset.schemas[0].target.is_optional:
            return None
        are_at_hand = all(
            can_scan(part.source, part.cache) and not part.source.contents.is_costly_to_scan for part in dataset.parts
        )
        return all_labels(dataset) if are_at_hand else None

    def _check_class_of(self, number: int, sample: BadSample) -> None:
        if self._dataset is None or self._labels is None:
            return
        label = int(self._labels[number])
        if label < 0 or label in self._readable_classes:
            return
        members = np.flatnonzero(self._labels == label)
        if not any(map(self._is_good, members[spread(len(members), _MOST_TRIED_OF_A_CLASS)].tolist())):
            name = self._dataset.target_kind.shown(label)
            self._stop(f"{self._dataset.origin}: no sample of the class {name!r} can be read.", sample)
        self._readable_classes.add(label)
