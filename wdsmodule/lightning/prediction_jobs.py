"""The digests by which SampleWriter knows an unfinished output as its own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch

from wdsmodule.dataset.joins import Matched
from wdsmodule.formats.written import provenance_of, provenance_to_store
from wdsmodule.hashing import digest_of
from wdsmodule.loading.eval import EvalLoader
from wdsmodule.transforms.user_transform import UserTransform, library_of
from wdsmodule.writing.store import Origin
from wdsmodule.writing.team import Team
from wdsmodule.writing.workspace import Job

_WEIGHTS_LOOKED_AT = 256  # of each tensor


def origin_of(loader: EvalLoader, team: Team) -> Origin:
    data = loader.indexed_data
    sources = [part.source.whole if isinstance(part.source, Matched) else part.source for part in data.parts]
    return Origin(data.target_kind, loader.class_names, team.on_first(lambda: list(map(provenance_to_store, sources))))


def job_of(loader: EvalLoader, origin: Origin, model: torch.nn.Module) -> Job:
    """The first two are as release 0.2 has them. All ranks call this, since sharded weights are gathered."""
    whole = [value for value in model.parameters() if type(value.data) is torch.Tensor and not value.is_meta]
    sharded = (value.full_tensor() for value in model.parameters() if hasattr(value, "full_tensor"))
    return {
        "data or settings": _settings_digest(loader, origin),
        "weights": _weights_digest(whole),
        "sharded weights": _weights_digest(sharded),
        "joined data": _joins_digest(loader),
    }


def _settings_digest(loader: EvalLoader, origin: Origin) -> str:
    """Fingerprints that only some runs know, and the data's place, are left out."""
    rendering = loader.rendering
    recipe = repr(rendering.recipe)
    if isinstance(rendering.recipe, UserTransform):
        is_albumentations = library_of(rendering.recipe.transform) == "albumentations"
        recipe = "AlbumentationsTransform" if is_albumentations else "UserTransform"
    data = [[own["data"], own["sizes"], own.get("files")] for own in origin.provenance]
    chosen = [part.choice_digest() for part in loader.indexed_data.parts if part.chosen is not None]
    config = rendering.config
    image_root = config.by_split.get("image_root", config.reading.image_root)  # stored jobs have that of all splits
    reading = replace(config.reading, image_root=image_root).digest()  # type: ignore[arg-type]
    return digest_of(data, len(loader.indexed_data), reading, recipe, repr(rendering.framing), *chosen)


def _joins_digest(loader: EvalLoader) -> str:
    joins = [join for part in loader.indexed_data.parts for join in part.joins]
    data = [provenance_of(source) for join in joins for source in join.sources]
    ways = [(own.join.on, own.join.strip, own.join.unmatched) for own in joins]
    return digest_of([[own["data"], own["sizes"], own.get("files")] for own in data], ways)


def _weights_digest(tensors: Iterable[torch.Tensor]) -> str:
    """Probe at the start of each tensor: enough to tell two checkpoints apart, and quick for any size."""
    return digest_of([tensor.detach().flatten()[:_WEIGHTS_LOOKED_AT].float().tolist() for tensor in tensors])
