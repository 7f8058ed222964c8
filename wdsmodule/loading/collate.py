"""Rows to a batch, in a worker. `sample_transform` and `collate_fn` get each sample finished, as the model would."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from wdsmodule.doubts import Notice, Remark
from wdsmodule.errors import ConfigError, listed
from wdsmodule.kinds.kind import Kind, Plain, type_of
from wdsmodule.kinds.pairs import widened
from wdsmodule.kinds.ragged import Ragged
from wdsmodule.loading.batch import Batch, with_views_gathered
from wdsmodule.loading.render import GEOMETRY, Rendering, Row
from wdsmodule.loading.shared_memory import ALIGNMENT, Slot
from wdsmodule.sample import Shape
from wdsmodule.transforms.finish import Finishing, Mixing, Widening
from wdsmodule.transforms.tokenizer import tokenize


class Collator:
    """Takes rows one at a time, and copies a recipe's pixels into `slot` while they are still in the CPU's cache."""

    def __init__(self, rendering: Rendering, slot: Slot | None = None, most_rows: int = 0) -> None:
        self._rendering = rendering
        self._batches = rendering.config.batches
        self._slot = slot
        self._most_rows = most_rows
        self._notices: set[Notice] = set()
        self._slot_arrays: dict[str, Slot] = {}  # views of the slot, for the columns of pixels that fit there
        self._used_bytes = 0
        self._image_columns = rendering.image_columns
        self.rows: list[Row] = []

    def add(self, row: Row) -> None:
        if self._batches.runs_users_code:
            row.values, row.pixel_columns = _transformed_sample(row, self._rendering, self._notices), {}
        elif self.rows:
            self._refuse_other_form(row, self.rows[0])
        else:
            self._lay_out_slot(row)
        for name, array in self._slot_arrays.items():
            pixels = array[len(self.rows)]
            pixels[...] = row.values[name]
            row.values[name] = pixels  # so that the decoded picture can be freed
        if row.notice:
            self._notices.add(row.notice)
        self.rows.append(row)

    def _refuse_other_form(self, row: Row, first: Row) -> None:
        for name in self._image_columns:
            form, first_form = _form(row.values[name]), _form(first.values[name])
            if form != first_form:
                are_stored_arrays = row.view is None and not self._rendering.recipe.is_users_code
                may_be_bucketed = are_stored_arrays and form[0] == first_form[0]
                buckets = " To batch arrays by their shape, set recipe='aspect_buckets'." if may_be_bucketed else ""
                raise ConfigError(
                    f"{row.origin}: sample {row.key!r} gives {form}, but {first.key!r} in the same batch gives "
                    f"{first_form}. Give the split a transform that returns one type and shape, pass collate_fn=list, "
                    f"or use a batch of 1 (to evaluate, on a count that the ranks divide).{buckets}"
                )

    def _lay_out_slot(self, first: Row) -> None:
        for name in first.pixel_columns:
            shape = self._most_rows, *first.values[name].shape
            end = self._used_bytes + math.prod(shape)
            if self._slot is not None and end <= len(self._slot):
                self._slot_arrays[name] = self._slot[self._used_bytes : end].reshape(shape)
                self._used_bytes = end

    def batch(self, mix_seed: int = 0) -> Batch:
        rows, batches = self.rows, self._batches
        if not rows:
            return Batch()
        if batches.runs_users_code:
            self._rendering.seed_users_code(mix_seed + rows[0].seed)
        columns = self._tokenized()
        if batches.collate_fn is not None:
            samples = [{**row.values, **_row_of(columns, number)} for number, row in enumerate(rows)]
            return Batch(len(rows), {"image": batches.collate_fn(samples)}, form="collated", notices=self._notices)

        names = rows[0].values
        if batches.runs_users_code:  # sample_transform may give each sample other keys
            names = dict.fromkeys(name for row in rows for name in row.values)
        columns = {name: columns[name] if name in columns else self._column(name) for name in names} | columns
        if batches.output == "dict" and not batches.runs_users_code:
            columns = dict.fromkeys([self._image_columns[0], "target", "key"]) | columns | self._further_columns()
        views = None if batches.runs_users_code else self._rendering.recipe.view_columns
        batch = Batch(len(rows), columns, view_columns=views, form=batches.output, notices=self._notices)
        self._draw_finishing(batch, Random(mix_seed))
        self._leave_masks_narrow(batch)
        batch.slot_bytes = self._used_bytes
        return batch

    def _tokenized(self) -> dict[str, Any]:
        if self._batches.tokenizer is None:
            return {}
        captions = [row.values["target"] for row in self.rows]
        return {"target": tokenize(self._batches.tokenizer, captions), "caption": captions}

    def _column(self, name: str) -> Any:
        values, kind = [row.values.get(name) for row in self.rows], self._rendering.kinds.get(name)
        if self._batches.runs_users_code:
            return _column_after_users_code(name, self.rows, kind, self._notices)
        if name in self._slot_arrays:
            return self._slot_arrays[name][: len(values)]
        if name in self._image_columns and not isinstance(values[0], np.ndarray):  # as the user's transform gave it
            return default_collate(list(map(_as_plain_tensor, values)))
        kind = kind or self._rendering.kinds["image"]  # a column without a kind is one of the image's views
        if name == "target" and self._batches.target_transform is not None:
            return default_collate(values)
        try:
            return kind.collate(values, self._notices)
        except ConfigError as error:  # the values differ in shape
            shapes = [np.shape(row.values[name]) for row in self.rows]
            odd = self.rows[min(reversed(range(len(shapes))), key=lambda place: shapes.count(shapes[place]))]
            raise ConfigError(f"{odd.origin}: sample {odd.key!r} is unlike the others. {error}") from None

    def _further_columns(self) -> dict[str, Any]:
        rows = self.rows
        columns: dict[str, Any] = {"key": [row.key for row in rows]}
        if self._rendering.pads:
            columns["padding"] = np.array([row.is_padding for row in rows])
        if self._batches.target_dropout:
            columns["dropped"] = np.array([row.dropped for row in rows])
        if geometries := [row.geometry for row in rows if row.geometry]:
            if len(geometries) < len(rows):
                raise ConfigError(f"Only some arrays of {rows[0].origin} have {GEOMETRY}. Store it for all.")
            columns |= {name: np.array([geometry[name] for geometry in geometries], np.int64) for name in GEOMETRY}
        return columns

    def _draw_finishing(self, batch: Batch, rng: Random) -> None:
        """Gather the batch's erasing and draw its mixing, for the feeder. Finished images are mixed right here."""
        finishings: dict[str, Finishing] = {}
        for name in self.rows[0].pixel_columns:
            finishings[name], patch_values = Finishing.of([row.pixel_columns[name] for row in self.rows])
            if patch_values:
                room = self._room_for((sum(values.size for values in patch_values),), np.dtype(np.float32))
                batch.noise[name] = np.concatenate(patch_values, axis=None, out=room)
        batch.finishing |= finishings
        recipe = self._rendering.recipe
        view = next((row.view for row in self.rows if row.view), None)
        if view is None or not recipe.mixes or not self._rendering.training or not self._rendering.may_mix:
            return
        shape = _size_to_mix(batch.columns.get("image")) if recipe.is_users_code else view.shape
        mixing = recipe.draw_mixing(shape, self._rendering.mixed_columns, rng)
        if "image" in finishings:
            finishings["image"].mixing = mixing
        else:
            _mix_finished_images(batch.columns, mixing, shape)

    def _leave_masks_narrow(self, batch: Batch) -> None:
        for name in () if self._batches.runs_users_code else self._rendering.masks:
            masks = batch.columns[name]
            if masks.dtype.kind in "iu" and masks.itemsize < 8:
                batch.columns[name] = self._room_for(masks.shape, masks.dtype)
                batch.columns[name][...] = masks
                batch.finishing[name] = Widening()

    def _room_for(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return an empty array in the slot, behind the pixels, or else in memory of its own."""
        start = self._used_bytes + -self._used_bytes % ALIGNMENT
        end = start + dtype.itemsize * math.prod(shape)
        if self._slot is None or end > len(self._slot):
            return np.empty(shape, dtype)
        self._used_bytes = end
        return self._slot[start:end].view(dtype).reshape(shape)


def _form(value: Any) -> str | tuple[Any, ...]:
    return (value.dtype, tuple(value.shape)) if isinstance(value, (np.ndarray, torch.Tensor)) else type(value).__name__


def _as_plain_tensor(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value


def _row_of(column: Any, number: int) -> Any:
    if isinstance(column, Mapping):
        return {name: _row_of(part, number) for name, part in column.items()}
    return column[number]


def _transformed_sample(row: Row, rendering: Rendering, notices: set[Notice]) -> dict[str, Any]:
    """Return a row's dict after `sample_transform`, with its final target."""
    batches, sample = rendering.config.batches, _as_dict(row, rendering)
    rendering.seed_users_code(row.seed)
    if batches.sample_transform is not None:
        given = set(sample)
        sample = batches.sample_transform(sample)
        if not isinstance(sample, Mapping):
            raise ConfigError(f"sample_transform returned a {type(sample).__name__}. Return the sample's dict.")
        sample = dict(sample)
        _check_keys(sample, given, rendering, notices)
    if "target" in sample:
        sample["target"] = _as_tensor(rendering.final_target(sample["target"], dropped=row.dropped))
    if batches.target_dropout:
        sample["dropped"] = row.dropped
    if rendering.pads:
        sample["padding"] = row.is_padding
    return sample


def _as_dict(row: Row, rendering: Rendering) -> dict[str, Any]:
    sample = {**row.values, "key": row.key}
    sample |= {name: widened(sample[name]) for name in rendering.masks}
    sample |= {name: pending.finished(sample[name]) for name, pending in row.pixel_columns.items()}
    sample |= {name: torch.tensor(pair) for name, pair in (row.geometry or {}).items()}
    tensors = {name: _as_tensor(value) for name, value in sample.items()}
    return with_views_gathered(tensors, rendering.recipe.view_columns)


def _check_keys(sample: dict[str, Any], given: set[str], rendering: Rendering, notices: set[Notice]) -> None:
    batches = rendering.config.batches
    is_tuple = batches.output == "tuple" and batches.collate_fn is None
    needs = {
        "output='tuple'": ["image", "target"] if is_tuple else [],
        "the recipe's mixing": ["image", "target"] if rendering.recipe.mixes else [],
        "tokenizer": ["target"] if batches.tokenizer is not None else [],
        "target_transform": ["target"] if batches.target_transform is not None else [],
        "target_dropout": ["target"] if batches.target_dropout and rendering.training else [],
    }
    for argument, names in needs.items():
        if lacking := [name for name in names if name not in sample]:
            raise ConfigError(
                f"sample_transform returned {listed(sample)}, but {argument} needs {lacking}. Keep those keys"
                + (", or set output='dict'." if is_tuple else ".")
            )
    if is_tuple and (added := [name for name in sample if name not in given]):
        notices.add(Remark(f"sample_transform adds {listed(added)}, which only output='dict' delivers."))


def _column_after_users_code(name: str, rows: Sequence[Row], kind: Kind | None, notices: set[Notice]) -> Any:
    """Collate by what the values are, since the user's code may have made anything of them."""
    values = [row.values.get(name) for row in rows]
    if any(name not in row.values for row in rows):
        notices.add(Remark(f"Only some samples have {name!r} after sample_transform, so the others get None."))
        return values
    if kind is not None and kind.is_ragged:
        return _ragged(values)
    if isinstance(values[0], (bool, int, float)):
        return (kind if isinstance(kind, Plain) else Plain(name, type_of(values[0]))).collate(values, notices)
    if not _holds_tensors(values[0]):
        return values
    try:
        return default_collate(values)
    except RuntimeError as error:
        if isinstance(kind, Plain):
            return values
        raise ConfigError(f"The values of {name!r} cannot be stacked: {error}. Pad them in a collate_fn.") from None


def _ragged(values: list[Any]) -> Any:
    """Join tensors that still have the form in which the user's code got them."""
    forms = {(type(value), value.dtype, value.shape[1:]) if torch.is_tensor(value) else None for value in values}
    are_boxes = all(str(getattr(value, "format", "")).endswith(".XYXY") for value in values)
    if len(forms) > 1 or None in forms or not (are_boxes or type(values[0]) is torch.Tensor):
        return values
    return Ragged.joined([Ragged.of(value.numpy(), *([value.canvas_size] if are_boxes else ())) for value in values])


def _size_to_mix(images: Any) -> Shape:
    if getattr(images, "ndim", 0) != 4:
        raise ConfigError(
            "The recipe mixes images, so train_transform must return one image. Set mixup_alpha and cutmix_alpha to 0."
        )
    return images.shape[2], images.shape[3]


def _mix_finished_images(columns: dict[str, Any], mixing: Mixing, shape: Shape) -> None:
    images = columns["image"]
    if not isinstance(images, torch.Tensor) or images.shape[-2:] != shape:
        raise ConfigError("The recipe mixes images, so sample_transform must keep their size. Choose another recipe.")
    mixing.apply_on_host(images.numpy())
    columns |= mixing.mixed_columns(columns, len(images))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Ragged):
        return value.tensors()[0]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value if value.flags.writeable else value.copy())
    return value


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_tensors, value.values()))
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensors, value))
    return isinstance(value, (torch.Tensor, np.ndarray))
