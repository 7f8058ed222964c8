"""`npy`, `npz` and safetensors content, read without pickle and without trusting the sizes that it states."""

from __future__ import annotations

import io
import json
import math
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wdsmodule.errors import Ambiguous, DataError, SampleError, listed, reraise_if_foreign
from wdsmodule.formats.names import SAFETENSORS, wildcards
from wdsmodule.sample import Limits

T = TypeVar("T")
_NPY = b"\x93NUMPY"
_SAFETENSORS_TYPES = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": "?",
    "BF16": "<u2",
}


def array_suffix(data: bytes) -> str | None:
    """Return the kind of array file that `data` is, if any."""
    if data.startswith((_NPY, b"PK\x03\x04")):
        return "npy" if data.startswith(_NPY) else "npz"
    return SAFETENSORS if data[4:9] == b"\0\0\0\0{" else None  # the length of its header, and then JSON


def load_array(data: bytes, name: str, limits: Limits) -> NDArray[np.generic] | None:
    """Return a read-only array. `name` picks one of several in a file, and gives None if that is not there."""
    try:
        if array_suffix(data) == SAFETENSORS:
            return _from_safetensors(data, name)
        if data.startswith(b"PK"):
            if (member := _from_archive(data, name, limits)) is None:
                return None
            data = member
        if not data.startswith(_NPY):
            raise SampleError("is not an npy, npz or safetensors array (a pickle is never loaded)")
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
    except Exception as error:  # numpy, zipfile and the codecs each have their own
        reraise_if_foreign(error)
        raise SampleError(f"is a damaged array: {error}") from None
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def array_shape(start: bytes, name: str, limits: Limits) -> tuple[int, ...] | None:
    """The beginning of an `npy` is enough, while an `npz` must be whole."""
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
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]
    return []


@lru_cache(maxsize=64)  # parsing it costs more than all the rest, and a data set has few distinct headers
def _header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    stream = io.BytesIO(header)
    old = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)


def _chosen(members: Mapping[str, T], name: str, suffix: str) -> T | None:
    if not name and len(members) > 1:
        choices = listed(f"{suffix}:{member}" for member in members)
        raise Ambiguous(f"holds several arrays. Set image_key to one of {choices}.")
    if not name or name in members:
        return members[name] if name else next(iter(members.values()))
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


def array_of_list(values: list[Any]) -> NDArray[Any] | None:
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
