"""What 0.4 added to the names, the order and stored files goes on working."""

import shutil
from itertools import islice

import pytest

from tests.helpers.promises import PROMISED, SHARDS, Keys, promised, second_node, shown, words
from tests.helpers.reading import module, numbers, only_batch
from tests.helpers.scenes import COLUMNS, assert_boxes_fit, assert_points_fit, levels_of
from tests.helpers.training import WEIGHTS_ONLY, trainer
from wdsmodule import ImageDataModule

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
ORDERS = promised("orders-0.4.json")
RUN = promised("run-0.4.json")  # the keys of run-0.4.ckpt's steps, and of its validation


def test_the_words_that_configs_use_stay():
    assert {topic: set(before) - set(words()[topic]) for topic, before in promised("words-0.4.json").items()} == {
        topic: set() for topic in words()
    }


@pytest.mark.parametrize("name", ORDERS)
def test_samplers_and_queued_buckets_keep_their_order_and_resume(name, tmp_path, server):
    def loader():
        return second_node({"train": [path] * order["sources"], **order["arguments"]}).train_dataloader()

    order = ORDERS[name]
    shutil.copytree(SHARDS, tmp_path / "served")
    path = f"{server.url}/served/" if order["is_remote"] else SHARDS
    whole, resumed, rest = loader(), loader(), order["batches"][2:]
    resumed.load_state_dict(order["state after two"])
    if name == "remote buckets":  # a new run would choose fewer lanes than this one did, whose state keeps them
        whole.load_state_dict({**order["state after two"], "step": 0})

    assert [shown(batch) for _ in range(2) for batch in whole] == order["batches"]
    assert [shown(batch) for _ in range(2) for batch in resumed][: len(rest)] == rest


def test_a_stream_s_state_gives_the_rest_of_its_pass():
    stream = promised("stream-0.4.json")
    loader = module(SHARDS, **stream["arguments"]).train_dataloader()
    loader.load_state_dict(stream["state"])
    rest = [name for batch in islice(loader, 19 - 7) for name in batch["key"]]

    assert sorted(map(int, stream["delivered"] + rest)) == list(range(38))


def test_a_checkpoint_keeps_its_sampler_columns_and_held_out_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(PROMISED)
    dm = ImageDataModule.load_from_checkpoint("run-0.4.ckpt")
    trainer(max_epochs=2, limit_val_batches=0).fit(
        resumed := Keys(tmp_path), dm, ckpt_path="run-0.4.ckpt", **WEIGHTS_ONLY
    )

    assert resumed.seen == RUN["steps"][3:]
    assert [shown(batch) for batch in dm.val_dataloader()] == RUN["validation"]
    assert dm.column_classes == RUN["column classes"]


def test_boxes_and_points_of_a_resized_pack_fit_its_pixels():
    options = {"target_type": "none", "recipe": "adm", "image_size": 64, "extras": ["name"]}
    dm = module(None, PROMISED / "resized-0.4", columns=COLUMNS, **options)
    batch = only_batch(dm.val_dataloader())

    assert sorted(numbers([{"key": batch["name"]}])) == [0, 1, 2]
    for row, image in enumerate(batch["image"]):
        assert_boxes_fit(levels := levels_of(dm, image), batch["boxes"][row], batch["boxes_labels"][row], 3)
        assert_points_fit(levels, batch["points"][row])
