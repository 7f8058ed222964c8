"""Filters, buckets and mixtures together, on remote data that is larger than the cache."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from tests.helpers import jobs
from tests.helpers.making import encoded, npy, write_shards
from tests.helpers.processes import finish, free_port, start
from tests.helpers.reading import as_rank, number, numbers
from tests.helpers.scraped import (
    captioned,
    checked_numbers,
    checked_steps,
    gb_of,
    numbers_in,
    score_of,
    scraped,
    shape_of,
    write_scraped,
)
from tests.helpers.servers import FileServer
from tests.helpers.training import recorded
from tests.helpers.writing import predict
from wdsmodule import AspectBucketsRecipe, ConfigError

SECOND = 5000  # the first number of the second source


@pytest.fixture
def mixture(tmp_path, server):
    """Returns a function that makes the ranks' DataModules, with a cache for each node."""
    write_scraped(tmp_path / "a", [24] * 30)
    write_scraped(tmp_path / "b", [24] * 20, first=SECOND)

    def make(ranks=1, nodes=1, **options):
        paths = [f"{server.url}/a/", f"{server.url}/b/"]
        arguments = {"train_weights": [3, 2], "train_filter": "score >= 2", "batch_size": 8, **options}
        arguments["cache_gb"] = gb_of(16, tmp_path / "a")
        caches = [tmp_path / f"cache {rank * nodes // ranks}" for rank in range(ranks)]
        return [
            as_rank(captioned(paths, cache_dir=cache, **arguments), rank, ranks, nodes)
            for rank, cache in enumerate(caches)
        ]

    return make


def training(modules):
    return [dm.train_dataloader() for dm in modules]


def test_each_step_has_one_shape_no_sample_repeats_and_each_source_keeps_its_share(mixture):
    loaders = training(mixture(4, nodes=2))
    epochs = [checked_steps(loaders) for _ in range(2)]
    wanted = {n for n in (*range(720), *range(SECOND, SECOND + 480)) if score_of(n) >= 2}

    for steps in epochs:
        found = numbers_in(steps)
        assert all(shape_of(n) == shape for shape, step in steps for n in step)
        assert len(set(found)) == len(found) == 8 * len(loaders[0]) > 0.9 * len(wanted)
        assert set(found) <= wanted
        assert np.mean(np.array(found) >= SECOND) == pytest.approx(0.4, abs=0.03)
    left_out = [wanted - set(numbers_in(steps)) for steps in epochs]
    assert len(left_out[0] & left_out[1]) < len(left_out[0]) / 2


@pytest.mark.filterwarnings("ignore:The cache .* is too small")  # for the loaders of three runs
@pytest.mark.parametrize(("ranks", "nodes"), [(1, 1), (4, 4)])
def test_a_resume_on_other_nodes_and_batch_at_are_exact(mixture, ranks, nodes):
    whole = checked_steps(training(mixture(2, nodes=2)))
    stopped = training(mixture(2, nodes=2))[0]
    list(islice(stopped, 37))
    resumed = training(mixture(ranks, nodes))
    for loader in resumed:
        loader.load_state_dict(json.loads(json.dumps(stopped.state_dict())))

    assert checked_steps([[loader.batch_at(0, 5)] for loader in resumed]) == whole[5:6]
    assert checked_steps(resumed) == whole[37:]


