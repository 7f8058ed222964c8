"""A run goes on from a checkpoint with another batch size, other data or other weights."""

from itertools import islice

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from tests.helpers import making
from tests.helpers.making import key, rich, write_files, write_folders, write_shards
from tests.helpers.reading import BUCKETS, colours, identities, logs, module, numbers
from tests.helpers.training import Recorder, recorded, trainer
from wdsmodule import ConfigError, ImageDataModule

pytestmark = pytest.mark.timeout(200)
RANKS = [1, pytest.param(2, marks=pytest.mark.slow)]


def rows(batches):
    return [row for batch in batches for row in identities(batch)]


def resumed(earlier, *paths, **options):
    loader = module(*paths, on_changed_resume="continue", **options).train_dataloader()
    loader.load_state_dict(earlier.state_dict())
    return loader


@pytest.mark.parametrize("batch", [2, 4, 9])
@pytest.mark.parametrize(
    "options", [{}, {"ddp_equalize": "pad"}, {"train_size": 50}, {"train_weights": [2, 1]}, {"balance_classes": True}]
)
def test_another_batch_size_goes_on_with_the_next_sample_and_its_pixels(tmp_path, batch, options):
    paths = [write_shards(tmp_path / str(first), [36], first=first) for first in (0, 36)]
    whole = rows(module(paths, **options).train_dataloader())
    begun = rows(islice(first := module(paths, **options).train_dataloader(), 3))
    second = resumed(first, paths, batch_size=batch, **options)
    middle = rows(islice(second, 2))
    third = resumed(second, paths, batch_size=3, **options)
    step = third.step
    rest = rows(third)

    seen = begun + middle + rest
    assert seen[: len(whole)] == whole[: len(seen)]
    assert abs(len(whole) - len(seen)) < 3
    assert rest[:3] == identities(third.batch_at(0, step))
    with pytest.raises(ConfigError, match="order was changed"):
        third.batch_at(0, step - 1)
    again = module(paths, batch_size=3, **options).train_dataloader()
    again.load_state_dict(third.state_dict())
    assert rows(again) == rows(third)


def test_short_epochs_go_on_through_the_data_after_a_change(tmp_path):
    shards = write_shards(tmp_path, [100])
    seen = numbers(first := module(shards, train_size=20).train_dataloader()) + numbers(islice(first, 1))
    second = resumed(first, shards, train_size=20, batch_size=4)
    for _ in range(5):
        seen += numbers(second)

    assert sorted(seen[:100]) == list(range(100))


@pytest.mark.parametrize("weights_before", [None, [1, 1]])
def test_an_unchanged_source_goes_on_where_it_was(tmp_path, weights_before, caplog):
    kept, dropped, added = (write_shards(tmp_path / str(first), [60], first=first) for first in (0, 100, 200))
    before = [dropped, kept] if weights_before else kept
    first = module(before, train_weights=weights_before, train_size=24).train_dataloader()
    seen = numbers(first) + numbers(islice(first, 2))
    second = resumed(first, [kept, added], train_weights=[1, 2], train_size=36)

    assert (second.epoch, numbers(second), second.epoch) == (1, [], 2)
    assert "Epoch 1 ends at step 2" in caplog.text
    for _ in range(4):
        seen += numbers(second)
    of_kept = [own for own in seen if own < 100]
    first_pass = of_kept[:48]
    assert len(set(first_pass)) == 48
    assert set(of_kept) == set(range(60))
    assert len({own for own in seen if own >= 200}) == 60


def test_the_refusal_names_the_argument(tmp_path):
    next(iter(first := module(shards := write_shards(tmp_path, [30])).train_dataloader()))
    loader = module(shards, batch_size=3).train_dataloader()
    loader.load_state_dict(first.state_dict())

    with pytest.raises(ConfigError, match="on_changed_resume='continue'"):
        next(iter(loader))


def fit(tmp_path, name, dm, ranks=1, start=None, model=Recorder, **options):
    saving = ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=1, save_top_k=-1)
    fitting = trainer(ranks, **{"max_epochs": 2, "callbacks": [saving], "enable_checkpointing": True, **options})
    fitting.fit(model(tmp_path / name), dm, ckpt_path=start and tmp_path / start)
    return recorded(tmp_path / name)


