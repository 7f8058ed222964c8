"""`wdsmodule index CONFIG`: counts and surveys the shards of each split. A launcher's tasks share the work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from wdsmodule.config.sections import SPLITS
from wdsmodule.dataset.buckets import buckets_for
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.opener import Opener, UnopenedPart
from wdsmodule.dataset.splits import Splits
from wdsmodule.doubts import Doubts
from wdsmodule.errors import ConfigError
from wdsmodule.formats.index_folder import COUNTS, IndexFolder, Indexing, indexing
from wdsmodule.formats.shard_list import ShardList
from wdsmodule.parallel import map_threads, progress
from wdsmodule.storage.location import File, local_path
from wdsmodule.tools.inputs import load_datamodule
from wdsmodule.writing.team import team_of_command

_DOWNLOADS_AT_ONCE = 2


def index_config(
    files: Sequence[str | Path], *, out: str | Path | None, beside: bool, recount: bool, cache_dir: str | Path | None
) -> dict[str, Any]:
    if out and beside:
        raise ConfigError("--out and --beside each say where the index goes. Give one.")
    datamodule = load_datamodule(*files)
    if cache_dir is not None:
        datamodule.cache_dir = cache_dir
    # An index gives no batch, and training refuses what it must.
    splits = Splits(datamodule._checked_configs(), Doubts(only_collects=True))
    folder = None if out is None else Path(local_path(str(out)))
    team = team_of_command()
    team = team if beside else team.sharing(folder or splits.opener.cache.root)
    task = Indexing(True, team.rank, team.size, team.gathered, team.cores_of_task(), folder, beside, recount)
    before = indexing.set(task)
    try:
        samples = {split: _index(splits, split, task) for split in SPLITS if splits.configs[split].is_named}
    finally:
        indexing.reset(before)
    return {"samples": samples, "index": task.written or None}


def _index(splits: Splits, split: str, task: Indexing) -> int:
    """Open a split as a loader would, and return the number of its samples."""
    from wdsmodule.loading.render import Rendering  # it imports torch

    for unopened in splits.unopened_parts(split):
        _count(unopened, splits.opener, task)
    if split == "train":
        sets = [Dataset([part for source in splits.training() or () for part in source.parts])]
    else:
        sets = list(splits.sets_before_exclude(split).values())
    for data in sets:
        buckets_for(data, Rendering.of(splits.configs[split], data.schemas).bucket_tiers, training=split == "train")
    return sum(map(len, sets))


def _count(unopened: UnopenedPart, opener: Opener, task: Indexing) -> None:
    """Remote shards without counts are surveyed while they are at hand, so that one pass is enough."""
    shards, share = unopened.source, slice(task.rank, None, task.size)
    if not isinstance(shards, ShardList):
        return
    if not any(task.gathered(shards.lacks_counts(recount=task.recounts))):
        shards.index_share(share, recount=False)
        task.gathered(None)
    else:
        files, counts = shards.shards[share], []
        opener.first_shard(unopened)  # before the threads ask for it
        with progress("Counting", len(files), "shard", shown=task.is_first) as bar:
            for count in map_threads(partial(_count_of_one, unopened, shards, opener), files, _DOWNLOADS_AT_ONCE):
                counts.append(count)
                bar.update()
        for rank, counts_of_task in enumerate(task.gathered(counts)):
            shards.counts |= zip(shards.shards[rank :: task.size], counts_of_task, strict=True)
    index = IndexFolder(shards.shards, shards.options.access)
    if index.is_written:
        index.announce({COUNTS: " ".join(map(str, shards.all_counts()))})


def _count_of_one(unopened: UnopenedPart, shards: ShardList, opener: Opener, file: File) -> int:
    source = replace(shards, shards=[file], counts={}, arrange=None).open(recount=True)
    if len(source) and not unopened.joins:
        opener.survey(unopened, source)
    return len(source)
