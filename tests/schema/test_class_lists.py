"""A label keeps its meaning, whichever data it is read from."""

import shutil
import struct
import zipfile
from zlib import crc32

import pytest

import train_example
from tests.helpers.making import CLASSES, flat, png, write_files, write_folders, write_shards, write_tar, write_zip
from tests.helpers.reading import module, only_batch, read, targets
from tests.helpers.training import Recorder, trainer
from wdsmodule import ConfigError, GenericDataModule, ImageNetDataModule, pack
from wdsmodule.schema.imagenet import synsets

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")


def folders(root, *names):
    return write_files(root, {f"{name}/s0000{n}.png": png(n) for n, name in enumerate(names)})


class Labels(Recorder):
    def validation_step(self, batch):
        self.labels = batch["target"].tolist()

    test_step = validation_step


@pytest.fixture
def checkpoint(tmp_path):
    """Of a model that knows ant, bee and cat, and whose training data is gone."""
    (fitter := trainer()).fit(Recorder(tmp_path), module(write_folders(tmp_path / "train", 6)))
    fitter.save_checkpoint(tmp_path / "model.ckpt")
    shutil.rmtree(tmp_path / "train")
    return tmp_path / "model.ckpt"


def evaluated(checkpoint, dm, stage="validate"):
    getattr(trainer(), stage)(model := Labels(checkpoint.parent), dm, ckpt_path=checkpoint, verbose=False)
    return model.labels


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize("train", [None, "train"])
def test_evaluating_a_checkpoint_takes_its_class_list(tmp_path, checkpoint, stage, train):
    lacking = folders(tmp_path / "lacking", "bee", "cat")
    dm = module(train and tmp_path / train, lacking, test_dir=lacking)

    assert evaluated(checkpoint, dm, stage) == [1, 2]


def test_data_with_other_classes_keeps_its_own_list(tmp_path, checkpoint):
    numbered = write_shards(tmp_path / "numbered", [2], lambda n: {"png": png(n), "cls": 7 + n})

    assert evaluated(checkpoint, module(None, folders(tmp_path / "other", "oak", "yew"))) == [0, 1]
    assert evaluated(checkpoint, module(None, numbered)) == [7, 8]
    with pytest.raises(ConfigError, match=r"keeps a list of its own|'cat' has the label 0 here"):
        evaluated(checkpoint, module(None, folders(tmp_path / "few", "cat", "oak", "yew")))
    assert evaluated(checkpoint, module(None, tmp_path / "few", allow="changed_evaluation")) == [0, 1, 2]
    with pytest.raises(ConfigError, match=r"classes that the checkpoint lacks: \['yew'\]"):
        evaluated(checkpoint, module(None, folders(tmp_path / "most", "bee", "cat", "yew")))


def test_the_checkpoints_list_serves_another_class_of_datamodule_and_is_then_its_classes(tmp_path, checkpoint):
    dm = GenericDataModule(None, folders(tmp_path / "val", "cat"), output="dict", num_workers=0, image_size=8)
    assert evaluated(checkpoint, dm) == [2]

    assert dm.classes == CLASSES
    assert dm.recipe == "trivial_augment"


@pytest.mark.parametrize(("names", "options"), [(["cat"], {"classes": ["cat"]}), (["Ant", "Cat"], {})])
def test_a_label_that_differs_from_the_checkpoints_is_never_silent(tmp_path, checkpoint, names, options):
    with pytest.raises(ConfigError, match=r"'[cC]at' has the label [01] here, and 2 in the checkpoint"):
        evaluated(checkpoint, module(None, folders(tmp_path / "val", *names), **options))


def test_a_later_fit_validates_by_its_own_training_data(tmp_path, checkpoint):
    dm = module(folders(tmp_path / "new", "bee", "cat"), folders(tmp_path / "val", "cat"), batch_size=1)
    assert evaluated(checkpoint, dm) == [2]

    trainer().fit(model := Labels(tmp_path), dm)
    assert model.labels == [1]


@pytest.mark.parametrize(
    ("change", "finding"),
    [({"image_size": 16}, "the crop size was 8 and is now 16"), ({"recipe": "torchvision_v2"}, "mean was")],
)
def test_other_preprocessing_than_the_checkpoints_is_refused(tmp_path, checkpoint, change, finding):
    with pytest.raises(ConfigError, match=finding):
        evaluated(checkpoint, module(None, folders(tmp_path / "val", *CLASSES), **change))


