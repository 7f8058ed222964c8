"""Configs that are laid over each other."""

from dataclasses import dataclass, replace

import pytest
import yaml
from jsonargparse import ArgumentParser

from tests.helpers.making import write_folders
from wdsmodule import ADMRecipe, CLIPRecipe, DeiTRecipe, ImageDataModule, TorchvisionV1Recipe, TrivialAugmentRecipe
from wdsmodule.lightning.arguments import configs_in
from wdsmodule.transforms.split_recipe import recipe_of

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*kept init_args")


@dataclass(frozen=True, kw_only=True)
class OwnRecipe(TorchvisionV1Recipe):
    repeats: int = 7


def parser():
    made = ArgumentParser(exit_on_error=False)
    made.add_argument("--config", action="config")
    made.add_subclass_arguments(ImageDataModule, "data", fail_untyped=False)
    return made


def config(kind="ImageDataModule", **arguments):
    return ["--config", yaml.safe_dump({"data": {"class_path": f"wdsmodule.{kind}", "init_args": arguments}})]


def printed(words):
    return ["--config", parser().dump(parser().parse_args(words), skip_none=False)]


def made_from(words):
    return parser().instantiate(parser().parse_args(words)).data


def recipe_from(words):
    return recipe_of(configs_in(made_from(words))["train"].images.recipe)


BASES = [
    (None, TrivialAugmentRecipe()),
    ({"mixup_alpha": 0.3}, TrivialAugmentRecipe(mixup_alpha=0.3)),
    ("deit", DeiTRecipe()),
    ({"name": "deit", "repeats": 2}, DeiTRecipe(repeats=2)),
    ({"class_path": "wdsmodule.DeiTRecipe", "init_args": {"repeats": 2}}, DeiTRecipe(repeats=2)),
    ({"class_path": f"{__name__}.OwnRecipe"}, OwnRecipe()),
]
ONE_FIELD = [
    ["--data.recipe.flip_p=1e-1"],
    config(recipe={"flip_p": 0.1}),
    config(recipe={"init_args": {"flip_p": 0.1}}),
]
OTHERS = [("clip", CLIPRecipe()), ({"name": "adm"}, ADMRecipe()), ({"class_path": "wdsmodule.ADMRecipe"}, ADMRecipe())]


@pytest.mark.parametrize("saved", [list, printed])
@pytest.mark.parametrize(("given", "recipe"), BASES)
def test_an_overlay_changes_one_field_of_any_recipe_or_replaces_it_whole(given, recipe, saved):
    base = saved(config(recipe=given))

    assert recipe_from(base) == recipe
    for overlay in ONE_FIELD:
        assert recipe_from(base + overlay) == replace(recipe, flip_p=0.1)
        assert recipe_from(printed(base + overlay)) == replace(recipe, flip_p=0.1)
    for other, expected in OTHERS:
        assert recipe_from(base + config(recipe=other)) == expected


def test_a_field_changes_a_presets_own_recipe():
    assert recipe_from([*config("GenericDataModule"), "--data.recipe.flip_p=0"]) == ADMRecipe(flip_p=0)


def test_a_printed_config_gives_no_defaults_to_another_class(tmp_path):
    folders = str(write_folders(tmp_path / "train", 6))
    imagenet, generic = printed(config("ImageNetDataModule", root=str(tmp_path))), printed(config("GenericDataModule"))

    assert made_from(imagenet + config(train_dir=folders)).num_classes == 3
    assert recipe_from(imagenet + config("GenericDataModule", target_type="t2i")) == ADMRecipe()
    loader = made_from(generic + config(train_dir=folders, batch_size=2, num_workers=0)).train_dataloader()
    assert next(iter(loader))[0].shape == (2, 3, 176, 176)
