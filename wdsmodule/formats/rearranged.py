"""A source with some of its samples, or with labels that lie outside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from wdsmodule.formats.source import Source, Wanted, everything
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, chunks, starts_of
from wdsmodule.sample import BadSample, Sample


class Rearranged(Source):
    """`ids`, in rising order, are all of the source's by default. `labels` has a place in `classes` for each."""

    def __init__(
        self, source: Source, *, ids: Ids | None = None, classes: Sequence[str] | None = None, labels: Any = None
    ) -> None:
        self.whole = source
        self._ids = ids
        self._labels = labels
        self.origin = source.origin
        self.storage = source.storage
        self.contents = source.contents
        self.block_sizes = source.block_sizes
        arrays = [array for array in (ids, labels) if array is not None]
        self._digest = digest_of([xxhash.xxh3_128_hexdigest(array.tobytes()) for array in arrays])
        if ids is not None:
            self.block_sizes = np.diff(np.searchsorted(ids, starts_of(source.block_sizes)))
        if classes is not None:
            self.contents = replace(source.contents, classes=classes, class_folders=True)
        own = source.fingerprints
        self.fingerprints = replace(
            own, names=digest_of(own.names, self._digest), content=own.content and digest_of(own.content, self._digest)
        )

    def ids_in_whole(self, ids: Ids) -> Ids:
        return ids if self._ids is None else self._ids[ids]

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        samples = self.whole.read(self.ids_in_whole(ids), wanted)
        if self._labels is not None and self.contents.classes is not None:
            for sample, label in zip(samples, self._labels[ids].tolist(), strict=True):
                if isinstance(sample, Sample) and label >= 0:
                    sample.folder = self.contents.classes[label]
        return samples

    def identities(self, ids: Ids) -> Ids:
        return self.whole.identities(self.ids_in_whole(ids))

    def revision(self, *, of_images: bool = False) -> str:
        return digest_of(self.whole.revision(of_images=of_images), self._digest)


def keys_of(source: Source) -> Iterator[str]:
    for ids in chunks(0, len(source), 8192):
        yield from (sample.key for sample in source.read(ids, lambda field: 0))
