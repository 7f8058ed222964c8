"""How a batch's large arrays get from a worker to the training process.

Pixels, erasing noise and stored arrays return through a ring of slots that is mapped once, since fresh shared pages
for every batch cost more than resizing does.
"""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from wdsmodule.errors import DataError

_SHARED_MEMORY = "/dev/shm"
_LARGE_COLUMN_BYTES = 1 << 20
ALIGNMENT = 64
_PIPE_BYTES = 1 << 16  # smaller arrays travel through the pipe

Slot = NDArray[np.uint8]


def shared(tensor: torch.Tensor) -> torch.Tensor:
    """Move a tensor to shared memory after a look at the free space, since torch may fail with a bus error."""
    free = shutil.disk_usage(_SHARED_MEMORY).free if os.path.isdir(_SHARED_MEMORY) else None
    try:
        if free is None or tensor.nbytes <= free:
            return tensor.share_memory_()
    except RuntimeError:
        pass
    raise DataError(
        f"{_SHARED_MEMORY} has {(free or 0) / 2**20:,.0f} MiB free, and passing batches between processes needs "
        f"{tensor.nbytes / 2**20:,.0f} MiB more. Enlarge it (docker run --shm-size=8g, or a memory-backed emptyDir "
        "in Kubernetes), or lower num_workers or the batch size. With num_workers=0 none is needed."
    )


class SharingPickler(ForkingPickler):
    """Moves each tensor of a batch to shared memory with `shared`, so that a full /dev/shm gives a clear error."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_dense(value) and not value.is_shared():
            shared(value)
        return NotImplemented


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


@dataclass(frozen=True)
class _InSlot:
    """Where an array lies in a slot. This goes through the pipe in place of the array."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _Parked(_InSlot):
    """An array in a slot that the model gets unchanged. It must be copied out, since the slot will be reused."""


class Parking:
    """Puts one batch's arrays into a slot, behind the bytes that are `used`, for as long as they fit."""

    def __init__(self, slot: Slot, used: int) -> None:
        self._slot = slot
        self._used = used + -used % ALIGNMENT

    def parked(self, value: Any) -> Any:
        if not _is_numbers(value) or not _PIPE_BYTES < value.nbytes <= len(self._slot) - self._used:
            return value
        place = _Parked(self._used, value.shape, value.dtype)
        _view(place, self._slot)[...] = value
        self._used += value.nbytes + -value.nbytes % ALIGNMENT
        return place


def _is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _view(place: _InSlot, slot: Slot | None) -> NDArray[Any]:
    return np.ndarray(place.shape, place.dtype, slot, place.offset)


def sent(value: Any, slot: Slot | None) -> Any:
    """Return what to put into the pipe for `value`."""
    if not isinstance(value, np.ndarray):
        return value
    if slot is not None and np.may_share_memory(value, slot):
        return _InSlot(value.ctypes.data - slot.ctypes.data, value.shape, value.dtype)
    return shared(torch.from_numpy(value)) if value.nbytes > _PIPE_BYTES else value


def sent_if_large(column: Any) -> Any:
    is_large = _is_numbers(column) and column.nbytes > _LARGE_COLUMN_BYTES
    return shared(torch.from_numpy(column)) if is_large else column


def received(value: Any, slot: Slot | None) -> Any:
    if isinstance(value, _Parked):
        return _view(value, slot).copy()
    return _view(value, slot) if isinstance(value, _InSlot) else value
