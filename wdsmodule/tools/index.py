"""`wdsmodule index`."""

from __future__ import annotations

import posixpath
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from wdsmodule.dataset.splits import Splits
from wdsmodule.doubts import Doubts
from wdsmodule.errors import ConfigError, DataWarning
from wdsmodule.formats.sidecars import MANIFEST, write_manifest
from wdsmodule.formats.source import Source
from wdsmodule.storage.secrets import redact
from wdsmodule.tools.index_config import index_config
from wdsmodule.tools.inputs import is_config, open_splits
from wdsmodule.writing.team import Team, team_of_command


def index(
    path: str | Path,
    *overlays: str | Path,
    out: str | Path | None = None,
    beside: bool = False,
    manifest: str | Path | None = None,
    recount: bool = False,
    counts_only: bool = False,
    overwrite: bool = False,
    image_key: str | None = None,
    cache_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Index and count data ahead of time, and find the entry points of its JPEGs, into the cache.

    With a config, do all that its training would have to learn of the shards first, as for filters and buckets.

    Args:
        path: A directory, pattern or URL, of which shards of every split are taken. Or a LightningCLI config.
        overlays: Further configs that change the first.
        out: With a config, write the result to this directory, for all nodes that have it as WDSMODULE_INDEX_DIR.
        beside: With a config, write the result to wdsmodule-index beside the shards, where every node looks.
        manifest: Also write the counts to this file or directory, to be published beside the shards.
        recount: Download remote shards to count them even if a sidecar gives counts, and believe no table.
        counts_only: Leave the entry points of local JPEGs for training to find. Finding them reads every image.
        overwrite: Replace an existing manifest.
        image_key: The image_key that training will use. It decides where keys with several dots end.
        cache_dir: Where indexes and downloads go.

    Returns:
        The numbers of `samples` and `shards`, and the path of the `manifest`. For a config, the numbers of `samples`
        that each split uses, and the folder of the `index` for each directory of shards.
    """
    if is_config(path):
        if manifest or image_key:
            raise ConfigError("--manifest and --image-key are for a path. With a config, give --out or --beside.")
        return index_config([path, *overlays], out=out, beside=beside, recount=recount, cache_dir=cache_dir)
    if overlays or out or beside:
        raise ConfigError(f"Further configs, --out and --beside need a config, and {redact(str(path))} is none.")
    target = None if manifest is None else Path(manifest)
    if target is not None and (target.is_dir() or not target.suffix):
        target /= MANIFEST
    if target is not None and target.exists() and not overwrite:
        raise ConfigError(f"{target} exists. Pass --overwrite to replace it.")
    doubts = Doubts(only_collects=True)  # an index gives no batch, and training refuses what it must
    splits = open_splits(path, "all", doubts, target_type="none", image_key=image_key, cache_dir=cache_dir)
    launched = team_of_command()
    team = launched.sharing(splits.opener.cache.root)
    unopened_sources = [unopened.source for unopened in splits.find(path, "train")]
    if team.size > 1:
        for unopened in unopened_sources:
            unopened.index_share(slice(team.rank, None, team.size), recount=recount)
        team.gathered(None)  # every shard is in the cache
    sources = [unopened.open(recount=recount) for unopened in unopened_sources]
    if target is not None:
        if unread := [doubt for doubt in doubts.found if doubt.name == "unread_sidecar"]:
            raise ConfigError(f"{unread[0]} A new manifest would lack them. If there are none, remove the old one.")
        launched.on_first(partial(_write_manifest_of, sources, unopened_sources[0].declared_names.names, target))
    if not counts_only:
        _find_entry_points(splits, path, team)
    shards = sum(len(source.shards) for source in sources)
    return {"samples": sum(map(len, sources)), "shards": shards, "manifest": target and str(target)}


def _find_entry_points(splits: Splits, path: str | Path, team: Team) -> None:
    """Each split is opened as training opens it, so that training finds what is stored here."""
    from wdsmodule.loading.cutters import store_entry_points  # it imports torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        processes = team.cores_of_task()
        opener, config = splits.opener, splits.configs["train"]
        split_names = sorted(opener.seen_splits) or ["train"]
        unopened_parts = [unopened for split in split_names for unopened in opener.find(path, config, split)]
        for unopened in unopened_parts:
            if all(file.location.kind == "local" for file in unopened.source.shards):
                with suppress(ConfigError):  # samples have several images, and no image_key chooses one
                    (part,) = splits.dataset_of([(unopened, unopened.source.open())]).parts
                    store_entry_points(part, team.rank, team.size, processes)


def _write_manifest_of(sources: list[Source], classes: Sequence[str] | None, target: Path) -> None:
    source, *others = sources
    files = source.shards
    directories = {posixpath.dirname(file.location.path) for file in files if file.location.kind != "pipe"}
    if others or source.kind != "shards" or len(directories) > 1:
        raise ConfigError(
            f"A manifest describes the shards of one directory, which {source.origin} is not. Index each apart."
        )
    entries = zip(files, source.block_sizes.tolist(), source.storage.digests, strict=True)
    shards = [(file.location.name, samples, file.size, digest) for file, samples, digest in entries]
    write_manifest(target, shards, classes, made_from=source.contents.provenance)