def test_the_example_validates_a_checkpoint_without_its_training_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model=Classifier", "--model.arch=small", "--data=ImageDataModule", "--data.train_dir=train"]
    flags += ["--data.image_size=8", "--data.batch_size=2", "--data.num_workers=0", "--trainer.logger=false"]
    flags += ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
    write_folders(tmp_path / "train", 6)
    saved = train_example.main(["fit", *flags, "--trainer.max_epochs=1"]).trainer.checkpoint_callback.best_model_path
    shutil.rmtree("train")
    cli = train_example.main(
        ["validate", *flags, f"--data.val_dir={folders(tmp_path / 'val', 'cat')}", f"--ckpt_path={saved}"]
    )

    assert (cli.model.hparams.num_classes, only_batch(cli.datamodule.val_dataloader())[1].tolist()) == (3, [2])


def labels_of(dm):
    dm.num_workers = 0
    dm.setup("validate")
    return only_batch(dm.val_dataloader())[1].tolist()


def test_imagenets_kin_get_their_true_labels(tmp_path):
    some, numbered = folders(tmp_path / "a", "n01498041", "n15075141"), folders(tmp_path / "v2", "2", "10")
    full = folders(tmp_path / "full/train", *synsets()).parent

    for root, val_dir in [(some, None), (full, some)]:
        assert labels_of(ImageNetDataModule(root, val_dir=val_dir)) == [6, 999]
    for root, val_dir in [(numbered, None), (full, numbered)]:
        assert labels_of(ImageNetDataModule(root, val_dir=val_dir)) == [10, 2]
    assert ImageNetDataModule(some).classes[6] == "n01498041"
    assert dict(ImageNetDataModule(full, val_dir=some).hparams)["val_dir"] == str(some)


def test_training_on_a_subset_of_imagenet_keeps_its_labels_from_0(tmp_path):
    root = folders(tmp_path / "root/train", synsets()[2], synsets()[10]).parent

    assert labels_of(ImageNetDataModule(root, val_dir=folders(tmp_path / "v2", "10", "2"), num_classes=2)) == [1, 0]


def test_fewer_names_than_num_classes_are_refused_until_a_file_of_names_settles_it(tmp_path):
    some = folders(tmp_path / "some", "bee", "cat")
    names = write_files(tmp_path, {"names.txt": "ant\r\nbee \r\ncat\r\n\r\n".encode("utf-16")}) / "names.txt"

    with pytest.raises(ConfigError, match="2 classes, which get the labels 0 to 1, but num_classes=3"):
        targets(some, num_classes=3)
    assert targets(some, classes=names) == targets(some, classes=str(names), num_classes=3) == [1, 2]
    with pytest.raises(ConfigError, match="empty line after 'ant'"):
        targets(some, classes=write_files(tmp_path, {"gap.txt": "ant\n\nbee"}) / "gap.txt")


