"""Every row of every batch agrees with itself, and each split holds exactly its own samples.

Neither a cache that other arguments have warmed nor reading over HTTP changes a batch.

`make truth` runs this for long, with Hypothesis's draws. A refusal at setup passes only where the draw calls for one,
and its remedy must then lead to the right rows. A warning never passes.
"""

import random
import tempfile
import warnings
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from tests.helpers.reading import as_rank
from tests.helpers.servers import FileServer
from tests.truth import building, telling
from tests.truth.containers import WITH_COLUMNS
from tests.truth.refusals import expected_refusals, remedied
from tests.truth.running import LONG_RUN, RUNS, downloads_ended
from tests.truth.telling import identity_of
from tests.truth.worlds import world_from, worlds
from wdsmodule import DataError, DataWarning, GenericDataModule

SEEDED_WORLDS = 160
MOST_BLURRED_SHARE = 0.1  # of the pixels, which a resize may leave on the other side of an edge

TRAPS = ("one path for both splits", "a column of splits", "a table beside the folders", "a damaged manifest")
# Combinations that a few hundred draws may well miss.
RARE_WORLDS = {
    "a cache warmed by outer folders": lambda world: (
        world.spelling == "inner folder" and "outer folders" in world.warmed_by
    ),
    "a remote sample without its label": lambda world: world.is_remote and world.has_unlabelled_sample,
    "remote lists of numbers without a count": lambda world: (
        world.is_remote and world.spelling == "labels" and world.given is None
    ),
    **{trap: lambda world, trap=trap: world.trap == trap for trap in TRAPS},
    "data that grows beside val_split": lambda world: world.holds_out and world.change == "grown",
    "class lists of their own": lambda world: world.spelling == "declared" and not world.holds_out,
    "masks under a recipe's random crop": lambda world: (
        "mask" in world.own and world.recipe == "random resized crop" and not world.transform
    ),
}


def warm_the_cache(world, arguments):
    for name in world.warmed_by:
        changed = {**arguments, **building.other_arguments(arguments, name), "collate_fn": None}
        with suppress(DataError):
            _ = GenericDataModule(**changed).class_counts
        with suppress(DataError):
            dm = GenericDataModule(**changed)
            dm.setup("fit")
            next(iter(dm.val_dataloader()))


def outcome(arguments):
    """Return what a user can see of the data, apart from the order of training, which follows where it lies."""
    dm = GenericDataModule(**{**arguments, "val_size": 0})
    dm.setup("fit")
    rows = [
        {name: value.tolist() if torch.is_tensor(value) else value for name, value in row.items()}
        for row in rows_of(dm.val_dataloader())
    ]
    return dm.classes, dm.class_counts, rows, [(sample.key, sample.reason) for sample in dm.bad_samples]


def check_target(world, identity, target):
    own = identity._replace(role="target")
    if world.target_type == "c2i":
        assert target == telling.label(own, world.classes)
    elif world.target_type == "multilabel":
        assert target.tolist() == [place in telling.labels(own, world.classes) for place in range(world.classes)]
    elif world.target_type == "t2i":
        assert target.removesuffix(".") == telling.caption(own)
    elif world.spelling == "array":
        assert identity_of(target) == own
    else:
        assert target == (own.code if world.target_type == "value" else 0)


def assert_show_the_same(one, other):
    """Compare the patches of two views, where both are clear."""
    assert np.mean(one * other < 0) <= MOST_BLURRED_SHARE, "two things of one sample are cropped or flipped otherwise"


def check_view(world, row, identity, *, is_trained):
    patches = telling.patches_in_picture(row["image"])
    if "control" in row:
        assert_show_the_same(patches, telling.patches_in_picture(row["control"]))
    if "mask" in row:
        assert_show_the_same(patches, telling.patches_in_mask(row["mask"], identity._replace(role="mask")))
    if not is_trained and not world.transform and world.recipe in ("centre crop", "random crop"):
        stored = np.where(telling.light_patches(identity), 1, -1)
        assert np.array_equal(patches, stored[:, 4:12] if identity.shape == telling.WIDE else stored[4:12])


