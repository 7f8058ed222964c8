"""Input that is right as it is reads in silence, and input that is not gets an error that names it."""

import gzip

import numpy as np
import pytest
from webdataset import tenbin

from tests.helpers.making import (
    encoded,
    flat,
    key,
    noise,
    npy,
    png,
    write_files,
    write_folders,
    write_shards,
    write_tar,
    write_zip,
)
from tests.helpers.reading import generic, module, only_batch, read, targets
from tests.helpers.training import Recorder, trainer
from wdsmodule import ConfigError, DataError, SampleWriter

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
STORES = {
    "folder": lambda root, files: write_files(root / "set", files),
    "zip": lambda root, files: write_zip(root / "set.zip", files),
    "tar": lambda root, files: write_tar(root / "set.tar", files),
}


@pytest.mark.parametrize("store", STORES)
def test_a_caption_may_follow_its_images_whole_name(tmp_path, store):
    files = {"a.jpg": flat("red", "JPEG"), "a.jpg.txt": "red", "b.png": flat("blue"), "b.png.txt": "blue"}

    assert read(STORES[store](tmp_path, files), "t2i")[0] == [("red", (254, 0, 0)), ("blue", (0, 0, 255))]


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("attribution.csv", "author,licence\nsomeone,CC0"),
        ("credits.csv", "file,author,url\nant/0.png,someone,nowhere"),
        ("captions.csv", "file,caption\nant/0.png,a small ant"),
        ("labels.csv", "file,label,kind\nant/0.png,7,x\nbee/1.png,3,x"),
        ("train.csv", "file,species\n0.png,ant\n1.png,bee"),
        ("labels.txt", "ant\nbee"),
        ("class_dict.csv", "name,r,g,b\nant,1,2,3\nbee,4,5,6"),
    ],
)
def test_a_table_beside_class_folders_that_labels_nothing_otherwise_is_no_doubt(tmp_path, store, name, text):
    path = STORES[store](tmp_path, {"ant/0.png": png(0), "bee/1.png": png(1), name: text})

    assert targets(path) == [0, 1]


def test_a_table_that_corrects_one_label_is_refused_until_one_of_the_two_is_chosen(tmp_path):
    rows = "file,label\nant/0.png,ant\nant/2.png,ant\nbee/1.png,bee\n"
    write_files(tmp_path, {"ant/0.png": png(0), "ant/2.png": png(2), "bee/1.png": png(1), "all.csv": rows})
    assert targets(tmp_path) == [0, 0, 1]

    write_files(tmp_path, {"all.csv": rows.replace("2.png,ant", "2.png,bee") + "\n"})
    with pytest.raises(ConfigError, match=r"also holds 'all.csv'"):
        targets(tmp_path)
    assert (targets(tmp_path / "all.csv"), targets(tmp_path, classes=["ant", "bee"])) == ([0, 1, 1], [0, 0, 1])


@pytest.mark.parametrize(
    "names",
    [["with/1-with-mask.jpg", "with/2-with-mask.jpg", "without/1.jpg"], ["ant/1.jpg", "ant/1.png", "bee/2.jpg"]],
)
def test_photos_that_are_merely_named_like_masks_are_photos(tmp_path, names):
    write_files(tmp_path, {name: encoded(noise(0), "JPEG" if "jpg" in name else "PNG") for name in names})

    assert targets(tmp_path) == [0, 0, 1]


