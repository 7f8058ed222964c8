"""Data is read as people have it, with no argument where there is one sensible reading."""

import gzip
import io
import json
import pickle
import tarfile

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder

from tests.helpers.making import CLASSES, flat, key, npy, png, rich, write_files, write_folders, write_shards, write_tar
from tests.helpers.reading import logs, module, numbers, read, targets
from wdsmodule import ConfigError, ImageFolderDataModule, ImageNetDataModule

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
R, G, B = map(flat, (RED, GREEN, BLUE))

SHARDS = {
    "timm": ({"a.jpg": R, "a.cls": 2, "a.json": {"label": 2}, "b.jpg": G, "b.cls": 0}, "c2i", [2, 0]),
    "label in json": ({"a.png": R, "a.json": {"label": 1}, "b.png": G, "b.json": {"Label": "0"}}, "c2i", [1, 0]),
    "names in json": ({"a.png": R, "a.json": {"class": "dog"}, "b.png": G, "b.json": {"class": "cat"}}, "c2i", [1, 0]),
    "k-diffusion": ({"9/0.img.png": R, "9/0.cls.txt": "9\n", "9/1.img.png": G, "9/1.cls.txt": 9}, "c2i", [9, 9]),
    "img2dataset": ({"a.jpg": R, "a.txt": "", "a.json": {"url": "x"}, "b.jpg": G, "b.txt": "NA"}, "t2i", ["", "NA"]),
    "caption in json": ({"a.webp": R, "a.json": {"caption": "x"}, "b.png": G, "b.txt": "y"}, "t2i", ["x", "y"]),
    "RS5M": (
        {"a.img_content": R, "a.img_name": "a.jpg", "a.caption": "x", "b.img_content": G, "b.caption": "y"},
        "t2i",
        ["x", "y"],
    ),
    "gzipped member": ({"a.png": R, "a.txt.gz": gzip.compress(b"x"), "b.png": G, "b.txt": "y"}, "t2i", ["x", "y"]),
    "upper case": ({"A.JPG": R, "A.CLS": 1, "B.Jpeg": G, "B.cls": 0}, "c2i", [1, 0]),
    "members apart": ({"a.png": R, "b.png": G, "b.cls": 0, "a.cls": 1}, "c2i", [1, 0]),
    "dots in names": ({"v1.1.png": R, "v1.1.txt": "x", "v1.2.png": G, "v1.2.txt": "y"}, "t2i", ["x", "y"]),
    "macOS litter": (
        {"._a.png": "x", "a.png": R, "a.cls": 1, ".DS_Store": "x", "__MACOSX/b.png": "x", "b.png": G, "b.cls": 0},
        "c2i",
        [1, 0],
    ),
    "class folders": ({"set/001.b/x.png": R, "set/README.txt": "hi", "set/000.a/y.png": G}, "c2i", [1, 0]),
    "images alone": ({"a.png": R, "b.png": G}, "none", [0, 0]),
    "text encodings": (
        {"a.png": R, "a.txt": "ünï 猫".encode("utf-16"), "b.png": G, "b.txt": "\ufeff007".encode()},
        "t2i",
        ["ünï 猫", "007"],
    ),
}
FILES = {
    "class folders": ({"a/x.png": R, "b/deep/y.PNG": G, ".git/z.png": B, "b/Thumbs.db": "x"}, "c2i", [0, 1]),
    "caption files": ({"a.png": R, "a.txt": "x\n", "b.jpg": G, "b.caption": "y\r\n"}, "t2i", ["x", "y"]),
    "label files": ({"a.png": R, "a.cls": "3", "b.jpg": G, "b.cls": "1"}, "c2i", [3, 1]),
    "flat": ({"a.png": R, "b.png": G, "notes.md": "x"}, "none", [0, 0]),
    "metadata": ({"b.png": R, "a.png": G, "metadata.csv": "file_name,text\nb.png,x\na.png,y\n"}, "t2i", ["x", "y"]),
}


@pytest.mark.parametrize("layout", SHARDS)
def test_shard_layouts_need_no_argument(tmp_path, layout):
    members, target_type, expected = SHARDS[layout]
    found, dm = read(write_tar(tmp_path / "0.tar", members), target_type)

    assert found == list(zip(expected, (RED, GREEN), strict=True))
    assert dm.bad_samples == []


