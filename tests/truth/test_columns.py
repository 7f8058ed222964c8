"""Every kind of column arrives with its own image, under every sampler and from every container.

Boxes, points, masks and pairs are compared with the pixels that arrive. `make truth` draws many more jobs.
"""

import json
import random
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import albumentations as A
import numpy as np
import pyarrow.parquet
import pytest
import torch
from torchvision.transforms import v2

from tests.helpers.making import encoded, key, npy, write_files, write_shards
from tests.helpers.reading import as_rank, global_batches, module, number, numbers
from tests.helpers.scenes import (
    COLUMNS,
    LEVEL_OF_LABEL,
    annotated,
    assert_boxes_fit,
    assert_points_fit,
    levels_of,
    objects_of,
    scene,
)
from tests.truth.running import LONG_RUN, RUNS, downloads_ended
from wdsmodule.kinds import table
from wdsmodule.sampling import samplers

SEEDED_JOBS = 60
TRAINED, VALIDATED = range(24), range(100, 111)
BATCH = 8
COLOURS, TAGS = ["blue", "green", "red"], ["old", "wet"]

KINDS = {
    **COLUMNS,
    "mask": {"key": "mask.png", "kind": "mask"},
    "masks": {"key": "masks.npy", "kind": "mask"},
    "levels": {"key": "levels", "kind": "plain"},
    "twin": {"key": "twin.png", "kind": "image"},
    "large": {"key": "large.png", "kind": "image", "scale": 2},
    "colour": {"key": "colour", "kind": "label"},
    "tags": {"key": "tags", "kind": "multilabel"},
    "age": {"key": "age", "kind": "value"},
    "note": {"key": "note", "kind": "caption"},
    "person": {"key": "person", "kind": "plain"},
}
OF_EACH_BOX = ("masks", "levels")
MIXABLE = ("colour", "tags", "age")
SAMPLERS = [
    None,
    {"name": "weighted", "key": "weight"},
    {"name": "class_balanced", "power": 0.5},
    {"name": "class_balanced"},
    {"name": "group", "per_group": 2},
    {"name": "group", "per_group": 4, "key": "person"},
]
_V2 = v2.Compose([v2.RandomResizedCrop(64, (0.4, 1)), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()])
_ALBUMENTATIONS = A.Compose([A.RandomCrop(70, 70), A.PadIfNeeded(80, 80), A.HorizontalFlip()])
VIEWS = {
    "default": {"image_size": 64},
    "oblong": {"recipe": "torchvision_v1", "image_size": (48, 72)},
    "crop": {"recipe": "crop", "image_size": 64},
    "buckets": {"recipe": {"name": "aspect_buckets", "buckets": [(48, 80)], "flip_p": 0.5}, "image_size": None},
    "v2 alone": {"train_transform": _V2},
    "albumentations": {"train_transform": _ALBUMENTATIONS, "val_transform": _ALBUMENTATIONS},
    "mixing": {"recipe": {"name": "torchvision_v1", "mixup_alpha": 1.0, "cutmix_alpha": 1.0}, "image_size": 32},
}


def label_of(n):
    return min(n % 6, 2)


def values_of(n):
    tags = [TAGS[:1], TAGS, TAGS[1:]][n % 3]
    told = {"colour": COLOURS[n // 2 % 3], "tags": tags, "age": n + 0.5, "note": f"about {n}"}
    told["levels"] = [LEVEL_OF_LABEL[label] for label, _ in objects_of(n)]
    return {**annotated(n)["json"], **told, "person": f"p{n // 4}", "weight": n % 3, "label": label_of(n)}


def files_of(n):
    pixels = scene(n)
    large = pixels.repeat(2, 0).repeat(2, 1)
    pictures = {"png": pixels, "mask.png": pixels[..., 0], "twin.png": pixels[..., ::-1], "large.png": large}
    masks = pixels[..., 0] == np.reshape(values_of(n)["levels"], (-1, 1, 1))
    return {name: encoded(picture) for name, picture in pictures.items()} | {"masks.npy": npy(masks.astype(np.uint8))}


def sample(n):
    return files_of(n) | {"json": values_of(n)}


def in_shards(root, chosen):
    return write_shards(root, [5, len(chosen) - 5], sample, first=chosen[0], manifest=True)


def in_parquet(root, chosen):
    def row(n):
        return {
            "__key__": key(n),
            **values_of(n),
            **{name: data if "npy" in name else {"bytes": data} for name, data in files_of(n).items()},
        }

    root.mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(row, chosen))), root / "rows.parquet")
    return root / "rows.parquet"


