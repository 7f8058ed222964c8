"""The order of buckets over windows and mixtures, from made-up counts alone."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wdsmodule import ConfigError
from wdsmodule.config.sections import Ordering
from wdsmodule.ids import ByBlock, starts_of
from wdsmodule.sampling.buckets import Buckets
from wdsmodule.sampling.factory import ScheduleSettings, queued_schedule
from wdsmodule.sampling.order import choose_layout
from wdsmodule.sampling.queued_schedule import BucketedSources
from wdsmodule.sampling.schedule import Blocks, Extent, Ranks, Task


class Job:
    """Remote sources whose shards take one byte each. `sources` has, for each shard, its samples' buckets."""

    def __init__(self, sources, *, batch, nodes, room, weights=None, are_stored=False, seed=0):
        shards = [shard for source in sources for shard in source]
        self.batch, self.nodes, self.weights, self.seed = batch, nodes, weights, seed
        self.of_id, self.shard_starts = np.concatenate(shards), starts_of(list(map(len, shards)))
        self.shapes = [(8 + bucket, 64 - bucket) for bucket in range(self.of_id.max() + 1)]
        counts = np.array([np.bincount(shard, minlength=len(self.shapes)) for shard in shards], np.int32)
        buckets = Buckets(self.shapes, ByBlock.of(self.of_id, list(map(len, shards))), counts, are_stored)
        sizes = [np.array(list(map(len, source))) for source in sources]
        extents = [
            Extent("set", int(own.sum()), [Blocks(own, True, True)], True, [1] * len(own), room) for own in sizes
        ]
        self.data = BucketedSources(buckets, extents, weights, 0, batch, seed)
        self.shuffles = [choose_layout(extent, None, nodes, room) for extent in extents]
        self.layout = self.data.layout(self.shuffles, room)

    def epoch(self, epoch, ranks=None):
        """Return each step's shape and each rank's ids. By default there is a rank for each node."""
        ordering = Ordering(batch_size=self.batch)
        size, nodes = ranks or (self.nodes, self.nodes)
        of_ranks = [
            ScheduleSettings(ordering, self.weights, 1, self.seed, Ranks(rank, size, nodes), (8, 8))
            for rank in range(size)
        ]
        schedules = [queued_schedule(own, self.data, self.layout, self.shuffles) for own in of_ranks]
        steps = []
        for step in range(schedules[0].steps):
            task = Task(epoch, step, schedules[0].steps)
            (shape,) = {schedule.shape(task) for schedule in schedules}
            steps.append((shape, np.array([schedule.ids(task) for schedule in schedules])))
        return steps


def ids_in(steps):
    return np.concatenate([ids.ravel() for _, ids in steps])


def photos(shards, size, buckets, seed=0):
    """A few ratios are common, and most are rare."""
    spread = np.random.default_rng(seed).laplace(buckets / 2, buckets / 10, (shards, size))
    return list(np.clip(np.rint(spread), 0, buckets - 1).astype(np.int16))


@st.composite
def jobs(draw):
    rng, buckets = np.random.default_rng(draw(st.integers(0, 1000))), draw(st.integers(1, 6))
    shard_counts = draw(st.lists(st.integers(1, 25), min_size=1, max_size=3))
    sources = [[rng.integers(0, buckets, rng.integers(12, 40)) for _ in range(count)] for count in shard_counts]
    weights = [draw(st.integers(1, 4)) for _ in sources] if len(sources) > 1 else None
    options = {"batch": draw(st.sampled_from([4, 8, 12])), "nodes": draw(st.sampled_from([1, 2, 4]))}
    return sources, options | {"room": draw(st.integers(4, 30)), "weights": weights, "seed": draw(st.integers(0, 9))}


