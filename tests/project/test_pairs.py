"""Every pair of features works, on several ranks and across a resume, or is refused at setup with the reason."""

import json
from itertools import combinations, islice

import pytest
import torch
from torch.utils.data import default_collate

from tests.helpers.making import key, rich, write_files, write_parquet, write_shards, write_table, write_zipped_table
from tests.helpers.reading import as_rank, global_batches, ids_of, module, numbers
from wdsmodule import AspectBucketsRecipe, ConfigError


def pooled(image):
    return torch.rand(1) + torch.tensor(image.resize((4, 4)).getpixel((1, 1)))[:, None, None]


def jittered(sample):
    return {**sample, "image": sample["image"] + torch.rand(1)}


def lengths(captions):
    return torch.tensor(list(map(len, captions)))


FEATURES = {
    "remote": {"source": "remote"},
    "table": {"source": "table"},
    "compressed": {"source": "compressed"},
    "bad samples": {"spoiled": True},
    "mixture": {"train_weights": [1, 2]},
    "streaming": {"streaming": True, "train_size": 48},
    "buckets": {"recipe": AspectBucketsRecipe(buckets=[(8, 8), (6, 10), (10, 6)])},
    "mixing": {"recipe": "torchvision_v2"},
    "decoded cache": {"cache_decoded": True},
    "transform": {"train_transform": pooled, "val_transform": pooled},
    "tokens": {"target_type": "t2i", "tokenizer": lengths},
    "dropout": {"target_dropout": 0.5},
    "classes": {"keep_classes": [0, 2]},
    "filter": {"train_filter": "score >= 2"},
    "held out": {"val_split": 0.25},
    "balance": {"balance_classes": True},
    "window": {"shuffle_window": 10},
    "epoch length": {"train_size": 30},
    "padding": {"ddp_equalize": "pad"},
    "workers": {"num_workers": 1},
    "parquet": {"source": "parquet"},
    "zip": {"source": "zip"},
    "join": {"join": True, "extras": ["rank"]},
    "pairs": {"paired_images": {"control": "cond"}, "paired_masks": {"mask": "cond"}, "join": True},
    "draw": {"target_key": {"kind": 1, "rank": 1}, "num_classes": 3, "join": True},
    "multilabel": {"target_type": "multilabel", "target_key": "kind", "num_classes": 3, "join": True},
    "value": {"target_type": "value", "target_key": "score"},
    "sample transform": {"sample_transform": jittered},
    "collate": {"collate_fn": default_collate},
}
REFUSED = {  # with the words of the refusal
    ("table", "streaming"): "cannot be streamed",
    ("streaming", "parquet"): "cannot be streamed",
    ("streaming", "zip"): "cannot be streamed",
    **{(one, other): "needs target_type='c2i'" for one in ("classes", "balance") for other in ("multilabel", "value")},
    ("mixing", "pairs"): "cannot follow",
    ("mixing", "collate"): "collate_fn cannot follow",
    ("buckets", "transform"): "no aspect-ratio buckets",
    ("transform", "pairs"): "use sample_transform",
    **{
        ("streaming", other): "must know the samples in advance"
        for other in (
            "buckets",
            "mixing",
            "held out",
            "balance",
            "join",
            "pairs",
            "draw",
            "multilabel",
        )
    },
    ("mixture", "balance"): "each decide which samples form a batch",
    ("buckets", "balance"): "each decide which samples form a batch",
    ("buckets", "window"): "shuffle_window cannot hold",
    ("balance", "window"): "shuffle_window cannot hold",
    ("mixing", "tokens"): "captions cannot follow",
    ("mixing", "dropout"): "target_dropout cannot follow",
    ("tokens", "classes"): "needs target_type='c2i'",
    ("tokens", "balance"): "needs target_type='c2i'",
}
PAIRS = [
    pair for pair in combinations(FEATURES, 2) if not FEATURES[pair[0]].keys() & FEATURES[pair[1]].keys() - {"join"}
]
# A transform replaces these recipes, and so would hide what they do beside a third feature.
ALONE = {*REFUSED, ("buckets", "transform"), ("mixing", "transform")}
MOST_AT_ONCE = 5


