"""No label is guessed in silence, and following each piece of advice works."""

import ast
import inspect
import pickle
import re
from textwrap import dedent

import pytest
from PIL import Image

from tests.helpers.making import CLASSES, encoded, flat, png, write_files, write_folders, write_tar
from tests.helpers.processes import run
from tests.helpers.reading import logs, only_batch, read, targets
from wdsmodule import ConfigError, ImageDataModule, Limits

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")


def table(root, text, name="data.csv", images="abc"):
    return write_files(root, {name: text, **{f"{image}.png": png(0) for image in images}}) / name


def labels_table(root, *labels):
    return table(
        root, "file;label\n" + "".join(f"{name}.png;{label}\n" for name, label in zip("abc", labels, strict=True))
    )


@pytest.mark.parametrize(
    ("labels", "finding"),
    [
        (["2.75", "3", "0.5"], "not whole numbers.*target_type='value'"),
        (["rust", "scab", "rust scab"], "several labels.*target_type='multilabel'"),
        (["0 1", "1 2", "2 0"], "several labels"),
    ],
)
def test_text_that_was_probably_no_class_name_is_refused_until_classes_settles_it(tmp_path, labels, finding):
    path = labels_table(tmp_path, *labels)
    with pytest.raises(ConfigError, match=finding):
        targets(path)

    assert targets(path, classes=labels) == [0, 1, 2]


@pytest.mark.parametrize("form", ["{}.0", "{},0", "{}.000000e+00", "tensor({})", "[{}]", "np.int64({})", "b'{}'"])
def test_whole_numbers_in_other_spellings_are_numbers(tmp_path, form):
    assert targets(labels_table(tmp_path, *map(form.format, (4, 0, 2)))) == [4, 0, 2]


@pytest.mark.parametrize("field", ["cls", "label.pyd"])
def test_a_pickled_label_is_refused(tmp_path, field):
    with pytest.raises(ConfigError, match="has a pickle"):
        targets(write_tar(tmp_path / "0.tar", {"a.png": png(0), f"a.{field}": pickle.dumps(3)}), target_key=field)


def test_labels_that_count_from_one(tmp_path):
    path = labels_table(tmp_path, 1, 2, 3)
    with pytest.raises(ConfigError, match=r"from 1 to 3.*placeholder"):
        targets(path, classes=CLASSES)
    with pytest.raises(ConfigError, match=r"from 1 to 3.*num_classes=4"):
        targets(path, num_classes=3)

    assert targets(path) == targets(path, classes=["unused", *CLASSES]) == targets(path, num_classes=4) == [1, 2, 3]


def test_one_hot_columns_are_classes(tmp_path):
    found, dm = read(table(tmp_path, "file, yak, owl\na.png, 0, 1\nb.png, 1, 0\n"))

    assert ([label for label, _ in found], dm.classes) == ([1, 0], ["yak", "owl"])
    with pytest.raises(ConfigError, match=r"not one-hot.*multilabel"):
        targets(table(tmp_path, "file,yak,owl\na.png,1,1\nb.png,1,0\n", "several.csv"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "a.png 1\nb c.png 0\n"),
        ("list.txt", "path label\r\na.png  1\r\n\r\nb c.png 0"),
        ("list.txt", "a.png\towl\t0\t5\nb c.png\tant\t3\t4\n"),
        ("records.json", '[{"image": "a.png", "label": 1},\n {"image": "b c.png", "label": 0}]'),
        ("lines.json", '{"image": "a.png", "label": 1}\n{"image": "b c.png", "label": 0}\n'),
    ],
)
def test_lists_and_json_arrays(tmp_path, name, text):
    assert targets(table(tmp_path, text, name, ["a", "b c"])) == [1, 0]


def test_each_split_may_have_its_own_root_and_sharing_files_is_refused(tmp_path):
    rows = "file,label\n0.png,0\n"
    write_files(tmp_path, {"train.csv": rows, "val.csv": rows, "train/0.png": flat("red"), "val/0.png": flat("blue")})
    roots = {split: tmp_path / split for split in ("train", "val")}
    with pytest.raises(ConfigError, match=r"1 of the 1 val samples .* are training samples too.*image_root="):
        read(tmp_path / "val.csv", train=tmp_path / "train.csv", image_root=roots["train"])

    assert read(tmp_path / "val.csv", train=tmp_path / "train.csv", image_root=roots)[0] == [(0, (0, 0, 255))]


