"""The refusals that a world calls for, and the world after a user has done what the error says."""

import ast
import re
from dataclasses import replace
from functools import partial

from tests.truth import building
from tests.truth.telling import CLASS_NAMES


def _with_arguments(world, **arguments):
    return replace(world, remedy=tuple((dict(world.remedy) | arguments).items()))


def _allowed(name, world, message):
    assert name in ast.literal_eval(re.search(r"allow=(\[.*?\])", message)[1])
    return _with_arguments(world, allow=(*dict(world.remedy).get("allow", ()), name))


def _filtered(world, message):
    column = re.search(r"column '(\w+)'.*train_filter.*val_filter", message)[1]
    return _with_arguments(world, train_filter=f"{column} == train", val_filter=f"{column} == val")


def _with_joins_named(world, message):
    named = replace(world, joins=replace(world.joins, names_the_join=True))
    offered = ast.literal_eval(re.search(r"one of (\[.*?\])", message)[1])
    assert any(building.key_of(named, role) in offered for role in (*world.joined, "target"))
    return named


def _with_a_join_for_each_split(world, message):
    assert "join={'train': ..., 'val': ...}" in message
    return replace(world, joins=replace(world.joins, layout="mapping"))


def expected_refusals(world):
    """Return the words of each refusal that is still due, with the function that follows its remedy."""
    given, refusals = dict(world.remedy), {}
    allowed = given.get("allow", ())
    is_one_join = world.has_joins and world.joins.layout == "one for all splits"
    if is_one_join and world.names_repeat and not world.holds_out:
        refusals["'train': .*'val': |have no match"] = _with_a_join_for_each_split
    joined = [*world.joined, *(["target"] if world.spelling == "array" else [])]
    if not world.joins.names_the_join and any(building.has_rival(world, role) for role in joined):
        refusals["several joins"] = _with_joins_named
    if world.spelling == "too many marks":
        refusals["Store a mark for each class"] = lambda world, _: replace(world, spelling="marks")
    if world.has_unmoved_array and "unmoved_arrays" not in allowed:
        refusals["stays as it is stored"] = partial(_allowed, "unmoved_arrays")
    if world.container == "dataset" and world.holds_arrays and not world.has_buckets and "recipe" not in given:
        refusals["leave recipe unset"] = lambda world, _: _with_arguments(world, recipe=None)
    if world.trap == "one path for both splits" and "val_split" not in given:
        refusals["set val_split in the place of val_dir"] = lambda world, _: _with_arguments(
            world, val_dir=None, val_split=0.4
        )
    if world.trap == "a column of splits" and "train_filter" not in given:
        refusals["nothing chooses by it|Choose by its column"] = _filtered
    if world.trap == "a table beside the folders" and "classes" not in given:
        refusals["list the folders in classes"] = lambda world, _: _with_arguments(
            world, classes=CLASS_NAMES[: world.classes]
        )
    if world.trap == "a damaged manifest" and "unread_sidecar" not in allowed:
        refusals["wdsmodule.json is damaged"] = partial(_allowed, "unread_sidecar")
    return refusals


def remedied(world, message):
    """Follow the first remedy that the world calls for. One error may list several."""
    for words, follow in expected_refusals(world).items():
        if re.search(words, message):
            return follow(world, message)
    raise AssertionError(f"{message} is none of {list(expected_refusals(world))}")
