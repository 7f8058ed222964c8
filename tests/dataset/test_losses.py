"""Bad samples and files that are left out share one budget, and no class is lost."""

import pytest

import wdsmodule
from tests.helpers.making import CLASSES, key, labelled, npy, png, write_files, write_folders, write_shards
from tests.helpers.reading import module, numbers
from wdsmodule import ConfigError, DataError, SampleError

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
HEIC = b"\0\0\0\x18ftypheic" + bytes(20)


def spoiled(root, samples, bad):
    return write_shards(root, [samples], lambda n: {**labelled(n), "png": b"x"} if n in bad else labelled(n))


def read(path, split, **options):
    dm = module(**{split: path}, batch_size=1, val_batch_size=16, **options)
    return sorted(set(numbers(getattr(dm, f"{split}_dataloader")()))), dm


@pytest.mark.parametrize(
    ("split", "samples", "most"),
    [("train", 20, 4), ("train", 400, 20), ("val", 20, 2), ("val", 100, 5), ("val", 700, 7)],
)
def test_a_few_strays_pass_and_one_more_stops_the_run(tmp_path, split, samples, most):
    assert read(spoiled(tmp_path / "few", samples, range(most)), split)[0] == list(range(most, samples))
    many = spoiled(tmp_path / "many", samples, range(most + 1))
    with pytest.raises(SampleError, match=rf"only {most} may be.*allow=\['lost_samples'\]"):
        read(many, split)

    assert read(many, split, allow="lost_samples")[0] == list(range(most + 1, samples))


def test_short_epochs_add_up(tmp_path):
    loader = module(spoiled(tmp_path, 60, range(20)), train_size=6).train_dataloader()

    with pytest.raises(SampleError, match="only 10 may be"):
        [list(loader) for _ in range(10)]


def test_a_short_stream_that_is_half_bad_stops(tmp_path):
    with pytest.raises(SampleError, match="samples read are bad"):
        read(spoiled(tmp_path, 20, range(10)), "train", streaming=True, train_size=200)


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("container", ["folders", "shards"])
def test_a_small_class_that_cannot_be_read_stops_the_run(tmp_path, split, container):
    if container == "folders":
        write_files(write_folders(tmp_path, 90), {"yak/0.png": b"", "yak/1.png": b""})
    else:
        write_shards(tmp_path, [92], lambda n: labelled(n) if n < 90 else {"png": b"", "cls": 3})

    with pytest.raises(SampleError, match=r"no sample of the class '(yak|3)' can be read"):
        read(tmp_path, split, num_classes=4)


def test_a_label_that_recurs_beyond_the_classes_stops_a_run_that_has_not_read_the_labels(tmp_path, server):
    write_shards(tmp_path / "set", [300], lambda n: {"png": png(0), "cls": 1 + n % 50}, manifest=True)
    with pytest.raises(SampleError, match=r"a whole class would be lost.*count from 1"):
        read(f"{server.url}/set", "train", num_classes=50)

    assert len(read(f"{server.url}/set", "train", num_classes=51)[0]) == 300


def test_a_list_of_only_some_classes_is_refused_until_keep_classes_chooses_them(tmp_path):
    write_shards(tmp_path, [9])
    with pytest.raises(ConfigError, match=r"labels \['2'\], which the 2 classes lack.*keep_classes"):
        read(tmp_path, "val", classes=CLASSES[:2])

    assert read(tmp_path, "val", classes=CLASSES, keep_classes=CLASSES[:2])[0] == [0, 1, 3, 4, 6, 7]


def without_a_decoder(root, count):
    return write_files(write_folders(root, 30), {f"ant/{n}.heic": HEIC for n in range(count)}), {}


def of_another_format(root, count):
    raws = {f"ant/{n}.dcm": b"x" for n in range(count)} | {f"ant/{key(0)}.dng": b"beside its PNG"}
    return write_files(write_folders(root, 30), raws), {}


def outside_the_class_folders(root, count):
    return write_files(write_folders(root, 30), {f"{n}.png": png(n) for n in range(count)}), {}


