"""A sample's fields as text, JSON, arrays or the bytes of an image. No pickle is loaded, and no stated size trusted."""

from __future__ import annotations

import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wdsmodule.errors import Ambiguous, DataError, SampleError, listed, reraise_if_foreign
from wdsmodule.formats.names import (
    MEDIA_KINDS,
    PICKLE_SUFFIXES,
    SAFETENSORS,
    column_name,
    field_kind,
    spellings,
    suffix,
    wildcards,
)
from wdsmodule.sample import GIB, Limits, Sample
from wdsmodule.text import decode_text, legacy_text_in

T = TypeVar("T")
_NPY = b"\x93NUMPY"
_TENBIN = b"~TenBin~"
_SAFETENSORS_TYPES = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": "?",
    "BF16": "<u2",
}

_MOST_JSON_LEVELS = 100  # deeper values could not be passed between processes
ABSENT = object()
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_BINARY = re.compile(rb"(?!\xff\xfe|\xfe\xff).{0,1024}?[\x00-\x08\x0e-\x1a]", re.DOTALL)  # UTF-16 has such bytes too
_MOST_LABEL_BYTES = 16
_decode_label = lru_cache(maxsize=1 << 15)(decode_text)  # labels repeat, and decoding one costs more than reading it


def array_suffix(data: bytes) -> str | None:
    """Return the kind of array file that `data` is, if any."""
    if data.startswith((_NPY, b"PK\x03\x04")):
        return "npy" if data.startswith(_NPY) else "npz"
    if data.startswith(_TENBIN):
        return "ten"
    return SAFETENSORS if data[4:9] == b"\0\0\0\0{" else None  # the length of its header, and then JSON


def load_array(data: bytes, name: str, limits: Limits) -> NDArray[np.generic] | None:
    """Return a read-only array. `name` picks one of several in a file, and gives None if that is not there."""
    try:
        if array_suffix(data) == SAFETENSORS:
            return _from_safetensors(data, name)
        if data.startswith(_TENBIN):
            return _chosen(_tenbin_arrays(data), name, "ten")
        if data.startswith(b"PK"):
            if (member := _from_archive(data, name, limits)) is None:
                return None
            data = member
        if not data.startswith(_NPY):
            raise SampleError("is not an npy, npz, ten or safetensors array (a pickle is never loaded)")
        length_bytes = 2 if data[6] == 1 else 4
        start = 8 + length_bytes + int.from_bytes(data[8 : 8 + length_bytes], "little")
        shape, fortran_order, dtype = _header(data[: min(start, 1 << 14)])
        if dtype.kind not in "biufc" or dtype.char in "gG":
            raise SampleError(f"holds dtype {dtype}, not plain numbers (pickled objects are never loaded)")
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize > len(data) - start:
            raise SampleError(f"is truncated: {len(data) - start:,} bytes cannot hold {dtype} {shape}")
        array = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape, order="F" if fortran_order else "C")
    except DataError:
        raise
    except Exception as error:  # numpy, zipfile and the codecs each raise other types
        reraise_if_foreign(error)
        raise SampleError(f"is a damaged array: {error}") from None
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def array_shape(start: bytes, name: str, limits: Limits) -> tuple[int, ...] | None:
    """Return the shape of a stored array. `start` may be just the beginning of an `npy`, but must be a whole `npz`."""
    if start.startswith(_NPY + b"\x01"):
        with suppress(ValueError):
            return _header(start[: 10 + int.from_bytes(start[8:10], "little")])[0]
    array = load_array(start, name, limits)
    return None if array is None else array.shape


def array_names(data: bytes) -> list[str]:
    """Return the names within an `npz` or safetensors file, and none for anything else."""
    if array_suffix(data) == SAFETENSORS:
        with suppress(ValueError):
            return list(_safetensors_header(data)[0])
    if data.startswith(_TENBIN):
        with suppress(ValueError, TypeError, IndexError):
            arrays = _tenbin_arrays(data)
            return list(arrays) if len(arrays) > 1 else []
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]
    return []


