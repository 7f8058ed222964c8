"""From a drawn world to its files, and to the arguments that a user would give for them."""

from collections import defaultdict

import albumentations as A
import numpy as np
import torch
from torch.utils.data import default_collate
from torchvision.transforms import v2

from tests.helpers.making import npz, safetensors, write_files
from tests.truth import containers, telling
from tests.truth.containers import CONTAINERS, TARS, Item
from tests.truth.telling import CLASS_NAMES, GROUP_NAMES, Identity
from tests.truth.worlds import names_columns
from wdsmodule import ADMRandomCropRecipe, AspectBucketsRecipe, TorchvisionV1Recipe

_HALVES = (0.5, 0.5, 0.5)
_RECIPES = {
    "centre crop": "adm",
    "random crop": ADMRandomCropRecipe(flip_p=0.5),
    "random resized crop": TorchvisionV1Recipe(scale=(0.3, 1.0), mean=_HALVES, std=_HALVES),
    "buckets": AspectBucketsRecipe(buckets=[(8, 12), (12, 8)], flip_p=0.5),
}
UNLABELLED = Identity("val", 4, "image")
_JOINED_ENDINGS = {"mask": "png", "control": "png", "latent": "npy", "target": "npy"}


def identities(world, split, role="image"):
    count = world.train_samples if split == "train" else 4
    return [Identity(split, number, role) for number in range(count)]


def _stored_identities(world, split, role="image"):
    is_with_unlabelled = split == "val" and world.has_unlabelled_sample
    return identities(world, split, role) + ([UNLABELLED._replace(role=role)] if is_with_unlabelled else [])


def stored_splits(world):
    return ["train"] if world.holds_out else ["train", "val"]


def name_of(world, identity):
    stem = str(identity.number) if world.names_repeat else f"{identity.split[0]}{identity.number}"
    label = telling.label(identity, world.classes)
    folders = {"folder": [CLASS_NAMES[label]], "inner folder": [GROUP_NAMES[label], CLASS_NAMES[label]]}
    return "/".join([*folders.get(world.spelling, []), stem])