@pytest.mark.parametrize("target_type", ["c2i", "t2i", "multilabel", "value"])
def test_the_error_for_no_target_names_the_files_that_lie_there(tmp_path, target_type):
    write_files(tmp_path, {"a.png": png(0), "a.xml": "<box/>", "truth.csv": "file,label\na.png,0"})

    with pytest.raises(ConfigError, match=r"\['a.xml', 'truth.csv'\].*give the path of a table.*target_type='none'"):
        targets(tmp_path, target_type)


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("True", "False"), ("1", "-1")])
def test_a_column_of_marks_for_each_tag_is_a_multilabel_target_in_any_order(tmp_path, yes, no):
    files = {f"{n}.png": png(n) for n in range(4)}
    files["train.csv"] = f"id,file,sun,rain,wind\n0,0.png,{yes},{no},{no}\n1,1.png,{no},{yes},{yes}\n"
    files["val.csv"] = f"file,wind,site,sun,rain\n2.png,{yes},oslo,{no},{no}\n3.png,{no},rome,{yes},{yes}\n"
    write_files(tmp_path, files)
    found, dm = read(tmp_path / "val.csv", "multilabel", train=tmp_path / "train.csv")

    assert (dm.classes, [marks for marks, _ in found]) == (["sun", "rain", "wind"], [[0, 0, 1], [1, 1, 0]])


def test_columns_of_marks_beside_other_numbers_must_be_listed(tmp_path):
    write_files(tmp_path, {"0.png": png(0), "rows.csv": "file,sun,rain,fog\n0.png,1,0,0.5\n"})
    with pytest.raises(ConfigError, match="or to a list of several"):
        targets(tmp_path / "rows.csv", "multilabel")

    assert targets(tmp_path / "rows.csv", "multilabel", target_key=["sun", "fog"]) == [[1, 0.5]]


def ten(*arrays):
    return bytes(tenbin.encode_buffer(list(arrays)))


def test_webdatasets_tensors_are_arrays(tmp_path):
    first, second = np.arange(6, dtype=np.float16).reshape(2, 3), np.arange(70, dtype=np.int64)
    shard = write_tar(tmp_path / "0.tar", {"a.ten": ten(first), "a.both.ten": ten(first, second), "a.cls": 0})
    batch = only_batch(generic(None, shard, image_key="ten", extras=["both.ten:1"]).val_dataloader())

    assert np.array_equal(batch["image"][0], first) and batch["image"].numpy().dtype == np.float16
    assert np.array_equal(batch["both.ten:1"][0], second)


@pytest.mark.parametrize("damage", [lambda data: data[:-70], lambda data: data[:8] + b"\xf0" + b"\xff" * 7 + data[16:]])
def test_a_damaged_tensor_is_a_bad_sample(tmp_path, damage):
    good = ten(np.ones(40, np.float32))
    dm = generic(None, write_tar(tmp_path / "0.tar", {"a.ten": good, "b.ten": damage(good)}))

    assert only_batch(dm.val_dataloader())["key"] == ["a"]
    assert "damaged array" in dm.bad_samples[0].reason


def test_a_binary_field_arrives_as_its_bytes(tmp_path):
    sound = b"RIFF\x24\0\0\0WAVE\xff\x81"
    shard = write_tar(tmp_path / "0.tar", {"a.png": png(0), "a.wav": sound, "a.note": "süß".encode("utf-16")})
    batch = only_batch(generic(None, shard, extras=["wav", "note"]).val_dataloader())

    assert (batch["wav"], batch["note"]) == ([sound], ["süß"])


def test_one_target_of_another_shape_is_named(tmp_path):
    write_shards(tmp_path, [3], lambda n: {"png": png(n), "y.npy": npy(np.zeros(2 + (n == 1)))})

    with pytest.raises(ConfigError, match=f"sample '{key(1)}' is unlike the others"):
        targets(tmp_path, "value", target_key="y.npy")