@lru_cache(maxsize=64)  # parsing a header is the slowest part of loading, and a data set has few distinct ones
def _header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    stream = io.BytesIO(header)
    old = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)


def _chosen(members: Mapping[str, T], name: str, suffix: str) -> T | None:
    if not name and len(members) > 1:
        choices = listed(f"{suffix}:{member}" for member in members)
        raise Ambiguous(f"holds several arrays. Set image_key to one of {choices}.")
    if not name:
        return next(iter(members.values()))
    if name in members:
        return members[name]
    matching = list(filter(wildcards(name).fullmatch, members))
    if len(matching) > 1:
        raise Ambiguous(f"has several arrays that fit {name!r}. After the colon, write one of {listed(matching)}.")
    return members[matching[0]] if matching else None


def _safetensors_header(data: bytes) -> tuple[dict[str, Any], int]:
    """Return each tensor's description, and where their offsets count from."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    header.pop("__metadata__", None)
    return header, start


def _from_safetensors(data: bytes, name: str) -> NDArray[Any] | None:
    header, start = _safetensors_header(data)
    if (tensor := _chosen(header, name, SAFETENSORS)) is None:
        return None
    if tensor["dtype"] not in _SAFETENSORS_TYPES:
        raise SampleError(f"holds dtype {tensor['dtype']}, which numpy lacks. Store it as float16")
    first, end = tensor["data_offsets"]
    content = memoryview(data)[start:][first:end]
    array = np.frombuffer(content, _SAFETENSORS_TYPES[tensor["dtype"]]).reshape(tensor["shape"])
    # bfloat16 is the upper half of a float32.
    return (array.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else array


def _tenbin_arrays(data: bytes) -> dict[str, NDArray[Any]]:
    """Read WebDataset's own format. Its arrays are named by their places.

    The library's reader follows a negative length for ever, and fails on scalars and on uint32.
    """
    chunks, start = [], 0
    while start < len(data):
        size = int.from_bytes(data[start + 8 : start + 16], "little")
        if not data.startswith(_TENBIN, start) or start + 16 + size > len(data):
            raise ValueError(f"its chunk at byte {start:,} is cut short")
        chunks.append(memoryview(data)[start + 16 :][:size])
        start += 16 + size + -size % 64
    arrays = {}
    for number, (header, content) in enumerate(zip(chunks[::2], chunks[1::2], strict=True)):
        dtype, (axes, *shape) = bytes(header[:8]).rstrip(b"\0").decode(), np.frombuffer(header[16:], "<i8").tolist()
        if not re.fullmatch(r"[fiu][1248]", dtype):
            raise ValueError(f"it holds the dtype {dtype!r}")
        arrays[str(number)] = np.frombuffer(content, f"<{dtype}").reshape(shape[:axes])
    return arrays


def _array_of_list(values: list[Any]) -> NDArray[Any] | None:
    """Return nested lists of numbers as int64 or float32, and None for other lists."""
    try:
        array = np.array(values)
    except ValueError:
        raise SampleError("has lists of unequal lengths where an array should be") from None
    if array.dtype.kind not in "bif" or not array.size:
        return None
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _from_archive(data: bytes, name: str, limits: Limits) -> bytes | None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        if (info := _chosen(members, name, "npz")) is None:
            return None
        limits.check_member(info.filename, info.file_size)
        with archive.open(info) as member:
            return member.read(info.file_size)


def _lookup(document: Any, path: str) -> Any:
    """Follow a dotted path. A key that has dots itself, or another letter case, is found too.

    In a list of objects, it gives a list with the value of each, or None for one that lacks it.
    """
    if isinstance(document, list) and all(isinstance(item, dict) for item in document):
        values = [_lookup(item, path) for item in document]
        if values and all(value is ABSENT for value in values):
            return ABSENT
        return [None if value is ABSENT else value for value in values]
    if not isinstance(document, dict):
        return ABSENT
    if path in document:
        return document[path]
    for name, value in document.items():
        if column_name(name) == column_name(path):
            return value
    head, dot, rest = path.partition(".")
    return _lookup(_lookup(document, head), rest) if dot else ABSENT


def _depth(document: Any) -> int:
    depth, level = 0, [document]
    while containers := [value for value in level if isinstance(value, (dict, list))]:
        depth += 1
        level = [item for parent in containers for item in (parent.values() if isinstance(parent, dict) else parent)]
    return depth


def _is_pickle(field: str, data: bytes) -> bool:
    return suffix(f".{field}") in PICKLE_SUFFIXES or bool(_PICKLE.match(data))


class Fields:
    """One sample's fields, parsed when they are asked for."""

    __slots__ = ("_documents", "limits", "sample")

    def __init__(self, sample: Sample, limits: Limits) -> None:
        self.sample = sample
        self.limits = limits
        self._documents: dict[str, Any] = {} if sample.document is None else {"json": sample.document}

    def data(self, field: str) -> bytes:
        data = self.sample.fields[field]
        if not (field.endswith(".gz") and data):
            return data
        try:
            stream = zlib.decompressobj(wbits=31)
            data = stream.decompress(data, int(self.limits.max_member_gb * GIB) + 1)
        except zlib.error as error:
            raise SampleError(f"has damaged gzip data in {field!r}: {error}") from None
        self.limits.check_member(field, len(data))
        if not stream.eof:
            raise SampleError(f"has truncated gzip data in {field!r}")
        return data

    def text(self, field: str) -> str:
        if _is_pickle(field, self.sample.fields[field]):
            raise Ambiguous(f"has a pickle in {field!r}, which is never loaded. Store its value as text, JSON or npy.")
        data = self.data(field)
        text, legacy = _decode_label(data) if len(data) <= _MOST_LABEL_BYTES else decode_text(data)
        if legacy:
            self.sample.notice = legacy_text_in("The data")
        return text

    def document(self, field: str) -> Any:
        if field not in self._documents:
            try:
                document = json.loads(text := self.text(field))
            except (ValueError, RecursionError) as error:
                reraise_if_foreign(error)
                raise SampleError(f"has invalid JSON in {field!r}: {error}") from None
            if text.count("[") + text.count("{") > _MOST_JSON_LEVELS and _depth(document) > _MOST_JSON_LEVELS:
                raise SampleError(f"has JSON in {field!r} that is nested deeper than the limit of {_MOST_JSON_LEVELS}")
            self._documents[field] = document
        return self._documents[field]

    def present(self, name: str) -> str | None:
        """Return the field that a name means, if the sample has it."""
        fields = self.sample.fields
        for field in spellings(name):
            if field in fields:
                return field
        return None

    def value(self, field: str, path: str, *, is_file: bool) -> Any:
        """Return a field or what `path` names within it, or else ABSENT. `is_file` asks for image bytes or an array."""
        kind = field_kind(field)
        if kind == "json" or (path and not is_file and kind not in MEDIA_KINDS):
            value = _lookup(self.document(field), path) if path else self.document(field)
            if is_file and isinstance(value, list):
                value = _array_of_list(value)
            return value if not is_file or isinstance(value, np.ndarray) else ABSENT
        if not is_file and kind not in MEDIA_KINDS:
            is_binary = kind == "other" and _BINARY.match(self.data(field)) and not _is_pickle(field, self.data(field))
            return self.data(field) if is_binary else self.text(field)
        data = self.data(field)
        may_be_either = is_file and (kind != "image" or field == "image")
        if kind == "array" or (may_be_either and array_suffix(data)):
            array = load_array(data, path, self.limits)
            return ABSENT if array is None else array
        return data
