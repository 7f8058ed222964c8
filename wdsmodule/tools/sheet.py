"""Contact sheets: of stored samples, and of a batch as the model gets it."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.formats.names import field_kind
from wdsmodule.hashing import permute
from wdsmodule.kinds.boxes import BoxLabels
from wdsmodule.kinds.kind import Kind
from wdsmodule.kinds.located import Located
from wdsmodule.kinds.points import Points
from wdsmodule.sample import BadSample
from wdsmodule.storage.sharing import published
from wdsmodule.tools.encode import checked

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule

_TILES = 32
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
        sheet.paste(ImageOps.pad(_fitted(image), (_SIDE, _SIDE), color="#eeeeee"), (left, top))
        for row, line in enumerate(lines):
            pen.text((left, top + _SIDE + 2 + row * _LINE), line, fill="black", font=font)
    with published(path) as file:
        sheet.save(file, "PNG")


def _fitted(image: Image.Image) -> Image.Image:
    factor = _SIDE / max(image.size)
    size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
    return image.resize(size, Image.Resampling.NEAREST if factor > 2 else Image.Resampling.BICUBIC)


def _array_picture(array: NDArray[Any]) -> Image.Image:
    """Show the first three channels, or the first, stretched to their own range."""
    values = np.nan_to_num(np.atleast_2d(np.real(array)).astype(np.float32))
    values = values.reshape(-1, *values.shape[-3:])[0] if values.ndim > 2 and values.size else values
    if values.ndim == 3:
        values = values if values.shape[2] < values.shape[0] else values.transpose(1, 2, 0)
        values = values[..., :3] if values.shape[2] >= 3 else values[..., 0]
    if not values.size:
        return Image.new("RGB", (1, 1))
    return Image.fromarray(((values - values.min()) / (np.ptp(values) or 1) * 255).astype(np.uint8)).convert("RGB")


def _pair_picture(values: NDArray[Any]) -> Image.Image:
    """A mask's few small numbers are stretched, or it would look black."""
    is_colour = values.dtype == np.uint8 and values.ndim == 3 and len(values) >= 3
    return Image.fromarray(values[:3].transpose(1, 2, 0)) if is_colour else _array_picture(values)


def stored_tiles(dataset: Dataset) -> list[Tile]:
    reach = dataset.cheap_samples
    tiles: list[Tile] = []
    for example in dataset.read(permute(np.arange(min(reach, 2 * _TILES)), reach, 0), whole=True):
        if isinstance(example, BadSample) or len(tiles) >= _TILES:
            continue
        with suppress(SampleError):
            picture = checked(example, decode=False)
            image = picture.pil() if picture else _array_picture(example.image.value)
            image.thumbnail((256, 256))
            tiles.append((image, dataset.target_kind.shown(example.target.value) or example.sample.key))
            for name, data in example.sample.fields.items():
                if name != example.image.field and field_kind(name) == "image":
                    values = example.schema.open_picture(data).stored_values()
                    tiles.append((_pair_picture(values), name))
    return tiles


def batch_tiles(dm: ImageDataModule, loader: Any, batch: Any, most: int = _TILES) -> list[Tile]:
    import torch

    if not isinstance(batch, (dict, tuple)):
        raise ConfigError(f"collate_fn gives a {type(batch).__name__}, so no sheet can be drawn. Unset it to look.")
    columns = batch if isinstance(batch, dict) else dict(zip(("image", "target"), batch, strict=False))
    images, targets = columns.get("image"), columns.get("caption", columns.get("target"))
    views = dict(enumerate(images)) if isinstance(images, list) else images
    if isinstance(views, dict) and views and all(isinstance(view, torch.Tensor) for view in views.values()):
        (_, images), *further = views.items()
        columns = columns | {f"view {name}": view for name, view in further}
    if not isinstance(images, torch.Tensor):
        raise ConfigError(f"The transform gives a {type(images).__name__}, not one tensor, so no sheet can be drawn.")
    recipe, reading = loader.rendering.recipe, loader.rendering.config.reading

    def picture_of(image: NDArray[Any]) -> Image.Image:
        statistics = recipe.normalisation
        if statistics is None or image.shape[:1] != (3,) or image.ndim != 3:
            return _array_picture(image)
        values = image.transpose(1, 2, 0) * statistics.std + statistics.mean
        return Image.fromarray((values.clip(0, 1) * 255).round().astype(np.uint8))

    names = dm.classes if reading.has_classes and dm.target_transform is None else None
    masks, kinds = loader.rendering.masks, loader.rendering.kinds
    pairs = [
        name for name in columns if name in loader.rendering.paired_images or name in masks or name.startswith("view ")
    ]
    tiles = []
    for number, image in enumerate(images[: most // (1 + len(pairs))].numpy()):
        has_text = reading.target_type != "none" and targets is not None and not isinstance(targets, dict)
        marks = {name: columns[name][number] for name in columns if isinstance(kinds.get(name), (Located, BoxLabels))}
        picture = _with_marks(picture_of(image), marks, kinds)
        tiles.append((picture, _target_text(cast(Any, targets)[number], names) if has_text else ""))
        for name in pairs:
            draw = _array_picture if name in masks else picture_of
            tiles.append((draw(columns[name][number].numpy()), name))
    return tiles


def _with_marks(picture: Image.Image, marks: Mapping[str, Any], kinds: Mapping[str, Kind]) -> Image.Image:
    """Draw boxes with their labels, and visible points in a colour for each place, at the size of a tile."""
    if not marks:
        return picture
    factor, picture = _SIDE / max(picture.size), _fitted(picture)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(9)
    for name, rows in marks.items():
        if isinstance(kinds[name], Points):
            for index in np.argwhere(rows.numpy()[..., 2] > 0):
                x, y, _ = (rows[tuple(index)] * factor).tolist()
                pen.ellipse((x - 1.5, y - 1.5, x + 1.5, y + 1.5), f"hsv({index[-1] * 137 % 360},100%,100%)")
        elif isinstance(kinds[name], Located):
            labels, kind = marks.get(f"{name}_labels"), kinds.get(f"{name}_labels")
            for number, box in enumerate((rows.numpy() * factor).tolist()):
                pen.rectangle(box, outline="lime")
                if labels is not None and isinstance(kind, BoxLabels):
                    pen.text((box[0] + 2, box[1]), kind.labeler.shown(int(labels[number])), "yellow", font)
    return picture


def _target_text(target: Any, names: Sequence[str] | None) -> str:
    if isinstance(target, str) or names is None:
        return str(target.tolist() if hasattr(target, "tolist") else target)
    if target.ndim == 0:
        return names[int(target)] if 0 <= int(target) < len(names) else "(none)"
    shares, labels = target.topk(min(2, len(target)))
    return ", ".join(f"{share:.0%} {names[label]}" for share, label in zip(shares, labels, strict=True) if share > 0.01)
