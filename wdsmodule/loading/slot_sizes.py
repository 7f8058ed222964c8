"""How much shared memory a batch gets on its way from a worker."""

from __future__ import annotations

import math
from contextlib import suppress

from wdsmodule.dataset.arrays import load_array
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.reader import Example
from wdsmodule.errors import DataError
from wdsmodule.loading.rendering import Rendering
from wdsmodule.loading.shared_memory import ALIGNMENT
from wdsmodule.sampling.schedule import Schedule

_SAMPLES_LOOKED_AT = 4


def slot_bytes(data: Dataset | None, rendering: Rendering, schedule: Schedule) -> int:
    """Return 0 where a batch's size cannot be known in advance."""
    if rendering.recipe.is_users_code or rendering.config.batches.runs_users_code:
        return 0
    if data is not None and data.gives_arrays:
        size = _for_arrays(data, rendering, schedule)
    else:
        size = _for_pixels(rendering, schedule)
    return size + -size % ALIGNMENT


def _for_pixels(rendering: Rendering, schedule: Schedule) -> int:
    """An erased box covers at most a third of an image, and about half of that on average. Its noise is float32."""
    pixel_bytes = schedule.batch_size * 3 * max(map(math.prod, schedule.shapes))
    noise_p = rendering.framing.erasing_p if rendering.recipe.erasing_value == "random" else 0.0
    paired_images = len(rendering.config.reading.paired_images or ())
    return (1 + paired_images) * pixel_bytes + round(4 * pixel_bytes * noise_p / 3)


def _for_arrays(data: Dataset, rendering: Rendering, schedule: Schedule) -> int:
    """Judge by a few samples, unless that takes a download. An array that does not fit gets memory of its own."""
    if data.staged_blocks or not rendering.config.loading.num_workers:
        return 0
    sizes = [0]
    for example in data.some_examples(_SAMPLES_LOOKED_AT):
        with suppress(DataError):  # it is reported when its turn comes
            sizes.append(_array_bytes(example, rendering))
    return schedule.batch_size * max(sizes)


def _array_bytes(example: Example, rendering: Rendering) -> int:
    array = load_array(example.data, example.array_name or "", rendering.config.reading.limits)
    if rendering.config.images.stored_augmentations and array.ndim:
        array = array[:1]
    return sum(getattr(value, "nbytes", 0) for value in (array, example.target.value, *example.extras.values()))
