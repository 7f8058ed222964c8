"""The line that tells at setup what was settled for a split."""

from __future__ import annotations

from collections.abc import Sized

from wdsmodule.loading.loader import Loader
from wdsmodule.loading.train import ResumableLoader
from wdsmodule.schema.columns import origins
from wdsmodule.transforms.user_transform import UserTransform


def summary(split: str, loader: Loader, classes: int | None) -> str:
    data = loader.indexed_data
    if data is None:
        facts = ["streamed shards"]
    else:
        backends = dict.fromkeys(part.source.kind for part in data.parts)
        facts = [" and ".join(backends), _counted(len(data), "sample", "samples")]
    if classes:
        facts.append(_counted(classes, "class", "classes"))
    facts.append(f"batch {loader.batch_size:,} per rank")
    facts.append(_counted(len(loader), "step", "steps") if isinstance(loader, Sized) else "steps without end")
    if isinstance(loader, ResumableLoader):
        facts.append(f"seed {loader.seed}")
    facts.append(_sizes(loader))
    recipe = loader.rendering.recipe
    if split == "train" and loader.rendering.config.reading.paired_masks and recipe.augment:
        facts.append(f"mask_fill {recipe.mask_fill} where the augmentation moves an area in")
    schemas = loader.rendering.schemas
    facts += [f"{name} from {origin}" for name, origin in origins(schemas).items()]
    if left_out := dict.fromkeys(name for part in (data.parts if data else ()) for name in part.inference.left_out):
        facts.append(f"without {' and '.join(left_out)}")
    return f"{split}: {', '.join(facts)}"


def _counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def _sizes(loader: Loader) -> str:
    rendering = loader.rendering
    holds_arrays = loader.indexed_data is not None and loader.indexed_data.holds_arrays
    if isinstance(rendering.recipe, UserTransform):
        return "your transform" if holds_arrays else rendering.recipe.way
    if holds_arrays:
        return "arrays as they are stored"
    if rendering.bucket_shapes:
        return "aspect-ratio buckets"
    return f"image crop {rendering.framing.crop_size}"
