"""Our loaders under Hugging Face's Accelerate, which is never imported: every call goes to the user's Accelerator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import torch

from wdsmodule.errors import ConfigError
from wdsmodule.loading.device import map_tensors
from wdsmodule.loading.driver import GroupedDriver
from wdsmodule.loading.loader import Loader
from wdsmodule.loading.train import ResumableLoader


def for_accelerate(loader: Loader, accelerator: Any) -> Any:
    """Take the place of `accelerator.prepare` for a loader of a DataModule.

    Batches arrive on the accelerator's device, `save_state` and `load_state` keep the position, accumulation ends with
    each epoch, and `gather_for_metrics` gives each sample once.
    """
    if not isinstance(loader, Loader):
        raise ConfigError(f"for_accelerate takes one loader of a DataModule, not a {type(loader).__name__}. Give each.")
    if (ranks_of_model := _ranks_of_model(accelerator)) > 1:
        loader.driver = GroupedDriver(ranks_of_model)
    if isinstance(loader, ResumableLoader):
        _tell_deepspeed(accelerator, loader.batch_size)
    if accelerator.device_placement:
        loader.to(accelerator.device)
    if isinstance(loader, ResumableLoader) and loader not in accelerator._custom_objects:
        accelerator.register_for_checkpointing(loader)
    if "gather_for_metrics" not in vars(accelerator):
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator, accelerator.gather_for_metrics)
    kind = SizedAccelerated if isinstance(loader, Sized) else Accelerated
    return kind(loader, accelerator.gradient_state)


def _ranks_of_model(accelerator: Any) -> int:
    """Return how many neighbouring ranks need the same batch, under tensor or context parallelism."""
    if parallelism := getattr(accelerator, "parallelism_config", None):
        return parallelism.tp_size * parallelism.cp_size
    deepspeed = getattr(accelerator.state.deepspeed_plugin, "deepspeed_config", {})
    return deepspeed.get("tensor_parallel", {}).get("autotp_size") or 1


def _tell_deepspeed(accelerator: Any, batch_size: int) -> None:
    """`prepare` would take the batch size from a DataLoader."""
    name = "train_micro_batch_size_per_gpu"
    config = getattr(accelerator.state.deepspeed_plugin, "deepspeed_config", {})
    if config.get(name, "auto") not in ("auto", batch_size):
        raise ConfigError(f"DeepSpeed's {name} is {config[name]}, but each rank gets {batch_size}. Set it to 'auto'.")
    config[name] = batch_size


class Accelerated:
    """Wraps a loader, and adds the attributes that Accelerate reads from the loader that is being iterated."""

    remainder = 0  # Accelerate would drop this many repeated samples, but our loaders repeat none to evaluate

    def __init__(self, loader: Any, gradient_state: Any) -> None:
        self._loader = loader
        self._gradient_state = gradient_state
        self.end_of_dataloader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __iter__(self) -> Iterator[Any]:
        loader = self._loader
        self._gradient_state._add_dataloader(self)
        try:
            for count, batch in enumerate(loader, start=1):
                step = loader.step if isinstance(loader, ResumableLoader) else count
                self.end_of_dataloader = isinstance(loader, Sized) and step == len(loader)
                yield batch
        finally:
            self.end_of_dataloader = False
            self._gradient_state._remove_dataloader(self)


class SizedAccelerated(Accelerated):
    def __len__(self) -> int:
        return len(self._loader)


def _gather_for_metrics(
    accelerator: Any, original: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    """Gather any number of rows from each rank. Accelerate's method needs equal numbers, and repeats samples for it."""
    is_ours = isinstance(accelerator.gradient_state.active_dataloader, Accelerated)
    if use_gather_object or not is_ours or not _holds_only_tensors(input_data):
        return original(input_data, use_gather_object)

    def gathered(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        sizes = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        rows_by_rank = accelerator.gather(accelerator.pad_across_processes(tensor)).split(max(1, *sizes))
        kept = [rows[:size] for rows, size in zip(rows_by_rank, sizes, strict=False)]
        return torch.cat(kept[:: _ranks_of_model(accelerator)])

    return map_tensors(input_data, gathered)


def _holds_only_tensors(value: Any) -> bool:
    if isinstance(value, (Mapping, list, tuple)):
        return all(map(_holds_only_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor)
