"""Some of the samples of a source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from wdsmodule.formats.source import Source, Wanted, everything
from wdsmodule.hashing import digest_of
from wdsmodule.ids import Ids, chunks, starts_of
from wdsmodule.sample import BadSample, Sample


class Subset(Source):
    """`ids`, in rising order, are all of the source's by default. `marks` only become part of the fingerprints."""

    def __init__(self, source: Source, *, ids: Ids | None = None, marks: NDArray[np.integer] | None = None) -> None:
        self.whole = source
        self._ids = ids
        self.origin = source.origin
        self.storage = source.storage
        self.contents = source.contents
        self.block_sizes = source.block_sizes
        if ids is not None:
            self.block_sizes = np.diff(np.searchsorted(ids, starts_of(source.block_sizes)))
        arrays = [array for array in (ids, marks) if array is not None]
        self._digest = digest_of([xxhash.xxh3_128_hexdigest(array.tobytes()) for array in arrays])
        of_whole = source.fingerprints
        self.fingerprints = replace(
            of_whole,
            names=digest_of(of_whole.names, self._digest),
            content=of_whole.content and digest_of(of_whole.content, self._digest),
        )

    @classmethod
    def marked(cls, source: Source, marks: NDArray[np.integer]) -> Subset:
        """Return the same samples under fingerprints that also change with `marks`, as checkpoints have them."""
        whole, ids = (source.whole, source._ids) if isinstance(source, Subset) else (source, None)
        marked = cls(whole, ids=ids, marks=marks)
        marked.contents = source.contents
        return marked

    def ids_in_whole(self, ids: Ids) -> Ids:
        return ids if self._ids is None else self._ids[ids]

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        return self.whole.read(self.ids_in_whole(ids), wanted)

    def identities(self, ids: Ids) -> Ids:
        return self.whole.identities(self.ids_in_whole(ids))

    def revision(self, *, of_images: bool = False) -> str:
        return digest_of(self.whole.revision(of_images=of_images), self._digest)


def keys_of(source: Source) -> Iterator[str]:
    for ids in chunks(0, len(source), 8192):
        yield from (sample.key for sample in source.read(ids, lambda field: 0))
