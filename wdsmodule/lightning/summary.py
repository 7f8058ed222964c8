"""The line that tells at setup what was settled for a split."""

from __future__ import annotations

from collections.abc import Sized

from wdsmodule.loading.loader import Loader


def summary(split: str, loader: Loader, classes: int | None) -> str:
    data = loader.indexed_data
    if data is None:
        facts = ["streamed shards"]
    else:
        backends = dict.fromkeys(part.source.storage.kind for part in data.parts)
        facts = [" and ".join(backends), f"{len(data):,} samples"]
    if classes:
        facts.append(f"{classes:,} classes")
    facts.append(f"batch {loader.batch_size:,} per rank")
    facts.append(f"{len(loader):,} steps" if isinstance(loader, Sized) else "steps without end")
    facts.append(_sizes(loader))
    return f"{split}: {', '.join(facts)}"


def _sizes(loader: Loader) -> str:
    rendering = loader.rendering
    if rendering.recipe.is_users_code:
        return "your transform"
    if rendering.bucket_shapes:
        return "aspect-ratio buckets"
    return f"image crop {rendering.framing.crop_size}"
