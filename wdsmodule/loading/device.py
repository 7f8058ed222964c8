"""Where finished batches go: ordinary memory, pinned memory, a CUDA device or another device.

`prepare` runs ahead of the model, in the feeder's thread, and does all the work. `hand_over` runs when the model
asks for the batch. Nothing that either returns shares memory with a later batch.
"""

from __future__ import annotations

import copy
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import PackedSequence

from wdsmodule.loading.batch import Batch
from wdsmodule.loading.shared_memory import is_dense
from wdsmodule.transforms.finish import Finishing, Floats, Normalisation, Widening

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes; numpy has no bfloat16
_SPARE_BUFFERS = 4
_STEPS_AHEAD_OF_DEVICE = 1


class Destination(Protocol):
    def prepare(self, batch: Batch) -> Any: ...

    def hand_over(self, prepared: Any) -> Any:
        return prepared


@dataclass(frozen=True)
class Placement:
    """Where a pass delivers its batches."""

    device: torch.device
    pinned_for: torch.device | None = None  # the CUDA device to which someone else will copy a host batch

    @classmethod
    def on(cls, device: torch.device) -> Placement:
        """Call this in the consumer's thread, since each thread has a current CUDA device of its own."""
        if device.type == "cuda" and device.index is None:
            return cls(torch.device("cuda", torch.cuda.current_device()))
        if device.type == "cpu" and torch.cuda.is_initialized():
            return cls(device, pinned_for=torch.device("cuda", torch.cuda.current_device()))
        return cls(device)

    def destination(self) -> Destination:
        if self.device.type == "cuda":
            return CudaDevice(self.device)
        if self.pinned_for is not None:
            return _PinnedMemory(self.pinned_for)
        return HostMemory() if self.device.type == "cpu" else _OtherDevice(self.device)


