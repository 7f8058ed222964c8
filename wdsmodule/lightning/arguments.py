"""The one store of a DataModule's arguments, which its attributes read and assign."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from wdsmodule.config.whole import RULES, Config
from wdsmodule.lightning.checks import checked_config
from wdsmodule.transforms.choosing import recipe_of


class Arguments:
    """Each value is checked when it is assigned. Contradictions wait for `config`, as it may take two assignments to
    get from one valid set of arguments to the next.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values: dict[str, Any] = {}
        for name, value in values.items():
            self[name] = value

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not None:
            RULES[name](name, value)
        if name == "recipe":
            recipe_of(value)
        self._values[name] = value

    def config(self) -> Config:
        return checked_config(self._values)


class Argument:
    """The attribute of a DataModule for one argument."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, datamodule: Any, owner: type) -> Any:
        return self if datamodule is None else datamodule._arguments[self._name]

    def __set__(self, datamodule: Any, value: Any) -> None:
        # A subclass may assign before it calls our constructor, which then overwrites the value.
        vars(datamodule).setdefault("_arguments", Arguments({}))[self._name] = value


def config_of(datamodule: Any) -> Config:
    return datamodule._arguments.config()
