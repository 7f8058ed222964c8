"""The tar indexer, held to `tarfile` and to the webdataset library."""

import io
import subprocess
import tarfile

import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.making import write_files, write_tar
from tests.helpers.reading import samples
from wdsmodule import ShardError
from wdsmodule.formats.tar_members import walk

FORMATS = st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
WORDS = st.text("abcXYZ019 -é猫", min_size=1, max_size=12)
KEYS = st.lists(WORDS, min_size=1, max_size=3).map("/".join)
DATA = st.one_of(st.binary(max_size=40), st.sampled_from([511, 512, 513, 1024]).map(bytes))
FIELDS = st.dictionaries(st.sampled_from(["jpg", "cls", "txt", "json", "meta.txt", "BIN"]), DATA, min_size=1)


def walked(content):
    contents = walk(lambda size, offset: content[offset : offset + size], len(content))
    members = [(name.decode(errors="replace"), content[at : at + size]) for name, at, size, _ in contents.members]
    return members, contents.problem


@given(st.dictionaries(st.lists(WORDS, min_size=1, max_size=14).map("/".join), DATA, max_size=6), FORMATS)
def test_members_are_those_that_tarfile_finds(tmp_path, members, format):
    members = {name: data for name, data in members.items() if format != tarfile.USTAR_FORMAT or len(name) < 50}
    content = write_tar(tmp_path / "0.tar", members, format).read_bytes()
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        expected = [(member.name, archive.extractfile(member).read()) for member in archive]

    assert walked(content) == (expected, None)


@settings(max_examples=60)
@given(st.dictionaries(KEYS, FIELDS, min_size=1, max_size=5), FORMATS)
def test_samples_are_those_that_webdataset_finds(tmp_path_factory, stored, format):
    members = {f"{key}.{field}": data for key, fields in stored.items() for field, data in fields.items()}
    members |= {"labelled.jpg": b"", "labelled.cls": b""}  # or it might pass for an archived folder
    path = write_tar(tmp_path_factory.mktemp("shard") / "0.tar", members, format)
    expected = [
        (sample["__key__"], {name: data for name, data in sample.items() if not name.startswith("__")})
        for sample in webdataset.WebDataset(str(path), shardshuffle=False)
    ]

    assert samples(path) == expected


@pytest.mark.parametrize("format", ["ustar", "gnu", "pax", "v7"])
def test_what_gnu_tar_writes(tmp_path, format):
    long = "d" * (0 if format == "v7" else 90) + "/" + "n" * 60
    write_files(tmp_path / "in", {f"x{long}.jpg": "one", "b.jpg": "two"})
    subprocess.run(["tar", f"--format={format}", "--sort=name", "-cf", "0.tar", "-C", "in", "."], cwd=tmp_path)

    assert samples(tmp_path / "0.tar") == [("./b", {"jpg": b"two"}), (f"./x{long}", {"jpg": b"one"})]


def test_tars_joined_with_cat_are_read_to_the_end(tmp_path):
    parts = [write_tar(tmp_path / "part", {f"{name}.jpg": name}).read_bytes() for name in "ab"]

    assert walked(b"".join(parts)) == ([("a.jpg", b"a"), ("b.jpg", b"b")], None)


MEMBERS = {f"{'long' * 30 * (n == 1)}{n}.{field}": f"{field}{n}" * 90 for n in range(3) for field in ("jpg", "cls")}


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_cut_anywhere_is_noticed_or_whole(tmp_path, format):
    content = write_tar(tmp_path / "0.tar", MEMBERS, format).read_bytes()
    whole = walked(content)[0]
    for length in [*range(0, len(content), 256), *range(1, len(content), 97)]:
        members, problem = walked(content[:length])

        assert members == whole[: len(members)]
        assert problem or members == whole


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.integers(0, 8700), st.integers(1, 255), st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
def test_a_mutated_tar_gives_an_error_or_changes_only_the_mutated_member(tmp_path, place, flip, format):
    content = bytearray(write_tar(tmp_path / "0.tar", MEMBERS, format).read_bytes())
    whole = walked(bytes(content))[0]
    content[place] ^= flip
    members, problem = walked(bytes(content))

    assert problem or len(members) == len(whole)
    assert sum(found != expected for found, expected in zip(members, whole, strict=False)) <= 1


@settings(max_examples=60)
@given(st.integers(0, 10_000), st.sampled_from(["w:gz", "w:bz2", "w:xz"]), st.booleans())
def test_a_damaged_compressed_tar_gives_an_error_or_right_data(tmp_path_factory, place, mode, cut):
    path = write_tar(tmp_path_factory.mktemp("shard") / "0.tar", MEMBERS, tarfile.GNU_FORMAT, mode)
    whole, content = samples(path), bytearray(path.read_bytes())
    content[place % len(content)] ^= 0x55
    path.with_name("1.tar").write_bytes(content[: place % len(content)] if cut else content)
    try:
        assert samples(path.with_name("1.tar")) == whole
    except ShardError as error:
        assert "1.tar" in str(error)