def without_their_arrays(root, count):
    write_files(root, {f"{key(n)}.png": png(n) for n in range(30 + count)})
    return write_files(root, {f"{key(n)}.npy": npy([n]) for n in range(30)}), {
        "image_key": "npy",
        "target_type": "none",
    }


def not_in_the_table(root, count):
    write_files(
        root, {f"{key(n)}.png": png(n) for n in range(30 + count)} | {"masks/0.png": png(0), "edges.png": png(0)}
    )
    rows = "".join(f"{key(n)}.png,{n % 3},edges.png\n" for n in range(30))
    return write_files(root, {"metadata.csv": f"file_name,label,control\n{rows}"}), {}


def in_absent_shards(root, count):
    write_shards(root, [30, count])
    wdsmodule.index(root, manifest=root, counts_only=True)
    (root / "shard-001.tar").unlink()
    return root, {}


LEFT_OUT = [
    *(without_a_decoder, of_another_format, outside_the_class_folders, without_their_arrays, not_in_the_table),
    in_absent_shards,
]


@pytest.mark.parametrize("write", LEFT_OUT)
def test_files_that_are_left_out_count_as_bad_samples_do(tmp_path, write):
    path, options = write(tmp_path / "few", 1)
    found, dm = read(path, "val", **options)
    assert (found, len(dm.bad_samples)) == (list(range(30)), 1)
    with pytest.raises(SampleError, match="on_bad_sample"):
        read(path, "val", on_bad_sample="raise", **options)

    path, options = write(tmp_path / "many", 4)
    assert read(path, "train", **options)[0] == list(range(30))
    with pytest.raises(ConfigError, match="4 of the 34 samples that were found would be left out"):
        module(None, path, **options).setup("validate")


def test_left_out_files_and_bad_samples_share_the_budget(tmp_path):
    path, _ = without_a_decoder(tmp_path, 2)
    write_files(path, {f"bee/{key(1)}.png": b"", f"cat/{key(2)}.png": b""})

    with pytest.raises(SampleError, match="4 of 32 samples are bad or left out"):
        read(path, "val")


def test_a_class_of_files_that_are_all_left_out_is_refused(tmp_path):
    write_files(write_folders(tmp_path, 90), {"yak/0.heic": HEIC})

    with pytest.raises(ConfigError, match=r"all files of the classes \['yak'\].*pillow-heif"):
        module(tmp_path).setup("fit")


def test_the_remedies_for_left_out_files_read_the_others(tmp_path):
    folders, _ = outside_the_class_folders(tmp_path / "folders", 9)
    table, _ = not_in_the_table(tmp_path / "table", 9)
    shards, _ = in_absent_shards(tmp_path / "shards", 9)

    for path in (folders / "*/*.png", table / "metadata.csv", shards / "*.tar"):
        assert read(path, "val")[0] == list(range(30))


def test_another_splits_absent_shards_do_not_count(tmp_path):
    write_shards(tmp_path, [3], name="train-{}.tar")
    write_shards(tmp_path, [3], first=3, name="val-{}.tar")
    wdsmodule.index(tmp_path, manifest=tmp_path, counts_only=True)
    (tmp_path / "train-0.tar").unlink()

    assert read(tmp_path, "val")[0] == [3, 4, 5]
    with pytest.raises(DataError, match=r"train-0.tar"):
        read(tmp_path, "train")


@pytest.mark.parametrize("content", [b'{"format": "wdsmodule-man', b"<html>Sign in</html>", b""])
def test_a_damaged_manifest_is_refused_and_not_replaced_by_one_without_names(tmp_path, content):
    write_files(write_shards(tmp_path, [3]), {"wdsmodule.json": content})
    with pytest.raises(ConfigError, match=r"wdsmodule.json is damaged"):
        read(tmp_path, "val")
    with pytest.raises(ConfigError, match="A new manifest would lack them"):
        wdsmodule.index(tmp_path, manifest=tmp_path, overwrite=True)

    assert read(tmp_path, "val", allow="unread_sidecar")[0] == [0, 1, 2]
