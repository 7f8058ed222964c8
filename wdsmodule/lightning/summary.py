"""The lines that tell at setup what was settled for a split."""

from __future__ import annotations

from collections.abc import Mapping, Sized

import numpy as np

from wdsmodule.errors import shortened
from wdsmodule.loading.loader import Loader
from wdsmodule.loading.train import ResumableLoader
from wdsmodule.schema.columns import origins
from wdsmodule.storage.secrets import redact
from wdsmodule.transforms.user_transform import UserTransform


def summary(split: str, loader: Loader, classes: int | None) -> str:
    """Return a heading with the split's path, and below it a line each for the data, the images and the batches."""
    data, paths = loader.indexed_data, loader.rendering.config.paths
    origin = data.origin if data is not None else ", ".join(redact(str(path)) for path in paths.train_dir or ())
    lines = {"data": _data(loader, classes), "images": _images(loader), "batches": _batches(loader)}
    return "\n".join(
        [
            f"wdsmodule {split}: {shortened(origin, 200)}",
            *(f"  {name:<8}{', '.join(facts)}" for name, facts in lines.items()),
        ]
    )


def _data(loader: Loader, classes: int | None) -> list[str]:
    data = loader.indexed_data
    if data is None:
        facts = ["streamed shards"]
    else:
        backends = dict.fromkeys(part.source.kind for part in data.parts)
        facts = [" and ".join(backends), _counted(len(data), "sample", "samples")]
    if classes:
        facts.append(_counted(classes, "class", "classes"))
    facts += [f"{name} from {origin}" for name, origin in origins(loader.rendering.schemas).items()]
    if left_out := dict.fromkeys(name for part in (data.parts if data else ()) for name in part.inference.left_out):
        facts.append(f"without {' and '.join(left_out)}")
    return facts


def _batches(loader: Loader) -> list[str]:
    facts = [f"batch {loader.batch_size:,} per rank"]
    facts.append(_counted(len(loader), "step", "steps") if isinstance(loader, Sized) else "steps without end")
    return [*facts, f"seed {loader.seed}"] if isinstance(loader, ResumableLoader) else facts


def _counted(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def _images(loader: Loader) -> list[str]:
    rendering, recipe = loader.rendering, loader.rendering.recipe
    if loader.indexed_data is not None and loader.indexed_data.holds_arrays:
        return ["your transform" if recipe.is_users_code else "arrays as they are stored"]
    if isinstance(recipe, UserTransform):
        is_derived = not rendering.training and "val_transform" not in rendering.config.given
        size = [f"{recipe.known_size[0]} x {recipe.known_size[1]}"] if recipe.known_size else []
        facts = ["train_transform without its random steps" if is_derived else recipe.way, *size]
    else:
        size = ["aspect-ratio buckets" if rendering.bucket_shapes else f"image crop {rendering.framing.crop_size}"]
        facts = [f"recipe {_name_of(rendering.config.images.recipe)}", *size]
    if recipe.normalisation is not None:
        mean, std = np.array([recipe.normalisation.mean, recipe.normalisation.std])
        facts.append(f"values {(0 - mean / std).min():.3g} to {((1 - mean) / std).max():.3g}")
    if rendering.training and rendering.masks and recipe.augment and recipe.mask_fill is not None:
        facts.append(f"mask_fill {recipe.mask_fill} where the augmentation moves an area in")
    return facts


def _name_of(recipe: object) -> str:
    if isinstance(recipe, Mapping):
        fields = ", ".join(f"{name}={value}" for name, value in recipe.items() if name != "name")
        return _name_of(recipe["name"]) + (f" ({fields})" if fields else "")
    return recipe if isinstance(recipe, str) else type(recipe).__name__
