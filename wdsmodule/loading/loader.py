"""What the objects that `*_dataloader()` return have in common.

They are not DataLoaders, which Lightning would shard a second time. Each works out its plan when first asked, so
one that was made before the process group existed still finds its rank.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.formats.names import field_kind
from wdsmodule.loading.bad_samples import BadSamples
from wdsmodule.loading.batch import slot_bytes
from wdsmodule.loading.decoded_cache import DecodedCache
from wdsmodule.loading.destinations import Destination, Placement
from wdsmodule.loading.feeder import BackgroundFeeder, Delivery, Feeder, InlineFeeder
from wdsmodule.loading.host import Host
from wdsmodule.loading.makers import IndexedMaker, Maker
from wdsmodule.loading.planning import OrderSettings
from wdsmodule.loading.rendering import Rendering
from wdsmodule.loading.workers import Workers
from wdsmodule.sampling.schedules import IndexedPlan, Task
from wdsmodule.storage.bounded import BoundedStore

L = TypeVar("L", bound="Loader")


@dataclass(frozen=True)
class LoaderSettings:
    order: OrderSettings
    rendering: Rendering
    num_workers: int = 0
    multiprocessing_context: str | None = None
    decoded_store: BoundedStore | None = None


class Loader:
    def __init__(self, settings: LoaderSettings, host: Host, bad_samples: BadSamples) -> None:
        self.settings = settings
        self.host = host
        self._bad_samples = bad_samples
        self._device: torch.device | None = None
        self._feeder: Feeder | None = None
        self._feeder_pid = 0
        self._placed: tuple[Placement, Destination] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_feeder": None, "_placed": None}

    def to(self: L, device: torch.device | str) -> L:
        """Deliver batches on `device`, where pixels are then converted to float. A Trainer sets its own."""
        self._device = torch.device(device)
        return self

    def close(self) -> None:
        """Stop the workers and free their memory. Another pass starts new ones."""
        if self._feeder is not None:
            self._feeder.close()
        self._feeder = None
        self._placed = None

    @property
    def _iterator(self) -> None:
        """Lightning sets this to None when a run ends, also on a loader that was passed without its DataModule."""

    @_iterator.setter
    def _iterator(self, _: None) -> None:
        self.close()

    def _maker(self, first: Task) -> Maker:
        raise NotImplementedError

    def _destination(self) -> Destination:
        placement = Placement.on(self._device or self.host.device())
        if self._placed is None or self._placed[0] != placement:
            self._placed = placement, placement.destination()
        return self._placed[1]

    def _deliver(self, task: Task) -> tuple[Delivery, Any]:
        """Return what is known of the batch for `task`, and the batch itself."""
        if self._feeder_pid != os.getpid():  # a fork has copied the feeder without its thread
            self.close()
        destination = self._destination()
        if self._feeder is None:
            self._feeder = self._start_feeder(task, destination)
            self._feeder_pid = os.getpid()
        delivery = self._feeder.get(task, destination)
        self._bad_samples.note(delivery.notes)
        return delivery, destination.hand_over(delivery.prepared) if delivery.size else None

    def _start_feeder(self, first: Task, destination: Destination) -> Feeder:
        settings, maker = self.settings, self._maker(first)
        slot_bytes = self._slot_bytes(maker)
        if not settings.num_workers:
            return InlineFeeder(maker, slot_bytes)
        workers = Workers(
            maker, processes=settings.num_workers, slot_bytes=slot_bytes, start_method=settings.multiprocessing_context
        )
        return BackgroundFeeder(workers, first, destination)

    def _slot_bytes(self, maker: Maker) -> int:
        rendering, plan = self.settings.rendering, maker.plan
        if rendering.transform is not None or (isinstance(maker, IndexedMaker) and _holds_only_arrays(maker.dataset)):
            return 0
        pixel_bytes = plan.batch_size * 3 * max(height * width for height, width in plan.shapes)
        has_noise = rendering.training and rendering.recipe.erasing_value == "random"
        return slot_bytes(pixel_bytes, rendering.erasing_p if has_noise else 0.0)

    def _indexed_maker(self, dataset: Dataset, plan: IndexedPlan) -> Maker:
        rendering, store, decoded = self.settings.rendering, self.settings.decoded_store, None
        if store is not None and rendering.crops_are_fixed:
            crop = repr((rendering.recipe, list(plan.shapes), rendering.resize_size, rendering.exif_transpose))
            most_values = 3 * max(height * width for height, width in plan.shapes)
            decoded = DecodedCache(store, dataset.fingerprints[0], crop, len(dataset), most_values)
        return IndexedMaker(dataset, plan, rendering, decoded)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException:
            self.close()
            raise


def _holds_only_arrays(dataset: Dataset) -> bool:
    known = [{field_kind(field) for fields in part.source.field_sets for field in fields} for part in dataset.parts]
    return all("array" in kinds and "image" not in kinds for kinds in known)
