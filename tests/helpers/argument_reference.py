"""Prints docs/arguments.md, from signatures and docstrings."""

import dataclasses
import inspect

import docstring_parser

import wdsmodule
from wdsmodule.cli.main import COMMANDS
from wdsmodule.transforms.recipes import RECIPES


def described(thing):
    """A class inherits the descriptions of its bases."""
    owners = reversed(thing.__mro__) if inspect.isclass(thing) else [thing]
    return {p.arg_name: p.description for owner in owners for p in docstring_parser.parse(owner.__doc__ or "").params}


def defaults(thing):
    return {
        name: "required" if p.default is p.empty else f"`{p.default!r}`"
        for name, p in inspect.signature(thing).parameters.items()
        if p.kind is not p.VAR_KEYWORD
    }


def table(thing, shown=lambda name, default: name, without=()):
    meanings = described(thing)
    rows = [
        f"| `{shown(name, default)}` | {default} | {meanings[name]} |"
        for name, default in defaults(thing).items()
        if name not in without
    ]
    return "\n".join(["| Argument | Default | Meaning |", "|---|---|---|", *rows])


def changes(kind, base):
    inherited = defaults(base)
    own = [f"`{name}` {value}" for name, value in defaults(kind).items() if inherited.get(name) != value]
    return ", ".join(own)


def flag(name, default):
    return name.upper() if default == "required" else "--" + name.replace("_", "-")


def sections():
    module = wdsmodule.ImageDataModule
    yield "# Arguments\n\n`make reference` writes this page from the docstrings."
    yield f"## ImageDataModule\n\nArguments from `test_dir` on are keyword-only.\n\n{table(module)}"
    yield "## Presets\n\nEach takes `ImageDataModule`'s arguments by keyword, with other defaults."
    rows = ["| Class | Positional | Differs in |", "|---|---|---|"]
    for preset in (wdsmodule.ImageFolderDataModule, wdsmodule.ImageNetDataModule, wdsmodule.GenericDataModule):
        parameters = inspect.signature(preset).parameters.values()
        positional = ", ".join(f"`{p.name}`" for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        rows.append(f"| `{preset.__name__}` | {positional} | {changes(preset, module) or '`webdataset` `False`'} |")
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
    for kind in (wdsmodule.Limits, wdsmodule.HuggingFaceTokenizer):
        yield f"## {kind.__name__}\n\n{table(kind)}"
    yield "## Commands\n\nEach also takes `--json`. In Python, a flag is a keyword argument with underscores."
    for name, function in COMMANDS.items():
        yield f"### {name}\n\n{table(function, flag)}"


def reference():
    return "\n\n".join(sections()) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
