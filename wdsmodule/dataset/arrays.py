"""`npy` and `npz` content, read without pickle and without trusting the sizes that it states."""

from __future__ import annotations

import io
import math
import zipfile
from contextlib import suppress
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from wdsmodule.errors import Ambiguous, DataError, SampleError, listed, reraise_if_foreign
from wdsmodule.sample import Limits

_NPY = b"\x93NUMPY"
ARRAY_MAGIC = (_NPY, b"PK\x03\x04")


def load_array(data: bytes, name: str, limits: Limits) -> NDArray[np.generic] | None:
    """Return a read-only array. `name` picks one of several in an `npz`, and gives None if that is not there."""
    try:
        if data.startswith(b"PK"):
            if (member := _from_archive(data, name, limits)) is None:
                return None
            data = member
        if not data.startswith(_NPY):
            raise SampleError("is not an npy or npz array (a pickle is never loaded)")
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
    """Return the names within an `npz`, and none for anything else."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]
    return []


@lru_cache(maxsize=64)  # parsing it costs more than all the rest, and a data set has few distinct headers
def _header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    stream = io.BytesIO(header)
    old = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)


def _from_archive(data: bytes, name: str, limits: Limits) -> bytes | None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        if not name and len(members) > 1:
            choices = listed(f"npz:{member}" for member in members)
            raise Ambiguous(f"holds several arrays. Set image_key to one of {choices}.")
        if name and name not in members:
            return None
        info = members[name or next(iter(members))]
        limits.check_member(info.filename, info.file_size)
        with archive.open(info) as member:
            return member.read(info.file_size)
