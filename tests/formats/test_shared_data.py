"""Files from outside the project. They are found through WDSMODULE_TEST_DATA, and skipped without it."""

import json
import os
import re
from pathlib import Path

import numpy as np
import PIL
import pytest
import torch
from packaging.version import Version
from PIL import Image, ImageOps

import wdsmodule
from tests.helpers.reading import module, read, samples
from tests.helpers.references import REFERENCES, levels_apart
from wdsmodule import DataError, ImageDataModule, Limits
from wdsmodule.transforms.decode import Picture

DATA = Path(os.environ.get("WDSMODULE_TEST_DATA", os.devnull))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DATA.is_dir(), reason="WDSMODULE_TEST_DATA is not set")]


def found(pattern):
    return sorted(str(path.relative_to(DATA)) for path in DATA.glob(pattern)) if DATA.is_dir() else []


@pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
@pytest.mark.parametrize("case", found("cases/*/expected.json"))
def test_every_case_gives_what_it_expects(case):
    root, expected = (DATA / case).parent, json.loads((DATA / case).read_text())
    val = root / "val/data.csv" if (root / "val/data.csv").exists() else root / "val"
    options = {
        "target_type": "c2i" if expected["target"] == "class" else "t2i",
        "train": root / "train" if (root / "train").exists() else None,
        "target_key": f"json:{expected['json_field']}" if "json_field" in expected else None,
    }
    if expected["target"] == "class" and not options["train"] and [path.name for path in val.glob("*")] == ["ant"]:
        options["classes"] = ["ant"]  # one folder alone is refused
    if "error" in expected:
        with pytest.raises(DataError, match=every_word(expected["error"])):
            read(val, **options)
        return
    results, dm = read(val, **options)
    sizes = []
    read(
        val,
        **options,
        allow="unlike_transforms",
        image_size=None,
        val_transform=lambda image: sizes.append(list(image.size)) or image.resize((1, 1)),
    )

    assert len(dm.bad_samples) == expected.get("skipped", 0)
    for (target, colour), size, sample in zip(results, sizes, expected["samples"], strict=True):
        assert (target, size) == (sample["target"], sample.get("size", size))
        assert colour == pytest.approx(sample["rgb"], abs=4)


IMAGES = [name for name in found("public/**/*.*") if not re.search(r"\.(md|tar|tgz|gz)$", name)]


@pytest.mark.parametrize("name", IMAGES)
def test_every_public_image_decodes_to_the_right_colours(name):
    with Image.open(DATA / name) as image:
        if image.mode == "I;16":
            values = np.asarray(image)
            expected = np.where(values == image.info.get("transparency"), 255, values / 257)[..., None]
        else:
            rgba = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"), float)
            expected = 255 + (rgba[..., :3] - 255) * rgba[..., 3:] / 255

    assert np.abs(Picture((DATA / name).read_bytes(), Limits(), exif_transpose=True).pixels() - expected).max() <= 1


@pytest.mark.parametrize("name", found("public/*/*.tar*") + found("public/*/*.tgz"))
def test_every_public_shard_gives_its_listed_count(name):
    listing = (DATA / "public/SOURCES.md").read_text()
    count, fields = re.search(rf"\| {re.escape(Path(name).name)} \|.*?(\d+) samples: ([^|]*)", listing).groups()

    assert len(samples(DATA / name)) == int(count)
    if "jpg" in fields or "png" in fields:
        assert sum(
            len(batch["key"]) for batch in module(None, DATA / name, target_type="none").val_dataloader()
        ) == int(count)


@pytest.mark.parametrize("recipe", sorted(REFERENCES.keys() - {"torchvision_v2", "adm_random_crop"}))
def test_imagenet_pixels_are_within_two_levels_of_the_reference(recipe):
    differences = levels_apart(DATA / "imagenet-sample", recipe)

    assert len(differences) == 250
    assert max(differences) <= 2


@torch.inference_mode()
def test_a_pretrained_model_scores_as_it_does_through_timms_own_transform():
    import timm

    folder, model = DATA / "imagenet-sample", timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    dm = ImageDataModule(None, folder, 25, 0, recipe="timm:resnet18.a1_in1k", target_type="none", exif_transpose=False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    theirs = torch.stack([transform(Image.open(path).convert("RGB")) for path in sorted(folder.glob("*.JPEG"))]).split(
        25
    )
    correct = [
        int((torch.cat([model(images).argmax(1) for images in batches]) == 4 * torch.arange(250)).sum())
        for batches in ([images for images, _ in dm.val_dataloader()], theirs)
    ]

    assert correct[1] > 150
    assert abs(correct[0] - correct[1]) <= 1


@torch.inference_mode()
def test_some_of_imagenets_synsets_score_as_with_their_true_labels(tmp_path):
    import timm

    for path in (DATA / "imagenet-sample").glob("*.JPEG"):
        (tmp_path / path.name[:9]).mkdir()
        (tmp_path / path.name[:9] / path.name).symlink_to(path)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    loader = wdsmodule.ImageNetDataModule(tmp_path, 25, 0, recipe="timm:resnet18.a1_in1k").val_dataloader()
    predictions, labels = map(torch.cat, zip(*((model(images).argmax(1), own) for images, own in loader), strict=True))

    assert labels.tolist() == list(range(0, 1000, 4))
    assert (predictions == labels).sum() > 150


def every_word(words):
    return "(?is)" + "".join(f"(?=.*{re.escape(word)})" for word in words)


@pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
@pytest.mark.parametrize("case", found("layouts/*/expected.json"))
def test_every_layout_gives_what_it_expects(case, monkeypatch):
    root, expected = (DATA / case).parent, json.loads((DATA / case).read_text())
    monkeypatch.chdir(root)
    paths = {"val_dir": "val/data.csv" if Path("val/data.csv").exists() else "val"}
    paths |= {"train_dir": "train"} if Path("train").exists() else {}
    arguments = {**({} if "module" in expected else paths), **expected.get("arguments", {})}
    kind = getattr(wdsmodule, expected.get("module", "GenericDataModule"))
    results = []
    try:
        dm = kind(target_type="c2i" if expected["target"] == "class" else "t2i", num_workers=0, **arguments)
        dm.setup("validate")
        for images, targets in dm.val_dataloader():
            colours = (255 * dm.denormalize(images).mean(dim=(2, 3))).tolist()
            results += zip(targets.tolist() if torch.is_tensor(targets) else targets, colours, strict=True)
    except DataError as error:
        assert re.search(
            every_word(expected.get("error") or expected.get("or_error") or expected.get("or_warning") or ["no error"]),
            str(error),
        )
        return

    assert "error" not in expected
    assert len(dm.bad_samples) == expected.get("skipped", 0)
    assert results == [(sample["target"], pytest.approx(sample["rgb"], abs=4)) for sample in expected["samples"]]
    assert "num_classes" not in expected or dm.num_classes == expected["num_classes"]


@pytest.mark.skipif(Version(PIL.__version__).major < 13, reason="the reference filters tall images in another order")
@pytest.mark.parametrize("name", found("sharp-edges/*.JPEG"))
def test_bicubic_is_within_two_levels_on_sharp_edges(name):
    assert max(max(levels_apart((DATA / name).parent, recipe)) for recipe in ("deit", "clip", "adm")) <= 2
