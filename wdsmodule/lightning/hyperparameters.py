"""`dm.hparams`: a second way to the arguments, and the plain values that checkpoints and loggers keep of them."""

from __future__ import annotations

import inspect
import io
import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from numbers import Integral, Real
from types import FrameType
from typing import Any, ClassVar

import numpy as np
import torch
from lightning_fabric.utilities.cloud_io import _load as pl_load
from pytorch_lightning.utilities.parsing import AttributeDict, collect_init_args

from wdsmodule.config.columns import Column
from wdsmodule.config.keys import Join
from wdsmodule.config.split_config import RULES
from wdsmodule.lightning.base import DataModuleBase
from wdsmodule.lightning.recipe_overlays import unwrapped
from wdsmodule.lightning.trainer import states_in
from wdsmodule.lightning.unsaved import not_saved, saved_options, saved_text
from wdsmodule.sample import Limits
from wdsmodule.sampling import samplers
from wdsmodule.transforms.recipe import Recipe
from wdsmodule.transforms.split_recipe import as_mapping


@dataclass
class _SubclassArguments:
    """What the constructor of a subclass takes, which may differ from ours in names and in meaning."""

    values: dict[str, Any] = field(default_factory=dict)
    is_complete: bool = False  # save only these values, since adding ours could pass an argument twice
    saved_as_given: set[str] = field(default_factory=set)  # by the subclass's own `save_hyperparameters`

    @classmethod
    def of(cls, datamodule: object, frame: FrameType | None) -> _SubclassArguments:
        """`frame` is that of our constructor."""
        constructor = type(datamodule).__init__
        if frame is None or constructor.__module__.startswith("wdsmodule."):
            return cls()
        calls = collect_init_args(frame, [], classes=(DataModuleBase,))
        return cls(_all_unwrapped(calls[-1]), is_complete=inspect.getfullargspec(constructor).varkw is not None)


def _all_unwrapped(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: unwrapped(value) for name, value in arguments.items()}


class Hyperparameters(dict[str, Any]):
    """Reading or assigning a name reaches the DataModule itself.

    Lightning puts `dict(hparams)` into the checkpoint. So the dict's own items are plain values, taken when this
    object is made: those from which the constructor builds the DataModule again.
    """

    _datamodule: Any

    def __init__(self, datamodule: Any) -> None:
        vars(self)["_datamodule"] = datamodule
        super().__init__(_saved(datamodule))

    def __contains__(self, name: object) -> bool:
        return name in RULES or super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        subclass_values = _subclass_values(self._datamodule)
        return subclass_values[name] if name in subclass_values else self._datamodule._arguments[name]

    def __setitem__(self, name: str, value: Any) -> None:
        datamodule = self._datamodule
        if name in RULES or name in datamodule._preset_arguments:
            setattr(datamodule, name, value)
        else:
            datamodule._subclass_arguments.values[name] = value
        super().update(_saved(datamodule))

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no hyperparameter {name!r}.")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeDict, (dict(self),)  # a copy must not drag the DataModule along

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def update(self, *others: Any, **values: Any) -> None:
        for name, value in dict(*others, **values).items():
            self[name] = value


def _subclass_values(datamodule: Any) -> dict[str, Any]:
    """Return the arguments of a subclass or preset, except any that we take too and that were assigned since."""
    assigned = datamodule._arguments.assigned
    unchanged = {name: value for name, value in datamodule._subclass_arguments.values.items() if name not in assigned}
    return {name: getattr(datamodule, name) for name in datamodule._preset_arguments} | unchanged


def _saved(datamodule: Any) -> dict[str, Any]:
    arguments, subclass = datamodule._arguments, datamodule._subclass_arguments
    values = {name: value for name, value in arguments.values.items() if name not in datamodule._derived_arguments}
    values |= _subclass_values(datamodule)
    if subclass.is_complete:
        values = {name: values[name] for name in subclass.values if name in values}
    return {
        name: value if name in subclass.saved_as_given else _plain_argument(name, value)
        for name, value in values.items()
    }


