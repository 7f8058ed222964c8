"""Exact, fast PyTorch Lightning DataModules for WebDataset shards, image folders and tables.

Names are imported on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdsmodule.cli.benchmarking import bench as bench
    from wdsmodule.cli.dumping import dump as dump
    from wdsmodule.cli.indexing import index as index
    from wdsmodule.cli.inspecting import inspect as inspect
    from wdsmodule.cli.packing import pack as pack
    from wdsmodule.datamodules.image import ImageDataModule as ImageDataModule
    from wdsmodule.datamodules.presets import GenericDataModule as GenericDataModule
    from wdsmodule.datamodules.presets import ImageFolderDataModule as ImageFolderDataModule
    from wdsmodule.datamodules.presets import ImageNetDataModule as ImageNetDataModule
    from wdsmodule.sample import BadSample as BadSample
    from wdsmodule.sample import ConfigError as ConfigError
    from wdsmodule.sample import DataError as DataError
    from wdsmodule.sample import DataWarning as DataWarning
    from wdsmodule.sample import Limits as Limits
    from wdsmodule.sample import SampleError as SampleError
    from wdsmodule.sample import ShardError as ShardError
    from wdsmodule.transforms.recipes import ADMRandomCropRecipe as ADMRandomCropRecipe
    from wdsmodule.transforms.recipes import ADMRecipe as ADMRecipe
    from wdsmodule.transforms.recipes import AspectBucketsRecipe as AspectBucketsRecipe
    from wdsmodule.transforms.recipes import CLIPRecipe as CLIPRecipe
    from wdsmodule.transforms.recipes import DeiTRecipe as DeiTRecipe
    from wdsmodule.transforms.recipes import Recipe as Recipe
    from wdsmodule.transforms.recipes import TorchvisionV1Recipe as TorchvisionV1Recipe
    from wdsmodule.transforms.recipes import TorchvisionV2Recipe as TorchvisionV2Recipe
    from wdsmodule.transforms.recipes import TrivialAugmentRecipe as TrivialAugmentRecipe
    from wdsmodule.transforms.tokenizer import HuggingFaceTokenizer as HuggingFaceTokenizer

_EXPORTS = {
    "datamodules.image": ["ImageDataModule"],
    "datamodules.presets": ["GenericDataModule", "ImageFolderDataModule", "ImageNetDataModule"],
    "transforms.recipes": [
        *("Recipe", "TrivialAugmentRecipe", "TorchvisionV1Recipe", "TorchvisionV2Recipe", "DeiTRecipe", "CLIPRecipe"),
        *("ADMRecipe", "ADMRandomCropRecipe", "AspectBucketsRecipe"),
    ],
    "transforms.tokenizer": ["HuggingFaceTokenizer"],
    "sample": ["BadSample", "ConfigError", "DataError", "DataWarning", "Limits", "SampleError", "ShardError"],
    "cli.packing": ["pack"],
    "cli.indexing": ["index"],
    "cli.inspecting": ["inspect"],
    "cli.dumping": ["dump"],
    "cli.benchmarking": ["bench"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wdsmodule' has no attribute {name!r}")
    return getattr(import_module(f"wdsmodule.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
