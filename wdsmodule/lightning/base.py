"""Base classes that serve both `pytorch_lightning` and `lightning.pytorch`."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytorch_lightning


class _UntouchedHook:
    """Looks like the default hook of whichever package's Trainer asks.

    A Trainer takes a hook whose code is not its own package's for an override, and then skips the model's.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.bases = name, owner.__bases__

    def __get__(self, instance: Any, owner: type) -> Any:
        packages = {kind.__module__.partition(".")[0] for kind in type(getattr(instance, "trainer", None)).__mro__}
        base = next((base for base in self.bases if base.__module__.partition(".")[0] in packages), self.bases[0])
        return getattr(base, self.name).__get__(instance, owner)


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