def _main_files(world, identity):
    shape = (1, *(side // 4 for side in identity.shape)) if world.has_buckets else (1, 2, 2)
    if world.main == "npy":
        return {"npy": telling.stored_array(identity, shape)}
    if world.main == "safetensors":
        return {"safetensors": safetensors(latent=telling.array(identity, shape))}
    if world.main == "npz of any size":
        other = telling.array(identity._replace(role="other latent"))
        arrays = {
            f"latents_flipped_{identity.number}": other,
            f"latents_{identity.number}": telling.array(identity, shape),
        }
        return {"npz": npz(arrays)}
    if world.holds_arrays:  # a sample has either name, or both
        names = [["first"], ["second"], ["first", "second"]][identity.number % 3]
        other = telling.array(identity._replace(role="other latent"))
        return {"npz": npz({"other": other, **{name: telling.array(identity, shape) for name in names}})}
    suffix = ["jpg", "png"][identity.number % 2] if world.main == "alternating" else world.main
    if not world.has_other_image:
        return {suffix: telling.picture(identity, suffix)}
    other = identity._replace(role="other image")
    return {f"a.{suffix}": telling.picture(identity, suffix), "b.png": telling.picture(other, "png")}


def _content(identity):
    if identity.role == "control":
        return telling.picture(identity, "png")
    return telling.mask(identity) if identity.role == "mask" else telling.stored_array(identity)


def _own_ending(world, role):
    """A mask beside a JPEG needs no name but its suffix."""
    is_plain = role == "mask" and world.main == "jpg" and world.container in ("folder", "zip", "shards")
    has_rival = world.has_other_image or "control" in world.joined
    return "png" if is_plain and not has_rival else f"{role}.{_JOINED_ENDINGS[role]}"


def _target(world, identity):
    """Return the files and the values that hold a sample's target."""
    identity = identity._replace(role="target")
    label, labels = telling.label(identity, world.classes), telling.labels(identity, world.classes)
    marks = [int(place in labels) for place in range(world.classes)]
    caption = telling.caption(identity)
    files = {"cls": {"cls": label}, "txt": {"txt": caption}, "array": {"npy": telling.stored_array(identity)}}
    is_unlabelled = identity == UNLABELLED._replace(role="target")
    files["cls and a rival"] = {} if is_unlabelled else files["cls"]
    declared = telling.declared_classes(identity.split, world.classes)
    values = {
        "cls and a rival": {"label": 1},
        "declared": {"label": declared.index(CLASS_NAMES[label])},
        "number": {"label": label},
        "name": {"label": CLASS_NAMES[label]},
        "decimal": {"label": f"{label}.0"},
        "nested": {"about": {"kind": label}},
        "caption": {"caption": caption},
        "list": {"captions": [caption, f"{caption}."]},
        "drawn": {"short": caption, "long": f"{caption}."},
        "marks": {"labels": marks},
        "marks as text": {"labels": " ".join(map(str, marks))},
        "signed marks": {"labels": [2 * mark - 1 for mark in marks]},
        "too many marks": {"labels": [*marks, 0]},
        "labels": {"labels": labels},
        "names": {"labels": [CLASS_NAMES[own] for own in labels]},
        "separated names": {"labels": "|".join(CLASS_NAMES[own] for own in labels)},
        "columns": dict(zip(CLASS_NAMES, marks, strict=False)),
        "score": {"score": identity.code},
    }
    return files.get(world.spelling, {}), values.get(world.spelling, {})


def _item(world, identity):
    item = Item(name_of(world, identity), _main_files(world, identity))
    item.files |= {_own_ending(world, role): _content(identity._replace(role=role)) for role in world.own}
    if not world.target_is_joined:
        files, item.values = _target(world, identity)
        item.files |= files
    if world.spelling == "declared":
        item.class_names = telling.declared_classes(identity.split, world.classes)
    return item


def _joined_item(world, identity):
    name = name_of(world, identity) + world.joins.name_ending
    if identity.role == "target":
        return Item(name, *_target(world, identity))
    return Item(name, {_JOINED_ENDINGS[identity.role]: _content(identity)})


def _join_name(world, role):
    return "more" if world.joins.has_one_folder_name else f"{role}s"


def _write_join(world, root, role):
    """Return the path to join for each split."""
    items = {
        split: [_joined_item(world, identity) for identity in _stored_identities(world, split, role)]
        for split in ("train", "val")
    }
    is_table = not items["train"][0].files
    write = containers.keyed_table if is_table else CONTAINERS[world.joins.container]
    place, layout = root / role / _join_name(world, role), world.joins.layout
    if layout == "one for all splits":  # where names repeat, it can hold only training's
        return dict.fromkeys(items, write(place, items["train"] + ([] if world.names_repeat else items["val"])))
    paths = {split: write(place / split, own) for split, own in items.items()}
    return dict.fromkeys(items, place) if layout == "split folders" and not is_table else paths


def _join_argument(world, root):
    settings = {"on": "name"} if world.container == "packed" else {}
    settings |= {"strip": f"{world.joins.name_ending}$"} if world.joins.name_ending else {}
    by_split = defaultdict(list)
    for role in [*world.joined, *(["target"] if world.target_is_joined else [])]:
        for split, path in _write_join(world, root, role).items():
            by_split[split].append({"path": str(path), **settings})
    if world.holds_out or by_split["train"] == by_split["val"]:
        return by_split["train"]
    return dict(by_split)


def key_of(world, role):
    if role in world.own:
        return role if names_columns(world.container) else _own_ending(world, role)
    ending = _JOINED_ENDINGS[role]
    if not world.joins.names_the_join:
        return ending
    return f"{role}_more.{ending}" if has_namesake(world, role) else f"{_join_name(world, role)}.{ending}"


def _joined_roles_with(world, ending):
    roles = [*world.joined, *(["target"] if world.spelling == "array" else [])]
    return [role for role in roles if _JOINED_ENDINGS[role] == ending]


def has_rival(world, role):
    """Say whether another join has files of the same suffix."""
    return len(_joined_roles_with(world, _JOINED_ENDINGS[role])) > 1


def has_namesake(world, role):
    return world.joins.has_one_folder_name and has_rival(world, role)


def _target_arguments(world):
    keys = {
        "nested": "json:about.kind",
        "drawn": {"short": 1, "long": 1},
        "columns": list(CLASS_NAMES[: world.classes]),
        "array": key_of(world, "target"),
    }
    given = {"classes": list(CLASS_NAMES[: world.classes]), "num_classes": world.classes}
    target = {"target_type": world.target_type, "target_key": keys.get(world.spelling)}
    if world.trains_without_target:
        target = {name: {"val": value, "predict": value} for name, value in target.items()}
        target["target_type"]["train"] = "none"
    return target | ({world.given: given[world.given]} if world.given else {})


def _image_arguments(world):
    roles = {*world.own, *world.joined}
    keys = {"npz alternatives": "npz:first;npz:second", "npz weights": {"npz:first": 1, "npz:second": 1}}
    keys["npz of any size"] = "npz:latents_*"
    extras = [*(["b.png"] if world.has_other_image else []), *([key_of(world, "latent")] if "latent" in roles else [])]
    # In a tar of class folders each image is a sample, as on a disk, until image_key says which ones are.
    needs_key = world.spelling in ("folder", "inner folder") and world.container in TARS
    if (needs_key or world.names_the_image) and not world.holds_arrays:
        keys[world.main] = "a.jpg;a.png" if world.has_other_image else "jpg;png"
        if _own_ending(world, "mask") == "png":
            keys[world.main] = "jpg"
    elif needs_key:
        keys |= {"npy": "npy", "safetensors": "safetensors"}
    # Beside a .npy file, nothing else says that the safetensors file is the image.
    if "latent" in world.own and world.container in ("folder", "zip"):
        keys["safetensors"] = "safetensors"
    return {
        "image_key": keys.get(world.main),
        "extras": extras,
        "paired_masks": {"mask": key_of(world, "mask")} if "mask" in roles else None,
        "paired_images": {"control": key_of(world, "control")} if "control" in roles else None,
        "recipe": _RECIPES[world.recipe],
    }


def _items(world, split):
    items = [_item(world, identity) for identity in _stored_identities(world, split)]
    if world.trap == "a column of splits":
        for item in items:
            item.values = {**item.values, "split": split}
    if world.trap == "a table beside the folders":
        rows = "".join(f"{item.name}.png,{number % 5}\n" for number, item in enumerate(items))
        items.append(Item("labels", {"csv": f"file,label\n{rows}".encode()}))
    return items


def _paths(world, root):
    places = {split: root / "data" / f"{split[0]}-set" for split in stored_splits(world)}
    write = CONTAINERS[world.container]
    if world.trap == "a column of splits":
        places["val"] = places["train"]
        both = write(places["train"], _items(world, "train") + _items(world, "val"))
        paths = {"train_dir": both, "val_dir": both}
    else:
        paths = {f"{split}_dir": write(place, _items(world, split)) for split, place in places.items()}
    if world.trap == "a damaged manifest":
        (places["train"] / "wdsmodule.json").write_text('{"format": "wdsmodule-manifest", "classes": ["a')
        write_files(places["train"], {"sizes.json": {"shard-000000.tar": world.train_samples}})
    if world.container == "frame":
        paths["image_root"] = places
    if world.predicts:
        bare = [Item(f"new{own.number}", {"png": telling.picture(own, "png")}) for own in identities(world, "predict")]
        paths["predict_dir"] = containers.folder(root / "new", bare)
    return paths


def _transforms(world):
    scaling = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.5])]
    of_v2 = v2.Compose([v2.RandomResizedCrop(8), v2.RandomVerticalFlip(), *scaling])
    of_albumentations = A.Compose([A.RandomCrop(6, 6), A.HorizontalFlip(), A.Normalize(0.5, 0.5)])
    # The noise is too faint to hide a colour, and tells one draw from another.
    noisy = A.Compose([A.RandomCrop(6, 6), A.GaussNoise((0.005, 0.005), p=1), A.Normalize(0.5, 0.5)])
    pipeline = {
        None: None,
        "v2": of_v2,
        "albumentations": of_albumentations,
        "views": {"first": of_v2, "second": of_albumentations},
        "wrapped albumentations": lambda image: v2.functional.to_image(noisy(image=np.array(image))["image"]),
    }[world.transform]
    replacing = {"train_transform": pipeline, "val_transform": pipeline, "recipe": None, "image_size": None}
    return replacing if pipeline else {}