@pytest.mark.parametrize("names", [("set-00.tar.gz", "set-01.tar.gz"), ("set.tar.gz.aa", "set.tar.gz.ab")])
def test_the_pieces_of_one_archive_are_to_be_joined(tmp_path, names):
    whole = gzip.compress((write_shards(tmp_path / "whole", [8]) / "shard-000.tar").read_bytes())
    pieces = dict(zip(names, (whole[: len(whole) // 2], whole[len(whole) // 2 :]), strict=True))

    with pytest.raises(DataError, match="pieces of one archive, join them in order with `cat`"):
        targets(write_files(tmp_path / "pieces", pieces))


def test_the_keys_of_several_folders_tell_their_files_apart(tmp_path):
    folders = [
        write_files(tmp_path / "all" / colour, {"ant/0.png": flat(colour), "bee/0.png": flat(0)})
        for colour in ("red", "blue")
    ]
    batch = only_batch(generic(None, folders, target_type="c2i", exclude=["red/bee/0.png"]).val_dataloader())
    apart = [write_folders(tmp_path / "one", 1), write_folders(tmp_path / "two", 1, first=1)]

    assert batch["key"] == ["red/ant/0.png", "blue/ant/0.png", "blue/bee/0.png"]
    assert (batch["target"].tolist(), batch["image"][:, 2, 0, 0].tolist()) == ([0, 0, 1], [-1, 1, -1])
    assert only_batch(generic(None, apart).val_dataloader())["key"] == ["ant/s00000.png", "bee/s00001.png"]


def test_text_comes_back_from_a_written_csv_as_it_was_and_from_any_other_as_it_is(tmp_path):
    texts = ["-5 degrees", "=1+1", "'-quoted", "'tis", "@home"]

    class Captioning(Recorder):
        def predict_step(self, batch):
            return {"new": texts}

    photos = write_files(tmp_path / "photos", {f"{n}.png": png(n) for n in range(5)})
    trainer(callbacks=[SampleWriter(tmp_path / "out.csv")]).predict(Captioning(tmp_path), generic(predict_dir=photos))
    own = write_files(tmp_path, {"own.csv": "key,new\n" + "".join(f"{n},'-{n}\n" for n in range(5))}) / "own.csv"

    assert "\n1.png,'=1+1" in (tmp_path / "out.csv").read_text()
    assert targets(photos, "t2i", join=tmp_path / "out.csv", target_key="new") == texts
    assert targets(photos, "t2i", join=own, target_key="new") == [f"'-{n}" for n in range(5)]


LONG = "x" * (3 << 20)
LONG_ROWS = {
    "rows.csv": f"file,caption\n0.png,{LONG}\n",
    "quoted.csv": 'file,caption\n0.png,"' + "x\n" * (3 << 19) + '"\n',
    "rows.jsonl": {"file": "0.png", "caption": LONG},
    "rows.json": [{"file": "0.png", "caption": LONG}],
}


@pytest.mark.parametrize("name", LONG_ROWS)
def test_a_row_over_the_limit_is_refused_until_that_is_raised(tmp_path, name):
    table = write_files(tmp_path, {"0.png": png(0), name: LONG_ROWS[name]}) / name
    with pytest.raises(ConfigError, match=r"longer than 1 MiB.*limits.max_row_mb"):
        targets(table, "t2i", limits={"max_row_mb": 1})

    assert list(map(len, targets(table, "t2i"))) == [3 << 20]


def test_a_long_table_on_one_line_or_with_old_line_endings_is_within_the_limit(tmp_path):
    rows = [{"file": "0.png", "caption": "x" * 1000}] * 2000
    files = {"0.png": png(0), "rows.json": rows, "mac.csv": "file,caption\r" + f"0.png,{'x' * 1000}\r" * 2000}
    write_files(tmp_path, files)

    for name in ("rows.json", "mac.csv"):
        assert len(module(None, tmp_path / name, target_type="t2i", limits={"max_row_mb": 1}).val_ds) == 2000


def table_of(root, name, files, **columns):
    columns = {"file": files, "label": [n % 2 for n in range(len(files))], **columns}
    rows = [columns, *zip(*columns.values(), strict=True)]
    write_files(root, {file: png(n) for n, file in enumerate(files) if file})
    return write_files(root, {name: "".join(",".join(map(str, row)) + "\n" for row in rows)}) / name


@pytest.mark.parametrize(("column", "training"), [("partition", 0), ("is_training_img", 1)])
def test_a_split_column_of_numbers_needs_a_filter(tmp_path, column, training):
    table = table_of(tmp_path, "t.csv", [f"{n}.png" for n in range(8)], **{column: [0, 0, 1, 1] * 2})

    with pytest.raises(ConfigError, match=f"train_filter='{column} == {training}'"):
        module(table, batch_size=2).setup()


def test_rows_without_a_file_are_no_overlap(tmp_path):
    train, val = (table_of(tmp_path, f"{s}.csv", [*(f"{s}{n}.png" for n in range(8)), ""]) for s in "ab")

    assert only_batch(generic(train, val).val_dataloader())["key"] == [f"b{n}.png" for n in range(8)]


@pytest.mark.parametrize("listed", [["0.png", "1.png"] * 10, ["train/0.png", "train/1.png", "val/0.png"]])
def test_a_folders_table_must_not_leave_most_files_out(tmp_path, listed):
    table_of(tmp_path, "metadata.csv", listed)
    write_files(tmp_path, {listed[0].replace("0", f"unlisted{n}"): png(n) for n in range(8)})

    with pytest.raises(ConfigError, match=r"8 of the \d+ samples that were found would be left out"):
        module(tmp_path, batch_size=1).setup()


@pytest.mark.parametrize(("dtype", "value"), [("int8", -1), ("uint32", 4_000_000_002), ("int64", 2**40), ("f8", 0.5)])
def test_a_tiff_mask_keeps_its_values(tmp_path, dtype, value):
    write_files(tmp_path, {"a.jpg": flat("red", "JPEG")})
    pytest.importorskip("tifffile").imwrite(tmp_path / "a.tif", np.full((16, 16), value, dtype))

    batch = only_batch(generic(None, tmp_path, paired_masks={"mask": "tif"}).val_dataloader())
    assert batch["mask"].unique().tolist() == [value]


def test_a_mask_of_deep_colours_keeps_its_values(tmp_path):
    write_files(tmp_path, {"a.jpg": flat("red", "JPEG")})
    pytest.importorskip("cv2").imwrite(str(tmp_path / "a.png"), np.full((16, 16, 3), [3, 2, 40002], np.uint16))

    batch = only_batch(generic(None, tmp_path, paired_masks={"mask": "png"}).val_dataloader())
    assert batch["mask"][0, :, 0, 0].tolist() == [40002, 2, 3]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.csv", "0\ncat\ndog\n"),
        ("c.csv", ",0\n0,cat\n1,dog\n"),
        ("c.txt", "# mine\ncat\ndog\n"),
        ("c.csv", '"id","name",\n"0","cat",\n\n"1","dog",\n'),
    ],
)
def test_a_header_or_comment_is_no_class(tmp_path, name, text):
    assert module(classes=write_files(tmp_path, {name: text}) / name).classes == ["cat", "dog"]


def test_a_first_line_that_may_be_a_header_is_refused(tmp_path):
    table = table_of(tmp_path, "t.csv", ["0.png", "1.png"])
    write_files(tmp_path, {"c.csv": "breed\ncat\ndog\n"})

    with pytest.raises(ConfigError, match="whose first line is 'breed'"):
        module(table, batch_size=2, classes=tmp_path / "c.csv").setup()


@pytest.mark.parametrize("folders", [["02 dog", "01 cat"], ["n01443537 goldfish", "n01440764 tench"]])
def test_lines_that_name_the_folders_stay_whole(tmp_path, folders):
    root = write_files(tmp_path / "set", {f"{folder}/a.png": png(0) for folder in folders})
    (tmp_path / "c.txt").write_text("\n".join(folders))

    found, dm = read(root, classes=tmp_path / "c.txt")
    assert ([label for label, _ in found], dm.classes, dm.num_classes) == ([1, 0], folders, 2)
