"""Everything that reads or touches a Trainer's internals, so that a change in Lightning is mended in one place."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any
from uuid import uuid4

import torch

from wdsmodule.doubts import Doubt, Remark
from wdsmodule.errors import ConfigError
from wdsmodule.loading.driver import Driver
from wdsmodule.loading.resume import Pass, Position
from wdsmodule.sampling.factory import ENDLESS
from wdsmodule.sampling.schedule import Ranks

_RESUME_TESTED_WITH = ("2.5", "2.6")
_BAD_SAMPLES_METRIC = "bad_samples"
_HOOKS_BEFORE_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device")
_MODULES_OF_DEFAULT_HOOKS = ("pytorch_lightning.core.hooks", "lightning.pytorch.core.hooks")


def is_running(trainer: Any) -> bool:
    return trainer is not None and trainer.state.status == "running"


def is_fitting(trainer: Any) -> bool:
    return is_running(trainer) and trainer.state.fn == "fit"


def evaluated_split(trainer: Any) -> str | None:
    """Return the split that a Trainer is evaluating outside of a fit, which may be with a checkpoint's weights."""
    if not is_running(trainer):
        return None
    return {"validate": "val", "test": "test", "predict": "predict"}.get(trainer.state.fn)


def has_validation_step(trainer: Any) -> bool:
    return trainer.lightning_module.validation_step.__module__.split(".")[-2:] != ["core", "module"]


def callbacks_of(trainer: Any, class_name: str) -> list[Any]:
    """Compare by name, since each of Lightning's two packages defines the class."""
    return [
        callback for callback in trainer.callbacks if class_name in (kind.__name__ for kind in type(callback).__mro__)
    ]


def is_finding_batch_size(trainer: Any) -> bool:
    return is_fitting(trainer) and bool(callbacks_of(trainer, "BatchSizeFinder"))