def test_class_counts_are_of_what_is_trained_on(tmp_path):
    lists = write_shards(
        tmp_path / "lists", [4], lambda n: {"png": png(n), "json": {"labels": ["ant", "bee"][: 1 + n // 3]}}
    )
    shards = write_shards(tmp_path / "shards", [12])

    assert module(shards, val_split=0.25, keep_classes=[0, 2], num_classes=4).class_counts == [3, 0, 3, 0]
    assert module(lists, target_type="multilabel").class_counts == [4, 1]
    assert module(shards, target_type="none").class_counts is None


def test_a_manifests_names_hold_only_for_the_shards_that_it_lists(tmp_path):
    pack(folders(tmp_path / "one", "bird", "cat"), first := tmp_path / "first", sorted=True)
    pack(folders(tmp_path / "two", "dog", "eel"), second := tmp_path / "second", sorted=True)
    shutil.copy(second / "shard-000000.tar", first / "more.tar")
    with pytest.raises(ConfigError, match=r"does not list.*more.tar"):
        targets(first)

    write_tar(first / "more.tar", {"x.png": png(0), "x.cls": 1})
    with pytest.raises(ConfigError, match="does not list"):
        targets(first)
    assert targets(first, classes=["bird", "cat"]) == [1, 0, 1]
    (first / "more.tar").unlink()
    assert targets([first, second]) == [0, 1, 2, 3]


STORES = {
    "folder": lambda root, files: write_files(root / "set", files),
    "zip": lambda root, files: write_zip(root / "set.zip", files),
    "tar": lambda root, files: write_tar(root / "set.tar", files),
}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    ("names", "finding"),
    [
        (["all/a.png", "all/b.png"], r"every sample gets the class \['all'\]"),
        (["one/a.png", "one/metadata.csv", "two/b.png"], "also holds 'one/metadata.csv'"),
        (["ant/a.png", "ant/a_mask.png", "bee/b.png", "bee/b_mask.png"], "'ant/a_mask.png' which count as photos"),
        (["ant/a.jpg", "ant/a.png", "bee/b.jpg", "bee/b.png"], "of the same stem"),
        (["images/a.png", "masks/a.png"], "those in 'masks'"),
        (["a/alley/1.png", "a/arena/1.png", "b/barn/1.png"], r"folders below, such as \['alley', 'arena', 'barn'\]"),
        (["oslo/cat/1.png", "oslo/dog/1.png", "rome/cat/1.png"], r"folders below, such as \['cat', 'dog'\]"),
    ],
)
def test_folders_do_not_become_classes_against_the_evidence_in_silence(tmp_path, store, names, finding):
    with pytest.raises(ConfigError, match=finding):
        files = {name: "file_name,label\na.png,7\n" if name.endswith("csv") else png(0) for name in names}
        targets(STORES[store](tmp_path, files))


def test_the_remedies_for_doubtful_folders_give_the_real_classes(tmp_path):
    deep = dict.fromkeys(["a/alley/1.png", "a/arena/1.png", "b/barn/1.png"], png(0))
    tables = {f"{part}/a.png": png(0) for part in ("one", "two")}
    tables |= {"one/metadata.csv": "file_name,label\na.png,bee", "two/metadata.csv": "file_name,label\na.png,ant"}
    by_patient = dict.fromkeys(["ill/p1/1.png", "ill/p2/1.png", "well/p3/1.png"], png(0))

    assert targets(write_files(tmp_path / "deep", deep) / "*") == [0, 1, 2]
    assert targets(write_tar(tmp_path / "deep.tar", deep), classes=["barn", "arena", "alley"]) == [2, 1, 0]
    assert targets(write_files(tmp_path / "tables", tables) / "*/metadata.csv") == [1, 0]
    assert targets(write_files(tmp_path / "patients", by_patient)) == [0, 0, 1]


@pytest.mark.parametrize("container", ["table", "shards"])
def test_marks_of_1_and_minus_1_keep_their_negative_examples(tmp_path, container):
    rows = [{"bald": -1, "young": 1}, {"bald": 1, "young": -1}, {"bald": -1, "young": -1}]
    path = write_shards(tmp_path / "shards", [3], lambda n: {"png": png(n), "json": rows[n]})
    if container == "table":
        text = "file,bald,young\n" + "".join(f"a.png,{row['bald']},{row['young']}\n" for row in rows)
        path = write_files(tmp_path, {"a.png": png(0), "rows.csv": text}) / "rows.csv"

    assert targets(path, "multilabel", target_key=["bald", "young"]) == [[0, 1], [1, 0], [0, 0]]
    with pytest.raises(ConfigError, match=r"set classes=\['-1', '1'\]"):
        targets(path, target_key="bald")
    assert targets(path, target_key="bald", classes=["-1", "1"]) == [0, 1, 0]


def zip_of_raw_names(path, names):
    """Each name is its bytes, and what its Unicode field says, if anything."""
    with zipfile.ZipFile(path, "w") as archive:
        for number, (raw, stated) in enumerate(names):
            info = zipfile.ZipInfo(str(number) * len(raw))
            if stated:
                content = struct.pack("<BI", 1, crc32(raw)) + stated.encode()
                info.extra = struct.pack("<HH", 0x7075, len(content)) + content
            archive.writestr(info, flat("red"))
    content = path.read_bytes()
    for number, (raw, _) in enumerate(names):
        content = content.replace(b"%d" % number * len(raw), raw)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (
            [("Käfer/1.png".encode("cp437"), None), ("Käfer/ü.png".encode("cp437"), None), (b"Wurm/1.png", None)],
            ["Käfer", "Wurm"],
        ),
        ([("Käfer/1.png".encode(), None), (b"Wurm/1.png", None)], ["Käfer", "Wurm"]),
        ([(b"\xc3\xa4x/1.png", None), (b"\xc3\xa4x/\x81.png", None), (b"b/11111.png", None)], ["b", "├ñx"]),
        ([(b"???/1.png", "кот/1.png"), (b"???/2.png", "пёс/2.png")], ["кот", "пёс"]),
        ([(name.encode("cp932"), None) for name in ("ソファ/1.png", "ソース/表.png")], ["â\\âtâ@", "â\\ü[âX"]),
    ],
    ids=["code page 437", "unflagged UTF-8", "decided once", "Unicode field", "Shift JIS"],
)
def test_a_zips_names_follow_the_format(tmp_path, names, classes):
    found, dm = read(zip_of_raw_names(tmp_path / "set.zip", names))

    assert (dm.classes, len(found)) == (classes, len(names))
