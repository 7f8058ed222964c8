"""The base class of the loaders that `*_dataloader()` return, and `FinishedSamples`, which is their `dataset`.

Loaders are not DataLoaders, which Lightning would shard a second time. Each works out its schedule when first asked, so
a loader that was made before the process group existed still finds its rank.
"""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.losses import Losses
from wdsmodule.errors import Changed, SampleError
from wdsmodule.forking import workers_start_method
from wdsmodule.hashing import digest_of
from wdsmodule.kinds.pairs import Paired
from wdsmodule.kinds.ragged import Ragged
from wdsmodule.loading.bad_samples import BadSamples, Tally
from wdsmodule.loading.builders import BatchBuilder
from wdsmodule.loading.collate import Collator
from wdsmodule.loading.device import Destination, HostMemory, Placement
from wdsmodule.loading.driver import Driver
from wdsmodule.loading.feeder import BackgroundFeeder, Delivery, Feeder, InlineFeeder
from wdsmodule.loading.ranks import count_over_ranks
from wdsmodule.loading.render import Rendering
from wdsmodule.loading.shared_memory import ALIGNMENT
from wdsmodule.loading.workers import Workers, cpu_as_default_device
from wdsmodule.sample import BadSample
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.evaluation import evaluation_seeds, subset_ids
from wdsmodule.sampling.schedule import Ranks, Schedule, Task
from wdsmodule.schema.columns import Schema
from wdsmodule.seeding import globals_preserved
from wdsmodule.storage import open_files

L = TypeVar("L", bound="Loader")


class Loader(ABC):
    def __init__(self, rendering: Rendering, driver: Driver, bad_samples: BadSamples) -> None:
        self.rendering = rendering
        self.driver = driver
        self.has_met_changed_data = False
        self._bad_samples = bad_samples
        self._doubts = bad_samples.doubts
        self._device: torch.device | None = None
        self._feeder: Feeder | None = None
        self._feeder_pid = 0
        self._losses: Losses | None = None
        self._placed: tuple[Placement, Destination] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_feeder": None, "_placed": None, "_losses": None}

    def to(self: L, device: torch.device | str) -> L:
        """Deliver batches on `device`, where pixels are then converted to float. A Trainer sets its own."""
        self._device = torch.device(device)
        return self

    def close(self) -> None:
        """Stop the workers and free their memory. Another pass starts new ones."""
        self._forget_inherited_feeder()
        if self._feeder is not None:
            self._feeder.close()
        self._feeder = None
        self._placed = None
        self._losses = None  # the bad samples may be mended by the next run
        open_files.close_all()

    def _forget_inherited_feeder(self) -> None:
        """A fork copies a feeder without its threads, which may have held its locks. It stays the parent's to close."""
        if self._feeder is not None and self._feeder_pid != os.getpid():
            self._feeder = self._placed = None

    @property
    def _iterator(self) -> None:
        """Lightning sets this to None when a run ends, also on a loader that was passed without its DataModule."""
        return None

    @_iterator.setter
    def _iterator(self, _: None) -> None:
        self.close()

    @property
    def batch_size(self) -> int:
        """This rank's share of the global batch. Evaluation batches may be smaller."""
        ordering = self.rendering.config.ordering
        return ordering.rank_batch_size(self.driver.ranks().size, training=self.rendering.training)

    @property
    @abstractmethod
    def indexed_data(self) -> Dataset | None:
        """The samples as they are stored. None for a stream."""

    @abstractmethod
    def _builder(self, first: Task) -> BatchBuilder: ...

    def _ranks(self) -> Ranks:
        """Nodes matter only to remote data, and finding them may mean waiting for the other ranks."""
        data = self.indexed_data
        return self.driver.ranks_on_nodes() if data is not None and data.remote else self.driver.ranks()

    def _tally(self, what: str, samples: int) -> Tally:
        """`samples` is the size of the set that all ranks read together."""
        config, data = self.rendering.config, self.indexed_data
        if self._losses is None:
            topic = digest_of("lost", config.split, data and data.fingerprints.names, data and data.origin)
            self._losses = Losses(
                data,
                samples,
                self._doubts,
                partial(_is_good, data, self.rendering),
                training=self.rendering.training,
                is_shuffled=self.rendering.training,
                count_all=partial(_count_of_all_ranks, topic if self.driver.ranks().size > 1 else None),
            )
        return Tally(self._bad_samples, self._losses, what, stop_at_first=config.loading.on_bad_sample == "raise")

    def _end_pass(self, tally: Tally, consequence: str) -> None:
        tally.summarise(consequence)
        if count := self._bad_samples.count_of_all_ranks():
            self.driver.report_bad_samples(count)

    def _destination(self) -> Destination:
        placement = Placement.on(self._device or self.driver.device())
        if self._placed is None or self._placed[0] != placement:
            self._placed = placement, placement.destination()
        return self._placed[1]

    def _deliver(self, task: Task) -> tuple[Delivery, Any]:
        """Return what is known of the batch for `task`, and the batch itself."""
        self._forget_inherited_feeder()
        destination = self._destination()
        if self._feeder is None:
            self._feeder = self._start_feeder(task, destination)
            self._feeder_pid = os.getpid()
        delivery = self._feeder.get(task, destination)
        self._doubts.settle(delivery.notices)
        return delivery, destination.hand_over(delivery.prepared) if delivery.size else None

    def _start_feeder(self, first: Task, destination: Destination) -> Feeder:
        loading = self.rendering.config.loading
        builder = self._builder(first)
        room = _slot_bytes(self.indexed_data, self.rendering, builder.schedule)
        builder.load_kernels()
        if not loading.num_workers:
            return InlineFeeder(builder, room)
        start_method = workers_start_method(loading.multiprocessing_context)
        workers = Workers(builder, first, processes=loading.num_workers, slot_bytes=room, start_method=start_method)
        return BackgroundFeeder(workers, first, destination)

    def _closing_on_error(self) -> ExitStack:
        """Return a context that closes the loader on an error.

        It is not a `@contextmanager`: on Python 3.10, leaving one early would keep a dropped loader and its workers.
        """
        context = ExitStack()
        context.push(self._close_after)
        return context

    def _close_after(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, GeneratorExit):
            self.has_met_changed_data |= isinstance(error, Changed)
            self.close()


