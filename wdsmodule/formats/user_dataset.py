"""A user's map-style Dataset as a source. Its items are encoded as a shard would hold them."""

from __future__ import annotations

import copy
import io
import json
import multiprocessing
import os
import traceback
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

import numpy as np
from PIL import Image, ImageOps

from wdsmodule.doubts import Remark
from wdsmodule.errors import ConfigError, SampleError, listed
from wdsmodule.formats.identities import file_identities
from wdsmodule.formats.names import UNNAMED_TARGET, fields_named, is_media_field
from wdsmodule.formats.source import (
    ALL_BYTES,
    Contents,
    DeclaredNames,
    Fingerprints,
    ReadOptions,
    Seeds,
    Source,
    Storage,
    Wanted,
    everything,
)
from wdsmodule.formats.volume import read_file
from wdsmodule.hashing import digest_of, hash_of_text, hashed
from wdsmodule.ids import Ids, locate, starts_of
from wdsmodule.sample import BadSample, Sample
from wdsmodule.seeding import DRAWS_OF_DATASETS, UsersGenerators, globals_preserved, seed_globals

_IMAGE_NAMES = ("image", "img", "pixel_values")


def object_sources(dataset: Any, options: ReadOptions) -> list[ObjectSource]:
    """A ConcatDataset whose members differ in their classes is read as a list, so that labels follow the names."""
    if _is_a(dataset, "ConcatDataset") and len(_class_lists(dataset)) > 1:
        return [source for member in dataset.datasets for source in object_sources(member, options)]
    return [ObjectSource(dataset, options)]


