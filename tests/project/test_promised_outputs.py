"""A seed goes on giving the released crops, flips, operations, erasing and mixing, and `pack` the released bytes."""

import json

import numpy as np
import pytest

from tests.helpers.pinned_outputs import PACKS, PROMISED, VIEWS, packed_digests, views, write_pack_inputs

# Decoders and filters may round otherwise, and operations such as Posterize magnify that in single pixels.
# Another box, flip or operation moves an image by ten times this.
MEAN_LEVELS_APART = 3
SHARE_OF_OUTLIERS = 0.004  # a value that rounds across Solarize's threshold is inverted; this is one pixel in 16 x 16


def mean_distances(images, expected):
    distances = np.sort(np.abs(images - expected).reshape(len(images), -1))
    outliers = int(SHARE_OF_OUTLIERS * distances.shape[1])
    return distances[:, : distances.shape[1] - outliers].mean(axis=1)


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("name", VIEWS)
def test_a_seed_gives_the_released_views(name, split):
    batches = views(name, split)
    with np.load(PROMISED / "views-v1.npz") as released:
        assert len(batches) == sum(key.startswith(f"{name}/{split}/images") for key in released)
        for step, (images, targets) in enumerate(batches):
            expected_images, expected_targets = (
                released[f"{name}/{split}/{part}/{step}"] for part in ("images", "targets")
            )

            assert images.shape == expected_images.shape
            assert mean_distances(images, expected_images).max() <= MEAN_LEVELS_APART
            assert targets.ravel().tolist() == pytest.approx(expected_targets.ravel().tolist(), abs=1e-5)


@pytest.mark.parametrize("name", PACKS)
def test_pack_writes_the_released_bytes(name, tmp_path):
    released = json.loads((PROMISED / "packs-v1.json").read_text())

    assert packed_digests(name, write_pack_inputs(tmp_path), tmp_path / "out") == released[name]
