"""What LightningCLI makes of our arguments, and of the config.yaml that it saves of them."""

import copy

import jsonargparse
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser

from wdsmodule import ImageDataModule, Join
from wdsmodule.transforms.split_recipe import recipe_of

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Changing class_path")

KEEPS_ARGUMENTS_OF_ANOTHER_CLASS = jsonargparse.__version__.startswith("4.")


def section(kind="ImageDataModule", **arguments):
    return yaml.safe_dump({"class_path": f"wdsmodule.{kind}", "init_args": arguments})


def built(*sections, flags=()):
    """Return the DataModule of a first run, and that of a run from its saved config."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(ImageDataModule, "data", fail_untyped=False)
    first = parser.parse_args([*(f"--data={own}" for own in sections), *flags])
    again = parser.parse_string(parser.dump(first))
    return [parser.instantiate(own).data for own in (first, again)]


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("join", {"train": {"path": "a", "strip": "x"}, "val": None}, {"train": Join("a", strip="x"), "val": None}),
        ("join", ["a", {"path": "b", "on": "id"}], ["a", Join("b", on="id")]),
        ("sample_transform", {"train": "copy.copy"}, {"train": copy.copy}),
        ("val_dir", {"x": "a", "y": ["b", "c"]}, {"x": "a", "y": ["b", "c"]}),
        ("recipe", "timm:resnet18.a1_in1k", "timm:resnet18.a1_in1k"),
    ],
)
def test_a_saved_config_gives_the_same_arguments(name, written, meant):
    assert [getattr(dm, name) for dm in built(section(**{name: written}))] == [meant, meant]


def test_classes_are_built_wherever_they_are_named():
    arguments = {"collate_fn": {"val": {"class_path": "torch.nn.Identity"}}}
    for dm in built(section(**arguments, val_dir={"class_path": "torchvision.datasets.FakeData"})):
        assert isinstance(dm.collate_fn["val"], torch.nn.Identity)
        assert isinstance(dm.val_dir, torch.utils.data.Dataset)


def test_transforms_come_alone_in_a_list_or_by_name():
    crop = {"class_path": "torchvision.transforms.RandomResizedCrop", "init_args": {"size": 8}}  # has an enum
    plain = {"class_path": "torch.nn.Identity"}
    for dm in built(section(train_transform=[crop, plain], val_transform=plain)):
        kinds = [type(own).__name__ for own in (*dm.train_transform, dm.val_transform)]
        assert kinds == ["RandomResizedCrop", "Identity", "Identity"]
    bare_crop = {"class_path": crop["class_path"]}
    for given in (
        [section(train_transform=crop)],
        [section(train_transform=bare_crop)],
        [section(), section(train_transform=crop)],
    ):
        assert [dm.train_transform.size for dm in built(*given, flags=["--data.train_transform.size=4"])] == [
            (4, 4)
        ] * 2
    for dm in built(section(train_transform={"small": crop, "whole": plain})):
        assert (list(dm.train_transform), dm.train_transform["small"].size) == (["small", "whole"], (8, 8))


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [("timm:resnet18.a1_in1k", ["--data.recipe.flip_p=0"]), ({"name": "timm:resnet18.a1_in1k", "flip_p": 0}, [])],
)
def test_the_fields_of_a_timm_recipe_can_be_changed(recipe, flags):
    for dm in built(section(recipe=recipe), flags=flags):
        assert (recipe_of(dm.recipe).flip_p, recipe_of(dm.recipe).crop_share) == (0, 0.95)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (section(), section("ImageNetDataModule", root="http://127.0.0.1:1/set"), ("torchvision_v1", False)),
        (section(), section("GenericDataModule"), ("adm", True)),
        (section("GenericDataModule"), section(), ("trivial_augment", True)),
        (
            section(recipe="trivial_augment", exif_transpose=False),
            section("GenericDataModule"),
            ("trivial_augment", False) if KEEPS_ARGUMENTS_OF_ANOTHER_CLASS else ("adm", True),
        ),
    ],
)
def test_a_config_of_another_class_inherits_only_what_a_file_names(first, second, expected):
    assert [(dm.recipe, dm.exif_transpose) for dm in built(first, second)] == [expected, expected]