class ObjectSource(Source):
    """Only the Dataset's type, length and class names are known, so nothing else about it is noticed or cached."""

    def __init__(self, dataset: Any, options: ReadOptions) -> None:
        self._dataset = dataset
        self._options = options
        self._dataset_generators = UsersGenerators(dataset)
        self._revision = uuid4().hex
        self._named_fields = fields_named(*options.value_fields, *options.file_fields, *options.extra_fields)
        self.origin = f"{type(dataset).__name__} of {len(dataset):,} samples"
        self.block_sizes = np.array([len(dataset)], np.int64)
        self.fingerprints = Fingerprints.of_content(digest_of(type(dataset).__name__, len(dataset)))
        self.contents = Contents(is_costly_to_scan=True)
        self.declared_names, *others = _class_lists(dataset)
        if others:
            raise ConfigError(
                f"{self.origin} joins Datasets whose classes differ, so one label means several. Give a list with a "
                "Subset of each instead."
            )
        self.storage = Storage("Dataset")

    def read(self, ids: Ids, wanted: Wanted = everything) -> list[Sample | BadSample]:
        return self.read_seeded(ids, wanted, ids.tolist())

    def read_seeded(self, ids: Ids, wanted: Wanted, seeds: Seeds) -> list[Sample | BadSample]:
        # A Dataset that opens its file on first use must not do so before the workers are forked.
        is_worker = multiprocessing.current_process().daemon
        dataset = self._dataset if is_worker else copy.copy(self._dataset)
        with globals_preserved():
            pairs = zip(ids.tolist(), seeds, strict=True)
            return [self._sample(dataset, number, seed, wanted) for number, seed in pairs]

    def _sample(self, dataset: Any, number: int, seed: int, wanted: Wanted) -> Sample | BadSample:
        seed_globals(seed + DRAWS_OF_DATASETS)
        self._dataset_generators.seed(seed + DRAWS_OF_DATASETS)
        try:
            item = dataset[number]
            values = _named(item)
            sample = Sample(self.origin, str(values.pop("__key__", number)), {}, notice=self._unused_items(item))
            self._fill(sample, values, wanted)
            return sample
        except SampleError as error:
            return BadSample(self.origin, str(number), str(error))
        except OSError as error:
            *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
            if not str(innermost.f_globals.get("__name__")).startswith("PIL."):
                raise  # the Dataset's own code has failed
            return BadSample(self.origin, str(number), f"cannot be decoded: {error}")

    def _unused_items(self, item: Any) -> Remark | None:
        places = map(str, range(2, len(item))) if isinstance(item, (tuple, list)) else ()
        named = {field.partition(".")[0] for field in self._named_fields}
        if unused := [place for place in places if place not in named]:
            return Remark(
                f"{self.origin} gives {len(item)} items for each, and batches hold the first two. To get the others, "
                f"set output='dict' and extras={unused}."
            )
        return None

    def _fill(self, sample: Sample, values: dict[str, Any], wanted: Wanted) -> None:
        fields, document = sample.fields, {}
        image_name = self._image_name(values)
        for name, value in values.items():
            if name == image_name:
                field = name.lower() if self._options.main_field else "image"
                field = "npy" if field == "image" and _is_array(value) and _as_picture(value) is None else field
                fields[field] = self._encoded(value, wanted) if wanted(field) else b""
            elif _are_boxes(value):
                document[name] = _as_plain(value)
            elif isinstance(value, Image.Image) and name in self._options.extra_fields:
                document[name] = np.array(value)
            elif isinstance(value, (Image.Image, bytes)) or self._is_paired_picture(name, value):
                fields[name.lower()] = self._encoded(value, wanted) if wanted(name.lower()) else b""
            elif _is_array(value) and (array := _as_array(value)).dtype.kind in "biufc":
                is_doubled = array.dtype == np.float64 and name not in self._options.extra_fields
                # The array is copied, since the Dataset may reuse its buffer and a transform may write to it.
                document[name] = array.astype(np.float32 if is_doubled else array.dtype)
            elif isinstance(value, dict) and not self._is_asked_whole(name):
                document[name] = {str(key): self._member(f"{name}.{key}", item) for key, item in value.items()}
            else:
                document[name] = _as_json(value)
        sample.document = document
        fields["json"] = json.dumps(document if wanted is everything else {}, default=_as_plain).encode()

    def _is_asked_whole(self, name: str) -> bool:
        return any(field.removeprefix("json:") in (name, "json") for field in self._options.value_fields)

    def _member(self, key: str, value: Any) -> Any:
        """A mask stays an array, since making lists of its pixels would take seconds."""
        is_large = getattr(value, "ndim", 0) >= 2 and not _are_boxes(value)
        is_asked_as_is = any(field.endswith(key) for field in self._options.extra_fields)
        return _as_array(value).copy() if is_large and not is_asked_as_is else _as_json(value)

    def _is_paired_picture(self, name: str, value: Any) -> bool:
        is_paired = name in self._options.file_fields and name not in self._options.value_fields
        if type(value).__name__ == "Mask":
            return False
        return is_paired and getattr(value, "ndim", 0) == 3 and 3 in value.shape and _as_picture(value) is not None

    def _image_name(self, values: dict[str, Any]) -> str | None:
        if main_field := self._options.main_field:
            return next((name for name in values if name.lower() == main_field.lower()), None)
        named = [name for name in values if name.lower() in _IMAGE_NAMES or is_media_field(name.lower())]
        named = [name for name in named if name.lower() not in self._named_fields] or named
        pictures = [name for name, value in values.items() if isinstance(value, Image.Image)]
        candidates = named or pictures or [name for name, value in values.items() if _is_array(value)]
        if len(candidates) != 1:
            choices = listed(candidates or values)
            raise ConfigError(
                f"{self.origin} does not say which value is its image. Set image_key to one of {choices}."
            )
        return candidates[0]

    def _encoded(self, value: Any, wanted: Wanted) -> bytes:
        if isinstance(value, Mapping):  # an image that `datasets` has not decoded
            value = value.get("bytes") or value.get("path")
        if isinstance(value, (bytes, bytearray, memoryview)):
            return bytes(value)
        if isinstance(value, (str, os.PathLike)):
            return read_file(os.fspath(value), ALL_BYTES, self._options.limits)
        if not isinstance(value, Image.Image) and not _is_array(value):
            raise SampleError(f"has a {type(value).__name__} where an image or array should be")
        buffer = io.BytesIO()
        picture = _as_picture(value)
        if picture is None:
            np.save(buffer, _as_array(value), allow_pickle=False)
            return buffer.getvalue()
        if self._options.exif_transpose and "exif" in picture.info:
            picture = ImageOps.exif_transpose(picture)
        is_stored = wanted is everything  # `pack` and `dump` store the bytes; loading needs only the quickest form
        if picture.mode in ("RGB", "L") and not is_stored:
            picture.save(buffer, "PPM")
        elif picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
            picture.save(buffer, "PNG", compress_level=6 if is_stored else 0)
        else:
            picture.save(buffer, "TIFF")
        return buffer.getvalue()

    def identities(self, ids: Ids) -> Ids:
        return _identities(self._dataset, ids)

    def revision(self, *, of_images: bool = False) -> str:
        return self._revision


def _is_a(dataset: Any, wrapper: str) -> bool:
    """Recognise torch's wrappers without importing torch. A subclass that makes its own items may change the labels."""
    maker = next(kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind))
    return maker.__name__ == wrapper and maker.__module__.startswith("torch.")


