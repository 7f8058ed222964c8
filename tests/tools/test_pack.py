"""`pack` and `dump`: lossless, repeatable, readable by others, and safe for existing files."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
from collections import Counter

import numpy as np
import pytest
import webdataset
from PIL import Image
from torchvision import transforms

from tests.helpers.making import (
    CLASSES,
    encoded,
    flat,
    key,
    npy,
    photo,
    png,
    write_files,
    write_folders,
    write_shards,
    write_tar,
)
from tests.helpers.processes import exit_codes
from tests.helpers.reading import module, samples, targets
from wdsmodule import ConfigError, SampleError, dump, index, pack
from wdsmodule.tools.encode import Encoder
from wdsmodule.writing.packs import PackOutput


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()}


def packed(root):
    return [fields for shard in sorted(root.glob("*.tar")) for _, fields in samples(shard)]


@pytest.fixture
def folders(tmp_path):
    return write_folders(tmp_path / "in", 30)


CAPTIONS = ["NA", "007", "", ' two\nlines, "quoted" ', "=SUM(A1)", "猫"]
INPUTS = {
    "classes": ({f"{CLASSES[n % 3]}/v1.{n}.png": png(n) for n in range(6)}, "c2i"),
    "captions": (
        {f"{n}.{e}": v for n, text in enumerate(CAPTIONS) for e, v in [("jpg", flat(n, "JPEG")), ("txt", text)]},
        "t2i",
    ),
    "arrays": ({f"{n}.npy": npy(np.full((2, 3), n, np.float16)) for n in range(6)}, "none"),
    "labelled arrays": ({f"{CLASSES[n % 3]}/{n}.npy": npy(np.full(2, n)) for n in range(6)}, "c2i"),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_pack_then_dump_gives_the_same_bytes_and_targets(tmp_path, kind):
    def stored(path):
        dm = module(None, path, target_type=target_type)
        dataset = dm.val_dataloader().indexed_data
        return dm.classes, sorted(
            (example.data, example.target.value) for example in dataset.read(np.arange(len(dataset)))
        )

    files, target_type = INPUTS[kind]
    pack(source := write_files(tmp_path / "in", files), tmp_path / "shards", shard_size=4)
    dump(tmp_path / "shards", tmp_path / "out")

    assert stored(source) == stored(tmp_path / "shards") == stored(tmp_path / "out")
    assert len(stored(source)[1]) == 6


def test_webdataset_and_gnu_tar_read_the_shards(tmp_path, folders):
    report = pack(folders, out := tmp_path / "out", shard_size=8)
    shards = sorted(map(str, out.glob("*.tar")))
    theirs = list(webdataset.WebDataset(shards, shardshuffle=False))
    for shard in shards:
        assert subprocess.run(["tar", "-xf", shard], cwd=tmp_path, capture_output=True, check=True).stderr == b""

    assert (report["samples"], shards[-1]) == (30, str(out / "shard-000003.tar"))
    assert {s["name"].decode(): s["png"] for s in theirs} == contents(folders)
    assert all(s["name"].decode().startswith(CLASSES[int(s["cls"])]) for s in theirs)
    assert [(tmp_path / f"{s['__key__']}.png").read_bytes() for s in theirs] == [s["png"] for s in theirs]
    assert [s["name"] for s in theirs] != sorted(s["name"] for s in theirs)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"resize": 8, "max_per_class": 30, "val_split": 0.2}])
def test_the_output_depends_on_the_seed_and_not_on_the_processes(tmp_path, options):
    source = write_folders(tmp_path / "in", 120)
    for name, own in {"a": {"processes": 1}, "b": {"processes": 3}, "c": {"seed": 1}}.items():
        pack(source, tmp_path / name, shard_size="40KB", **options, **own)

    assert contents(tmp_path / "a") == contents(tmp_path / "b") != contents(tmp_path / "c")
    assert max(map(len, contents(tmp_path / "a").values())) <= 40_000


def test_names_fields_and_sorted_order(tmp_path, folders):
    options = {"pattern": "%05d.tar", "sorted": True, "image_field": "img.png", "target_field": "cls.txt"}
    pack(folders, tmp_path / "out", **options)

    assert sorted(os.listdir(tmp_path / "out")) == ["00000.tar", "wdsmodule.json"]
    assert packed(tmp_path / "out")[1] == {"img.png": png(3), "cls.txt": b"0", "name": b"ant/s00003.png"}


def test_other_shards_keep_their_further_fields_and_get_unique_keys(tmp_path):
    for n in range(2):
        write_tar(tmp_path / f"in/{n}.tar", {"a.png": png(n), "a.txt": "x", "a.json": {"n": n}})
    pack(tmp_path / "in", tmp_path / "out", sorted=True)

    assert samples(tmp_path / "out/shard-000000.tar") == [
        (f"00000000{n}", {"png": png(n), "txt": b"x", "json": b'{"n": %d}' % n, "name": b"a"}) for n in range(2)
    ]


def test_chosen_classes_keep_their_labels_or_get_given_ones(tmp_path, folders):
    write_files(folders, {f"cat/broken{n}.png": "x" for n in range(20)})
    pack(folders, tmp_path / "kept", classes=["cat", "bee"], max_per_class=7)
    pack(folders, tmp_path / "given", classes=["cat", "ant"], labels=[0, 1], allow=["lost_samples"])

    assert Counter(targets(tmp_path / "kept")) == {1: 7, 2: 7}
    assert (module(tmp_path / "kept").classes, module(tmp_path / "given").classes) == (CLASSES, ["cat", "ant"])
    assert {(s["name"][:3], s["cls"]) for s in packed(tmp_path / "given")} == {(b"cat", b"0"), (b"ant", b"1")}


def test_a_validation_split_is_stratified_and_shares_the_class_list(tmp_path, folders):
    pack(folders, out := tmp_path / "out", val_split=0.2)
    train, val = packed(out / "train"), packed(out / "val")

    assert Counter(sample["cls"] for sample in val) == {b"0": 2, b"1": 2, b"2": 2}
    assert sorted(sample["name"].decode() for sample in train + val) == list(contents(folders))
    assert module(out, out).classes == module(None, out / "val").classes == CLASSES


@pytest.mark.parametrize(("format", "tolerance"), [("png", 0), ("jpg", 6), ("webp", 6)])
def test_resizing_is_torchvisions(tmp_path, format, tolerance):
    source = write_files(tmp_path / "in", {"x.png": encoded(photo(0, 150, 201))})
    pack(source, tmp_path / "out", resize=64, center_crop=True, filter="bicubic", format=format)
    expected = transforms.CenterCrop(64)(transforms.Resize(64, Image.BICUBIC)(Image.open(source / "x.png")))
    image = Image.open(io.BytesIO(packed(tmp_path / "out")[0][format]))

    assert image.format == Image.registered_extensions()[f".{format}"]
    assert np.abs(np.asarray(image, int) - expected).mean() <= tolerance


def test_unreadable_inputs_are_skipped_listed_and_counted(tmp_path, folders):
    write_files(folders, {"ant/cut.png": png(0)[:200], "bee/page.jpg": "<html>"})
    report = pack(folders, tmp_path / "out")

    assert (report["samples"], {bad["key"] for bad in report["skipped"]}) == (30, {"ant/cut.png", "bee/page.jpg"})
    with pytest.raises(SampleError, match="No input is readable"):
        pack(write_files(tmp_path / "junk", {"x.jpg": "x"}), tmp_path / "none", allow=["lost_samples"])


@pytest.mark.parametrize("survived", [0, 13, 27])
def test_a_killed_pack_continues_and_ends_with_the_same_bytes(tmp_path, survived, monkeypatch):
    monkeypatch.setattr("wdsmodule.tools.pack.SAMPLES_PER_JOB", 2)
    source = write_files(write_folders(tmp_path / "in", 40), {"ant/bad.png": "x"})
    options, out, encoded_now = {"shard_size": 4, "resize": 8, "processes": 1}, tmp_path / "out", []
    expected, original = pack(source, tmp_path / "whole", **options), Encoder.encode

    def killed():
        Encoder.encode = lambda self, n, *rest: (
            os.kill(os.getpid(), signal.SIGKILL) if n > survived else original(self, n, *rest)
        )
        pack(source, out, **options)

    assert exit_codes(killed) == [-signal.SIGKILL]
    with pytest.raises(ConfigError, match="unfinished"):
        module(out).setup("fit")
    monkeypatch.setattr(Encoder, "encode", lambda self, n, *rest: encoded_now.append(n) or original(self, n, *rest))

    assert pack(source, out, **options) == expected
    assert contents(out) == contents(tmp_path / "whole")
    assert min(encoded_now) > survived - 8


def test_existing_data_is_never_overwritten_unasked(tmp_path, folders):
    pack(folders, out := write_files(tmp_path / "out", {"notes.txt": "mine"}), shard_size=4)
    before = contents(tmp_path)
    for attempt, words in [
        (lambda: pack(folders, out), "--overwrite"),
        (lambda: pack(folders, out, pattern="other-%d.tar"), "already holds"),
        (lambda: pack(out, out, overwrite=True), "where the input"),
        (lambda: pack(folders, folders / "ant"), "where the input"),
        (lambda: dump(folders, out), "not an empty directory"),
    ]:
        with pytest.raises(ConfigError, match=words):
            attempt()
    assert contents(tmp_path) == before

    pack(folders, out, overwrite=True)
    assert sorted(os.listdir(out)) == ["notes.txt", "shard-000000.tar", "wdsmodule.json"]


def test_no_member_name_writes_outside_or_over_another_sample(tmp_path):
    names = ["../../up", f"{tmp_path}/absolute", "a/same", "b/same", "b/SAME", "c:\\x", "n" * 300]
    members = {f"{name}.png": png(n) for n, name in enumerate(names)}
    dump(
        write_tar(tmp_path / "in/0.tar", members, format=tarfile.PAX_FORMAT),
        out := tmp_path / "deep/er/out",
        target_type="none",
    )
    rows = [json.loads(line) for line in (out / "metadata.jsonl").read_text().splitlines()]

    assert [(row["key"], (out / row["file_name"]).read_bytes()) for row in rows] == [
        (n, png(i)) for i, n in enumerate(names)
    ]
    assert {os.path.dirname(name) for name in contents(tmp_path)} == {"in", "deep/er/out"}


def test_the_spreadsheet_keeps_formulas_text_and_a_limit_takes_the_first(tmp_path):
    captions = ["=1+1", " @cmd", "-2", "plain, with a comma", "left out"]
    shards = write_shards(tmp_path / "in", [5], lambda n: {"png": png(n), "txt": captions[n]})

    assert dump(shards, tmp_path / "out", limit=4)["samples"] == 4
    rows = list(csv.reader(io.StringIO((tmp_path / "out/samples.csv").read_text("utf-8-sig"))))
    assert [row[1] for row in rows] == ["caption", "'=1+1", "' @cmd", "'-2", "plain, with a comma"]
    assert (rows[1][0], targets(tmp_path / "out", "t2i")) == (f"000000_{key(0)}.png", captions[:4])


def test_overwrite_spares_shards_that_pack_did_not_make(tmp_path, folders):
    theirs = write_shards(tmp_path / "theirs", [3, 3], name="shard-{:06d}.tar")
    indexed = write_shards(tmp_path / "indexed", [3, 3], name="shard-{:06d}.tar")
    index(indexed, manifest=indexed)
    pack(folders, tmp_path / "ours")
    (links := tmp_path / "links").mkdir()
    for path in (tmp_path / "ours").iterdir():
        (links / path.name).symlink_to(path)
    before = contents(tmp_path)

    for source, out in [(folders, theirs), (folders, indexed), (links, links)]:
        with pytest.raises(ConfigError, match=r"Choose an empty directory\.|where the input"):
            pack(source, out, overwrite=True)
    assert contents(tmp_path) == before


def test_an_option_that_cannot_work_leaves_the_earlier_pack(tmp_path):
    arrays = write_files(tmp_path / "arrays", {"a.npy": npy(np.ones(2))})
    pack(arrays, out := tmp_path / "out")
    before = contents(out)

    with pytest.raises(ConfigError, match="holds arrays"):
        pack(arrays, out, resize=8, overwrite=True)
    assert contents(out) == before


def test_packing_with_and_without_splits_replace_each_other(tmp_path, folders):
    total = pack(folders, out := tmp_path / "out")["samples"]
    with pytest.raises(ConfigError, match="--overwrite"):
        pack(folders, out, val_split=0.25)

    pack(folders, out, val_split=0.25, overwrite=True)
    assert sorted(os.listdir(out)) == ["train", "val"]
    assert pack(folders, out, overwrite=True)["samples"] == total
    assert sorted(os.listdir(out)) == ["shard-000000.tar", "wdsmodule.json"]


def test_a_second_image_is_not_lost_to_a_converted_one(tmp_path):
    shards = write_shards(tmp_path / "in", [2], lambda n: {"jpg": png(n), "png": png(n + 1), "cls": 0})

    with pytest.raises(ConfigError, match="another 'png'"):
        pack(shards, tmp_path / "out", image_key="jpg", format="png")


def test_a_pattern_does_not_read_an_unfinished_pack(tmp_path, folders):
    pack(folders, out := tmp_path / "out")
    (out / ".wdsmodule-packing").write_text("{}")

    with pytest.raises(ConfigError, match="unfinished"):
        module(out / "*.tar").setup("fit")


@pytest.mark.parametrize("field", ["cls", "y"])
def test_naming_the_label_field_keeps_the_manifests_classes(tmp_path, field):
    pack(write_folders(tmp_path / "all", 6), tmp_path / "train", target_field=field)
    pack(
        write_files(tmp_path / "some", {"bee/0.png": png(0), "cat/0.png": png(1)}), tmp_path / "val", target_field=field
    )

    assert sorted(targets(tmp_path / "val", train=tmp_path / "train", target_key=field)) == [1, 2]


def described(number):
    about = {"long": f"a long caption {number}", "tags": ["x", "y"]}
    return {
        "jpg": flat(number, "JPEG"),
        "txt": f"short {number}",
        "json": about,
        "mask.png": png(number),
        "bin": b"\xff",
    }


def test_another_target_leaves_every_field_in_the_pack_and_the_dump(tmp_path):
    shards = write_shards(tmp_path / "in", [1], described)
    options = {"image_key": "jpg", "target_key": "json:long", "target_type": "t2i"}
    pack(shards, tmp_path / "packed", **options)
    dump(shards, tmp_path / "dumped", **options)
    ((_, stored),) = samples(shards, image_key="jpg")
    row = json.loads((tmp_path / "dumped/metadata.jsonl").read_text())

    assert samples(tmp_path / "packed", image_key="jpg")[0][1] == {
        **stored,
        "txt": b"a long caption 0",
        "original_txt": b"short 0",
        "name": b"s00000",
    }
    assert (row["caption"], row["fields"]["txt"]) == ("a long caption 0", "short 0")
    assert targets(tmp_path / "packed", "t2i", image_key="jpg") == ["a long caption 0"]


def test_dump_and_then_pack_gives_the_shards_that_pack_alone_does(tmp_path):
    shards = write_shards(tmp_path / "in", [3], described)
    pack(shards, tmp_path / "direct", image_key="jpg")
    dump(shards, tmp_path / "dumped", image_key="jpg")
    pack(tmp_path / "dumped", tmp_path / "again")

    def by_key(root):
        return dict(samples(root, image_key="jpg"))

    assert by_key(tmp_path / "again") == by_key(tmp_path / "direct")


def test_edits_to_a_dump_reach_the_pack(tmp_path):
    dump(write_shards(tmp_path / "in", [1], described), dumped := tmp_path / "dumped", image_key="jpg")
    row = json.loads((dumped / "metadata.jsonl").read_text())
    write_files(dumped, {"metadata.jsonl": {**row, "caption": "edited", "score": 3}})
    pack(dumped, tmp_path / "out")
    ((_, fields),) = samples(tmp_path / "out", image_key="jpg")

    assert (fields["txt"], json.loads(fields["json"])) == (b"edited", {**described(0)["json"], "score": 3})


def test_a_dump_into_its_own_input_is_refused(folders):
    with pytest.raises(ConfigError, match="where the input"):
        dump(folders, folders / "dumped")
    assert not (folders / "dumped").exists()


def test_a_pack_that_is_continued_after_images_were_overwritten_never_mixes_them(tmp_path, monkeypatch):
    source, out = write_folders(tmp_path / "source", 6), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(PackOutput, "finish", lambda *_, **__: sys.exit("killed"))
        with pytest.raises(SystemExit, match="killed"):
            pack(source, out, shard_size=2)
    for path in source.rglob("*.png"):
        path.write_bytes(flat("red"))
    with pytest.raises(ConfigError, match="--overwrite"):
        pack(source, out, shard_size=2)
    pack(source, out, shard_size=2, overwrite=True)

    assert {fields["png"] for _, fields in samples(out)} == {flat("red")}