def _is_good(data: Dataset | None, rendering: Rendering, number: int) -> bool:
    assert data is not None
    shape = rendering.bucket_shapes[0] if rendering.bucket_shapes else rendering.shape
    return rendering.fault(data.read(np.array([number]))[0], shape) is None


def _count_of_all_ranks(topic: str | None, new: Sequence[BadSample]) -> int | None:
    return None if topic is None else count_over_ranks(topic, [f"{sample.origin} {sample.key}" for sample in new])


def _slot_bytes(data: Dataset | None, rendering: Rendering, schedule: Schedule) -> int:
    """Return the shared memory for one batch, or 0 if its size is unknown. What does not fit gets memory of its own."""
    recipe, holds_arrays = rendering.recipe, data is not None and data.holds_arrays
    if rendering.config.batches.runs_users_code or (recipe.is_users_code and holds_arrays):
        return 0
    if data is not None and holds_arrays:
        size = schedule.batch_size * max(_array_bytes(schema, rendering) for schema in data.schemas)
    else:
        areas = list(map(math.prod, recipe.result_shapes(list(schedule.shapes))))
        pixel_bytes = schedule.batch_size * 3 * (sum(areas) if recipe.view_columns else max(areas, default=0))
        # An erased box covers at most a third of an image, and about half of that on average. Its noise is float32.
        noise_p = recipe.noise_p(rendering.framing)
        size = pixel_bytes + round(4 * pixel_bytes * noise_p / 3)
        for kind in rendering.kinds.values():
            if isinstance(kind, Paired):  # a mask gets room for one channel of int16
                size += kind.factor**2 * (pixel_bytes if kind.gives_pixels else 2 * pixel_bytes // 3) + ALIGNMENT
    return size + -size % ALIGNMENT


def _array_bytes(schema: Schema, rendering: Rendering) -> int:
    image, *others = schema.columns
    copies = image.array_shape[0] if rendering.config.images.stored_augmentations and image.array_shape else 1
    return image.typical_bytes // max(1, copies) + sum(column.typical_bytes for column in others if column.array_shape)


class FinishedSamples(torch.utils.data.Dataset[Any]):
    """Each item is what a batch holds of one sample, on the CPU and without mixing.

    Training samples are augmented anew at each access, by a seed from torch's global generator.
    """

    def __init__(
        self, dataset: Dataset, rendering: Rendering, buckets: Buckets | None, size: int = 0, draw: int = 0
    ) -> None:
        """`size` is that of the subset that is evaluated, or 0 for all."""
        self._dataset = dataset
        self._draw = draw
        # One sample needs no collating or padding, and has no partner to mix with.
        batches = replace(rendering.config.batches, pad_evaluation=False)
        if batches.collate_fn:
            batches = replace(batches, collate_fn=None, output="dict")
            if batches.sample_transform is None:  # an identity, so that the sample is finished as for collate_fn
                batches = replace(batches, sample_transform=dict)
        self._rendering = replace(rendering, config=replace(rendering.config, batches=batches), may_mix=False)
        self._buckets = buckets
        self._size = min(size or len(dataset), len(dataset))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        ids = subset_ids(np.array([range(len(self))[index]]), len(self._dataset), len(self))
        number = int(ids[0])
        if self._rendering.training:
            seed = int(torch.randint(2**62, (), device="cpu"))
        else:
            (seed,) = evaluation_seeds(self._draw, ids)
        shape = self._rendering.shape if self._buckets is None else self._buckets.shapes[self._buckets.of_id[number]]
        collator = Collator(self._rendering)
        with globals_preserved(), cpu_as_default_device():
            row = self._rendering.row(self._dataset.read(ids, [seed])[0], shape, seed)
            if isinstance(row, BadSample):
                raise SampleError(f"{row}. Mend it, or choose another sample; the loaders go on without it.")
            collator.add(row)
            batch = collator.batch()
        ragged = [name for name, column in batch.columns.items() if isinstance(column, Ragged)]
        return _only_item(HostMemory().prepare(batch), ragged)


def _only_item(batch: Any, ragged: Sequence[str] = ()) -> Any:
    if isinstance(batch, Mapping):
        return {name: column[0] if name in ragged else _only_item(column) for name, column in batch.items()}
    if isinstance(batch, torch.Tensor):
        return batch[0]
    is_several_columns = isinstance(batch, tuple) or isinstance(batch[0], torch.Tensor)
    return type(batch)(map(_only_item, batch)) if is_several_columns else batch[0]