def _identities(dataset: Any, ids: Ids) -> Ids:
    if any(kind.__name__ == "Subset" for kind in type(dataset).__mro__) and hasattr(dataset, "indices"):
        return _identities(dataset.dataset, np.asarray(dataset.indices, np.int64)[ids])
    if _is_a(dataset, "ConcatDataset"):
        members, within = locate(starts_of(list(map(len, dataset.datasets))), ids)
        identities = np.empty(len(ids), np.int64)
        for number, member in enumerate(dataset.datasets):
            identities[members == number] = _identities(member, within[members == number])
        return identities
    if type(dataset).__name__ in ("ImageFolder", "DatasetFolder") and hasattr(dataset, "samples"):
        return file_identities(os.getcwd(), (os.fspath(dataset.samples[number][0]) for number in ids.tolist()))
    if type(dataset).__module__ == "datasets.arrow_dataset":
        rows = ids if dataset._indices is None else dataset._indices.column(0).to_numpy()[ids]
        return _identities_of_rows(dataset.data)[rows]
    return hashed(id(dataset), ids).view(np.int64)


def _identities_of_rows(table: Any) -> Ids:
    """Identify the rows of a table of `datasets` by their places in a file or in memory, which a selection keeps."""
    if hasattr(table, "blocks"):
        return np.concatenate([_identities_of_rows(blocks[0]) for blocks in table.blocks])
    if hasattr(table, "path"):
        start = sum(arguments[0] for name, arguments, _ in table.replays if name == "slice")
        return hashed(hash_of_text(os.path.realpath(table.path)), start + np.arange(len(table))).view(np.int64)
    chunks = [chunk for chunk in max(table.columns, key=lambda column: column.nbytes).chunks if len(chunk)]
    places = [(next(filter(None, chunk.buffers())).address, chunk.offset + np.arange(len(chunk))) for chunk in chunks]
    return np.concatenate([np.empty(0, np.int64), *(hashed(*place).view(np.int64) for place in places)])


def _class_lists(dataset: Any) -> list[DeclaredNames]:
    """Return the distinct class lists of a Dataset, or of those within torch's wrappers."""
    if (declared := _declared_names(dataset)) != DeclaredNames():
        return [declared]
    members = (
        [dataset.dataset] if _is_a(dataset, "Subset") else dataset.datasets if _is_a(dataset, "ConcatDataset") else []
    )
    lists = [names for member in members for names in _class_lists(member)]
    return list({repr(names): names for names in lists}.values()) or [declared]


def _named(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping) and not item.keys() <= {"bytes", "path"}:
        return {str(name): value for name, value in item.items()}
    image, *rest = item if isinstance(item, (tuple, list)) else [item]
    return {"image": image, **dict(zip([UNNAMED_TARGET, *map(str, range(2, len(rest) + 1))], rest, strict=False))}


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    return np.asarray(value)


def _as_picture(value: Any) -> Image.Image | None:
    """Return uint8 pixels as an image, or None for any other array, which gets no recipe.

    An ambiguous shape has its channels last in an array, and first in a tensor.
    """
    if isinstance(value, Image.Image):
        return value
    pixels = _as_array(value)
    if pixels.dtype != np.uint8 or pixels.ndim not in (2, 3):
        return None
    pixels = np.atleast_3d(pixels)
    if pixels.shape[0] in (1, 3, 4) and (
        pixels.shape[2] not in (1, 3, 4) or (hasattr(value, "detach") and value.ndim == 3)
    ):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] not in (1, 3, 4):
        return None
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _are_boxes(value: Any) -> bool:
    return hasattr(value, "canvas_size") and hasattr(value, "format")


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_as_plain))


def _as_plain(value: Any) -> Any:
    if _are_boxes(value):
        return {"format": value.format.value.lower(), "boxes": value.tolist()}
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _declared_names(dataset: Any) -> DeclaredNames:
    """Find the class names: `datasets` has them in the feature of each column, and torchvision in `classes`."""
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        by_column = {name: list(feature.names) for name, feature in features.items() if hasattr(feature, "names")}
        return DeclaredNames(by_column=by_column, columns=list(features))
    names = getattr(dataset, "classes", None)
    if not isinstance(names, (list, tuple)) or not names or getattr(dataset, "target_transform", None) is not None:
        return DeclaredNames()
    return DeclaredNames(by_column={UNNAMED_TARGET: list(map(str, names))})
