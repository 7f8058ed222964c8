"""`pack` keeps every file of a sample, and stops where it would lose many."""

import shutil

import pytest

from tests.helpers.making import key, png, write_files, write_folders
from tests.helpers.reading import samples, targets
from wdsmodule import ConfigError, SampleError, dump, pack
from wdsmodule.cli.main import main
from wdsmodule.tools.encode import Encoder

OPTIONS = {"shard_size": 10, "processes": 1}


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*.tar")}


def remove_at(monkeypatch, encoded, directory):
    """Move a directory away once so many samples have been encoded. Return the list of all that are."""
    monkeypatch.setattr("wdsmodule.tools.pack.SAMPLES_PER_JOB", 1)
    original, calls = Encoder.encode, []

    def encode(self, number, example):
        calls.append(number)
        if len(calls) == encoded:
            directory.rename(directory.parent / ".away")
        return original(self, number, example)

    monkeypatch.setattr(Encoder, "encode", encode)
    return calls


@pytest.mark.parametrize(("encoded", "val_split"), [(40, 0), (98, 0), (80, 0.2), (90, 0.2)])
def test_a_pack_whose_source_goes_stops_and_goes_on_when_it_is_back(tmp_path, monkeypatch, encoded, val_split):
    source, options = write_folders(tmp_path / "in", 100), {**OPTIONS, "val_split": val_split}
    expected = pack(source, tmp_path / "whole", **options)
    calls = remove_at(monkeypatch, encoded, source)
    with pytest.raises(SampleError):
        pack(source, tmp_path / "out", **options)
    with pytest.raises(ConfigError, match="unfinished"):
        targets(tmp_path / "out")

    (tmp_path / ".away").rename(source)
    assert pack(source, tmp_path / "out", **options) == expected
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert len(calls) <= 100 + 15


def test_samples_that_were_skipped_before_a_stop_are_tried_again(tmp_path, monkeypatch):
    source = write_folders(tmp_path / "in", 100)
    pack(source, tmp_path / "whole", **OPTIONS)
    remove_at(monkeypatch, 20, source / "bee")
    with pytest.raises(SampleError):
        pack(source, tmp_path / "out", **OPTIONS)

    (source / ".away").rename(source / "bee")
    assert pack(source, tmp_path / "out", **OPTIONS)["skipped"] == []
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_the_command_fails_at_a_large_share_and_its_flag_lets_it_go_on(tmp_path, capsys):
    source = write_files(write_folders(tmp_path / "in", 30), {f"ant/bad{n}.png": "x" for n in range(20)})
    words = ["pack", str(source), str(tmp_path / "out")]

    assert main(words) == 1
    assert "pass --allow lost_samples" in capsys.readouterr().err
    assert main([*words, "--allow", "lost_samples"]) == 0
    assert len(targets(tmp_path / "out")) == 30


@pytest.mark.parametrize("options", [{}, {"max_per_class": 2}])
def test_a_class_that_cannot_be_read_is_not_left_out(tmp_path, options):
    source = write_files(write_folders(tmp_path / "in", 60), {"yak/0.png": "x"})

    with pytest.raises((SampleError, ConfigError), match=r"no sample .*can be read.*yak/0.png"):
        pack(source, tmp_path / "out", **options)


@pytest.mark.parametrize("is_dumped_first", [False, True])
def test_every_file_of_a_sample_is_kept(tmp_path, is_dumped_first):
    beside = {
        "xml": b"<box/>",
        "png.xmp": b"<x/>",
        "depth.bin": b"\0\1\xff",
        "label": b"no class",
        "png.txt": b"a view",
    }
    source = write_folders(tmp_path / "in", 3)
    write_files(source, {f"bee/{key(1)}.{ending}": content for ending, content in beside.items()})
    if is_dumped_first:
        dump(source, tmp_path / "dumped")
        shutil.rmtree(source)
    pack(tmp_path / "dumped" if is_dumped_first else source, tmp_path / "out", sorted=True)
    fields = samples(tmp_path / "out")[1][1]

    assert fields == {
        **{name: beside[name] for name in ("xml", "png.xmp", "depth.bin")},
        "original_label": b"no class",
        "txt": b"a view",
        "png": png(1),
        "cls": b"1",
        "name": b"bee/s00001.png",
    }
    assert targets(tmp_path / "out") == [0, 1, 2]
