"""The one DataModule implementation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from wdsmodule.errors import ConfigError
from wdsmodule.lightning.base import DataModuleBase
from wdsmodule.lightning.checks import check_arguments
from wdsmodule.lightning.settings import loader_settings
from wdsmodule.lightning.splits import Splits, data_arguments
from wdsmodule.lightning.trainer import (
    TrainerHost,
    has_trained,
    is_fitting,
    is_stopping,
    redact_saved_config,
    reopen_epoch,
)
from wdsmodule.loading.bad_samples import BadSamples
from wdsmodule.loading.eval_loader import EvalLoader
from wdsmodule.loading.host import Host
from wdsmodule.loading.planning import StreamedData
from wdsmodule.loading.position import Position
from wdsmodule.loading.train_loader import EndlessLoader, TrainLoader
from wdsmodule.sample import BadSample, Limits
from wdsmodule.storage.cache import DEFAULT_CACHE_GB
from wdsmodule.storage.location import redact
from wdsmodule.transforms.recipes import Recipe

Paths = str | Path | list[str | Path]
NamedPaths = str | Path | list[str | Path] | dict[str, Paths]

_SPLITS = ("val", "test", "predict", "train")
_SPLITS_OF_STAGE = {"fit": ("val", "train"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class ImageDataModule(DataModuleBase):
    """Images or arrays from WebDataset shards, folders or tables, exact on any number of ranks.

    Args:
        train_dir: A directory, file, glob, brace pattern or URL, or a list of them.
        val_dir: The same, or a mapping from names to several validation sets.
        batch_size: The global batch, divided among the data-parallel ranks. None is 128.
        num_workers: Loading processes per rank; 0 loads in the training process.
        train_crop_size: The side of a training image. None is the recipe's.
        val_resize_size: The short side before the validation crop. None keeps the recipe's margin.
        val_crop_size: The side of a validation image. None is the recipe's.
        webdataset: True insists on shards and False on files. None detects.
        train_size: Samples per epoch, cut from an endless sequence of shuffled passes. 0 is all.
        val_size: Validate on a fixed subset of this size, spread over the set. 0 is all.
        random_erasing_p: The odds of erasing a box from a training image. None is the recipe's.
        test_dir: As val_dir.
        predict_dir: As val_dir. Its samples need no target.
        per_device_batch_size: Each rank's batch, instead of batch_size.
        ddp_equalize: "drop" the last, partial global batch, or "pad" it from the epoch's start. True is "drop".
        seed: Of the order and the augmentation. None is a checkpoint's, else Lightning's global seed, else 0.
        recipe: A recipe's name or object.
        image_size: Sets both crops.
        target_type: "c2i" gives labels, "t2i" captions and "none" zeros.
        num_classes: None reads it from the data.
        classes: The class names in label order. None reads them from the data.
        train_transform: Replaces the recipe in training. It gets an RGB PIL image, or an array as a tensor.
        val_transform: The same for validation, test and prediction.
        target_transform: Applied to each label or caption.
        image_key: The field or column of the image: "jpg", "jpg;png" or "npz:latents". None detects.
        target_key: That of the target: "cls", "json:label" or a column. None detects.
        image_root: The directory that a table's file names start from. None is the table's own.
        exif_transpose: Turn images as their EXIF orientation says.
        output: "tuple" gives (images, targets); "dict" gives "image", "target", "key" and the extras.
        extras: Further fields, JSON values or columns for dict batches.
        tokenizer: Turns a batch's list of captions into its target, in the workers.
        caption_separator: Splits a text into several captions, of which training draws one.
        target_dropout: The odds of training on the null label, num_classes, or the empty caption.
        stored_augmentations: Arrays have a leading axis of augmentations, of which training draws one.
        keep_classes: Use only these classes, by name or label. They keep their labels.
        train_filter: Conditions that training samples must meet, such as "json:aesthetic >= 5".
        val_filter: The same for validation and test.
        val_split: Hold out this share of train_dir for validation.
        split_seed: Of that split. It is apart from seed, so that runs share their validation set.
        balance_classes: Train on every class equally often.
        train_weights: Mix the entries of train_dir in these proportions.
        shuffle_window: Shuffle within this many samples; also the streaming buffer. None is all local data.
        streaming: True reads training shards front to back, with no index. None does so only if it must.
        on_bad_sample: "warn" replaces or leaves out a bad sample; "raise" stops.
        on_bad_shard: "raise" stops at a bad shard; "warn" keeps its whole samples.
        limits: Bounds on the size of images, members and compressed shards, and on waiting for a server.
        cache_dir: None is WDSMODULE_CACHE_DIR, else the user's cache directory.
        cache_gb: The most GiB of downloaded shards and decoded pixels to keep.
        cache_decoded: Keep fixed crops as uint8, so that they are decoded once.
        multiprocessing_context: How workers start: "fork", "spawn" or "forkserver". None is Python's default.
    """

    def __init__(
        self,
        train_dir: Paths | None = None,
        val_dir: NamedPaths | None = None,
        batch_size: int | None = None,
        num_workers: int = 4,
        train_crop_size: int | None = None,
        val_resize_size: int | None = None,
        val_crop_size: int | None = None,
        webdataset: bool | None = None,
        train_size: int = 0,
        val_size: int = 0,
        random_erasing_p: float | None = None,
        *,
        test_dir: NamedPaths | None = None,
        predict_dir: NamedPaths | None = None,
        per_device_batch_size: int | None = None,
        ddp_equalize: bool | Literal["drop", "pad"] = "drop",
        seed: int | None = None,
        # what a sample becomes
        recipe: str | Recipe = "trivial_augment",
        image_size: int | None = None,
        target_type: Literal["c2i", "t2i", "none"] = "c2i",
        num_classes: int | None = None,
        classes: list[str] | None = None,
        train_transform: Callable[[Any], Any] | None = None,
        val_transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        image_key: str | None = None,
        target_key: str | None = None,
        image_root: str | Path | None = None,
        exif_transpose: bool = True,
        output: Literal["tuple", "dict"] = "tuple",
        extras: list[str] | None = None,
        tokenizer: Callable[[list[str]], Any] | None = None,
        caption_separator: str | None = None,
        target_dropout: float = 0.0,
        stored_augmentations: bool = False,
        # which samples are used, and how often
        keep_classes: list[int | str] | None = None,
        train_filter: str | list[str] | None = None,
        val_filter: str | list[str] | None = None,
        val_split: float = 0.0,
        split_seed: int = 0,
        balance_classes: bool = False,
        train_weights: list[float] | None = None,
        shuffle_window: int | None = None,
        streaming: bool | None = None,
        # faults and resources
        on_bad_sample: Literal["warn", "raise"] = "warn",
        on_bad_shard: Literal["warn", "raise"] = "raise",
        limits: Limits | None = None,
        cache_dir: str | Path | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
        cache_decoded: bool = False,
        multiprocessing_context: str | None = None,
    ) -> None:
        # No save_hyperparameters: it would put transforms, paths and any secret in them into checkpoints.
        super().__init__()
        self.train_dir = train_dir
        self.val_dir = val_dir
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.train_crop_size = train_crop_size
        self.val_resize_size = val_resize_size
        self.val_crop_size = val_crop_size
        self.webdataset = webdataset
        self.train_size = train_size
        self.val_size = val_size
        self.random_erasing_p = random_erasing_p
        self.test_dir = test_dir
        self.predict_dir = predict_dir
        self.per_device_batch_size = per_device_batch_size
        self.ddp_equalize = ddp_equalize
        self.seed = seed

        self.recipe = recipe
        self.image_size = image_size
        self.target_type = target_type
        self.num_classes = num_classes
        self.classes = classes
        self.train_transform = train_transform
        self.val_transform = val_transform
        self.target_transform = target_transform
        self.image_key = image_key
        self.target_key = target_key
        self.image_root = image_root
        self.exif_transpose = exif_transpose
        self.output = output
        self.extras = extras
        self.tokenizer = tokenizer
        self.caption_separator = caption_separator
        self.target_dropout = target_dropout
        self.stored_augmentations = stored_augmentations

        self.keep_classes = keep_classes
        self.train_filter = train_filter
        self.val_filter = val_filter
        self.val_split = val_split
        self.split_seed = split_seed
        self.balance_classes = balance_classes
        self.train_weights = train_weights
        self.shuffle_window = shuffle_window
        self.streaming = streaming

        self.on_bad_sample = on_bad_sample
        self.on_bad_shard = on_bad_shard
        self.limits = limits or Limits()
        self.cache_dir = cache_dir
        self.cache_gb = cache_gb
        self.cache_decoded = cache_decoded
        self.multiprocessing_context = multiprocessing_context
        check_arguments(self)

        self.plain_host = Host()  # drives the loaders while no Trainer does
        self._position = Position()
        self._bad_samples = BadSamples(stop_at_first=on_bad_sample == "raise")
        self._opened: Splits | None = None
        self._train_loader: EndlessLoader | None = None
        self._eval_loaders: dict[tuple[str, str | None], EvalLoader] = {}

    def __str__(self) -> str:
        """Lightning's own would open every split, and fails on loaders that are not DataLoaders."""
        named = {name: path for name in (f"{split}_dir" for split in sorted(_SPLITS)) if (path := getattr(self, name))}
        return f"{type(self).__name__}({', '.join(f'{name}={redact(str(path))}' for name, path in named.items())})"

    @property
    def num_classes(self) -> int | None:
        """The number of classes, also before `setup`. None for data without labels."""
        if self.given_num_classes or self.given_classes or self.target_type != "c2i":
            return self.given_num_classes or (len(self.given_classes) if self.given_classes else None)
        return self._splits().catalog.num_classes

    @num_classes.setter
    def num_classes(self, count: int | None) -> None:
        self.given_num_classes = count

    @property
    def classes(self) -> list[str] | None:
        """The class names in label order; for labels without names, their numbers as text."""
        if self.given_classes or self.target_type != "c2i":
            return self.given_classes
        return list(self._splits().catalog.class_list.names or map(str, range(self.num_classes or 0)))

    @classes.setter
    def classes(self, names: list[str] | None) -> None:
        self.given_classes = None if names is None else [str(name) for name in names]

    @property
    def bad_samples(self) -> list[BadSample]:
        """The bad samples that this rank has met, each once."""
        return list(self._bad_samples.found)

    def prepare_data(self) -> None:
        """Index, count and scan the data into the cache. Lightning runs this once per node, with no time limit."""
        stage = self.trainer.state.fn if self.trainer is not None else None
        if any(getattr(self, f"{split}_dir") is not None for split in _SPLITS):  # a subclass may name them in `setup`
            self._load(stage, required=False)

    def setup(self, stage: str | None = None) -> None:
        if self.trainer is not None:
            redact_saved_config(self.trainer)
            if is_fitting(self.trainer) and not has_trained(self.trainer):
                self._position.reset()  # a checkpoint's state is loaded after this
        self._load(stage, required=stage is not None)

    def train_dataloader(self) -> EndlessLoader:
        """Return the training loader. It is made anew only if an argument has been changed."""
        return self._training()

    def val_dataloader(self) -> Any:
        """Return a loader, a dict of them for named sets, or an empty list if there is nothing to validate."""
        return self._evaluate("val") if self.val_dir is not None or self.val_split else []

    def test_dataloader(self) -> Any:
        return self._evaluate("test")

    def predict_dataloader(self) -> Any:
        return self._evaluate("predict")

    def state_dict(self) -> dict[str, Any]:
        cut_short = self._position.step < self._position.stop and is_stopping(self.trainer)
        return {**self._position.state_dict(), "cut_short": cut_short}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.state.status == "running" and not is_fitting(self.trainer):
            return  # validating an old checkpoint must not turn training back
        self._position.load_state_dict(state_dict)
        if state_dict.get("cut_short") and is_fitting(self.trainer):
            reopen_epoch(self.trainer)

    def teardown(self, stage: str | None = None) -> None:
        for loader in (self._train_loader, *self._eval_loaders.values()):
            if loader is not None:
                loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def _splits(self) -> Splits:
        if self._opened is None or self._opened.arguments != data_arguments(self):
            check_arguments(self)
            self._opened = Splits(self)
        return self._opened

    def _host(self) -> Host:
        return self.plain_host if self.trainer is None else TrainerHost(self.trainer)

    def _training(self) -> EndlessLoader:
        splits, host = self._splits(), self._host()
        settings = loader_settings(self, splits, "train")
        data, loader = splits.training(self, settings.rendering.bucket_shapes), self._train_loader
        if loader is None or (loader.data, loader.settings, loader.host) != (data, settings, host):
            if loader is not None:
                loader.close()
            kind = EndlessLoader if isinstance(data, StreamedData) and not self.train_size else TrainLoader
            loader = self._train_loader = kind(data, settings, host, self._bad_samples, self._position)
        return loader

    def _evaluate(self, split: str) -> EvalLoader | dict[str | None, EvalLoader]:
        splits, host = self._splits(), self._host()
        settings, loaders = loader_settings(self, splits, split), {}
        for name, dataset in splits.evaluation(self, split).items():
            loader = self._eval_loaders.get((split, name))
            if loader is None or (loader.data, loader.settings, loader.host) != (dataset, settings, host):
                if loader is not None:
                    loader.close()
                buckets = splits.buckets(self, dataset, settings.rendering.bucket_shapes)
                loader = self._eval_loaders[split, name] = EvalLoader(
                    dataset, buckets, settings, host, self._bad_samples
                )
            loaders[name] = loader
        if not loaders:
            raise ConfigError(f"There is no {split} data. Set {split}_dir.")
        return loaders.get(None, loaders)

    def _load(self, stage: str | None, *, required: bool) -> None:
        """Open what a stage needs and plan it, so that every mistake is refused before the first step."""
        if stage is not None and stage not in _SPLITS_OF_STAGE:
            raise ConfigError(f"There is no stage {stage!r}. Use one of {list(_SPLITS_OF_STAGE)}.")
        for split in _SPLITS_OF_STAGE[stage] if stage else _SPLITS:
            named = getattr(self, f"{split}_dir") is not None or (split == "val" and self.val_split)
            if split == "train" and (named or (required and self.val_dir is None) or is_fitting(self.trainer)):
                self._training().plan()
            elif split != "train" and (named or (required and stage != "fit")):
                loaders = self._evaluate(split)
                for loader in loaders.values() if isinstance(loaders, Mapping) else [loaders]:
                    loader.plan()