def test_folders_that_may_be_no_classes(tmp_path):
    wrapped = write_folders(tmp_path / "wrapped/images", 3).parent
    numbered = write_files(
        tmp_path / "batches", {"one/a.png": png(0), "two/b.png": png(1), "labels.csv": "file,label\na.png,x"}
    )
    with pytest.raises(ConfigError, match=f"labelled by its folders.*give {wrapped}/images"):
        targets(wrapped)
    with pytest.raises(ConfigError, match=r"also holds 'labels.csv'"):
        targets(numbered)

    assert (targets(wrapped / "images"), targets(numbered, classes=["one", "two"])) == ([0, 1, 2], [0, 1])


def test_accents_match_however_they_are_spelt(tmp_path):
    whole, apart = "ros\u00e9", "rose\u0301"
    train = write_files(tmp_path / "train", {"ant/a.png": png(0), f"{apart}/a.png": png(0)})
    path = table(tmp_path, f"file,label\n{whole}.png,{whole}\n", images=[apart])
    captioned = write_files(tmp_path / "captioned", {f"{whole}.png": png(0), f"{apart}.txt": "pink"})

    assert targets(path, train=train, keep_classes=[whole], val_filter=f"label == {apart}") == [1]
    assert targets(captioned, "t2i") == ["pink"]


def test_a_filter_reads_decimal_commas_and_refuses_a_comma_that_could_be_either(tmp_path):
    rows = "file;label;score\na.png;0;5,5\nb.png;1;{}\nc.png;2;3,25\n"

    assert targets(table(tmp_path, rows.format("1.234,5")), val_filter="score > 4") == [0, 1]
    with pytest.raises(ConfigError, match="'1,234', whose comma may mark decimals or thousands"):
        targets(table(tmp_path, rows.format("1,234"), "other.csv"), val_filter="score > 4")


HEIC = b"\0\0\0\x18ftypheic" + bytes(20)


def test_images_that_need_a_plugin_are_counted(tmp_path):
    with logs(r"'a/2.HEIC' cannot be decoded.*pip install pillow-heif"):
        assert targets(write_files(tmp_path / "folder", {"a/1.png": png(0), "a/2.HEIC": HEIC}), "none") == [0]
    dm = read(write_tar(tmp_path / "0.tar", {"a.png": png(0), "b.heic": HEIC}), "none")[1]

    assert "pip install pillow-heif" in dm.bad_samples[0].reason


@pytest.mark.slow
def test_an_installed_plugin_is_used(tmp_path):
    plugin = """
        from PIL import Image

        def register_heif_opener():
            Image.register_open("HEIF", lambda *_: Image.new("RGB", (8, 8), "red"), lambda head: b"heic" in head)
    """
    write_files(tmp_path, {"pillow_heif.py": dedent(plugin), "folder/a/1.heic": HEIC})
    script = "from tests.helpers.reading import read; print(read('folder', 'none')[0])"

    assert "[(0, (255, 0, 0))]" in run("-c", script, cwd=tmp_path)


def test_float_tiffs_near_one_are_scaled_alike_and_other_bands_are_named(tmp_path):
    def tiff(corner):
        image = Image.new("F", (16, 16), 0.5)
        image.putpixel((0, 0), corner)
        return encoded(image, "TIFF")

    bands = encoded(Image.new("RGB", (4, 4)), "TIFF").replace(
        b"\x15\x01\x03\0\x01\0\0\0\x03", b"\x15\x01\x03\0\x01\0\0\0\x05"
    )
    found, dm = read(write_files(tmp_path, {"a/1.tif": tiff(0.99), "a/2.tif": tiff(1.02), "a/3.tif": bands}), "none")

    assert found[0][1] == pytest.approx(found[1][1], abs=1)
    assert "TIFF with 5 bands" in dm.bad_samples[0].reason


MEMBERS = {
    "a.jpeg": png(0),
    "a.latent.pyd": pickle.dumps(0),
    "a.kind": "owl",
    "a.json": {"n": 1, "box": {}, "src": "a.jpg"},
}


@pytest.mark.filterwarnings("ignore::wdsmodule.DataWarning")
@pytest.mark.parametrize(
    ("wrong", "argument", "advice"),
    [
        ({}, "target_key", ["kind", "json:n"]),
        ({"target_key": "absent"}, "target_key", ["kind", "json:n"]),
        ({"target_key": "kind", "image_key": "png"}, "image_key", ["jpeg"]),
    ],
)
def test_every_key_that_a_refusal_offers_works(tmp_path, wrong, argument, advice):
    path = write_tar(tmp_path / "0.tar", MEMBERS)
    with pytest.raises(ConfigError, match=f"Set {argument} to one of") as refusal:
        targets(path, **wrong)
    offered = ast.literal_eval(re.search(r"one of (\[.*?\])", str(refusal.value))[1])

    assert offered == advice
    assert [len(targets(path, **{**wrong, argument: choice})) for choice in offered] == [1] * len(offered)


