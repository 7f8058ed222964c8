"""Everything that reads or touches a Trainer's internals, so that a change in Lightning is mended in one place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from wdsmodule.errors import ConfigError, warn
from wdsmodule.loading.driver import Driver, Pass
from wdsmodule.loading.position import Position
from wdsmodule.sampling.building import ENDLESS
from wdsmodule.sampling.ranks import Ranks
from wdsmodule.storage.location import holds_secret, redact

_HOOKS_BEFORE_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device")
_MODULES_OF_DEFAULT_HOOKS = ("pytorch_lightning.core.hooks", "lightning.pytorch.core.hooks")


def is_running(trainer: Any) -> bool:
    return trainer is not None and trainer.state.status == "running"


def is_fitting(trainer: Any) -> bool:
    return is_running(trainer) and trainer.state.fn == "fit"


def has_trained(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.batch_progress.total.ready)


def is_stopping(trainer: Any) -> bool:
    return trainer is not None and bool(trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step)


def _saved_loop(trainer: Any) -> dict[str, Any]:
    """Return the counters of the checkpoint that is being loaded, before Lightning takes them up."""
    return trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop", {})


def reopen_epoch(trainer: Any) -> None:
    """Lightning counts an epoch that a stop cut short as done, and a resume would skip the rest of it."""
    for tracker in _saved_loop(trainer).get("epoch_progress", {}).values():
        if tracker["processed"] == tracker["ready"]:
            tracker["processed"] = tracker["completed"] = tracker["ready"] - 1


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
    sets_epoch = True

    def ranks(self) -> Ranks:
        if not is_running(self.trainer):  # after the run, its process group may be gone
            return super().ranks()
        # Not world_size, which counts the ranks of tensor parallelism too.
        replicas = self.trainer.distributed_sampler_kwargs
        return Ranks.of(replicas["rank"], replicas["num_replicas"], self.trainer.num_nodes) if replicas else Ranks()

    def device(self) -> torch.device:
        if not is_running(self.trainer) or _expects_host_batches(self.trainer):
            return super().device()
        return self.trainer.strategy.root_device

    def set_epoch(self, epoch: int) -> None:
        """Some resumes begin an epoch with the last one's batch count, and Lightning would skip it."""
        loop = self.trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        exhausted = progress.current.completed >= self.trainer.num_training_batches
        if loop.restarted_on_epoch_start or (loop.restarting and not loop.restarted_mid_epoch and exhausted):
            progress.reset_on_run()
        elif loop.epoch_loop.restarted_on_train_batch_end and loop.restarted_mid_epoch and progress.is_last_batch:
            progress.current.completed = int(min(self.trainer.num_training_batches, ENDLESS))  # epochs may have grown

    def next_pass(self, position: Position, steps: int) -> Pass:
        """Follow Lightning's count of batches: it alone knows whether the checkpoint's batch was trained on."""
        trainer = self.trainer
        if not is_fitting(trainer):
            return super().next_pass(position, steps)
        loop = trainer.fit_loop
        progress = loop.epoch_loop.batch_progress
        if steps == ENDLESS:  # Lightning fetches from a loader without length before it has settled its counters
            saved = _saved_loop(trainer).get("epoch_loop.batch_progress", {}).get("total", {}).get("completed", 0)
            return Pass(trainer.current_epoch, max(saved, progress.total.completed), steps, counts=False)
        hook = trainer.lightning_module._current_fx_name
        in_step = hook == "training_step" and "DataLoaderIter" in type(loop._data_fetcher).__name__
        if hook is not None and not in_step:  # a hook of the user's is looking at the data
            return Pass(position.epoch, 0, steps, counts=False)
        if steps < trainer.num_training_batches < ENDLESS:
            raise ConfigError(
                f"The Trainer's epoch has {trainer.num_training_batches:,} batches, and the DataModule's loader "
                f"{steps:,}, so its place cannot be told. Mix data with train_weights, or lengthen it with train_size."
            )
        start, epoch = progress.current.ready, position.epoch
        if in_step:  # `training_step(dataloader_iter)` is under way, and may take several batches each time
            start = position.step if start > 1 else 0
        if position.began is None:
            epoch, position.began = trainer.current_epoch, progress.total.completed - start
            if start:
                warn(
                    f"The checkpoint has no data state, so the rest of epoch {epoch} may repeat samples seen before it."
                )
        elif start == 0 and progress.total.completed != position.began:
            epoch, position.began = epoch + 1, progress.total.completed
        # A resume leaves some counters one off, and a checkpoint taken after that would resume at the wrong batch.
        progress.total.reset_on_restart()
        progress.total.ready = progress.total.started = progress.total.completed + in_step
        for tracker in (loop.epoch_progress.current, loop.epoch_progress.total):
            tracker.ready = tracker.started = tracker.processed + 1
            tracker.completed = tracker.processed
        return Pass(epoch, start, int(min(steps, trainer.num_training_batches)), frozen=trainer.overfit_batches > 0)


def redact_saved_config(trainer: Any) -> None:
    """LightningCLI writes every argument to config.yaml just after the DataModule's `setup`."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, str):
            return redact(value) if holds_secret(value) else value
        if isinstance(value, list):
            return [cleaned(item) for item in value]
        return {name: cleaned(item) for name, item in value.items()} if isinstance(value, dict) else value

    for callback in trainer.callbacks:
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            for name, value in list(callback.config.items()):
                if name.startswith("data.") and (clean := cleaned(value)) != value:
                    callback.config[name] = clean