def _logged(datamodule: Any) -> AttributeDict:
    """Return what loggers get. Lightning refuses a name that the model has with another value, so it gets a prefix."""
    values = {name: _plain_argument(name, value) for name, value in datamodule._arguments.values.items()}
    values |= _saved(datamodule)
    values |= {name: default for name, default in datamodule._defaults.items() if values.get(name) is None}
    if isinstance(values.get("exclude"), list):
        values["exclude"] = f"{len(values['exclude']):,} keys"
    model = getattr(datamodule.trainer, "lightning_module", None)
    model_hparams = model.hparams_initial if model is not None else {}

    def clashes(name: str) -> bool:
        return name in model_hparams and (
            type(model_hparams[name]) is not type(values[name]) or model_hparams[name] != values[name]
        )

    return AttributeDict({f"data/{name}" if clashes(name) else name: value for name, value in values.items()})


class WithHyperparameters(DataModuleBase):
    """Takes the place of Lightning's own bookkeeping, and works beside a subclass's `save_hyperparameters`."""

    _preset_arguments: ClassVar[tuple[str, ...]] = ()  # attributes that a preset's constructor takes besides ours
    _derived_arguments: tuple[str, ...] = ()  # arguments of ours that a preset works out, which are not saved

    def _begin_hyperparameters(self, constructor_frame: FrameType | None) -> None:
        self._subclass_arguments = _SubclassArguments.of(self, constructor_frame)
        self._adopt_saved_hyperparameters()
        self._log_hyperparams = vars(self).pop("_chose_logging", True)

    @property
    def hparams(self) -> Hyperparameters:
        """The arguments. Reading or assigning one here is the same as doing so on the DataModule."""
        return Hyperparameters(self) if "_subclass_arguments" in vars(self) else super().hparams  # type: ignore[return-value]

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers get: the arguments as plain values, without secrets."""
        return _logged(self)

    def _set_hparams(self, hp: Any) -> None:
        """A subclass has called `save_hyperparameters`, before or after our constructor."""
        vars(self).setdefault("_hparams", AttributeDict()).update(self._to_hparams_dict(hp))

    def remove_ignored_hparams(self, ignore_list: list[str]) -> None:
        super().remove_ignored_hparams(ignore_list)
        if "_subclass_arguments" in vars(self):
            self._adopt_saved_hyperparameters()
        else:
            self._chose_logging = self._log_hyperparams

    def _adopt_saved_hyperparameters(self) -> None:
        if saved := vars(self).get("_hparams"):
            self._subclass_arguments = _SubclassArguments(
                _all_unwrapped(saved), is_complete=True, saved_as_given=set(saved)
            )


def saving_class(checkpoint_path: Any, base: Any, weights_only: bool | None) -> tuple[Any, io.BytesIO]:
    """Return the preset that has saved a checkpoint, or else `base`, and the DataModule's part of the checkpoint."""
    options = {} if weights_only is None else {"weights_only": weights_only}
    checkpoint = pl_load(checkpoint_path, map_location="cpu", **options)  # type: ignore[arg-type]
    part = {name: entry for name, entry in checkpoint.items() if name not in ("state_dict", "optimizer_states")}
    presets = [kind for kind in base.__subclasses__() if kind.__module__ == "wdsmodule.lightning.presets"]
    kind = next((preset for preset in presets if preset.__qualname__ in part), base)
    for state in states_in(part):
        part.setdefault(kind.__qualname__, state)
    torch.save(part, buffer := io.BytesIO())
    buffer.seek(0)
    return kind, buffer


def plain(value: object) -> Any:
    """Return what `weights_only=True` loads. Code and secrets become a text that says what stood there."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, (str, os.PathLike)):
        return saved_text(str(os.fspath(value)))
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Recipe):
        return plain(as_mapping(value)) or not_saved(type(value).__name__)
    if isinstance(value, samplers.Sampler):
        return plain(samplers.as_mapping(value))
    if isinstance(value, Column):
        return plain({"key": value.key, "kind": value.kind, **value.options})
    if isinstance(value, (Limits, Join)):
        return plain(vars(value))
    if isinstance(value, Mapping):
        return {plain(name): plain(item) for name, item in value.items()}
    if isinstance(value, (Sequence, Set, np.ndarray)) and not callable(value):
        return [plain(item) for item in value]
    return not_saved(getattr(value, "__name__", type(value).__name__))


def _plain_argument(name: str, value: object) -> Any:
    if name == "storage_options" and isinstance(value, Mapping):
        value = saved_options(value)
    if name == "exclude" and isinstance(value, (list, tuple, Set)):
        return list(map(str, value))  # there may be a million, and none is a secret
    return plain(value)