def checked_row(world, row, *, is_trained):
    """Return whose row it is."""
    identity = identity_of(row["image"])
    assert identity_of(row.get("second view", row["image"])) == identity
    assert identity.role == "image"
    is_merged = world.ranks > 1 and not is_trained  # evaluation merges a bucket that cannot serve every rank
    if world.has_buckets and not is_merged:
        height, width = row["image"].shape[-2:]
        assert (height < width) == (identity.shape == telling.WIDE), "the image lies in the other bucket"
    if not world.holds_arrays:
        check_view(world, row, identity, is_trained=is_trained)
    if identity.split == "predict":
        assert not row.keys() & {"mask", "control"}
        return identity
    if world.container != "packed":
        assert row["key"].partition(".")[0] == building.name_of(world, identity)
    for role in (*world.own, *world.joined):
        name = building.key_of(world, role) if role == "latent" else role
        assert name in row
        if role != "mask":  # whose values `check_view` has compared
            assert identity_of(row[name]) == identity._replace(role=role)
    if is_trained and world.trains_without_target:
        assert row["target"] == 0
    else:
        check_target(world, identity, row["target"])
    return identity


def rows_of(batches):
    for batch in batches:
        if isinstance(views := batch["image"], dict):
            batch = {**batch, "image": views["first"], "second view": views["second"]}
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def delivered(world, loaders):
    rows = rows_of(batch for step in zip(*loaders, strict=True) for batch in step)
    return sorted(checked_row(world, row, is_trained=loaders[0].rendering.training) for row in rows)


def check_splits(world, modules):
    trained = set(delivered(world, [dm.train_dataloader() for dm in modules]))  # padding repeats some
    validated = delivered(world, [dm.val_dataloader() for dm in modules])
    if world.holds_out:
        assert sorted([*trained, *validated]) == building.identities(world, "train")
    else:
        assert sorted(trained) == building.identities(world, "train")
        assert set(validated) <= set(building.identities(world, "val"))
        assert len(set(validated)) == len(validated) == (3 if world.validation == "val_size" else 4)
    if world.predicts:
        assert delivered(world, [dm.predict_dataloader() for dm in modules]) == building.identities(world, "predict")
    bad = [sample for dm in modules for sample in dm.bad_samples]
    assert len(bad) == world.has_unlabelled_sample
    assert len(modules[0].val_dataloader().dataset) == len(validated) + len(bad)


def check_steering(world, arguments):
    """A run is resumed after one step, without its last sample or with a smaller batch."""

    def pixels(batches):
        return [(checked_row(world, row, is_trained=True), row["image"].tolist()) for row in rows_of(batches)]

    first = GenericDataModule(**arguments).train_dataloader()
    next(batches := iter(first))
    state, rest = first.state_dict(), list(batches)
    assert pixels([first.batch_at(0, 1)]) == pixels(rest[:1])
    gone = rest[-1]["key"][-1]
    change = {"exclude": [gone]} if world.steering == "exclude" else {"per_device_batch_size": 1}
    resumed = GenericDataModule(**{**arguments, **change, "on_changed_resume": "continue"}).train_dataloader()
    resumed.load_state_dict(state)
    expected, found = pixels(rest), pixels(resumed)
    if world.steering == "exclude":
        assert [old != new for old, new in zip(expected, found, strict=True)] == [
            row["key"] == gone for row in rows_of(rest)
        ]
        assert expected[-1][0] not in [identity for identity, _ in found]
    elif not world.has_buckets:  # with those, the epoch ends
        assert found == expected[: len(found)]
        assert len(expected) - len(found) <= 1  # which was padding


