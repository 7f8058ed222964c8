"""Setup lists the refused ones together, `allow` lets each pass, and `inspect` shows them."""

import re

import numpy as np
import pytest

import wdsmodule
from tests.helpers.making import encoded, rich, write_files, write_shards
from tests.helpers.processes import REPOSITORY
from tests.helpers.reading import module, numbers, only_batch
from wdsmodule import ConfigError, DataWarning
from wdsmodule.cli.main import main
from wdsmodule.doubts import ENDINGS

NAMES = ["ant", "bee", "cat"]


def counting_from_one(root):
    return write_shards(root, [6], lambda n: {"png": rich(n)["png"], "cls": 1 + n % 3})


@pytest.fixture
def doubtful(tmp_path):
    return module(counting_from_one(tmp_path / "first"), counting_from_one(tmp_path / "second"), classes=NAMES)


def test_setup_lists_the_doubts_of_all_splits_in_one_error(doubtful):
    with pytest.raises(ConfigError, match=r"(?s)2 doubts.*second.* from 1 to 3.*first"):
        doubtful.setup("fit")


def test_data_that_was_refused_is_refused_again(doubtful):
    for attempt in (doubtful.setup, doubtful.setup, doubtful.train_dataloader, doubtful.val_dataloader):
        with pytest.raises(ConfigError, match="from 1 to 3"):
            attempt()


def test_an_allowed_doubt_is_not_refused_until_it_is_taken_out_again(doubtful):
    doubtful.allow = ["odd_labels", "lost_samples"]

    assert only_batch(doubtful.val_dataloader())["target"].tolist() == [1, 2, 1, 2]

    doubtful.allow = None
    with pytest.raises(ConfigError, match="from 1 to 3"):
        doubtful.val_dataloader()


def test_allow_is_offered_only_where_no_other_argument_settles_a_doubt(tmp_path, doubtful):
    shards = write_shards(tmp_path / "set", [6])
    with pytest.raises(ConfigError, match=r"training samples too.*allow=\['overlap'\]"):
        module(shards, shards, allow=None).setup("fit")
    with pytest.raises(ConfigError, match="placeholder") as refusal:
        doubtful.setup("fit")

    assert "allow" not in str(refusal.value).replace(str(tmp_path), "")
    assert numbers(module(shards, shards, allow="overlap").val_dataloader()) == list(range(6))


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match=r"'overlaps'.*'overlap'"):
        module(allow=["overlaps"])


@pytest.mark.parametrize(
    ("allow", "names", "status"),
    [([], {"odd_labels", "overlap"}, 1), (["odd_labels"], {"overlap"}, 1)],
)
def test_inspect_lists_what_setup_would_find(tmp_path, capsys, allow, names, status):
    shards = str(counting_from_one(tmp_path / "set"))
    arguments = {"train_dir": shards, "val_dir": shards, "classes": NAMES, "batch_size": 2, "allow": allow}
    config = write_files(tmp_path, {"data.yaml": {"data": arguments}}) / "data.yaml"

    assert {doubt["name"] for doubt in wdsmodule.inspect(config)["doubts"]} == names
    assert main(["inspect", str(config)]) == status
    assert "  overlap: 6 of the 6 val samples" in capsys.readouterr().out


def test_inspect_tells_if_another_split_cannot_be_set_up(tmp_path):
    arguments = {"train_dir": str(write_shards(tmp_path / "set", [6])), "val_dir": str(tmp_path / "absent")}
    config = write_files(tmp_path, {"data.yaml": {"data": arguments}}) / "data.yaml"

    with pytest.warns(DataWarning, match="Setting up all splits fails.*absent"):
        assert wdsmodule.inspect(config)["samples"] == 6


def test_verifying_finds_images_that_lose_their_depth(tmp_path):
    write_files(tmp_path, {"0.png": encoded(np.full((4, 4), 900, np.uint16))})

    assert [doubt["name"] for doubt in wdsmodule.inspect(tmp_path, verify=True)["doubts"]] == ["deep_images"]


def test_the_docs_and_the_checks_use_exactly_the_known_names():
    documented = re.findall(r"^\| `(\w+)` \|", (REPOSITORY / "docs/doubts.md").read_text(), re.MULTILINE)
    source = "".join(path.read_text() for path in (REPOSITORY / "wdsmodule").rglob("*.py"))

    assert documented == list(ENDINGS)
    assert set(re.findall(r'Doubt\(\s*"(\w+)"', source)) == ENDINGS.keys()