@pytest.mark.parametrize("layout", FILES)
def test_file_layouts_need_no_argument(tmp_path, layout):
    files, target_type, expected = FILES[layout]

    assert read(write_files(tmp_path, files), target_type)[0] == list(zip(expected, (RED, GREEN), strict=True))


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_every_tar_format_and_compression_whatever_the_suffix(tmp_path, format, mode):
    name = "ordner-ü/" * 12 + "猫"
    write_tar(tmp_path / ("0.tar.gz" if mode == "w" else "0.tar"), {f"{name}.png": R, f"{name}.cls": 1}, format, mode)
    (batch,) = module(None, tmp_path).val_dataloader()

    assert (batch["key"], batch["target"].tolist()) == ([name], [1])


def test_links_give_their_targets_and_never_leave_the_shard(tmp_path):
    (tmp_path / "private.png").write_bytes(B)
    with tarfile.open(write_tar(tmp_path / "0.tar", {"d/a.png": R}), "a") as archive:
        for name, kind, target in [
            ("d", tarfile.DIRTYPE, ""),
            ("d/hard.png", tarfile.LNKTYPE, "d/a.png"),
            ("d/soft.png", tarfile.SYMTYPE, "hard.png"),
            ("d/out.png", tarfile.SYMTYPE, str(tmp_path / "private.png")),
            ("d/loop.png", tarfile.SYMTYPE, "loop.png"),
        ]:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            archive.addfile(info)
    found, dm = read(tmp_path / "0.tar", "none")

    assert found == [(0, RED)] * 3
    assert [sample.key for sample in dm.bad_samples] == ["d/out", "d/loop"]


def test_keys_may_repeat_across_shards_and_a_shard_may_be_empty(tmp_path):
    for number, members in enumerate([{"a.png": R, "a.cls": 0}, {}, {"a.png": G, "a.cls": 1}]):
        write_tar(tmp_path / f"{number}.tar", members)

    assert read(tmp_path)[0] == [(0, RED), (1, GREEN)]


@pytest.mark.parametrize(
    ("members", "target_type", "choices", "chosen"),
    [
        ({"a.left.png": G, "a.right.png": R, "a.cls": 1}, "c2i", "left.png.*right.png", {"image_key": "right.png"}),
        ({"a.png": R, "a.txt": "x", "a.caption": "1"}, "t2i", "txt.*caption", {"target_key": "caption"}),
        ({"a.png": R, "a.json": {"text": "x", "caption": "1"}}, "t2i", "json:text", {"target_key": "json:caption"}),
        ({"a.png": R, "a.json": {"m": {"y": 1}}}, "c2i", "json:m", {"target_key": "cls;json:m.y"}),
        ({"a.bin": R, "a.cls": 1}, "c2i", "bin", {"image_key": "jpg;bin"}),
    ],
)
def test_two_readings_or_none_are_refused_with_the_choices(tmp_path, members, target_type, choices, chosen):
    shard = write_tar(tmp_path / "0.tar", members)
    with pytest.raises(ConfigError, match=f"Set {next(iter(chosen))} to one of.*{choices}"):
        read(shard, target_type)

    assert read(shard, target_type, **chosen)[0] == [(1 if target_type == "c2i" else "1", RED)]


@pytest.mark.parametrize(
    "path",
    [
        "{0}",
        "{0}/*-train-*.tar",
        "{0}/{{a,b}}-train-{{00..01}}.tar",
        "{0}/a-train-{{00..01}}.tar::{0}/b-train-*.tar",
        ["{0}/a-train-0?.tar", "{0}/b-train-00.tar", "{0}/b-train-01.tar"],
        "${{DATA}}",
        "file://{0}",
    ],
)
def test_ways_to_name_the_training_shards(tmp_path, path, monkeypatch):
    root = tmp_path / "data"
    monkeypatch.setenv("DATA", str(root))
    for first, name in enumerate(["a-train", "b-train", "a-validation"]):
        write_shards(root, [3, 3], first=6 * first, name=name + "-{:02d}.tar")
    dm = module([entry.format(root) for entry in path] if isinstance(path, list) else path.format(root), root)

    assert sorted(numbers(dm.train_dataloader())) == list(range(12))
    assert numbers(dm.val_dataloader()) == list(range(12, 18))


def test_a_path_that_exists_is_never_a_pattern(tmp_path):
    root = write_shards(tmp_path / "a [1] {x,y} $HOME; b::c", [3])

    assert targets(root) == targets(str(root)) == [0, 1, 2]