WRONG_VALUES = {"object": object(), "number": 1.5j, "list": [object()], "mapping": {"x": object()}}
# A mapping's values are another library's to check, or are not read.
ACCEPTED = {("keep_classes", "mapping"), ("storage_options", "mapping")}


@pytest.mark.parametrize("name", list(inspect.signature(ImageDataModule).parameters))
def test_a_wrongly_typed_argument_is_a_config_error(name):
    accepted = set()
    for kind, value in WRONG_VALUES.items():
        try:
            ImageDataModule(**{name: value})
            accepted.add((name, kind))
        except ConfigError as error:
            assert re.search(f"{name}|The filter", str(error))

    assert accepted == {case for case in ACCEPTED if case[0] == name}


@pytest.mark.parametrize("field", ["scale", "mean", "flip_p", "repeats", "mixup_alpha"])
def test_so_is_a_wrongly_typed_field_of_a_recipe_or_limit(field):
    with pytest.raises(ConfigError, match=field):
        ImageDataModule(recipe={"name": "deit", field: "0.5"})
    with pytest.raises(ConfigError, match="retries"):
        Limits(retries="3")


@pytest.mark.parametrize(
    ("target_key", "finding"), [(None, "has only the column 'age' to take"), ("target", "has no column 'target'")]
)
def test_the_last_column_of_a_table_without_targets_does_not_pass_for_them_in_silence(tmp_path, target_key, finding):
    train = table(tmp_path, "file,age,target\na.png,30,0\nb.png,40,1\n")
    unlabelled = table(tmp_path, "file,age\nc.png,1\n", "new.csv")
    dm = ImageDataModule(train, predict_dir=unlabelled, target_key=target_key, batch_size=1)
    with pytest.raises(ConfigError, match=finding):
        dm.setup("predict")

    dm.target_type = {"predict": "none"}
    assert only_batch(dm.predict_dataloader())[1].tolist() == [0]


def test_a_test_set_without_targets_is_sent_to_predict_dir(tmp_path):
    train = table(tmp_path, "file,label\na.png,0\nb.png,1\n")
    with pytest.raises(ConfigError, match="goes in predict_dir"):
        ImageDataModule(train, test_dir=table(tmp_path, "file\nc.png\n", "new.csv"), batch_size=1).setup("test")


@pytest.mark.parametrize(
    ("rows", "options", "finding"),
    [
        ("file,fold\na.png,0\nb.png,1\nc.png,1\n", {"train_filter": "fold != 0"}, "chosen by it too"),
        ("file,fold\na.png,0\nb.png,1\nc.png,1\n", {"split_by": "fold", "val_split": 0.5}, "chosen by it too"),
        ("file,category,fold,target\na.png,x,0,0\nb.png,y,1,1\n", {}, "has both 'json:category' and 'json:target'"),
    ],
)
def test_a_column_that_may_not_be_the_target_is_refused_until_target_key_names_one(tmp_path, rows, options, finding):
    path = table(tmp_path, rows)
    with pytest.raises(ConfigError, match=finding):
        ImageDataModule(path, batch_size=1, **options).train_dataloader()

    assert ImageDataModule(path, batch_size=1, target_key="fold", **options).train_dataloader()


@pytest.mark.parametrize(
    ("options", "finding"),
    [
        ({"split_by": "fold", "val_split": 0.5, "fold": 0}, "is not the stored fold"),
        ({"val_split": 0.5, "fold": 0}, "draws folds of its own"),
        ({"val_split": 0.5}, "draws folds of its own"),
        ({"train_filter": "fold != 0,1"}, "list a filter for each"),
        ({"classes": ["1", "2"], "keep_classes": [1]}, "means the label of the class '2'"),
    ],
)
def test_a_choice_of_samples_that_reads_otherwise_than_it_looks_is_refused(tmp_path, options, finding):
    path = table(tmp_path, "file,label,fold\na.png,1,0\nb.png,2,1\n")
    with pytest.raises(ConfigError, match=finding):
        ImageDataModule(path, batch_size=1, **options).train_dataloader()