def untested_version(trainer: Any) -> Iterator[Remark]:
    package = next(kind for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer").__module__
    version = sys.modules[package.removesuffix(".trainer.trainer")].__version__
    if ".".join(version.split(".")[:2]) not in _RESUME_TESTED_WITH:
        yield Remark(
            f"Resuming follows Lightning's private counters, and is tested with {', '.join(_RESUME_TESTED_WITH)} but "
            f"not with {version}. "
            "Upgrade wdsmodule, or check that the run goes on at the right batch.",
        )


def recount_prediction_batches(trainer: Any) -> None:
    """Have the predict loop measure its loader again and begin a new pass, after the loader's length has changed."""
    loop = trainer.predict_loop
    loop.setup_data()
    loop._combined_loader.limits = loop.max_batches
    loop._data_fetcher.setup(loop._combined_loader)
    iter(loop._data_fetcher)


def give_batch_indices(trainer: Any, loader: Any) -> None:
    """A BasePredictionWriter gets indices only from Lightning's own wrapper of a batch sampler."""
    wrapper = sys.modules[type(trainer.predict_loop).__module__]._IndexBatchSamplerWrapper
    loader.batch_sampler = wrapper.__new__(wrapper)
    loader.batch_sampler.seen_batch_indices = loader.indices = []


def mark_of_model(trainer: Any) -> str:
    """Tell a model from others. Its `id` may be given to the next one."""
    return vars(trainer.lightning_module).setdefault("_wdsmodule_mark", uuid4().hex)


def has_trained(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.batch_progress.total.ready)


def reload_loaders_each_epoch(trainer: Any) -> None:
    """Have an argument that is assigned during a fit take effect. Unchanged loaders are handed out again."""
    if trainer.fit_loop._combined_loader is not None:
        trainer.reload_dataloaders_every_n_epochs = trainer.reload_dataloaders_every_n_epochs or 1


def is_stopping(trainer: Any) -> bool:
    return trainer is not None and bool(trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step)


def _saved_loop(trainer: Any) -> dict[str, Any]:
    """Return the counters of the checkpoint that is being loaded, before Lightning takes them up."""
    return trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop", {})


def states_in(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    """Return what our DataModules have saved, under whichever class name."""
    return [entry for entry in checkpoint.values() if isinstance(entry, dict) and "cut_short" in entry]


def offer_state_of_other_classes(trainer: Any) -> None:
    """Let the DataModule load a state that another of our classes saved. Lightning looks only under its class name."""
    connector = trainer._checkpoint_connector

    def restore_datamodule() -> None:
        del connector.restore_datamodule
        checkpoint = connector._loaded_checkpoint
        for state in states_in(checkpoint):
            checkpoint.setdefault(type(trainer.datamodule).__qualname__, state)
        connector.restore_datamodule()

    connector.restore_datamodule = restore_datamodule


def reopen_epoch(trainer: Any) -> None:
    """Lightning counts an epoch that a stop cut short as done, and a resume would skip the rest of it."""
    for tracker in _saved_loop(trainer).get("epoch_progress", {}).values():
        if tracker["processed"] == tracker["ready"]:
            tracker["processed"] = tracker["completed"] = tracker["ready"] - 1


def reopen_accumulated_step(trainer: Any, position: Position) -> None:
    """Go back to the first batch of an accumulated step, since a checkpoint does not hold its gradients."""
    batches = _saved_loop(trainer).get("epoch_loop.batch_progress")
    if not batches or not position.marks or position.marks[-1].stop != position.stop:
        return
    done = batches["current"]["processed"]
    first = max(
        done - done % position.marks[-1].accumulate,
        position.marks[-1].start if position.marks[-1].epoch == position.epoch else 0,
    )
    if first < done < position.stop and done == batches["total"]["processed"] - (position.began or 0):
        for tracker in (batches["current"], batches["total"]):
            tracker.update(dict.fromkeys(tracker, tracker["processed"] - (done - first)))
        position.step = first


def settle_counters(trainer: Any, state: dict[str, Any]) -> None:
    """Move the counters of a checkpoint that a signal handler saved between two hooks to those of the nearest hook."""
    loop = _saved_loop(trainer)
    if state.get("trainer epoch") is None or not loop:
        return
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    epochs["current"].update(epochs["total"])  # each total is raised a line before its current count
    if batches["total"]["completed"] == batches["total"]["processed"]:
        batches["current"]["completed"] = max(batches["current"]["completed"], batches["current"]["processed"])
    epoch = epochs["total"]["processed"]
    if epochs["total"]["started"] > epoch and state["trainer epoch"] != epoch:
        # The epoch has begun and its pass has not, so the batch counts may still be the last epoch's.
        epochs["total"]["started"] = epochs["current"]["started"] = epoch


def _expects_host_batches(trainer: Any) -> bool:
    """Lightning documents two hooks as seeing the batch on the host, and XLA's own loader does the moving."""
    if trainer.strategy.root_device.type == "xla":
        return True
    owners = [owner for owner in (trainer.lightning_module, trainer.datamodule) if owner is not None]
    hooks = [getattr(owner, name) for owner in owners for name in _HOOKS_BEFORE_TRANSFER]
    return any(hook.__module__ not in _MODULES_OF_DEFAULT_HOOKS for hook in hooks)


@dataclass(frozen=True)
class TrainerDriver(Driver):
    trainer: Any
    is_trainer = True

    def ranks(self) -> Ranks:
        if not is_running(self.trainer):  # after the run, its process group may be gone
            return super().ranks()
        # Not world_size, which counts the ranks of tensor parallelism too.
        replicas = self.trainer.distributed_sampler_kwargs
        return Ranks.of(replicas["rank"], replicas["num_replicas"], self.trainer.num_nodes) if replicas else Ranks()

    def ranks_on_nodes(self) -> Ranks:
        return self.ranks() if is_running(self.trainer) else super().ranks_on_nodes()

    def doubts(self) -> Iterator[Doubt]:
        return iter(()) if is_running(self.trainer) else super().doubts()

    def device(self) -> torch.device:
        if not is_running(self.trainer) or _expects_host_batches(self.trainer):
            return super().device()
        return self.trainer.strategy.root_device

    def report_bad_samples(self, count: int) -> None:
        if is_running(self.trainer) and not self.trainer.sanity_checking:
            self.trainer._logger_connector.log_metrics({_BAD_SAMPLES_METRIC: float(count)})

    def set_epoch(self, epoch: int) -> None:
        """Some resumes begin an epoch with the last one's batch count, and Lightning would skip as many batches."""
        loop = self.trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        if loop.restarted_on_epoch_start or (loop.restarting and not loop.restarted_mid_epoch):
            progress.reset_on_run()
        elif loop.epoch_loop.restarted_on_train_batch_end and loop.restarted_mid_epoch and progress.is_last_batch:
            progress.current.completed = int(min(self.trainer.num_training_batches, ENDLESS))  # epochs may have grown

    def _is_in_epoch_of(self, position: Position) -> bool:
        """A checkpoint of release 0.1 does not have the Trainer's number for its epoch."""
        epoch = position.epoch if position.trainer_epoch is None else position.trainer_epoch
        return epoch == self.trainer.current_epoch and self.trainer.fit_loop.restarting

    def step_reached(self, position: Position) -> int | None:
        if not is_fitting(self.trainer) or not self._is_in_epoch_of(position):
            return position.step
        loop = self.trainer.fit_loop
        if len(loop._combined_loader.flattened) > 1:  # combined loaders share one count of batches
            return None
        return loop.epoch_loop.batch_progress.current.processed

    def step_limit(self) -> float:
        return self.trainer.num_training_batches

    def go_to_step(self, position: Position, step: int, *, ends_early: bool) -> int | None:
        loop = self.trainer.fit_loop.epoch_loop
        if is_fitting(self.trainer) and self._is_in_epoch_of(position):
            count = int(min(step, self.trainer.num_training_batches))
            # At the full count, Lightning would begin the same epoch anew. One short of it, it finds the pass empty.
            self._recount_batches(position, count - 1 if ends_early else count)
            if ends_early and self.trainer.lightning_module.automatic_optimization:
                loop._update_learning_rates("epoch", update_plateau_schedulers=False)  # as after a last batch
        return loop.batch_progress.total.processed - step

    def _recount_batches(self, position: Position, count: int) -> None:
        loop = self.trainer.fit_loop.epoch_loop
        batches = loop.batch_progress.current
        accumulated = position.marks[-1].accumulate if position.marks else self.trainer.accumulate_grad_batches
        last_batch_stepped = batches.ready % accumulated == 0 or batches.ready >= position.stop
        shift = count - batches.processed
        for name, counter in asdict(batches).items():
            setattr(batches, name, counter + shift)
        # Lightning is about to count the last batch as a step for the loggers, but judges by the new count.
        if last_batch_stepped:
            loop._batches_that_stepped += 1
        if not loop._should_accumulate():
            loop._batches_that_stepped -= 1

    def next_pass(self, position: Position, steps: int) -> Pass:
        """Follow Lightning's count of batches: it alone knows whether the checkpoint's batch was trained on."""
        trainer = self.trainer
        if not is_fitting(trainer):
            return super().next_pass(position, steps)
        loop = trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        if steps == ENDLESS:
            return self._endless_pass()
        hook = trainer.lightning_module._current_fx_name
        in_step = hook == "training_step" and "DataLoaderIter" in type(loop._data_fetcher).__name__
        if hook is not None and not in_step:  # a hook of the user's is looking at the data
            return Pass(position.epoch, 0, steps, counts=False)
        if position.ended_early:
            return Pass(position.epoch, steps, steps)
        start = progress.current.ready
        # Weight averaging lengthens its last pass by a batch that never comes, so that no step is taken.
        idle_batches = 1 if callbacks_of(trainer, "StochasticWeightAveraging") else 0
        if steps < trainer.num_training_batches - idle_batches < ENDLESS:
            if len(loop._combined_loader.flattened) == 1:
                raise ConfigError(
                    f"The Trainer's epoch has {trainer.num_training_batches:,} batches, and the DataModule's loader "
                    f"{steps:,}, so its place cannot be told. Mix data with train_weights, or lengthen it with "
                    "train_size."
                )
            if loop._combined_loader._mode == "max_size_cycle":
                start %= steps  # beside a longer loader, ours takes several passes in an epoch
        if in_step:  # `training_step(dataloader_iter)` is under way, and may take several batches each time
            start = position.step if start > 1 else 0
        epoch, began = self._epoch_and_its_beginning(position, start)
        self._repair_counters(steps_under_way=1 if in_step else 0)
        return Pass(
            epoch,
            start,
            stop=int(min(steps, trainer.num_training_batches)),
            frozen=trainer.overfit_batches > 0,
            began=began,
            trainer_epoch=trainer.current_epoch,
            logged_step=loop.epoch_loop._batches_that_stepped if steps >= trainer.num_training_batches else None,
            accumulate=trainer.accumulate_grad_batches,
            lacks_data_state=position.began is None and start > 0,
        )

    def _endless_pass(self) -> Pass:
        """Lightning fetches from a loader without length before it has settled its counters."""
        saved = _saved_loop(self.trainer).get("epoch_loop.batch_progress", {}).get("total", {}).get("completed", 0)
        completed = self.trainer.fit_loop.epoch_loop.batch_progress.total.completed
        return Pass(self.trainer.current_epoch, max(saved, completed), ENDLESS, counts=False)

    def _epoch_and_its_beginning(self, position: Position, start: int) -> tuple[int, int]:
        """Return the data's epoch, and the number of batches that the Trainer had completed before it."""
        completed = self.trainer.fit_loop.epoch_loop.batch_progress.total.completed
        if position.began is None:
            return self.trainer.current_epoch, completed - start
        if start == 0 and completed != position.began:
            return position.epoch + 1, completed
        return position.epoch, position.began

    def _repair_counters(self, steps_under_way: int) -> None:
        """A resume leaves some counters one off, and a checkpoint taken after that would resume at the wrong batch."""
        loop = self.trainer.fit_loop
        batches = loop.epoch_loop.batch_progress.total
        batches.reset_on_restart()
        batches.ready = batches.started = batches.completed + steps_under_way
        for epochs in (loop.epoch_progress.current, loop.epoch_progress.total):
            epochs.ready = epochs.started = epochs.processed + 1
            epochs.completed = epochs.processed
