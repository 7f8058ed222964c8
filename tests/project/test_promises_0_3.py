"""What 0.3 added to the order and to stored files goes on working."""

import shutil

import pytest

import wdsmodule
from tests.helpers.promises import PROMISED, SHARDS, Keys, promised, second_node, shown
from tests.helpers.reading import module
from tests.helpers.training import WEIGHTS_ONLY, trainer
from tests.helpers.writing import by_key, predict
from wdsmodule import ConfigError

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
ORDERS = promised("orders-0.3.json")
STEPS = promised("changed-0.3.json")  # the keys of each step of a run whose batch went from 6 to 4 after two steps


def numbered(batch):
    return {"number": [int(key) for key in batch["key"]]}


@pytest.mark.parametrize("name", ORDERS)
def test_folds_exclusions_and_changed_runs_keep_their_order(name):
    order = ORDERS[name]
    loader = second_node({"train": [SHARDS] * order["sources"], **order["arguments"]}).train_dataloader()
    if order["state"]:
        loader.load_state_dict(order["state"])

    assert [shown(batch) for _ in range(2) for batch in loader] == order["batches"]


def test_a_checkpoint_from_after_a_change_resumes_under_a_trainer(tmp_path):
    dm, checkpoint = module(SHARDS, batch_size=4), PROMISED / "changed-0.3.ckpt"
    trainer(max_epochs=2).fit(resumed := Keys(tmp_path), dm, ckpt_path=checkpoint, **WEIGHTS_ONLY)

    assert resumed.seen == STEPS[5:]


def test_that_checkpoint_knows_its_steps(monkeypatch):
    monkeypatch.chdir(PROMISED)
    listed = wdsmodule.inspect("changed-0.3.ckpt", step=3)["step_samples"]

    assert [int(own["key"]) for own in listed] == list(map(int, STEPS[3].split()))


def test_a_written_table_joins_its_data_and_knows_it_from_other_data(tmp_path):
    options = {"join": PROMISED / "numbers-0.3.csv", "target_type": "value", "target_key": "number"}

    assert by_key(SHARDS, "target", **options) == {key: int(key) for key in by_key(SHARDS)}
    wdsmodule.pack(SHARDS, tmp_path / "other", seed=1)
    with pytest.raises(ConfigError, match="written from other data"):
        by_key(tmp_path / "other", **options)


def test_an_unfinished_output_is_finished(tmp_path):
    out = shutil.copytree(PROMISED / "unfinished-0.3", tmp_path / "out")
    model = predict(SHARDS, out, numbered)

    assert len(set(model.predicted)) < 38
    assert by_key(SHARDS, "number", join=out, extras=["number"]) == {key: int(key) for key in by_key(SHARDS)}