def test_clip_benchmark_layout(tmp_path):
    write_shards(tmp_path / "train", [1] * 11, name="{}.tar")
    write_shards(tmp_path / "test", [2], first=20, name="{}.tar")
    write_files(tmp_path, {"classnames.txt": "one\ntwo\nthree\nfour\n", "train/nshards.txt": "11"})
    dm = module(tmp_path, test_dir=tmp_path)

    assert (dm.num_classes, dm.classes) == (4, ["one", "two", "three", "four"])
    assert numbers(dm.test_dataloader()) == [20, 21]


def test_a_wids_index_names_its_shards(tmp_path):
    write_shards(tmp_path, [2, 2, 2])
    shards = [{"url": f"shard-00{n}.tar", "nsamples": 2} for n in (2, 0)]
    write_files(tmp_path, {"set.json": {"__kind__": "wids-shard-index-v1", "shardlist": shards}})

    assert numbers(module(None, tmp_path / "set.json").val_dataloader()) == [4, 5, 0, 1]


@pytest.mark.parametrize("layout", ["timm", "folders", "kaggle"])
def test_imagenet_is_found_under_its_root_and_its_counts_are_checked(tmp_path, layout):
    if layout == "timm":
        write_shards(tmp_path, [6], name="imagenet1k-train-{:04d}.tar")
        write_shards(tmp_path, [3], first=6, name="imagenet1k-validation-{:02d}.tar")
    elif layout == "folders":
        write_folders(tmp_path / "train", 6), write_folders(tmp_path / "val", 3, first=6)
    else:
        write_folders(tmp_path / "ILSVRC/Data/CLS-LOC/train", 6)
        write_files(tmp_path, {f"ILSVRC/Data/CLS-LOC/val/{key(n)}.JPEG": png(n) for n in (6, 7, 8)})
        rows = "".join(f"{key(n)},{CLASSES[n % 3]} 1 2 3 4 \n" for n in (6, 7, 8))
        write_files(tmp_path, {"LOC_val_solution.csv": "ImageId,PredictionString\n" + rows})
    dm = ImageNetDataModule(tmp_path, 3, 0, output="dict")
    with logs("ImageNet-1k has") as lines:
        dm.setup("fit")
    (batch,) = dm.val_dataloader()

    assert len(lines) == 2
    assert (dm.num_classes, sorted(numbers(dm.train_dataloader()))) == (1000, list(range(6)))
    assert (numbers([batch]), batch["target"].tolist()) == ([6, 7, 8], [0, 1, 2])


def test_folders_have_torchvisions_classes_and_order(tmp_path):
    names = ["B/x.png", "a/10.png", "a/9.png", "a/sub/0.png", "a-b/x.png", "a b/Z.JPG", "a b/a.png", "é/x.png"]
    reference = ImageFolder(write_files(tmp_path, dict.fromkeys(names, R)))
    dm = ImageFolderDataModule(None, tmp_path, 16, 0, output="dict")
    (batch,) = dm.val_dataloader()

    assert dm.classes == reference.classes
    assert [str(tmp_path / name) for name in batch["key"]] == [path for path, _ in reference.samples]
    assert batch["target"].tolist() == reference.targets


def test_one_class_list_serves_all_splits(tmp_path):
    train, val = write_folders(tmp_path / "one", 3), write_files(tmp_path / "two", {"cat/x.png": R})
    assert targets(val, train=train) == [2]
    assert targets(val, train=train, classes=["cat", "bee", "ant"]) == [0]

    write_files(val, {"dog/x.png": R})
    with pytest.raises(ConfigError, match=r"training data lacks: \['dog'\]"):
        read(val, train=train)


def test_numeric_folder_names_keep_torchvisions_order_and_the_log_says_so(tmp_path):
    write_files(tmp_path, {"2/x.png": R, "10/x.png": G})
    with logs("sorted as text"):
        assert read(tmp_path)[0] == [(0, GREEN), (1, RED)]


def test_the_classes_of_shards_are_known_before_setup(tmp_path):
    dm = module(write_shards(tmp_path, [4]))

    assert (dm.num_classes, dm.classes) == (3, ["0", "1", "2"])


