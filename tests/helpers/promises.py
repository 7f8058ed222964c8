"""How the files in promised/ are read off the running package."""

import inspect
import json
import random
from pathlib import Path

import torch

import wdsmodule
from tests.helpers.making import write_folders, write_table
from tests.helpers.reading import as_rank, module
from tests.helpers.training import Recorder
from wdsmodule import AspectBucketsRecipe, TorchvisionV1Recipe, doubts
from wdsmodule.cli.main import COMMANDS, command_parser
from wdsmodule.kinds.boxes import Boxes
from wdsmodule.kinds.points import Points
from wdsmodule.kinds.table import COLUMN_KINDS
from wdsmodule.sampling.samplers import SAMPLERS
from wdsmodule.transforms.recipes import RECIPES

PROMISED = Path(__file__).parents[1] / "promised"
SHARDS = PROMISED / "shards"


def signatures():
    things = {name: getattr(wdsmodule, name) for name in wdsmodule.__all__}
    return {
        name: [
            [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
            for p in ([] if inspect.isclass(thing) and issubclass(thing, Exception) else parameters(thing))
        ]
        for name, thing in things.items()
    }


def parameters(thing):
    return inspect.signature(thing).parameters.values()


def flags():
    return {
        name: {
            (action.option_strings or [action.dest])[-1]: list(action.choices or ())
            for action in command_parser(function)._actions
        }
        for name, function in COMMANDS.items()
    }


def words():
    return {
        "doubts": sorted(doubts.ENDINGS),
        "recipes": sorted(RECIPES),
        "samplers": sorted(SAMPLERS),
        "kinds": sorted(COLUMN_KINDS),
        "formats": sorted([*Boxes.formats, *Points.formats]),
    }


def drawn(_):
    """A transform that shows each sample's augmentation seed."""
    return torch.tensor([float(random.getrandbits(16))])


def orders(root, url):
    """Each way of ordering samples, as a DataModule's arguments. `url` serves a copy of SHARDS."""
    buckets = AspectBucketsRecipe(buckets=[(8, 8), (6, 10), (10, 6)])
    shards = {"train": SHARDS}
    return {
        "shards": shards,
        "folders": {"train": write_folders(root / "folders", 20)},
        "table": {"train": write_table(root / "table", 20)},
        "another seed": {**shards, "seed": 7},
        "augmentation seeds": {**shards, "train_transform": drawn},
        "pad": {**shards, "ddp_equalize": "pad"},
        "train_size": {**shards, "train_size": 50},
        "window": {**shards, "shuffle_window": 8},
        "remote": {"train": url, "shuffle_window": 8},
        "mixture": {"train": [SHARDS, root / "folders"], "train_weights": [1, 2]},
        "balance": {**shards, "balance_classes": True},
        "repeats": {**shards, "recipe": TorchvisionV1Recipe(repeats=3)},
        "buckets": {**shards, "recipe": buckets},
        "val_split": {**shards, "val_split": 0.25},
        "filter": {**shards, "train_filter": "json:score >= 3", "keep_classes": [0, 2]},
    }


def second_node(arguments):
    return as_rank(module(**arguments), 1, 2, nodes=2)


def shown(batch):
    draws = batch["image"].flatten().int().tolist() if batch["image"].ndim == 2 else []
    return " ".join([*(key.lstrip("0") or "0" for key in batch["key"]), *map(str, draws)])


def promised(name):
    return json.loads((PROMISED / name).read_text())


class Keys(Recorder):
    def record(self, split, batch):
        self.seen = [*getattr(self, "seen", []), shown(batch)]
