"""Prints docs/arguments.md, from signatures and docstrings."""

import dataclasses
import inspect

import docstring_parser

import wdsmodule
from wdsmodule.cli.main import COMMANDS
from wdsmodule.sampling.samplers import SAMPLERS
from wdsmodule.transforms.recipes import RECIPES

GROUPS = {
    "The ones that most people need": (
        "train_dir val_dir batch_size num_workers recipe image_size target_type image_key target_key output val_split "
        "cache_dir"
    ),
    "More data": "test_dir predict_dir join image_root webdataset",
    "Batches and epochs": (
        "per_device_batch_size val_batch_size pad_evaluation train_size val_size ddp_equalize seed on_changed_resume"
    ),
    "Images": (
        "train_crop_size val_resize_size val_crop_size random_erasing_p exif_transpose stored_augmentations image_mode"
    ),
    "Labels and captions": "num_classes classes tokenizer caption_separator target_dropout",
    "Further entries of a batch": "columns extras paired_images paired_masks",
    "Your own code": "train_transform val_transform target_transform sample_transform collate_fn",
    "Choosing samples": (
        "keep_classes train_filter val_filter predict_filter exclude split_by fold split_seed sampler "
        "balance_classes train_weights"
    ),
    "Remote data and resources": (
        "storage_options cache_gb cache_decoded shuffle_window streaming multiprocessing_context"
    ),
    "Bad input": "allow on_bad_sample on_bad_shard limits",
}

# What None stands for in ImageDataModule's signature.
REAL_DEFAULTS = {
    "batch_size": "`128`",
    "val_batch_size": "as training",
    "seed": "automatic",
    "cache_dir": "automatic",
    "image_root": "the table's directory",
    "limits": "[`Limits()`](#limits)",
    "multiprocessing_context": '`"fork"` on Linux',
    "shuffle_window": "all local data",
    **dict.fromkeys(
        ("image_size", "train_crop_size", "val_resize_size", "val_crop_size", "random_erasing_p"),
        "[the recipe's](recipes.md)",
    ),
    **dict.fromkeys(("webdataset", "image_key", "target_key", "num_classes", "classes", "streaming"), "detected"),
}
PRESETS = {
    wdsmodule.ImageFolderDataModule: "It reads only loose files.",
    wdsmodule.ImageNetDataModule: "Its recipe is `torchvision_v1`, it knows ImageNet's classes, and ignores EXIF.",
    wdsmodule.GenericDataModule: "Its recipe is `adm`.",
}
SHARED_FLAGS = ("target_type", "image_key", "target_key", "image_root", "allow", "max_pixels", "cache_dir")


def described(thing):
    """A class inherits the descriptions of its bases."""
    owners = reversed(thing.__mro__) if inspect.isclass(thing) else [thing]
    return {p.arg_name: p.description for owner in owners for p in docstring_parser.parse(owner.__doc__ or "").params}


def defaults(thing):
    return {
        name: default_of(p) for name, p in inspect.signature(thing).parameters.items() if p.kind is not p.VAR_KEYWORD
    }


def default_of(parameter):
    if parameter.kind is parameter.VAR_POSITIONAL:
        return "optional"
    return "required" if parameter.default is parameter.empty else f"`{parameter.default!r}`"


def table(thing, shown=lambda name, default: name, without=()):
    meanings = described(thing)
    rows = [
        f"| `{shown(name, default)}` | {default} | {meanings[name]} |"
        for name, default in defaults(thing).items()
        if name not in without
    ]
    return "\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *rows])


def groups():
    meanings, shown = described(wdsmodule.ImageDataModule), defaults(wdsmodule.ImageDataModule)
    assert sorted(" ".join(GROUPS.values()).split()) == sorted(shown), "Give each argument one group."
    shown |= REAL_DEFAULTS
    for title, names in GROUPS.items():
        rows = [f"| `{name}` | {shown[name]} | {meanings[name]} |" for name in names.split()]
        yield "\n".join([f"### {title}", "", "| Argument | Default | Meaning |", "|---|---|---|", *rows])


def changes(kind, base):
    inherited = defaults(base)
    own = [f"`{name}` {value}" for name, value in defaults(kind).items() if inherited.get(name) != value]
    return ", ".join(own)


def flag(name, default):
    return name.upper() if default in ("required", "optional") else "--" + name.replace("_", "-")


def sections():
    yield "# Arguments\n\n`make reference` writes this page from the docstrings."
    yield "## ImageDataModule\n\nThe first four may be given by position. Give the others by keyword."
    yield from groups()
    yield "## Presets\n\nEach takes `ImageDataModule`'s arguments by keyword, with other defaults."
    rows = ["| Class | Positional | Difference |", "|---|---|---|"]
    for preset, difference in PRESETS.items():
        parameters = inspect.signature(preset).parameters.values()
        positional = ", ".join(f"`{p.name}`" for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        rows.append(f"| `{preset.__name__}` | {positional} | {difference} |")
    yield "\n".join(rows)
    yield "`root` is the directory or URL that holds ImageNet's splits, in place of `train_dir` and `val_dir`."
    yield "## Recipes"
    for kind in sorted(RECIPES.values(), key=lambda kind: dataclasses.is_dataclass(kind.__base__)):
        if not dataclasses.is_dataclass(base := kind.__base__):
            yield f"### {kind.__name__}\n\n{table(kind)}"
        elif defaults(kind).keys() == defaults(base).keys():
            yield f"### {kind.__name__}\n\n`{base.__name__}` with {changes(kind, base)}."
        else:
            yield f"### {kind.__name__}\n\n`{base.__name__}`, and:\n\n{table(kind, without=defaults(base))}"
    others = wdsmodule.SampleWriter, wdsmodule.Join, wdsmodule.Limits, wdsmodule.HuggingFaceTokenizer
    for kind in (wdsmodule.Column, *SAMPLERS.values(), *others):
        yield f"## {kind.__name__}\n\n{table(kind)}"
    yield "## Commands\n\nEach also takes `--json`. In Python, a flag is a keyword argument with underscores."
    yield f"Several share these:\n\n{table(wdsmodule.pack, flag, set(defaults(wdsmodule.pack)) - set(SHARED_FLAGS))}"
    for name, function in COMMANDS.items():
        shared = ", ".join(f"`{flag(own, None)}`" for own in SHARED_FLAGS if own in defaults(function))
        yield f"### {name}\n\n{table(function, flag, SHARED_FLAGS)}\n\nAlso {shared}."


def reference():
    return "\n\n".join(sections()) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