def test_a_file_added_to_a_folder_is_seen_at_the_next_start(tmp_path, monkeypatch):
    monkeypatch.setattr("wdsmodule.formats.listing.has_settled", lambda *_: True)
    assert len(targets(write_folders(tmp_path, 3))) == 3
    assert len(targets(write_folders(tmp_path, 1, first=3))) == 4


def test_text_that_is_not_utf8_is_windows_1252_with_one_line_in_the_log(tmp_path):
    members = {f"{n}.{field}": value for n in range(3) for field, value in [("png", R), ("txt", b"caf\xe9 \x80")]}
    with logs("Windows-1252") as lines:
        assert targets(write_tar(tmp_path / "0.tar", members), "t2i", batch_size=1) == ["café €"] * 3
    assert len(lines) == 1


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff"])
def test_an_empty_caption_is_read_without_a_word(tmp_path, caplog, content):
    shard = write_tar(tmp_path / "0.tar", {"0.png": R, "0.txt": content})

    assert targets(shard, "t2i", batch_size=1) == [""]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_embedding_that_is_not_finite_makes_a_bad_sample(tmp_path, dtype):
    values = [np.inf, -np.inf, np.nan, 65504, -65504, 0]
    members = {}
    for number, value in enumerate(values):
        members |= {f"{number}.png": R, f"{number}.text.npy": npy(np.array([1, value], dtype))}
    dm = module(
        None, write_tar(tmp_path / "0.tar", members), target_type="value", target_key="text.npy", allow="lost_samples"
    )
    (batch,) = dm.val_dataloader()

    assert batch["target"][:, 1].tolist() == values[3:]
    assert [bad.reason for bad in dm.bad_samples] == 3 * ["has a target that is not finite"]


def test_dict_batches_carry_the_fields_and_json_values_asked_for(tmp_path):
    dm = module(None, write_shards(tmp_path, [3], rich), extras=["txt", "json:score", "score"])
    (batch,) = dm.val_dataloader()

    assert list(batch) == ["image", "target", "key", "txt", "json:score", "score"]
    assert batch["txt"] == ["caption 0", "caption 1", "caption 2"]
    assert batch["json:score"].tolist() == batch["score"].tolist() == [0, 1, 2]


def npz(**arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


@pytest.mark.parametrize("dtype", ["float16", "uint8", "uint16", "int64", ">f4", "bool"])
@pytest.mark.parametrize("layout", ["shard", "folder", "npz"])
def test_arrays_keep_their_dtype_and_shape(tmp_path, dtype, layout):
    arrays = [np.asfortranarray((np.arange(3 * 4 * 5).reshape(3, 4, 5) + n).astype(dtype)) for n in range(4)]
    members = {f"{n}.npz" if layout == "npz" else f"{n}.npy": array for n, array in enumerate(arrays)}
    members = {name: npz(x=array) if layout == "npz" else npy(array) for name, array in members.items()}
    path = write_files(tmp_path, members) if layout == "folder" else write_tar(tmp_path / "0.tar", members)
    dm = module(path, path, target_type="none", batch_size=4, num_workers=int(dtype == "uint8"))
    (train,), (val,) = dm.train_dataloader(), dm.val_dataloader()

    assert val["image"].numpy().dtype == np.dtype(dtype).newbyteorder("=")
    assert np.array_equal(val["image"], arrays)
    assert np.array_equal(train["image"], [arrays[int(name[0])] for name in train["key"]])


def test_an_npz_of_several_arrays_needs_a_choice(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"a.npz": npz(mean=np.ones(2), std=np.zeros(2)), "a.txt": "x"})
    with pytest.raises(ConfigError, match=r"npz:mean.*npz:std"):
        module(None, shard, target_type="t2i").setup("validate")

    (batch,) = module(None, shard, target_type="t2i", image_key="npz:mean", extras=["npz:std"]).val_dataloader()
    assert (batch["image"].tolist(), batch["npz:std"].tolist(), batch["target"]) == ([[1, 1]], [[0, 0]], ["x"])


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_nothing_is_ever_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    objects = np.array([trap], object)
    members = {"a.npy": npy(np.ones(2)), "a.pyd": pickle.dumps(trap), "a.pth": pickle.dumps(trap)}
    members |= {"b.npy": npy(objects, allow_pickle=True), "c.npz": npz(x=objects), "d.npy": pickle.dumps(trap)}
    shard = write_tar(tmp_path / "0.tar", members)
    dm = module(None, shard, target_type="none", allow="lost_samples")

    assert [batch["key"] for batch in dm.val_dataloader()] == [["a"]]
    assert ["pickle" in sample.reason for sample in dm.bad_samples] == [True] * 3
    streamed = module(shard, target_type="none", allow="lost_samples", streaming=True, train_size=6)
    assert [batch["key"] for batch in streamed.train_dataloader()] == [["a"] * 6]
    assert not (tmp_path / "sprung").exists()


