"""Doubts about `exclude`: keys that match nothing, or more than was meant."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from wdsmodule.config.keys import KeySet
from wdsmodule.dataset.dataset import Part
from wdsmodule.dataset.losses import tolerated
from wdsmodule.doubts import Doubt, Notice, Remark
from wdsmodule.errors import listed
from wdsmodule.formats.names import path_parts, without_media_suffix
from wdsmodule.hashing import hash_of_text
from wdsmodule.ids import Ids

_NAMED_KEYS = 5
_MOST_KEYS_RESPELT = 1000


def unclear_exclude(
    parts: Sequence[Part], trained: Collection[object], keys: KeySet, *, are_all: bool
) -> Iterator[Notice]:
    """`trained` has the identities of training's parts, and `are_all` says that `parts` are all of the data."""
    yield from _shared_keys(parts, trained, keys)
    if not are_all:
        yield Remark("Not all keys of the data can be read in advance, so a misspelt key in exclude goes unnoticed.")
        return
    stored = _joined([replace(part, chosen=None).key_hashes() for part in parts])  # also of samples that filters drop
    if not len(unknown := np.setdiff1d(keys.hashes, stored)):
        return
    names = keys.names_of(unknown)
    finding = f"exclude has keys that match nothing: {listed(names, _NAMED_KEYS)}."
    first = next(part for part in parts if len(part))
    example = first.key_prefix + first.source.read(np.zeros(1, np.int64), lambda field: 0)[0].key
    ending = example.removeprefix(without_media_suffix(example))
    respelt = [hash_of_text(key) for name in names[:_MOST_KEYS_RESPELT] for key in _spellings(name, ending)]
    if len(unknown) == len(keys) or np.isin(respelt, stored).any():
        yield Doubt("unclear_selection", finding, f"Give them as batches do, such as {example!r}.")
    else:
        yield Remark(finding)  # they may be those of a split that this run does not name


def _joined(pieces: Sequence[Ids]) -> Ids:
    return np.concatenate([np.empty(0, np.int64), *pieces])


def _spellings(key: str, ending: str) -> Iterator[str]:
    """Yield what a key may have been meant as: without its first folders, and with or without a suffix."""
    parts = path_parts(key.replace("\\", "/"))
    for tail in ("/".join(parts[start:]) for start in range(len(parts))):
        yield from (tail, without_media_suffix(tail), without_media_suffix(tail) + ending)


def _shared_keys(parts: Sequence[Part], trained: Collection[object], keys: KeySet) -> Iterator[Notice]:
    """Packs number their samples from 0, so the keys of training's samples are those of evaluation's too."""
    of_training = _joined([part.key_hashes() for part in parts if part.identity in trained])
    of_evaluation = _joined([part.key_hashes() for part in parts if part.identity not in trained])
    shared = of_evaluation[np.isin(of_evaluation, np.intersect1d(keys.hashes, of_training))]
    if len(shared):
        finding = (
            f"exclude has keys that both training and evaluation have, so {len(shared):,} samples of evaluation are "
            f"left out too: {listed(keys.names_of(shared), _NAMED_KEYS)}."
        )
        if len(shared) > tolerated(len(of_evaluation), training=False):
            yield Doubt("unclear_selection", finding, "To leave out only training's, use train_filter.")
        else:
            yield Remark(finding)
    excluded, uses = np.unique(of_training[np.isin(of_training, keys.hashes)], return_counts=True)
    if len(several := excluded[uses > 1]):
        names = listed(keys.names_of(several), _NAMED_KEYS)
        yield Remark(f"exclude has keys of several samples, which are all left out: {names}.")
