"""Each named set of a split may have a target of its own."""

import pytest

import wdsmodule
from tests.helpers.making import CLASSES, rich, write_folders, write_shards
from tests.helpers.reading import module, numbers, only_batch
from wdsmodule import ConfigError


@pytest.fixture
def paths(tmp_path):
    captioned = write_shards(tmp_path / "captioned", [6], rich, first=20)
    sets = {"retrieval": captioned, "zero_shot": write_folders(tmp_path / "folders", 6, first=30), "scored": captioned}
    return write_shards(tmp_path / "set", [12], rich), sets


TYPES = {"train": "t2i", "val": {"retrieval": "t2i", "zero_shot": "c2i", "scored": "value"}}


def test_retrieval_stands_beside_zero_shot(paths):
    dm = module(*paths, target_type=TYPES, target_key={"val": {"scored": "score"}}, tokenizer=list)
    dm.setup("fit")
    batches = {name: only_batch(loader) for name, loader in dm.val_dataloader().items()}

    assert batches["retrieval"]["caption"] == [f"caption {n}" for n in range(20, 26)]
    assert batches["zero_shot"]["target"].tolist() == [n % 3 for n in numbers([batches["zero_shot"]])]
    assert batches["scored"]["target"].tolist() == [0, 1, 2, 3, 4, 5]
    assert dm.classes == CLASSES


def test_a_config_gives_each_set_its_target(tmp_path, paths):
    train, sets = paths
    text = f"""data:
      train_dir: {train}
      val_dir: {{retrieval: {sets["retrieval"]}, zero_shot: {sets["zero_shot"]}}}
      target_type: {{train: t2i, val: {{retrieval: t2i, zero_shot: c2i}}}}
      batch_size: 6
    """
    (tmp_path / "job.yaml").write_text(text)

    assert not wdsmodule.inspect(tmp_path / "job.yaml")["doubts"]
    assert wdsmodule.index(tmp_path / "job.yaml")["samples"] == {"train": 12, "val": 12}


@pytest.mark.parametrize(
    ("types", "words"), [({"val": {"retreival": "t2i"}}, "val_dir names"), ({"retrieval": "t2i"}, "For named sets")]
)
def test_other_names_are_refused(paths, types, words):
    with pytest.raises(ConfigError, match=words):
        module(*paths, target_type=types).setup("fit")