def flat(steps):
    return sorted(sample for step in steps for sample in step)


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize(("batch", "accumulate"), [(4, 2), (16, 1)])
def test_a_trainer_covers_the_epoch_once_and_later_resumes_are_exact(tmp_path, ranks, batch, accumulate):
    shards = write_shards(tmp_path / "data", [96])
    whole = fit(tmp_path, "whole", module(shards, batch_size=8))

    def changed():
        return module(shards, per_device_batch_size=batch // ranks, on_changed_resume="continue")

    rest = fit(tmp_path, "rest", changed(), ranks, "whole/step=8.ckpt", accumulate_grad_batches=accumulate)
    again = fit(tmp_path, "again", changed(), ranks, "rest/step=9.ckpt", accumulate_grad_batches=accumulate)

    assert flat(rest[: 32 // batch]) == flat(whole[8:12])
    assert flat(rest[32 // batch :]) == flat(whole[12:])
    assert again == rest[accumulate:]


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize(
    ("step", "before", "after"),
    [
        (3, {"recipe": BUCKETS}, {"recipe": BUCKETS, "batch_size": 4}),
        (3, {}, {"train_filter": "cls != 1"}),
        (3, {"train_filter": "cls != 1"}, {}),
        (6, {"train_filter": "cls != 1"}, {}),
    ],
)
def test_where_it_cannot_go_on_the_epoch_ends(tmp_path, ranks, step, before, after):
    shards = write_shards(tmp_path / "data", [60], rich)
    fit(tmp_path, "begun", module(shards, **before), max_epochs=1)
    fresh = fit(tmp_path, "fresh", module(shards, **after), max_epochs=3)
    dm = module(shards, on_changed_resume="continue", **after)
    rest = fit(tmp_path, "rest", dm, ranks, f"begun/step={step}.ckpt", max_epochs=3)
    again = fit(tmp_path, "again", module(shards, **after), ranks, f"rest/step={step + 2}.ckpt", max_epochs=3)

    assert len(rest) == len(fresh) // 3 * 2
    assert len({sample for sample, _ in flat(rest[: len(rest) // 2])}) == len(flat(rest)) // 2
    assert again == rest[2:]


def test_a_new_step_past_the_trainers_limit_ends_the_epoch(tmp_path):
    shards = write_shards(tmp_path / "data", [24])
    fit(tmp_path, "begun", module(shards, batch_size=4), limit_train_batches=4, max_epochs=1)
    fresh = fit(tmp_path, "fresh", module(shards, batch_size=2), limit_train_batches=4)
    dm = module(shards, batch_size=2, on_changed_resume="continue")

    assert fit(tmp_path, "rest", dm, start="begun/step=3.ckpt", limit_train_batches=4) == fresh[4:]


class Counting(Recorder):
    def training_step(self, batch):
        assert self.trainer.fit_loop.epoch_loop._batches_that_stepped == self.global_step
        return super().training_step(batch)


@pytest.mark.parametrize("changed", [{"batch_size": 3}, {"batch_size": 8}, {"batch_size": 2, "seed": 1}])
def test_the_loggers_step_stays_the_global_step(tmp_path, changed):
    shards, options = write_shards(tmp_path / "data", [24]), {"model": Counting, "accumulate_grad_batches": 2}
    fit(tmp_path, "begun", module(shards, batch_size=2), max_epochs=1, **options)
    dm = module(shards, on_changed_resume="continue", **changed)

    assert fit(tmp_path, "rest", dm, start="begun/step=2.ckpt", **options)


class Decaying(Recorder):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def training_step(self, batch):
        assert self.optimizers().param_groups[0]["lr"] == 0.01 * 0.5**self.current_epoch
        return super().training_step(batch)


def test_an_epoch_that_ends_early_still_moves_the_learning_rate(tmp_path):
    shards = write_shards(tmp_path / "data", [30])
    fit(tmp_path, "begun", module(shards), model=Decaying, max_epochs=1)
    dm = module(shards, seed=1, on_changed_resume="continue")

    assert len(fit(tmp_path, "rest", dm, start="begun/step=2.ckpt", model=Decaying, max_epochs=3)) == 10


class Both(ImageDataModule):
    def train_dataloader(self):
        ours = super().train_dataloader()
        return (
            {"short": ours, "long": self.other} if len(ours) < len(self.other) else {"short": self.other, "long": ours}
        )


class RecordsBoth(Recorder):
    def training_step(self, batch):
        self.record("long", batch["long"])
        return super().training_step(batch["short"])


@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("sizes", [(18, 48), (48, 18)])
def test_a_short_loader_beside_a_long_one_takes_fresh_passes_and_resumes(tmp_path, ranks, sizes):
    paths = [write_shards(tmp_path / f"data{size}", [size]) for size in sizes]

    def both():
        dm = Both(paths[0], batch_size=6, num_workers=0, image_size=8, output="dict")
        dm.other = module(paths[1]).train_dataloader()
        return dm

    whole = fit(tmp_path, "whole", both(), ranks, model=RecordsBoth)
    assert len({tuple(step) for step in whole}) == 16
    assert [sample for sample, _ in flat(whole[3:6])] == list(range(18))
    for step in (2, 3, 8, 13) if ranks == 1 else (4,):
        name = f"from{step}"
        assert fit(tmp_path, name, both(), ranks, f"whole/step={step}.ckpt", RecordsBoth) == whole[step:], step
        assert recorded(tmp_path / name, "long") == recorded(tmp_path / "whole", "long")[step:], step


class Curious(Recorder):
    def on_train_start(self):
        loader = self.trainer.train_dataloader
        self.place = loader.epoch, loader.step


def test_asking_a_loader_for_its_place_does_not_change_how_a_trainer_resumes_it(tmp_path):
    shards = write_shards(tmp_path / "data", [30])
    fit(tmp_path, "begun", module(shards).train_dataloader(), max_epochs=1)

    def rest(name, model):
        loader = module(shards, batch_size=3, on_changed_resume="continue").train_dataloader()
        return fit(tmp_path, name, loader, start="begun/step=2.ckpt", model=model)

    assert rest("asked", Curious) == rest("unasked", Recorder)


def test_a_look_after_loading_loses_nothing_in_a_loader_that_a_trainer_has_used(tmp_path):
    shards = write_shards(tmp_path / "data", [30])
    begun = numbers(islice(first := module(shards).train_dataloader(), 2))
    fit(tmp_path, "fit", loader := module(shards).train_dataloader(), max_epochs=1)
    loader.load_state_dict(first.state_dict())
    next(iter(loader))

    assert sorted(begun + numbers(loader)) == list(range(30))


def test_folders_with_the_same_file_names_each_keep_their_own_place(tmp_path):
    first, second = (
        write_files(tmp_path / str(red), {f"{n}.png": making.flat((red, n, 0)) for n in range(40)}) for red in (10, 20)
    )
    options = {"target_type": "none", "recipe": "adm", "train_size": 24}
    begun = module([first, second], train_weights=[1, 3], **options).train_dataloader()
    batches = list(begun)
    batches += resumed(begun, [second, first], train_weights=[1, 1], **options)
    seen = [colour for batch in batches for colour in colours(batch["image"])]

    assert len(set(seen)) == len(seen) == 48


@pytest.mark.parametrize(
    ("before", "after", "finding"),
    [
        (
            {"exclude": ["bee/s00001.png", "cat/s00002.png"]},
            {"exclude": ["ant/s00003.png"]},
            "exclude had 2 keys and now has 1",
        ),
        (
            {"classes": ["ant", "bee", "cat"]},
            {"classes": ["ape", "ant", "bee", "cat"]},
            "own state cannot keep the labels",
        ),
    ],
)
def test_what_a_loaders_own_state_would_lose_is_refused(tmp_path, before, after, finding):
    folders = write_folders(tmp_path, 12)
    list(first := module(folders, **before).train_dataloader())
    loader = module(folders, **after).train_dataloader()
    loader.load_state_dict(first.state_dict())

    with pytest.raises(ConfigError, match=finding):
        next(iter(loader))


@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_order_goes_on_where_it_was_when_a_setting_changes_between_epochs(tmp_path, is_resumed):
    shards = write_shards(tmp_path, [36])
    begun = numbers((dm := module(shards, train_size=12)).train_dataloader())
    if is_resumed:
        state, dm = dm.state_dict(), module(shards)
        dm.load_state_dict(state)
    dm.batch_size, dm.train_size = 4, 24

    with logs("train_size was 12 and is now 24"):
        assert sorted(begun + numbers(dm.train_dataloader())) == list(range(36))


def test_new_values_in_a_join_need_consent_and_keep_the_order(tmp_path):
    shards = write_shards(tmp_path / "data", [12])

    def loader(score, **options):
        rows = "key,score\n" + "".join(f"{key(n)},{score}\n" for n in range(12))
        table = write_files(tmp_path, {f"{score}.csv": rows}) / f"{score}.csv"
        return module(shards, join=table, target_type="value", target_key="score", **options).train_dataloader()

    begun = numbers(islice(first := loader(1), 1))
    (second := loader(2)).load_state_dict(first.state_dict())
    with pytest.raises(ConfigError, match="joined data has changed"):
        numbers(second)
    (third := loader(2, on_changed_resume="continue")).load_state_dict(first.state_dict())
    assert sorted(begun + numbers(third)) == list(range(12))


class SavesEachBatch(Recorder):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.save_checkpoint(self.log_dir / f"after{batch_idx + 1}.ckpt")