@pytest.mark.parametrize("options", [{}, {"split_by": "site"}, {"fold": 1}])
def test_val_split_holds_samples_out_of_data_beyond_the_cache(mixture, options):
    modules = mixture(2, val_split=0.05, **options)
    trained = set(numbers_in(checked_steps(training(modules))))
    validated = numbers_in(checked_steps([dm.val_dataloader() for dm in modules]))

    assert 24 < len(validated) == len(set(validated) - trained) < 96
    assert all(score_of(n) >= 2 for n in validated)
    if "split_by" in options:
        assert not {n // 4 for n in validated} & {n // 4 for n in trained}


def test_validation_beyond_the_cache_sees_each_sample_once_and_downloads_each_shard_about_once(tmp_path, server):
    root = write_scraped(tmp_path / "set", [120] * 24)
    options = {"val_filter": "score >= 2", "cache_gb": gb_of(8, root)}
    loaders = [as_rank(captioned(None, f"{server.url}/set/", **options), rank, 2).val_dataloader() for rank in range(2)]
    steps = checked_steps(loaders)

    assert sorted(numbers_in(steps)) == [n for n in range(120 * 24) if score_of(n) >= 2]
    assert all(shape_of(n) == shape for shape, step in steps for n in step)
    assert sum(count for name, count in server.fetches.items() if name.endswith(".tar")) <= 1.25 * 24


def test_balancing_beyond_the_cache_names_a_way_that_works(tmp_path, server):
    root = write_scraped(tmp_path / "set", [24] * 12)
    options = {"target_type": "c2i", "num_classes": 3, "recipe": "adm", "balance_classes": True}

    with pytest.raises(ConfigError, match=r"must fit the cache\. Raise cache_gb.*train_weights"):
        len(captioned(f"{server.url}/set/", cache_gb=gb_of(7, root), **options).train_dataloader())
    assert len(captioned(f"{server.url}/set/", cache_gb=gb_of(12, root), **options).train_dataloader()) == 48


def test_a_bad_sample_is_replaced_from_its_bucket(tmp_path, server):
    def spoiled(n):
        return scraped(n) | ({"png": b"junk"} if n in (50, 200) else {})

    root = write_scraped(tmp_path / "set", [24] * 16, sample=spoiled)
    dm = captioned(f"{server.url}/set/", cache_gb=gb_of(8, root))
    loader = dm.train_dataloader()
    steps = checked_steps([loader]) + checked_steps([loader])

    assert {number(sample.key) for sample in dm.bad_samples} == {50, 200}
    assert all(len(step) == 6 and {shape_of(n) for n in step} == {shape} for shape, step in steps)


def test_a_bucket_of_latents_that_is_smaller_than_a_batch_is_trained_on(tmp_path, server):
    def latent(n):
        return {"npy": npy(np.full((1, 2, 3) if n in (70, 71) else (1, 2, 2), n)), "txt": f"caption {n}"}

    root = write_shards(tmp_path / "set", [24] * 16, latent, manifest=True)
    batches = list(captioned(f"{server.url}/set/", cache_gb=gb_of(8, root)).train_dataloader())
    (rare,) = [batch for batch in batches if batch["image"].shape[-1] == 3]

    assert Counter(numbers([rare])) == {70: 3, 71: 3}
    assert all(batch["image"][:, 0, 0, 0].tolist() == numbers([batch]) for batch in batches)


TIERS = AspectBucketsRecipe(sizes=[16, 32, 64], step=8, max_ratio=4)
# An image's size, and its bucket. The smallest is enlarged, since it fills none.
BUCKET_OF_SIZE = {
    (10, 10): (16, 16),
    (31, 31): (16, 16),
    (32, 32): (32, 32),
    (63, 64): (32, 32),
    (200, 200): (64, 64),
    (20, 80): (16, 64),
    (140, 35): (128, 32),
}


def sized(n):
    size = list(BUCKET_OF_SIZE)[n % len(BUCKET_OF_SIZE)]
    return {"png": encoded(np.full((*size, 3), (n, 0, 0), np.uint8)), "txt": f"caption {n}"}


def test_each_image_gets_the_largest_size_that_it_fills_and_so_does_its_latent(tmp_path):
    root, wanted = write_shards(tmp_path / "set", [42], sized), list(BUCKET_OF_SIZE.values()) * 6
    images = {
        n: batch["image"].shape[2:]
        for batch in captioned(root, recipe=TIERS).train_dataloader()
        for n in checked_numbers(batch)
    }
    options = {"target_type": "t2i", "recipe": TIERS, "image_size": None}
    predict(root, tmp_path / "latents", lambda batch: {"latents": batch["image"][..., ::8, ::8]}, **options)
    latents = {
        n: tuple(8 * side for side in batch["image"].shape[2:])
        for batch in captioned(tmp_path / "latents", recipe=TIERS, image_key="latents").train_dataloader()
        for n in checked_numbers(batch)
    }

    assert images == latents == dict(enumerate(wanted))


def test_sizes_leave_no_room_for_image_size(tmp_path):
    with pytest.raises(ConfigError, match="sizes decide the buckets, so image_size has no effect"):
        captioned(write_shards(tmp_path, [42], sized), recipe=TIERS, image_size=32).setup("fit")


@pytest.mark.slow
def test_two_torchrun_nodes_are_killed_and_one_goes_on_with_the_same_batches(tmp_path):
    shards = 160
    root = write_scraped(tmp_path / "a", [20] * 96)
    write_scraped(tmp_path / "b", [20] * 64, first=SECOND)

    def run(name, servers, killed_at=0):
        launch = ["-m", "torch.distributed.run", f"--nnodes={len(servers)}", "--master-addr=127.0.0.1"]
        launch.append(f"--master-port={free_port()}")
        job = ["-m", jobs.__name__, "mixture_in_buckets", tmp_path / name, gb_of(shards / 11, root), killed_at]
        nodes = [start(*launch, f"--node-rank={node}", *job, server.url) for node, server in enumerate(servers)]
        outputs = list(map(finish, nodes))
        assert [node.returncode != 0 for node in nodes] == [bool(killed_at)] * len(nodes), outputs
        return recorded(tmp_path / name / f"on {len(servers)}", strict=not killed_at)

    with FileServer(tmp_path) as first, FileServer(tmp_path) as second:
        whole = run("whole", [first, second])
        downloads = [sum(n for name, n in own.fetches.items() if name.endswith(".tar")) for own in (first, second)]
        before, after = run("killed", [first, second], killed_at=70), run("killed", [first])

    assert max(downloads) <= 1.25 * shards / 2
    assert (before[:60], after) == (whole[:60], whole[60:])
    assert len({n for step in whole for n, _ in step}) == 16 * len(whole) > 0.9 * 0.8 * 20 * shards
