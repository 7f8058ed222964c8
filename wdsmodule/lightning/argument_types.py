"""The constructors' types, as LightningCLI needs them.

LightningCLI tries the members of a union in order, also to save a config. While saving, `Path` and `Callable` accept
any value, so they come last.
"""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import yaml
from jsonargparse import ArgumentParser, Namespace
from jsonargparse.typing import register_type
from torch.utils.data import Dataset

from wdsmodule.config.keys import Join
from wdsmodule.kinds.targets import TargetType
from wdsmodule.lightning.recipe_overlays import RecipeInConfig
from wdsmodule.transforms.recipe import Recipe

_Paths = str | list[str | Dataset | Path] | Dataset
PathArgument = _Paths | Path
NamedPathArgument = _Paths | dict[str, PathArgument] | Path
ImageKey = str | dict[str, float]
_TargetKey = str | list[str] | dict[str, float]
TargetKeys = _TargetKey | dict[str, _TargetKey | dict[str, _TargetKey | None] | None]  # by split, and then by set
TargetTypes = TargetType | dict[str, TargetType | dict[str, TargetType]]
ClassesArgument = list[str] | str | dict[Any, Any] | Path
SizeArgument = int | tuple[int, int]
Pairs = dict[str, str]
Function = Callable[[Any], Any]

_OneJoin = str | Join | dict[Any, str | None]  # a mapping, since YAML reads a bare `on` as true
_JoinsOfSplit = str | list[_OneJoin] | _OneJoin | None


class JoinsBySplit(TypedDict, total=False):
    train: _JoinsOfSplit
    val: _JoinsOfSplit
    test: _JoinsOfSplit
    predict: _JoinsOfSplit


class FunctionsBySplit(TypedDict, total=False):
    """Within a TypedDict, it is `Any` that takes a `class_path`."""

    train: Function | Any
    val: Function | Any
    test: Function | Any
    predict: Function | Any


JoinArgument = str | JoinsBySplit | list[_OneJoin | Path] | _OneJoin | dict[str, Any] | Path


class SavedViews:
    """A type that saves a list or dict of transforms, and never parses one.

    Lists and dicts have to come after `Function` in the union to be parsed, but `Function` would save them as text.
    """

    @staticmethod
    def save(views: object) -> Any:
        if not isinstance(views, (list, dict)) or "class_path" in views:
            raise ValueError("Expected several transforms")
        parser = ArgumentParser(exit_on_error=False)
        parser.add_function_arguments(SavedViews._signature, fail_untyped=False)  # torchvision's v1 has no types
        name = "listed" if isinstance(views, list) else "named"
        return yaml.safe_load(parser.dump(Namespace({name: views}), skip_validation=True))[name]

    @staticmethod
    def _signature(listed: list[Function], named: dict[str, Function]) -> None: ...

    @staticmethod
    def parse(value: object) -> None:
        raise ValueError("Expected one of the other types")

    @staticmethod
    def is_being_saved(value: object, _: type) -> bool:
        """jsonargparse 5 saves only a value of the type, but asks in the same way when it parses or builds one."""
        is_several = isinstance(value, (list, dict)) and "class_path" not in value
        return is_several and any(frame.f_code.co_name == "serialize" for frame, _ in traceback.walk_stack(None))


register_type(
    SavedViews, serializer=SavedViews.save, deserializer=SavedViews.parse, type_check=SavedViews.is_being_saved
)
Transforms = SavedViews | Function | list[Function] | dict[str, Function]


RecipeArgument = RecipeInConfig | str | Recipe | dict[str, Any]