def in_table(root, chosen):
    files = {f"{key(n)}.{name}": data for n in chosen for name, data in files_of(n).items()}
    rows = [{**values_of(n), **{name: f"{key(n)}.{name}" for name in files_of(n)}} for n in chosen]
    return write_files(root, {**files, "rows.jsonl": "\n".join(map(json.dumps, rows))}) / "rows.jsonl"


CONTAINERS = {"shards": in_shards, "served": in_shards, "parquet": in_parquet, "table": in_table}


@dataclass(frozen=True)
class Job:
    container: str
    columns: tuple[str, ...]
    sampler: dict | None
    view: str
    pads: bool
    excludes: bool
    ranks: int
    later_ranks: int


def job_from(rng):
    view = rng.choice(list(VIEWS))
    possible = MIXABLE if view == "mixing" else [name for name in KINDS if (name, view) != ("large", "albumentations")]
    columns, ranks = set(rng.sample(possible, rng.randint(1, len(possible)))), rng.choice([1, 2])
    return Job(
        container=rng.choice(list(CONTAINERS)),
        columns=tuple(sorted(columns if "boxes" in columns else columns - set(OF_EACH_BOX))),
        sampler=None if view == "buckets" else rng.choice(SAMPLERS),
        view=view,
        pads=rng.choice([False, True]),
        excludes=rng.choice([False, True]),
        ranks=ranks,
        later_ranks=ranks if view == "mixing" else rng.choice([1, 2]),
    )


def expected(name, n):
    value = values_of(n)["label" if name == "target" else name]
    if name == "tags":
        return [float(tag in value) for tag in TAGS]
    return COLOURS.index(value) if name == "colour" else value


def check_values(batch):
    for name in {"target", *MIXABLE, "note", "person"} & batch.keys():
        found, wanted = batch[name], [expected(name, n) for n in numbers([batch])]
        if "mix_share" not in batch:
            assert (found.tolist() if torch.is_tensor(found) else found) == wanted, name
            continue
        own = torch.eye(3)[wanted] if name in ("target", "colour") else torch.tensor(wanted)
        torch.testing.assert_close(found, own.lerp(own[batch["mix_partner"]], batch["mix_share"][0].item()))


def check_pixels(dm, batch, row):
    levels = levels_of(dm, batch["image"][row])
    if "boxes" in batch:
        assert_boxes_fit(levels, batch["boxes"][row], batch["boxes_labels"][row], 3)
    if "points" in batch:
        assert_points_fit(levels, batch["points"][row])
    if "mask" in batch:
        assert np.mean(abs(levels[0] - batch["mask"][row].numpy()) < 50) > 0.93
    of_boxes = [LEVEL_OF_LABEL[label] for label in batch["boxes_labels"][row].tolist()] if "boxes" in batch else []
    if "levels" in batch:
        assert batch["levels"][row] == of_boxes
    for plane, level in zip(batch["masks"][row].numpy(), of_boxes, strict=True) if "masks" in batch else ():
        assert np.mean(plane == (abs(levels[0] - level) < 25)) > 0.93
        assert plane.dtype == np.uint8
    if "twin" in batch:
        assert abs(levels_of(dm, batch["twin"][row])[::-1] - levels).max() < 2.5
    if "large" in batch:
        assert abs(levels_of(dm, torch.nn.functional.avg_pool2d(batch["large"][row], 2)) - levels).mean() < 2