def unchanged(sample):
    return sample


def over_http(arguments, server):
    paths = {name: arguments[name] for name in ("train_dir", "val_dir") if arguments.get(name)}
    return arguments | {name: f"{server.url}/{path.relative_to(server.root)}/" for name, path in paths.items()}


def other_arguments(arguments, name):
    """Return a change of the arguments, under which the same files mean something else."""
    without_classes = {"classes": None, "num_classes": None}
    return {
        "the other image": {"extras": ["a.jpg;a.png", *arguments["extras"][1:]]},
        "no target": {"target_type": "none", "target_key": None, **without_classes},
        "captions": {"target_type": "t2i", **without_classes},
        "other classes": {**without_classes, "classes": [*reversed(CLASS_NAMES), "yak"]},
        "outer folders": {**without_classes, "classes": sorted(set(GROUP_NAMES))},
        "fewer classes": {"keep_classes": [1]},
        "other split": {"val_dir": None, "val_split": 0.5, "fold": None, "split_seed": 1},
        # A transform would get an array, channels first, where it expects a picture.
        "stored": {"image_mode": "stored", "exif_transpose": False, "train_transform": None, "val_transform": None},
    }[name]


def build(world, root):
    """Write the data under `root`, and return the arguments of GenericDataModule."""
    validation = {"val_dir": {}, "val_size": {"val_size": 3}, "val_split": {"val_split": 0.4}}
    validation["fold"] = {"val_split": 0.5, "fold": world.ranks % 2}
    users_code = {None: {}, "sample_transform": {"sample_transform": unchanged}}
    arguments = {
        **_paths(world, root),
        **_image_arguments(world),
        **_target_arguments(world),
        **validation[world.validation],
        **users_code.get(world.users_code, {"collate_fn": default_collate}),
        "join": _join_argument(world, root) if world.has_joins else None,
        "image_size": 8,
        **_transforms(world),
        "per_device_batch_size": 2,
        "ddp_equalize": "pad",
        "output": "dict",
        "num_workers": 0,
        "cache_dir": root / "cache",
    }
    if world.trap == "one path for both splits":
        arguments |= {"val_dir": arguments["train_dir"], "val_split": 0.0}
        if "image_root" in arguments:
            arguments["image_root"] = {**arguments["image_root"], "val": arguments["image_root"]["train"]}
    return arguments | dict(world.remedy)