@settings(max_examples=60)
@given(jobs(), st.integers(0, 5))
def test_batches_are_whole_of_one_bucket_and_the_same_on_any_ranks(drawn, epoch):
    job = Job(drawn[0], **drawn[1])
    steps, merged_into = job.epoch(epoch), np.array(job.layout.merged_into)
    starts = starts_of([source.samples for source in job.data.sources])
    passes = -(-job.data.quotas // np.diff(starts)) + (job.weights is not None)  # that an epoch touches

    for (shape, ids), (_, alone) in zip(steps, job.epoch(epoch, (1, 1)), strict=True):
        assert set(merged_into[job.of_id[ids.ravel()]]) == {job.shapes.index(shape)}
        assert sorted(ids.ravel()) == sorted(alone.ravel())
        assert ids.size == job.batch
    assert (np.bincount(ids_in(steps), minlength=starts[-1]) <= np.repeat(passes, np.diff(starts))).all()


@pytest.mark.slow
def test_an_epoch_leaves_out_under_a_hundredth_of_a_large_set_and_each_node_reads_its_own_shards():
    job = Job([photos(200, 5000, 40)], batch=256, nodes=2, room=20)
    epochs = [job.epoch(epoch) for epoch in range(2)]
    left_out = [set(range(len(job.of_id))) - set(ids_in(steps).tolist()) for steps in epochs]
    shards = np.searchsorted(job.shard_starts, np.array([ids for _, ids in epochs[0]]), side="right") - 1

    assert len(left_out[0]) == len(job.of_id) - len(ids_in(epochs[0])) < 0.01 * len(job.of_id)
    assert len(left_out[0] & left_out[1]) < 0.2 * len(left_out[0])
    for of_node in shards.swapaxes(0, 1):
        assert downloads(of_node, room=20) <= 1.1 * 100


def test_a_small_set_on_many_nodes_is_not_lost_to_the_chance_differences_between_them():
    job = Job([photos(64, 50, 8)], batch=16, nodes=16, room=4)

    assert len(ids_in(job.epoch(0))) > 0.85 * len(job.of_id)


def downloads(steps, room):
    """Count the misses of a cache that drops what was used longest ago."""
    held, misses = {}, 0
    for shard in (shard for step in steps for shard in set(step.tolist())):
        misses += held.pop(shard, True)
        held[shard] = False
        if len(held) > room:
            del held[next(iter(held))]
    return misses


def test_a_mixture_keeps_its_shares_although_its_sources_favour_other_buckets():
    wide, tall = ([np.minimum(shard + shift, 9) for shard in photos(20, 500, 6, shift)] for shift in (0, 4))
    job = Job([wide, tall], batch=32, nodes=2, room=12, weights=[1, 3])

    for epoch in range(2):
        assert np.mean(ids_in(job.epoch(epoch)) < 10_000) == pytest.approx(0.25, abs=0.01)


def test_latents_that_are_stored_bucket_by_bucket_lose_few_samples():
    stored = np.sort(np.concatenate(photos(60, 200, 8)))
    job = Job([np.split(stored, 60)], batch=16, nodes=2, room=12, are_stored=True)
    steps = job.epoch(0)

    assert all(set(job.of_id[ids.ravel()]) == {job.shapes.index(shape)} for shape, ids in steps)
    assert len(set(ids_in(steps))) > 0.9 * len(stored)
    assert {shape for shape, _ in steps} == {job.shapes[bucket] for bucket in set(stored)}


def test_images_of_a_bucket_that_is_smaller_than_a_batch_are_trained_on_in_the_nearest(caplog):
    shards = [np.array([0, 3] * 50 + [2] * (shard % 10 == 0)) for shard in range(30)]
    job = Job([shards], batch=16, nodes=2, room=10)
    seen = Counter(shape for epoch in range(2) for shape, ids in job.epoch(epoch) if 2 in job.of_id[ids])

    assert seen.keys() == {job.shapes[3]}
    assert "0.1% of the samples are cut to another bucket, since [(10, 62)] would not fill" in caplog.text


def test_data_that_fills_no_batch_is_refused():
    with pytest.raises(ConfigError, match="no bucket fills a global batch of 16"):
        Job([[np.zeros(3, np.int16)] * 4], batch=16, nodes=1, room=3)