def test_one_stored_augmentation_is_drawn_per_read(tmp_path):
    shard = write_shards(tmp_path, [60], lambda n: {"npy": npy(np.arange(3.0)[:, None] + [10 * n] * 2), "cls": 0})

    def drawn(loader):
        batches = list(loader)
        return dict(zip(numbers(batches), (torch.cat([b["image"] for b in batches])[:, 0] % 10).tolist(), strict=True))

    dm = module(shard, shard, stored_augmentations=True)
    first, second = drawn(dm.train_dataloader()), drawn(dm.train_dataloader())

    assert set(first.values()) == {0, 1, 2}
    assert first == drawn(module(shard, stored_augmentations=True, num_workers=2).train_dataloader()) != second
    assert set(drawn(dm.val_dataloader()).values()) == {0}


def test_arrays_of_different_shapes_in_a_batch_are_refused_by_name(tmp_path):
    shard = write_tar(tmp_path / "0.tar", {"a.npy": npy(np.ones(2)), "b.npy": npy(np.ones(3))})
    with pytest.raises(ConfigError, match=r"'b' gives.*\(3,\).*'a'"):
        list(module(None, shard, target_type="none").val_dataloader())


def test_a_manifest_from_a_later_release_is_refused(tmp_path):
    write_shards(tmp_path, [2])
    (tmp_path / "wdsmodule.json").write_text(json.dumps({"format": "wdsmodule-manifest", "version": 2}))
    with pytest.raises(ConfigError, match="Upgrade wdsmodule"):
        read(tmp_path)


@pytest.mark.parametrize("splits", ["train test", "train dev", "train2017 val2017", "seg_train seg_test"])
def test_splits_are_not_taken_for_classes(tmp_path, splits):
    names = [f"pets/{split}/{kind}/0.png" for split in splits.split() for kind in CLASSES]
    write_files(tmp_path, dict.fromkeys([*names, "pets/predict/0.png"], png(0)))
    tar = write_tar(tmp_path / "pets.tar", dict.fromkeys(names, png(0)))

    assert module(tmp_path / "pets").classes == module(tar).classes == CLASSES
    with pytest.raises(ConfigError, match="splits and not classes"):
        module(tmp_path / "pets/**/*.png").setup("fit")


def test_prediction_takes_images_beside_and_within_subfolders(tmp_path):
    write_files(tmp_path, {"new/a.png": png(0), "new/more/b.png": png(1)})
    (batch,) = module(write_folders(tmp_path / "train", 6), predict_dir=tmp_path / "new").predict_dataloader()

    assert (batch["key"], batch["target"].tolist()) == (["a.png", "more/b.png"], [-1, -1])


def test_a_column_of_ids_is_no_label(tmp_path):
    write_files(tmp_path, {"a.png": png(0), "files.csv": "id,filename\n0,a.png\n"})

    with pytest.raises(ConfigError, match="has no label"):
        targets(tmp_path / "files.csv")


def test_val_split_keeps_the_captions_of_one_image_together(tmp_path):
    rows = "".join(f"{n}.png,caption {take}\n" for take in range(3) for n in range(8))
    write_files(tmp_path, {"metadata.csv": f"file,caption\n{rows}", **{f"{n}.png": png(n) for n in range(8)}})
    dm = module(tmp_path, target_type="t2i", val_split=0.25)
    train, val = (
        [k for batch in loader for k in batch["key"]] for loader in (dm.train_dataloader(), dm.val_dataloader())
    )

    assert (len(train), len(val)) == (18, 6)
    assert not set(train) & set(val)


def test_a_table_without_a_header_does_not_lose_its_first_row(tmp_path):
    write_files(tmp_path, {"a.png": png(0), "b.png": png(1), "labels.csv": "a,ant\nb,bee\n"})

    with pytest.raises(ConfigError, match="Add a header row"):
        targets(tmp_path / "labels.csv")
