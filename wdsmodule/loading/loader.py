"""What the objects that `*_dataloader()` return have in common.

They are not DataLoaders, which Lightning would shard a second time. Each works out its plan when first asked, so
one that was made before the process group existed still finds its rank.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from wdsmodule.loading.bad_samples import BadSamples
from wdsmodule.loading.batch import Batch, finished
from wdsmodule.loading.decoded_cache import DecodedCache
from wdsmodule.loading.host import Host
from wdsmodule.loading.makers import IndexedMaker, StreamMaker
from wdsmodule.loading.planning import OrderSettings
from wdsmodule.loading.plans import IndexedPlan
from wdsmodule.loading.rendering import Rendering
from wdsmodule.loading.workers import Workers
from wdsmodule.sources.dataset import Dataset
from wdsmodule.sources.names import field_kind
from wdsmodule.storage.bounded import BoundedStore
from wdsmodule.transforms.finish import FloatBuffers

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
        self._workers: Workers | None = None
        self._buffers = FloatBuffers()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None, "_buffers": FloatBuffers()}

    def to(self: L, device: torch.device | str) -> L:
        """Deliver batches on `device`, where pixels are then converted to float. A Trainer sets its own."""
        self._device = torch.device(device)
        return self

    def close(self) -> None:
        """Stop the workers and free their memory. Another pass starts new ones."""
        if self._workers is not None:
            self._workers.close()
        self._workers, self._buffers = None, FloatBuffers()

    def _start(self, maker: IndexedMaker | StreamMaker, *, has_images: bool = True) -> Workers:
        settings, plan = self.settings, maker.plan
        by_recipe = has_images and settings.rendering.transform is None
        slot_bytes = plan.batch_size * 3 * max(height * width for height, width in plan.shapes) * by_recipe
        return Workers(maker, settings.num_workers, slot_bytes, settings.multiprocessing_context)

    def _start_indexed(self, dataset: Dataset, plan: IndexedPlan) -> Workers:
        rendering, store, decoded = self.settings.rendering, self.settings.decoded_store, None
        if store is not None and rendering.crops_are_fixed:
            crop = repr((rendering.recipe, list(plan.shapes), rendering.resize_size, rendering.exif_transpose))
            most_values = 3 * max(height * width for height, width in plan.shapes)
            decoded = DecodedCache(store, dataset.fingerprints[0], crop, len(dataset), most_values)
        known = [{field_kind(field) for fields in part.source.field_sets for field in fields} for part in dataset.parts]
        arrays_only = all("array" in kinds and "image" not in kinds for kinds in known)
        return self._start(IndexedMaker(dataset, plan, rendering, decoded), has_images=not arrays_only)

    def _finished(self, batch: Batch) -> Any:
        self._bad_samples.note(batch.notes)
        return finished(batch, self.settings.rendering, self._device or self.host.device(), self._buffers)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException:
            self.close()
            raise