def check_change(world, server, arguments):
    """A resume after a change gives the right rows and validates none that was trained on, or is refused."""
    world = replace(world, ranks=1)
    first = GenericDataModule(**arguments)
    if world.change == "exclude" and not world.has_buckets:  # a bucket may hold only that sample
        first.exclude = [next(iter(GenericDataModule(**arguments).train_dataloader()))["key"][0]]
    trained, validated = set(delivered(world, [first.train_dataloader()])), delivered(world, [first.val_dataloader()])
    samples = world.train_samples + {"grown": 11 - world.train_samples, "shrunk": -1}.get(
        world.change, 0
    )  # a code has room for 11
    later_world = replace(world, train_samples=samples, warmed_by=())
    has_other_data = samples != world.train_samples
    with built(later_world, server) as (_, _, later):
        later = {**later, "fold": arguments.get("fold")}
        change = {"split seed": {"split_seed": 1}, "size": {"image_size": None}}.get(world.change, {})

        def resumed(**options):
            dm = GenericDataModule(**{**(later if has_other_data else arguments), **change, **options})
            dm.load_state_dict(first.state_dict())
            return set(delivered(world, [dm.train_dataloader()])), delivered(world, [dm.val_dataloader()])

        if has_other_data:
            with pytest.raises(DataError):
                resumed()
        try:
            trained_now, validated_now = resumed(on_changed_resume="continue") if has_other_data else resumed()
        except DataError as refusal:
            has_passing_keys = world.container in ("packed", "dataset", *WITH_COLUMNS)
            may_leak = world.holds_out and (world.change == "split seed" or (has_other_data and has_passing_keys))
            assert may_leak and "trained on" in str(refusal)
            return
    assert not set(validated_now) & (trained | trained_now)
    assert set(validated_now) <= set(validated)
    if not has_other_data:
        assert (trained_now, validated_now) == (trained, validated)
    elif world.holds_out:
        assert sorted([*trained_now, *validated_now]) == building.identities(later_world, "train")


def check_without_training_data(world, arguments, state):
    """Validation lacks the first class, so its own list would shift every label."""
    dm = GenericDataModule(**{**arguments, "train_dir": None, "val_size": 0})
    dm.load_state_dict(state)
    assert delivered(replace(world, ranks=1), [dm.val_dataloader()]) == building.identities(world, "val")


@contextmanager
def built(world, server):
    """Give the world's directory, its local arguments, and those that it is read with."""
    with tempfile.TemporaryDirectory(dir=server.root) as scratch, warnings.catch_warnings(), downloads_ended():
        warnings.simplefilter("error", DataWarning)
        local = building.build(world, Path(scratch))
        arguments = building.over_http(local, server) if world.is_remote else local
        warm_the_cache(world, arguments)
        yield Path(scratch), local, arguments


def check(world, server):
    while expected_refusals(world):
        with built(world, server) as (_, _, arguments), pytest.raises(DataError) as refusal:
            as_rank(GenericDataModule(**arguments), 0, world.ranks).setup("fit")
        world = remedied(world, str(refusal.value))
    with built(world, server) as (root, local, arguments):
        modules = [as_rank(GenericDataModule(**arguments), rank, world.ranks) for rank in range(world.ranks)]
        for dm in modules:
            dm.setup()
        check_splits(world, modules)
        if world.warmed_by or world.is_remote:
            is_stratified = world.holds_out and world.is_remote  # only local labels are read for val_split
            cold = {**(arguments if is_stratified else local), "cache_dir": root / "cold cache"}
            assert outcome(arguments) == outcome(cold)
        if world.steering:
            check_steering(world, arguments)
        if world.change:
            check_change(world, server, arguments)
        if world.has_checkpoint and not world.holds_out:
            check_without_training_data(world, arguments, modules[0].state_dict())


@pytest.fixture(autouse=True)
def _small_arrays_are_cached_too(monkeypatch):
    monkeypatch.setattr("wdsmodule.storage.cache._WORTH_CACHING_VALUES", 0)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with FileServer(tmp_path_factory.mktemp("truth")) as running:
        yield running


@pytest.mark.slow
@pytest.mark.timeout(0 if LONG_RUN else 300)
@pytest.mark.parametrize("run", range(RUNS))
def test_no_batch_is_silently_wrong(shared_server, run):
    if LONG_RUN:
        searching = settings(max_examples=LONG_RUN // RUNS, derandomize=False, print_blob=True)
        searching(given(worlds())(lambda world: check(world, shared_server)))()
        return
    # Hypothesis takes constants from the modules that are loaded, so even its seeded draws differ from run to run.
    for seed in range(run, SEEDED_WORLDS, RUNS):
        print(world := world_from(random.Random(seed).choice))
        check(world, shared_server)


@pytest.mark.slow
@pytest.mark.parametrize("name", RARE_WORLDS)
def test_no_batch_is_silently_wrong_in_rare_worlds(shared_server, name):
    drawn = (world_from(random.Random(seed).choice) for seed in count())
    for world in islice(filter(RARE_WORLDS[name], drawn), 6):
        print(world)
        check(world, shared_server)
