"""Every way of choosing samples works with every other, on disk and on remote data that is larger than the cache.

`make truth` draws many more jobs.
"""

import json
import os
import random
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pytest

import wdsmodule
from tests.helpers.reading import as_rank
from tests.helpers.scraped import (
    BUCKETS,
    SHAPES,
    captioned,
    checked_steps,
    gb_of,
    numbers_in,
    score_of,
    shape_of,
    write_scraped,
)
from tests.truth.running import LONG_RUN, RUNS, downloads_ended

SEEDED_JOBS = 40
APART = 2000  # the first numbers of two sources
BATCH = 8


@dataclass(frozen=True)
class Job:
    shards: tuple[int, ...]  # of each source
    place: str  # "disk", "cached" or "beyond the cache"
    knowledge: str  # "tables", "a pass", or "an index" of shards without counts
    weights: tuple[int, ...] | None
    least_score: int
    classes: tuple[int, ...] | None  # to keep; without them the targets are captions
    has_buckets: bool
    held_out_by: str | None
    ranks: tuple[int, int]  # and their nodes
    later_ranks: tuple[int, int]
    stop: int

    def numbers(self, source):
        stored = range(APART * source, APART * source + 48 * self.shards[source])
        return {n for n in stored if score_of(n) >= self.least_score and n % 3 in (self.classes or range(3))}


def job_from(rng):
    shards = tuple(rng.choice([9, 14, 20]) for _ in range(rng.choice([1, 2, 2, 3])))
    layouts = [(1, 1), (2, 1), (2, 2), (4, 2)]
    return Job(
        shards=shards,
        place=rng.choice(["disk", "cached", "beyond the cache", "beyond the cache"]),
        knowledge=rng.choice(["tables", "a pass", "an index"]),
        weights=rng.choice([None, tuple(rng.randint(1, 3) for _ in shards)]) if len(shards) > 1 else None,
        least_score=rng.choice([0, 2, 4]),
        classes=rng.choice([None, None, (0, 2)]),
        has_buckets=rng.choice([True, True, False]),
        held_out_by=rng.choice([None, None, "sample", "site"]),
        ranks=rng.choice(layouts),
        later_ranks=rng.choice(layouts),
        stop=rng.randint(1, 15),
    )


def arguments_of(job, root, server):
    found = {"tables": job.knowledge == "tables", "counts": job.knowledge != "an index"}
    paths = [write_scraped(root / f"set-{n}", [48] * count, APART * n, **found) for n, count in enumerate(job.shards)]
    urls = [f"{server.url}/{path.relative_to(server.root)}/" for path in paths]
    labels = {"target_type": "c2i", "num_classes": 3, "keep_classes": list(job.classes or ())}
    return {
        "train_dir": list(map(str, paths)) if job.place == "disk" else urls,
        "train_weights": job.weights and list(job.weights),
        "train_filter": f"score >= {job.least_score}" if job.least_score else None,
        **(labels if job.classes else {"target_type": "t2i"}),
        **({"val_split": 0.05, "split_by": "site" if job.held_out_by == "site" else None} if job.held_out_by else {}),
        "cache_gb": gb_of(8 * len(paths) if job.place == "beyond the cache" else 100, paths[0]),
        "batch_size": BATCH,
    }


def write_index(job, root, arguments):
    recipe = {"name": "aspect_buckets", "buckets": SHAPES} if job.has_buckets else "adm"
    (root / "job.yaml").write_text(json.dumps({"data": {**arguments, "recipe": recipe}}))
    wdsmodule.index(root / "job.yaml", out=root / "index", cache_dir=root / "cache of the command")
    os.environ["WDSMODULE_INDEX_DIR"] = str(root / "index")


def modules(job, root, arguments, ranks):
    arguments = {**arguments, **({"recipe": BUCKETS} if job.has_buckets else {"recipe": "adm", "image_size": 8})}
    paths, (size, nodes) = arguments.pop("train_dir"), ranks
    return [
        as_rank(captioned(paths, cache_dir=root / f"cache {rank * nodes // size}", **arguments), rank, size, nodes)
        for rank in range(size)
    ]


def check_epoch(job, steps, usable):
    trained, total = numbers_in(steps), sum(map(len, usable))
    assert {len(step) for _, step in steps} == {BATCH}
    assert set(trained) <= set().union(*usable)
    assert 0.75 * total < len(trained) <= total
    shapes = {shape for shape, _ in steps}  # a rare bucket may have been merged
    assert not job.has_buckets or all(
        shape_of(n) in {shape, *set(SHAPES) - shapes} for shape, step in steps for n in step
    )
    for source, numbers in enumerate(usable if job.weights else ()):
        share, counts = job.weights[source] / sum(job.weights), Counter(n for n in trained if n in numbers)
        assert counts.total() / len(trained) == pytest.approx(share, abs=0.06)
        assert max(counts.values()) <= -(-round(share * total) // len(numbers))
    assert job.weights or len(set(trained)) == len(trained)


def check(job, root, server):
    arguments = arguments_of(job, root, server)
    os.environ.pop("WDSMODULE_INDEX_DIR", None)  # of the last job
    if job.knowledge == "an index":
        write_index(job, root, arguments)
    first = modules(job, root, arguments, job.ranks)
    validated = numbers_in(checked_steps([dm.val_dataloader() for dm in first])) if job.held_out_by else []
    chosen = [job.numbers(source) for source in range(len(job.shards))]
    assert len(validated) == len(set(validated) & set().union(*chosen))

    steps = checked_steps([dm.train_dataloader() for dm in first])
    check_epoch(job, steps, [numbers - set(validated) for numbers in chosen])
    assert job.held_out_by != "site" or not {n // 4 for n in validated} & {n // 4 for n in numbers_in(steps)}

    stopped = modules(job, root, arguments, job.ranks)[0]
    list(islice(stopped.train_dataloader(), job.stop))
    resumed = modules(job, root, arguments, job.later_ranks)
    for dm in resumed:
        dm.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert checked_steps([[dm.train_dataloader().batch_at(0, 0)] for dm in resumed]) == steps[:1]
    assert checked_steps([dm.train_dataloader() for dm in resumed]) == steps[job.stop :]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The cache .* is too small")  # for the loaders of three runs
@pytest.mark.timeout(0 if LONG_RUN else 300)
@pytest.mark.parametrize("run", range(RUNS))
def test_no_choice_of_samples_is_silently_wrong(server, run):
    for seed in range(run, max(SEEDED_JOBS, LONG_RUN // 50), RUNS):
        print(seed, job := job_from(random.Random(seed)))
        with tempfile.TemporaryDirectory(dir=server.root) as root, downloads_ended():
            check(job, Path(root), server)