def checked(dms, loaders):
    """Return the numbers of each rank's batch in each step, without padding."""
    steps = []
    for batches in zip(*loaders, strict=True):
        steps.append([])
        for dm, batch in zip(dms, batches, strict=True):
            check_values(batch)
            for row in range(len(batch["key"])):
                check_pixels(dm, batch, row)
            padding = batch.get("padding", [False] * BATCH)
            steps[-1].append([number(name) for row, name in enumerate(batch["key"]) if not padding[row]])
    return steps


def check_draws(sampler, excluded, steps):
    drawn = Counter(n for step in steps for of_rank in step for n in of_rank)
    assert drawn.total() == len(TRAINED)
    assert not drawn.keys() & set(excluded)
    if sampler is None:
        assert drawn.keys() == set(TRAINED) - set(excluded)
    elif sampler["name"] == "weighted":
        assert drawn >= Counter({n: n % 3 for n in TRAINED if n not in excluded})
        assert all(n % 3 for n in drawn)
    elif sampler["name"] == "class_balanced":
        shares = [8, 8, 8] if "power" not in sampler else [6, 6, 12]
        labels = Counter(map(label_of, drawn.elements()))
        assert [labels[label] for label in range(3)] == pytest.approx(shares, abs=2)
    else:
        size, field = sampler["per_group"], sampler.get("key", "label")
        groups = [own[start : start + size] for step in steps for own in step for start in range(0, len(own), size)]
        assert {len({values_of(n)[field] for n in group}) for group in groups} == {1}


def check(job, root, server):
    paths = [CONTAINERS[job.container](root / name, own) for name, own in (("a", TRAINED), ("b", VALIDATED))]
    if job.container == "served":
        paths = [f"{server.url}/{path.relative_to(server.root)}/" for path in paths]
    columns = {name: KINDS[name] for name in job.columns}
    options = {"columns": columns, "sampler": job.sampler, "pad_evaluation": job.pads, **VIEWS[job.view]}

    excluded = [1, 7, 13] if job.excludes else []  # most of one class
    options["exclude"] = [key(n) + (".png" if job.container == "table" else "") for n in excluded]

    def modules(ranks):
        shared = {"image_key": "png", "target_key": "label", "batch_size": BATCH, "cache_dir": root / "cache"}
        return [as_rank(module(*paths, **shared, **options), rank, ranks) for rank in range(ranks)]

    dms = modules(job.ranks)
    validated = checked(dms, [dm.val_dataloader() for dm in dms])
    assert sorted(n for step in validated for of_rank in step for n in of_rank) == list(VALIDATED)
    check_draws(job.sampler, excluded, checked(dms, [dm.train_dataloader() for dm in dms]))

    whole = global_batches([dm.train_dataloader() for dm in modules(job.ranks)], epochs=2)
    stopped, resumed = modules(job.ranks)[0], modules(job.later_ranks)
    list(islice(stopped.train_dataloader(), 2))
    for dm in resumed:
        dm.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert global_batches([dm.train_dataloader() for dm in resumed], epochs=2) == whole[2:]


def test_the_jobs_draw_every_kind_and_sampler():
    assert {column["kind"] for column in KINDS.values()} == set(table.COLUMN_KINDS)
    assert {sampler["name"] for sampler in SAMPLERS[1:]} == set(samplers.SAMPLERS)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
@pytest.mark.timeout(0 if LONG_RUN else 300)
@pytest.mark.parametrize("run", range(RUNS))
def test_no_column_is_silently_wrong(server, run):
    for seed in range(run, max(SEEDED_JOBS, LONG_RUN // 50), RUNS):
        print(seed, job := job_from(random.Random(seed)))
        with tempfile.TemporaryDirectory(dir=server.root) as root, downloads_ended():
            check(job, Path(root), server)
