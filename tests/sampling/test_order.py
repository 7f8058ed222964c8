from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsmodule.hashing import permute
from wdsmodule.ids import apportion
from wdsmodule.sampling.evaluation import EvalSchedule
from wdsmodule.sampling.order import Balanced, Mixture, Shuffle
from wdsmodule.sampling.schedule import Ranks, Task
from wdsmodule.sampling.training import GlobalBatches

blocks = st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(sum)
seeds = st.integers(0, 2**64 - 1)


@given(st.integers(1, 3000), seeds)
def test_permute_is_a_bijection(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


@pytest.mark.parametrize("size", [2, 3, 7, 20])
def test_every_id_is_equally_likely_at_every_position(size):
    trials = 4000
    orders = permute(np.tile(np.arange(size), trials), size, np.repeat(np.arange(trials), size)).reshape(trials, size)
    counts = np.array([np.bincount(column, minlength=size) for column in orders.T])

    assert np.abs(counts - trials / size).max() < 5 * np.sqrt(trials / size)


@given(blocks, seeds, st.integers(1, 5), st.none() | st.integers(1, 60), st.integers(0, 1000))
def test_each_pass_holds_every_id_once(sizes, seed, lanes, window, number):
    shuffle, total = Shuffle(sizes, seed=seed, lanes=lanes, window=window), sum(sizes)

    assert sorted(shuffle.ids(np.arange(number * total, (number + 1) * total))) == list(range(total))


@pytest.mark.slow
@given(blocks, seeds, st.integers(1, 4), st.none() | st.integers(1, 60), st.lists(st.integers(0, 999), min_size=1))
def test_an_id_depends_on_its_position_alone(sizes, seed, lanes, window, positions):
    shuffle = Shuffle(sizes, seed=seed, lanes=lanes, window=window)

    assert shuffle.ids(np.array(positions)).tolist() == shuffle.ids(np.arange(1000))[positions].tolist()


def test_neighbouring_seeds_and_epochs_do_not_share_an_order():
    orders = {
        tuple(Shuffle([50], seed=seed).ids(np.arange(50) + 50 * epoch)) for seed in range(5) for epoch in range(5)
    }

    assert len(orders) == 25


def test_class_sorted_shards_come_out_as_mixed_as_a_random_order():
    classes = Shuffle([100] * 100, seed=0).ids(np.arange(10_000)).reshape(-1, 100) // 100
    expected = 100 * (1 - 0.99**100)

    assert np.mean([len(set(batch)) for batch in classes]) == pytest.approx(expected, abs=1.5)


def test_a_lane_reads_its_own_share_of_the_shards_a_few_at_a_time():
    shards = Shuffle([100] * 64, seed=0, lanes=4, window=400).ids(np.arange(6400)) // 100

    assert sum(len(set(shards[lane::4])) for lane in range(4)) <= 64 + 3
    assert max(len(set(window)) for window in shards[::4].reshape(-1, 400)) <= 5


def test_a_billion_samples_need_no_stored_permutation():
    ids = Shuffle([100_000] * 10_000, seed=0).ids(np.arange(10**12 - 4096, 10**12))

    assert len(set(ids)) == 4096
    assert ids.min() < 10**7
    assert 99 * 10**7 < ids.max() < 10**9


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(1, 30), st.floats(0.01, 10)), min_size=1, max_size=5),
    st.integers(1, 200),
    st.integers(1, 4),
)
def test_a_mixture_is_exact_and_goes_through_each_source_before_repeating(sources, period, lanes):
    sizes, weights = np.array(sources).T
    parts = [Shuffle([size], seed=n, lanes=lanes) for n, size in enumerate(sizes.astype(int))]
    mixture, seen = Mixture(parts, weights, period=period, batch_size=4 * lanes, seed=1), np.zeros(int(sizes.sum()))
    for epoch in range(3):
        ids = mixture.ids(np.arange(period) + epoch * period)
        counts = np.bincount(np.searchsorted(np.cumsum(sizes), ids, side="right"), minlength=len(sizes))
        seen += np.bincount(ids, minlength=len(seen))

        assert np.abs(counts - weights / weights.sum() * period).max() < 1 + 1e-9
        assert all(np.ptp(own) <= 1 for own in np.split(seen, np.cumsum(sizes[:-1]).astype(int)))


@given(st.lists(st.floats(0.001, 100), min_size=1, max_size=9), st.integers(0, 10**9))
def test_shares_add_up(weights, total):
    assert apportion(weights, total).sum() == total


def test_balancing_takes_classes_in_turn_and_each_class_in_passes():
    labels = np.array([0] * 12 + [2] * 3 + [-1] + [5] * 6)
    ids = Balanced(labels, seed=0).ids(np.arange(36))

    assert Counter(labels[ids].tolist()) == {0: 12, 2: 12, 5: 12}
    assert np.bincount(ids).tolist() == [1] * 12 + [4] * 3 + [0] + [2] * 6


@pytest.mark.parametrize(("size", "nodes"), [(1, 1), (2, 1), (3, 3), (8, 2)])
def test_ranks_split_a_batch_evenly_and_a_node_keeps_to_its_lane(size, nodes):
    shares = [GlobalBatches(0, Ranks(rank, size, nodes), 24 // size, 9).positions(2) for rank in range(size)]

    assert sorted(np.concatenate(shares)) == list(range(48, 72))
    assert all(set(share % nodes) == {rank // (size // nodes)} for rank, share in enumerate(shares))


@given(st.integers(1, 300), st.sampled_from([(1, 1), (2, 1), (3, 1), (4, 2), (6, 3)]), st.integers(1, 17))
def test_evaluation_sees_each_sample_once_in_equal_steps(extra, topology, batch_size):
    size, nodes = topology
    total = size - 1 + extra
    plans = [
        EvalSchedule(total, total, ranks=Ranks(r, size, nodes), batch_size=batch_size, shape=(8, 8), buckets=None)
        for r in range(size)
    ]
    batches = [plan.ids(Task(0, step, plan.steps)) for plan in plans for step in range(plan.steps)]

    assert len({plan.steps for plan in plans}) == 1
    assert sorted(np.concatenate(batches)) == list(range(total))
    assert all(1 <= len(batch) <= plans[0].batch_size <= max(batch_size, 2) for batch in batches)