def groups():
    """Cover every pair with few groups, by growing each with the feature that adds most new pairs."""
    allowed = {frozenset(pair) for pair in PAIRS if pair not in ALONE}
    uncovered = set(allowed)
    for pair in PAIRS:
        group = list(pair)
        if pair in ALONE:
            yield pair
        elif frozenset(pair) in uncovered:
            while len(group) < MOST_AT_ONCE:
                added = {name: {frozenset((name, own)) for own in group} for name in FEATURES}
                gains = {name: len(pairs & uncovered) for name, pairs in added.items() if pairs <= allowed}
                if not any(gains.values()):
                    break
                group.append(max(gains, key=gains.get))
            uncovered -= set(map(frozenset, combinations(group, 2)))
            yield tuple(group)


@pytest.mark.slow
@pytest.mark.parametrize("group", list(groups()), ids="+".join)
def test_features_work_together(tmp_path, server, group):
    options = {name: value for feature in group for name, value in FEATURES[feature].items()}
    source, bad = options.pop("source", "shards"), {7, 40} if options.pop("spoiled", False) else set()

    def sample(n):
        return rich(n) | ({"png": b"junk"} if n in bad else {})

    for name, first in {"a": 0, "b": 30}.items():
        if source == "table":
            write_table(tmp_path / name, 30, sample, first)
        elif source == "parquet":
            write_parquet(tmp_path / name, [7, 14, 9], sample, first)
        elif source == "zip":
            write_zipped_table(tmp_path / name, 30, sample, first)
        else:
            write_shards(
                tmp_path / name, [7, 14, 9], sample, first, mode="w:gz" * (source == "compressed") or "w", manifest=True
            )
    paths = [f"{server.url}/{name}" if source == "remote" else tmp_path / name for name in "ab"]
    if source == "zip":
        paths = [path / "set.zip" for path in paths]
    if "join" in options:
        rows = "".join(f"{key(n)},{n % 3},{n % 3},{n}.png\n" for n in range(60))
        files = {f"{n}.png": rich(n + 100)["png"] for n in range(60)} if "paired_images" in options else {}
        options["join"] = (
            write_files(tmp_path / "more", {"more.csv": "key,kind,rank,cond\n" + rows, **files}) / "more.csv"
        )

    def modules(ranks):
        val = None if "val_split" in options else paths
        dms = [as_rank(module(paths, val, **options), rank, ranks) for rank in range(ranks)]
        for dm in dms:
            dm.setup("fit")
        return dms

    if group in REFUSED:
        with pytest.raises(ConfigError, match=REFUSED[group]):
            modules(3)
        return
    dms = modules(3)
    whole = global_batches([dm.train_dataloader() for dm in dms], epochs=2)
    validated = sorted(n for step in zip(*(dm.val_dataloader() for dm in dms), strict=True) for n in numbers(step))
    usable = {n for n in range(60) if n not in bad and (n % 3 != 1 or "keep_classes" not in options)}

    assert [len(step) for step in whole] == [6] * 2 * len(dms[0].train_dataloader())
    assert set(ids_of(whole)) <= {n for n in usable if n % 10 >= 2 or "train_filter" not in options}
    if "val_split" in options:
        assert len(validated) == len(set(validated) - set(ids_of(whole))) > 6
    else:
        assert validated == sorted(usable)
    if "streaming" not in options:
        ranks = 3 if "mixing" in group else 2
        list(islice(stopped := modules(1)[0].train_dataloader(), 3))
        resumed = [dm.train_dataloader() for dm in modules(ranks)]
        for loader in resumed:
            loader.load_state_dict(json.loads(json.dumps(stopped.state_dict())))

        assert global_batches(resumed, epochs=2) == whole[3:]
