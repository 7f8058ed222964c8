"""How a config or a flag changes the recipe that earlier ones have set: one field of it, or all of it.

Left to itself, the parser would carry the fields of one recipe's class over to the next, its mean among them.
"""

from __future__ import annotations

import traceback
from typing import Any

from jsonargparse import Namespace, get_loader
from jsonargparse.typing import register_type

from wdsmodule.transforms.recipes import RECIPES
from wdsmodule.transforms.split_recipe import recipe_of

_NAME_OF_CLASS = {kind.__name__: name for name, kind in RECIPES.items()}


class RecipeInConfig:
    """A type that parses our recipes to a mapping of their `name` and only those fields that were given."""

    @staticmethod
    def parse(value: Any) -> dict[str, Any]:
        if hasattr(value, "key") and hasattr(value, "val"):  # as from --data.recipe.flip_p=0
            value = {
                value.key.removeprefix("init_args."): get_loader("yaml")(value.val)
                if isinstance(value.val, str)
                else value.val
            }
        elif isinstance(value, Namespace):
            value = value.as_dict()
        elif isinstance(value, str) and value.rpartition(".")[2] in _NAME_OF_CLASS:
            value = {"class_path": value}
        if not isinstance(value, dict):
            raise ValueError("Expected a mapping")
        if "name" in value:
            return value
        fields = {**value, **value.get("init_args", {})}
        fields = {name: item for name, item in fields.items() if name not in ("class_path", "init_args")}
        if "class_path" not in value:
            return {**_earlier_recipe(), **fields}
        name, earlier = _name_of(value["class_path"]), _earlier_recipe(may_be_foreign=True)
        return {**(earlier if earlier.get("name") == name else {}), "name": name, **fields}

    @staticmethod
    def save(value: Any) -> dict[str, Any]:
        if not isinstance(value, dict) or "class_path" in value:
            raise ValueError("Expected a mapping")
        return value


register_type(RecipeInConfig, serializer=RecipeInConfig.save, deserializer=RecipeInConfig.parse)


def _name_of(class_path: str) -> str:
    """Configs that were saved up to release 0.3 may have a recipe's name in the place of its class."""
    module, _, name = class_path.rpartition(".")
    if module.partition(".")[0] not in ("", "wdsmodule") or not (name in _NAME_OF_CLASS or name in RECIPES):
        raise ValueError("Expected one of wdsmodule's recipes")
    return name


def _earlier_recipe(*, may_be_foreign: bool = False) -> dict[str, Any]:
    """The parser does not hand a type the value that it replaces, so that is taken from the parser's own call."""
    scopes = (frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "adapt_typehints")
    earlier = next(scopes)["prev_val"]
    if isinstance(earlier, str):
        return {"name": earlier}
    if isinstance(earlier, dict) and "class_path" not in earlier:
        return earlier
    if earlier and not may_be_foreign:
        raise ValueError("Expected a change of one of wdsmodule's recipes")
    return {}


def unwrapped(argument: Any) -> Any:
    """Return an argument as it would be without LightningCLI, where a recipe given by its class is an object."""
    name = argument.get("name") if isinstance(argument, dict) else None
    if isinstance(name, str) and name in _NAME_OF_CLASS:
        return recipe_of({**argument, "name": _NAME_OF_CLASS[name]})
    return argument
