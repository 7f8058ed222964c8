"""Base classes that serve both `pytorch_lightning` and `lightning.pytorch`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytorch_lightning


def _default_hook(name: str, trainer: Any) -> Any:
    """Return a DataModule's hook as the package of `trainer` defines it."""
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    package = "lightning.pytorch" if "lightning" in packages else "pytorch_lightning"
    return getattr(sys.modules[package].LightningDataModule, name)


class HiddenWhenIdle:
    """A hook that a Trainer takes for absent while `is_idle(datamodule)`. It can be called all the same."""

    def __init__(self, hook: Callable[..., Any], is_idle: Callable[[Any], bool]) -> None:
        self._hook = hook
        self._is_idle = is_idle

    def __get__(self, instance: Any, owner: type) -> Any:
        hook = self._hook.__get__(instance, owner)
        if instance is None or not self._is_idle(instance):
            return hook
        return update_wrapper(partial(hook), _default_hook(self._hook.__name__, instance.trainer))


class _UntouchedHook:
    """Looks like the default hook of whichever package's Trainer asks.

    A Trainer takes a hook whose code is not its own package's for an override, and then skips the model's.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        return _default_hook(self.name, getattr(instance, "trainer", None)).__get__(instance, owner)


if TYPE_CHECKING or find_spec("lightning") is None or find_spec("lightning.pytorch") is None:
    DataModuleBase = pytorch_lightning.LightningDataModule
    CallbackBase = pytorch_lightning.Callback
else:
    import lightning.pytorch

    class DataModuleBase(pytorch_lightning.LightningDataModule, lightning.pytorch.LightningDataModule):
        transfer_batch_to_device = _UntouchedHook()
        on_before_batch_transfer = _UntouchedHook()
        on_after_batch_transfer = _UntouchedHook()

    class CallbackBase(pytorch_lightning.Callback, lightning.pytorch.Callback):
        pass
