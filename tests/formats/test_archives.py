"""Zips, and tars that hold splits, classes or other tars."""

import io
import zipfile

import numpy as np
import pytest
import scipy.io

import wdsmodule
from tests.helpers.making import CLASSES, key, labelled, png, write_files, write_tar, write_zip
from tests.helpers.reading import logs, module, number, read, targets
from wdsmodule import ConfigError, ImageNetDataModule, Limits, ShardError

SPLIT_FILES = {f"pets/{'train' if n < 6 else 'val'}/{CLASSES[n % 3]}/{key(n)}.png": png(n) for n in range(8)}


def labelled_numbers(loader):
    return sorted((number(name), int(label)) for b in loader for name, label in zip(b["key"], b["target"], strict=True))


@pytest.mark.parametrize(
    "write",
    [
        lambda root: write_zip(root / "pets.zip", {**SPLIT_FILES, "__MACOSX/pets/._x.png": b"litter"}),
        lambda root: write_zip(root / "pets.zip", SPLIT_FILES, zipfile.ZIP_DEFLATED, force_zip64=True),
        lambda root: write_tar(root / "pets.tar", SPLIT_FILES),
        lambda root: write_tar(root / "pets.tgz", SPLIT_FILES, mode="w:gz"),
    ],
    ids=["zip", "zip64", "tar", "tgz"],
)
def test_an_archive_is_split_like_the_folder_that_it_holds(tmp_path, write):
    dm = module(path := write(tmp_path), path)

    assert dm.classes == CLASSES
    assert labelled_numbers(dm.train_dataloader()) == [(n, n % 3) for n in range(6)]
    assert labelled_numbers(dm.val_dataloader()) == [(6, 0), (7, 1)]
    assert wdsmodule.inspect(path)["splits_seen"] == "train, val"


def test_a_tar_of_splits_whose_samples_carry_labels(tmp_path):
    members = {f"{'train' if n < 6 else 'val'}/{key(n)}.{f}": v for n in range(8) for f, v in labelled(n).items()}

    assert labelled_numbers(module(None, write_tar(tmp_path / "all.tar", members)).val_dataloader()) == [(6, 0), (7, 1)]


def test_a_table_and_its_images_inside_a_zip(tmp_path):
    files = {"train.csv": "id,label\nb,1\ncafé,0\n", "images/b.jpg": png(0), "images/café.jpg": png(1)}
    path = write_zip(tmp_path / "kaggle.zip", files)

    assert targets(path / "train.csv", image_root=path / "images") == [1, 0]


@pytest.mark.parametrize("write", [write_files, lambda root, files: write_zip(root / "set.zip", files)])
def test_edms_numbered_folders_are_no_classes(tmp_path, write):
    images = {"00000/a.png": png(0), "00000/b.png": png(1), "00001/c.png": png(2)}
    labels = {"labels": [[name, label] for name, label in zip(images, (2, 0, 1), strict=True)]}
    unlabelled = write(tmp_path / "without", {**images, "dataset.json": {"labels": None}})

    assert targets(write(tmp_path / "with", {**images, "dataset.json": labels})) == [2, 0, 1]
    with pytest.raises(ConfigError, match=r"has no labels.*target_type='none'"):
        targets(unlabelled)
    assert targets(unlabelled, "none") == [0, 0, 0]
    assert wdsmodule.inspect(unlabelled)["target_type"] == "none"


def test_the_limits_on_expansion_apply_to_a_zip(tmp_path):
    path = write_zip(tmp_path / "set.zip", {"a/1.png": png(0), "a/2.png": bytes(4 << 20)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(ShardError, match=r"limits.max_expanded_gb"):
        targets(path, limits=Limits(max_expanded_gb=0.001))

    assert "limits.max_member_gb" in read(path, "none", limits=Limits(max_member_gb=0.001))[1].bad_samples[0].reason


def class_tars(root, names):
    return [
        write_tar(root / f"{name}.tar", {f"{key(2 * n + i)}.JPEG": png(n) for i in (0, 1)})
        for n, name in enumerate(names)
    ]


def test_a_tar_for_each_class_and_a_tar_of_those(tmp_path):
    tars = class_tars(tmp_path / "classes", ["n02", "n01"])
    outer = write_tar(tmp_path / "all.tar", {path.name: path.read_bytes() for path in tars})

    for path in (tmp_path / "classes", outer):
        dm = module(None, path)
        assert (dm.classes, labelled_numbers(dm.val_dataloader())) == (["n01", "n02"], [(0, 1), (1, 1), (2, 0), (3, 0)])


def test_tars_become_classes_only_with_a_word_and_never_if_they_are_numbered(tmp_path):
    class_tars(tmp_path / "named", ["cat", "dog"])
    class_tars(tmp_path / "numbered", ["set-000", "set-001"])
    with logs("each tar is a class"):
        assert targets(tmp_path / "named") == [0, 0, 1, 1]
    with pytest.raises(ConfigError, match="has no label"):
        targets(tmp_path / "numbered")


@pytest.mark.filterwarnings("ignore:.*ImageNet-1k has")
def test_imagenets_three_original_files(tmp_path):
    root, meta = tmp_path / "download", io.BytesIO()
    inner = {path.name: path.read_bytes() for path in class_tars(tmp_path, ["n01", "n02", "n03"])}
    write_tar(root / "ILSVRC2012_img_train.tar", inner)
    write_tar(root / "ILSVRC2012_img_val.tar", {f"val_{key(n)}.JPEG": png(n) for n in (2, 0, 1)})
    options = {"batch_size": 6, "num_workers": 0, "image_size": 8, "output": "dict"}
    with pytest.raises(ConfigError, match=r"Download ILSVRC2012_devkit_t12.tar.gz"):
        ImageNetDataModule(root, **options).setup("validate")
    fields = [("ILSVRC2012_ID", object), ("WNID", object), ("num_children", object)]
    scipy.io.savemat(meta, {"synsets": np.array([(1, "n03", 0), (2, "n01", 0), (3, "n02", 0), (4, "n00", 3)], fields)})
    devkit = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": "1\n2\n3\n"}
    members = {f"ILSVRC2012_devkit_t12/data/{name}": content for name, content in devkit.items()}
    write_tar(root / "ILSVRC2012_devkit_t12.tar.gz", members, mode="w:gz")
    dm = ImageNetDataModule(root, **options)

    assert labelled_numbers(dm.val_dataloader()) == [(0, 2), (1, 0), (2, 1)]
    assert labelled_numbers(dm.train_dataloader()) == [(n, n // 2) for n in range(6)]
