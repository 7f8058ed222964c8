"""Contact sheets: of stored samples, and of a batch as the model gets it."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from wdsmodule.dataset.arrays import load_array
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.hashing import permute
from wdsmodule.sample import BadSample
from wdsmodule.storage.atomic import published
from wdsmodule.tools.encoding import checked

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule

TILES = 32
_COLUMNS, _SIDE, _GAP, _LINE, _LINE_CHARACTERS = 8, 112, 8, 13, 20

Tile = tuple[Image.Image, str]


def draw_sheet(tiles: Sequence[Tile], path: Path) -> None:
    labels = [textwrap.wrap(text, _LINE_CHARACTERS, max_lines=3, placeholder="...") for _, text in tiles]
    cell = _SIDE + _GAP, _SIDE + _GAP + _LINE * max(map(len, labels), default=0) + 2
    columns = max(1, min(_COLUMNS, len(tiles)))
    sheet = Image.new("RGB", (columns * cell[0] + _GAP, math.ceil(len(tiles) / columns) * cell[1] + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(11)
    for number, ((image, _), lines) in enumerate(zip(tiles, labels, strict=True)):
        left, top = _GAP + number % columns * cell[0], _GAP + number // columns * cell[1]
        factor = _SIDE / max(image.size)
        size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
        fitted = image.resize(size, Image.Resampling.NEAREST if factor > 2 else Image.Resampling.BICUBIC)
        sheet.paste(ImageOps.pad(fitted, (_SIDE, _SIDE), color="#eeeeee"), (left, top))
        for row, line in enumerate(lines):
            pen.text((left, top + _SIDE + 2 + row * _LINE), line, fill="black", font=font)
    with published(path) as file:
        sheet.save(file, "PNG")


def array_picture(array: NDArray[Any]) -> Image.Image:
    """Show the first three channels, or the first, stretched to their own range."""
    values = np.nan_to_num(np.atleast_2d(np.real(array)).astype(np.float32))
    values = values.reshape(-1, *values.shape[-3:])[0] if values.ndim > 2 and values.size else values
    if values.ndim == 3:
        values = values if values.shape[2] < values.shape[0] else values.transpose(1, 2, 0)
        values = values[..., :3] if values.shape[2] >= 3 else values[..., 0]
    if not values.size:
        return Image.new("RGB", (1, 1))
    return Image.fromarray(((values - values.min()) / (np.ptp(values) or 1) * 255).astype(np.uint8)).convert("RGB")


def stored_tiles(dataset: Dataset) -> list[Tile]:
    limits, reach = dataset.options.limits, dataset.within_reach
    tiles: list[Tile] = []
    for example in dataset.read(permute(np.arange(min(reach, 2 * TILES)), reach, 0)):
        if isinstance(example, BadSample) or len(tiles) == TILES:
            continue
        with suppress(SampleError):
            picture = checked(example, limits, decode=False)
            image = (
                picture.pil() if picture else array_picture(load_array(example.data, example.array_name or "", limits))
            )
            image.thumbnail((256, 256))
            tiles.append((image, dataset.target.shown(example.target) or example.sample.key))
    return tiles


def batch_tiles(dm: ImageDataModule, loader: Any) -> list[Tile]:
    import torch

    batch = next(iter(loader))
    images, targets = (
        (batch["image"], batch["caption" if dm.tokenizer else "target"]) if isinstance(batch, dict) else batch
    )
    if not isinstance(images, torch.Tensor):
        raise ConfigError(f"The transform gives a {type(images).__name__}, not one tensor, so no sheet can be drawn.")
    rendering = loader.rendering
    names = dm.classes if dm.target_type == "c2i" and dm.target_transform is None else None
    tiles = []
    for number, image in enumerate(images[:TILES].numpy()):
        if not rendering.recipe.is_users_code and image.shape[:1] == (3,) and image.ndim == 3:
            values = image.transpose(1, 2, 0) * rendering.recipe.std + rendering.recipe.mean
            picture = Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))
        else:
            picture = array_picture(image)
        tiles.append((picture, "" if isinstance(targets, dict) else _target_text(targets[number], names)))
    return tiles


def _target_text(target: Any, names: Sequence[str] | None) -> str:
    if isinstance(target, str) or names is None:
        return str(target.tolist() if hasattr(target, "tolist") else target)
    if target.ndim == 0:
        return names[int(target)] if 0 <= int(target) < len(names) else "(none)"
    shares, labels = target.topk(min(2, len(target)))
    return ", ".join(f"{share:.0%} {names[label]}" for share, label in zip(shares, labels, strict=True) if share > 0.01)
