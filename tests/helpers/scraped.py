"""Sets as img2dataset writes them. A sample's colour, caption and JSON all say which number it has."""

import json
import random
from itertools import count

import numpy as np

from tests.helpers.making import encoded, key, write_tar
from tests.helpers.reading import module, number
from wdsmodule import AspectBucketsRecipe

SHAPES = [(8, 8), (6, 10), (10, 6)]
BUCKETS = AspectBucketsRecipe(buckets=SHAPES)


def shape_of(n):
    """Half of the samples are square."""
    return random.Random(n).choice([SHAPES[0], *SHAPES])


def score_of(n):
    return n * 7 % 10


def about(n):
    height, width = (2 * side for side in shape_of(n))
    values = {"score": score_of(n), "label": n % 3, "site": n // 4}
    return {"key": key(n), "status": "success", "height": height, "width": width, **values}


def scraped(n):
    values = about(n)
    pixels = np.full((values["height"], values["width"], 3), (n % 256, n // 256, 0), np.uint8)
    return {"png": encoded(pixels), "txt": f"caption {n}", "json": values}


def write_rows(path, rows):
    import pyarrow.parquet

    failed = {"key": "none", "status": "failed_to_download"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*rows[:1], failed, *rows[1:]]), path)


def write_scraped(root, sizes, first=0, *, tables=True, counts=True, sample=scraped):
    numbers = count(first)
    for shard, size in enumerate(sizes):
        samples = {n: sample(n) for n in [next(numbers) for _ in range(size)]}
        members = {f"{key(n)}.{field}": value for n, fields in samples.items() for field, value in fields.items()}
        write_tar(root / f"{shard:05d}.tar", members)
        if tables:
            write_rows(root / f"{shard:05d}.parquet", [fields["json"] for fields in samples.values()])
        if counts:
            (root / f"{shard:05d}_stats.json").write_text(json.dumps({"count": size + 1, "successes": size}))
    return root


def gb_of(shards, root):
    """Return the `cache_gb` that holds so many of a set's shards, with their indexes."""
    return 1.1 * shards * max(path.stat().st_size for path in root.glob("*.tar")) / 2**30


def captioned(train=None, val=None, **options):
    return module(train, val, **{"target_type": "t2i", "recipe": BUCKETS, "image_size": None, **options})


def checked_numbers(batch):
    """Return the numbers of a batch's samples, once their keys, pixels and targets agree."""
    found = list(map(number, batch["key"]))
    colours = ((batch["image"].mean(dim=(2, 3)) + 1) * 127.5).round().int().tolist()
    targets = batch["target"]

    assert colours == [[n % 256, n // 256, 0] for n in found]
    assert list(targets) == [f"caption {n}" if isinstance(targets, list) else n % 3 for n in found]
    return found


def checked_steps(loaders):
    """Return each step's shape and its samples' numbers over all ranks."""
    steps = []
    for batches in zip(*loaders, strict=True):
        (shape,) = {tuple(batch["image"].shape[2:]) for batch in batches}
        steps.append((shape, sorted(n for batch in batches for n in checked_numbers(batch))))
    return steps


def numbers_in(steps):
    return [n for _, step in steps for n in step]