def map_tensors(value: Any, move: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply `move` to each tensor in nested lists, tuples and mappings, whose types stay. Arrays become tensors."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return move(torch.from_numpy(value))
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the host
        data, *indices = map_tensors([value.data, value.sorted_indices, value.unsorted_indices], move)
        return PackedSequence(data, value.batch_sizes, *indices)
    if isinstance(value, (MutableMapping, list)):
        moved = copy.copy(value)  # which keeps its type and its attributes, as those of a BatchEncoding
        for place, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            moved[place] = map_tensors(item, move)
        return moved
    if isinstance(value, Mapping):
        items = {name: map_tensors(item, move) for name, item in value.items()}
        with suppress(TypeError):
            return cast(Any, type(value))(items)
        return items
    if isinstance(value, tuple):
        parts = [map_tensors(item, move) for item in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def pinned_empty_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Allocate in `tensor`'s memory format. Torch reuses pinned memory, but only once every copy from it has ended."""
    return torch.empty_like(tensor, dtype=dtype, device="cpu", pin_memory=True)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Copy with numpy, since torch would wake a thread pool on the workers' cores."""
    if tensor.device.type != "cpu" or not is_dense(tensor):
        return tensor
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_complex():
        return tensor.pin_memory()  # which keeps a subclass, such as torchvision's Mask
    pinned, same_width = pinned_empty_like(tensor, tensor.dtype), _INTEGERS[tensor.element_size()]
    pinned.view(same_width).numpy()[...] = tensor.view(same_width).numpy()
    return pinned


class HostMemory(Destination):
    """Reuses a batch's memory, but only once no tensor refers to it: fresh pages cost more than the conversion."""

    def __init__(self) -> None:
        self._spares: list[deque[NDArray[Any]]] = []  # for each column that is finished, such as each view

    def prepare(self, batch: Batch) -> Any:
        self._spares += [deque(maxlen=_SPARE_BUFFERS) for _ in range(len(batch.finishing) - len(self._spares))]
        values = batch.values(partial(self._finished, iter(self._spares)))
        return batch.assembled(map_tensors(values, lambda tensor: tensor))

    def _finished(
        self, spares: Iterator[deque[NDArray[Any]]], pixels: Any, finishing: Finishing | Widening, noise: Floats | None
    ) -> NDArray[Any]:
        images = self._buffer(next(spares), tuple(pixels.shape), finishing.dtype)
        finishing.apply_on_host(np.asarray(pixels), noise, images)
        return images

    def _buffer(self, spare: deque[NDArray[Any]], shape: tuple[int, ...], dtype: torch.dtype) -> NDArray[Any]:
        """The result must reach the user through `torch.from_numpy` alone, which keeps this very object alive."""
        size = math.prod(shape)
        memory = spare.pop() if spare else None
        if memory is None or len(memory) < size or memory.itemsize != dtype.itemsize:
            memory = torch.empty(size, dtype=dtype, device="cpu").numpy()
        view = memory[:size].reshape(shape)
        weakref.finalize(view, spare.append, memory).atexit = False
        return view


class _OtherDevice(HostMemory):
    """For devices such as MPS, whose backends may not be used from two threads."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def hand_over(self, prepared: Any) -> Any:
        return map_tensors(prepared, lambda tensor: tensor.to(self._device))


class _PinnedMemory(Destination):
    """Host batches that a later copy to `device` does not have to wait for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def prepare(self, batch: Batch) -> Any:
        finished: list[torch.Tensor] = []

        def finish(pixels: Any, finishing: Finishing | Widening, noise: Floats | None) -> torch.Tensor:
            finished.append(pinned_empty_like(torch.as_tensor(pixels, device="cpu").contiguous(), finishing.dtype))
            finishing.apply_on_host(np.asarray(pixels), noise, finished[-1].numpy())
            return finished[-1]

        def pin(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if any(tensor is images for images in finished) else _pinned(tensor)

        with torch.cuda.device(self._device):  # or pinning would create a context on GPU 0
            return batch.assembled(map_tensors(batch.values(finish), pin))


@dataclass(frozen=True)
class _OnSideStream:
    result: Any
    tensors: list[torch.Tensor]  # those of `result` that have been uploaded
    ready: torch.cuda.Event
    # False if sparse or nested tensors are left: `record_stream` cannot guard them, so the model's stream moves them.
    is_all_uploaded: bool


class CudaDevice:
    """Copies and finishes batches on a stream of its own, beside the model's kernels."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._coefficients: dict[Normalisation, torch.Tensor] = {}
        self._hand_overs: deque[torch.cuda.Event] = deque()  # each fires when the model's stream reaches a batch

    def prepare(self, batch: Batch) -> _OnSideStream:
        self._keep_pace_with_device()
        tensors, left_on_host = [], []

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            if not is_dense(tensor):
                left_on_host.append(tensor)
                return tensor
            tensors.append(self._upload(tensor))
            return tensors[-1]

        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            values = map_tensors(batch.values(self._finished), upload)
            return _OnSideStream(batch.assembled(values), tensors, self._stream.record_event(), not left_on_host)

    def hand_over(self, prepared: _OnSideStream) -> Any:
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(prepared.ready)
        for tensor in prepared.tensors:
            tensor.record_stream(consumer)  # or a later batch could get its memory while the model still reads it
        self._hand_overs.append(consumer.record_event(torch.cuda.Event(blocking=True)))
        if prepared.is_all_uploaded:
            return prepared.result
        return map_tensors(prepared.result, lambda tensor: tensor.to(self._device))

    def _keep_pace_with_device(self) -> None:
        """A loop that never synchronises can queue many steps, and each would hold its batch's memory."""
        while len(self._hand_overs) > _STEPS_AHEAD_OF_DEVICE:
            self._hand_overs.popleft().synchronize()

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return _pinned(tensor).to(self._device, non_blocking=True)

    def _finished(self, pixels: Any, finishing: Finishing | Widening, noise: Floats | None) -> torch.Tensor:
        if isinstance(finishing, Widening):
            return map_tensors(pixels, self._upload).to(finishing.dtype)
        normalisation = finishing.normalisation
        if normalisation not in self._coefficients:
            self._coefficients[normalisation] = map_tensors(normalisation.coefficients(), self._upload)
        on_device = map_tensors([pixels, noise], self._upload)
        return finishing.apply_on_device(on_device[0], on_device[1], self._coefficients[normalisation])
