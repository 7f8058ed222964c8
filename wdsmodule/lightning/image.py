"""The one DataModule implementation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import torch
from pytorch_lightning.utilities import rank_zero_info

from wdsmodule.config.class_names import whole_lines
from wdsmodule.config.sections import DEFAULT_CACHE_GB, DEFAULT_RECIPE, EVALUATION_SPLITS, SPLITS
from wdsmodule.config.split_config import RULES, Configs
from wdsmodule.dataset.class_resolver import ClassResolver
from wdsmodule.dataset.dataset import Dataset
from wdsmodule.dataset.selection import class_counts, without
from wdsmodule.errors import Changed, ConfigError, shortened
from wdsmodule.lightning import changes, checks
from wdsmodule.lightning.argument_types import (
    ClassesArgument,
    Function,
    FunctionsBySplit,
    ImageKey,
    JoinArgument,
    NamedPathArgument,
    Pairs,
    PathArgument,
    RecipeArgument,
    SizeArgument,
    TargetKeys,
    TargetTypes,
    Transforms,
)
from wdsmodule.lightning.arguments import Argument, Arguments, has_classes
from wdsmodule.lightning.base import HiddenWhenIdle
from wdsmodule.lightning.hyperparameters import WithHyperparameters, saving_class
from wdsmodule.lightning.loader_cache import LoaderCache, known_num_classes
from wdsmodule.lightning.memory import RunMemory
from wdsmodule.lightning.summary import summary
from wdsmodule.lightning.trainer import (
    TrainerDriver,
    callbacks_of,
    evaluated_split,
    give_batch_indices,
    has_trained,
    has_validation_step,
    is_finding_batch_size,
    is_fitting,
    is_running,
    is_stopping,
    mark_of_model,
    offer_state_of_other_classes,
    reopen_accumulated_step,
    reopen_epoch,
    settle_counters,
    untested_version,
)
from wdsmodule.lightning.unsaved import redact_saved_config
from wdsmodule.loading.device import map_tensors
from wdsmodule.loading.driver import Driver
from wdsmodule.loading.eval import EvalLoader
from wdsmodule.loading.train import EndlessTrainLoader, TrainLoader
from wdsmodule.sample import BadSample, Limits
from wdsmodule.sampling.samplers import Sampler
from wdsmodule.storage import open_files
from wdsmodule.storage.secrets import redact
from wdsmodule.transforms.split_recipe import normalisation_to_undo

_SPLITS_OF_STAGE = {"fit": ("val", "train"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


T = TypeVar("T")


def _splits_of(stage: str | None) -> Sequence[str]:
    """Training comes last, since counting the shards of the other splits may count training's shards too."""
    if stage is None:
        return "val", "test", "predict", "train"
    if stage not in _SPLITS_OF_STAGE:
        raise ConfigError(f"There is no stage {stage!r}. Use one of {list(_SPLITS_OF_STAGE)}.")
    return _SPLITS_OF_STAGE[stage]


class _SamplesOf:
    """`train_ds` or `val_ds`. It defines no `__set__`, so a subclass may keep something else under that name."""

    def __init__(self, split: Literal["train", "val"]) -> None:
        self._split = split

    def __get__(self, datamodule: Any, owner: type) -> Any:
        if datamodule is None:
            return self
        if not datamodule._is_named(self._split):
            return None
        if self._split == "train":
            return datamodule._prepared("train")[0].dataset
        loaders = datamodule._eval_dataloader("val")
        if isinstance(loaders, dict):
            return {name: loader.dataset for name, loader in loaders.items()}
        return loaders.dataset


class ImageDataModule(WithHyperparameters):
    """Image data. Most uses need only train_dir, val_dir, batch_size, num_workers, recipe, image_size, target_type, image_key, target_key, output, val_split and cache_dir.

    It loads images or arrays from shards, folders, tables and archives, exactly on any number of GPUs.

    These arguments may be a mapping from "train", "val", "test" and "predict", and a split that it leaves out gets the
    default: join, image_root, image_key, target_key, target_type, columns, extras, paired_images, paired_masks,
    val_filter, sample_transform and collate_fn. Within a split, target_type and target_key may differ by named set.

    Args:
        train_dir: The training data: a directory, file, pattern, URL, DataFrame or Dataset, or a list of them.
        val_dir: The validation data, in the same forms. A mapping from names gives several sets.
        batch_size: The batch size over all GPUs together. The default is 128.
        num_workers: The number of loading processes for each GPU. With 0, the training process loads.
        recipe: How an image becomes a tensor: a name, "timm:NAME", a mapping or an object. By default "trivial_augment".
        image_size: The side, or the height and width, of training and validation images. The default is the recipe's.
        target_type: "c2i" gives labels, "t2i" captions, "multilabel" several labels, "value" numbers, "none" zeros.
        image_key: The image's field or column, such as "jpg;png" or "npz:latents". A mapping to weights draws one.
        target_key: The target's field or column, such as "json:label". It may be a list, or a mapping to weights.
        output: "tuple" gives (images, targets). "dict" gives "image", "target", "key" and the extras.
        val_split: The share of train_dir to hold out for validation.
        cache_dir: Where indexes and downloads go. The default is WDSMODULE_CACHE_DIR, or the user's cache directory.
        train_crop_size: The image size in training alone. The default is the recipe's.
        val_resize_size: The short side before the validation crop. By default the recipe's margin is kept.
        val_crop_size: The image size in validation alone. The default is the recipe's.
        train_size: The samples in an epoch, over all GPUs. Each epoch goes on where the last stopped. 0 takes all.
        val_size: Validate on a fixed subset of this size, spread over the whole set. 0 takes all.
        test_dir: The test data, in the same forms as val_dir.
        predict_dir: The data to predict on, in the same forms as val_dir. It needs no labels or captions.
        per_device_batch_size: The batch size on each GPU. Give this or batch_size.
        val_batch_size: The batch size over all GPUs in validation, test and prediction. The default is training's.
        pad_evaluation: Give all evaluation batches one size, for `all_gather`. Dict batches mark repeats in "padding".
        ddp_equalize: "drop" or True leaves out the last partial batch. "pad" fills it from the epoch's start.
        seed: Seeds the order and the augmentation. The default is the checkpoint's, Lightning's global seed, or 0.
        num_classes: The number of classes. By default it is read from the data.
        classes: The class names in label order, a mapping between names and labels, or a file. By default the data's.
        random_erasing_p: The probability of erasing a box from a training image. The default is the recipe's.
        train_transform: Replaces the recipe in training. It gets a PIL image. A list or dict gives several views.
        val_transform: Replaces the recipe in evaluation. By default a train_transform serves, without its random steps.
        target_transform: A function that is applied to each label or caption.
        image_root: The directory that a table's file names start from, or a mapping from splits to directories.
        exif_transpose: Whether to turn images as their EXIF orientation says. By default they are turned.
        image_mode: "stored" keeps a file's channels and depth, channels first, and treats the result as an array.
        columns: Further entries of dict batches by name, such as labels, masks or boxes. Each is a Column or a mapping.
        extras: Short for columns of the kind "plain", each of which is named by its key.
        paired_images: Short for columns of the kind "image", such as {"control": "cond.png"}.
        paired_masks: Short for columns of the kind "mask", such as {"mask": "mask.png"}.
        join: Other data that gives each sample more fields by its key: a path or a Join, or a list of them.
        sample_transform: A function that changes each sample's dict, in the workers.
        collate_fn: A function that makes a batch from a list of sample dicts, in the workers.
        tokenizer: A function that turns a batch's list of captions into its target, in the workers.
        caption_separator: Splits a text into several captions, of which training draws one.
        target_dropout: The probability of training on the empty caption, or on the extra label num_classes.
        stored_augmentations: Whether each array's first axis holds augmented copies, of which training draws one.
        keep_classes: Use only these classes, given by name or label. They keep their labels.
        train_filter: Conditions that training samples must meet, such as "json:aesthetic >= 5".
        val_filter: Conditions that validation and test samples must meet. {"val": ...} leaves the test set whole.
        predict_filter: Conditions that samples to predict on must meet.
        exclude: The keys of samples to leave out, or a file with one on each line. All others stay as they were.
        split_by: A field, such as a patient's id, whose groups val_split keeps whole.
        fold: Which of the 1 / val_split parts validates, from 0. Without predict_dir, it is predicted on too.
        split_seed: Seeds val_split. It is separate from seed, so that runs share their validation set.
        sampler: What draws training's samples: a WeightedSampler, ClassBalancedSampler or GroupSampler, or a mapping.
        balance_classes: Whether to train on every class equally often. It stands for ClassBalancedSampler().
        train_weights: Mix the entries of train_dir in these proportions.
        shuffle_window: Shuffle within this many samples. By default local data is shuffled as a whole.
        streaming: True reads training shards front to back, without an index. By default that is a last resort.
        webdataset: True accepts only shards, and False only loose files. By default both are detected.
        allow: The names of doubts to go on in spite of, such as ["overlap"]. Each error gives its name.
        on_bad_sample: "warn" replaces or leaves out a sample that cannot be read. "raise" stops.
        on_changed_resume: "continue" goes on from a checkpoint with other data, or in mid-epoch with other settings.
        on_bad_shard: "raise" stops at a damaged shard. "warn" uses the samples that are whole.
        limits: Bounds on the size of images, files and compressed shards, and on waiting for a server.
        storage_options: Options for fsspec, such as {"anon": True}. Write a secret as "${NAME}".
        cache_gb: How many GiB of downloaded shards, decoded pixels and JPEG entry points to keep.
        cache_decoded: Whether to keep crops that never change in the cache, so that they are decoded only once.
        multiprocessing_context: How workers start: "fork", "spawn" or "forkserver". It overrides `set_start_method`.
    """  # noqa: E501, since `--help` takes its heading from the first line alone

    batch_size: int | None
    per_device_batch_size: int | None
    # These stay None in the signatures. Where a config changes the class, LightningCLI keeps every earlier value.
    _defaults: ClassVar[dict[str, Any]] = {"recipe": DEFAULT_RECIPE, "exif_transpose": True}
    train_ds = _SamplesOf("train")
    val_ds = _SamplesOf("val")

    def __init__(
        self,
        train_dir: PathArgument | None = None,
        val_dir: NamedPathArgument | None = None,
        batch_size: int | None = None,
        num_workers: int = 4,
        *,
        # with the first four, all that most people need
        recipe: RecipeArgument | None = None,
        image_size: SizeArgument | None = None,
        target_type: TargetTypes = "c2i",
        image_key: ImageKey | dict[str, ImageKey | None] | None = None,
        target_key: TargetKeys | None = None,
        output: Literal["tuple", "dict"] = "tuple",
        val_split: float = 0.0,
        cache_dir: str | Path | None = None,
        # sizes
        train_crop_size: SizeArgument | None = None,
        val_resize_size: int | None = None,
        val_crop_size: SizeArgument | None = None,
        train_size: int = 0,
        val_size: int = 0,
        # further splits, and batches
        test_dir: NamedPathArgument | None = None,
        predict_dir: NamedPathArgument | None = None,
        per_device_batch_size: int | None = None,
        val_batch_size: int | None = None,
        pad_evaluation: bool = False,
        ddp_equalize: bool | Literal["drop", "pad"] = "drop",
        seed: int | None = None,
        # what a sample becomes
        num_classes: int | None = None,
        classes: ClassesArgument | None = None,
        random_erasing_p: float | None = None,
        train_transform: Transforms | None = None,
        val_transform: Transforms | None = None,
        target_transform: Function | None = None,
        image_root: str | dict[str, str | Path] | Path | None = None,
        exif_transpose: bool | None = None,
        image_mode: Literal["rgb", "stored"] = "rgb",
        columns: dict[str, Any] | None = None,
        extras: list[str] | dict[str, list[str] | None] | None = None,
        paired_images: Pairs | dict[str, Pairs | None] | None = None,
        paired_masks: Pairs | dict[str, Pairs | None] | None = None,
        join: JoinArgument | None = None,
        sample_transform: FunctionsBySplit | Function | None = None,
        collate_fn: FunctionsBySplit | Function | None = None,
        tokenizer: Callable[[list[str]], Any] | None = None,
        caption_separator: str | None = None,
        target_dropout: float = 0.0,
        stored_augmentations: bool = False,
        # which samples are used, and how often
        keep_classes: list[int | str] | None = None,
        train_filter: str | list[str] | None = None,
        val_filter: str | list[str] | dict[str, str | list[str] | None] | None = None,
        predict_filter: str | list[str] | None = None,
        exclude: list[str] | str | Path | None = None,
        split_by: str | None = None,
        fold: int | None = None,
        split_seed: int = 0,
        sampler: Sampler | dict[str, Any] | None = None,
        balance_classes: bool = False,
        train_weights: list[float] | None = None,
        shuffle_window: int | None = None,
        streaming: bool | None = None,
        webdataset: bool | None = None,
        # faults and resources
        allow: list[str] | str | None = None,
        on_bad_sample: Literal["warn", "raise"] = "warn",
        on_bad_shard: Literal["warn", "raise"] = "raise",
        on_changed_resume: Literal["raise", "continue"] = "raise",
        limits: Limits | None = None,
        storage_options: dict[str, Any] | None = None,
        cache_gb: float = DEFAULT_CACHE_GB,
        cache_decoded: bool = False,
        multiprocessing_context: str | None = None,
    ) -> None:
        given = locals()
        super().__init__()
        self._arguments = Arguments({name: given[name] for name in RULES}, self._defaults)
        self._begin_hyperparameters(inspect.currentframe())
        self._loaders = LoaderCache()
        self._memory = RunMemory(self._arguments, self._loaders)
        self._evaluated_model = ""  # the mark of the model that a checkpoint was last loaded into for evaluation
        self._trained_model = ""
        self._is_set_up = False
        self.plain_driver = Driver()  # drives the loaders while no Trainer does
        self._checked_configs()

    if TYPE_CHECKING:  # each argument is an attribute too

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Make the DataModule of a checkpoint again. That of a preset comes back as that preset."""
        kind = cls
        if cls is ImageDataModule:
            kind, checkpoint_path = saving_class(checkpoint_path, cls, kwargs.get("weights_only"))
        return super(ImageDataModule, kind).load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def __str__(self) -> str:
        """Lightning's own would open every split, and fails on loaders that are not DataLoaders."""
        paths = {f"{split}_dir": self._arguments[f"{split}_dir"] for split in sorted(SPLITS)}
        shown = [f"{name}={shortened(redact(str(path)), 200)}" for name, path in paths.items() if path is not None]
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def num_classes(self) -> int | None:
        """The number of classes, also before `setup`. None for data without labels."""
        configs = self._checked_configs()
        if configs["train"].classes.classes:
            return len(self.classes or ())
        known = known_num_classes(configs["train"])
        if known or not has_classes(configs):
            return known
        return self._from_classes(configs, lambda class_resolver: class_resolver.num_classes)

    @num_classes.setter
    def num_classes(self, count: int | None) -> None:
        Argument("num_classes").__set__(self, count)

    @property
    def classes(self) -> list[str] | None:
        """The class names in label order; for labels without names, their numbers as text."""
        configs = self._checked_configs()
        given = configs["train"].classes.classes
        if given and not (whole_lines(given) and any(map(self._is_named, SPLITS))):
            return list(given)
        if not has_classes(configs):
            return None
        names = self._from_classes(configs, lambda class_resolver: class_resolver.class_list.names)
        return list(names or map(str, range(self.num_classes or 0)))

    @classes.setter
    def classes(self, names: ClassesArgument | None) -> None:
        Argument("classes").__set__(self, names)

    @property
    def column_classes(self) -> dict[str, list[str]]:
        """The class names of each further column of labels, in label order, as far as they are known."""
        return self._loaders.splits(self._checked_configs()).column_classes.names()

    @property
    def class_counts(self) -> list[int] | None:
        """The number of training samples of each class, in label order. None for data without labels."""
        configs = self._checked_configs()
        if not configs["train"].reading.has_classes:
            return None
        datasets = None if configs["train"].paths.streaming else self._loaders.splits(configs).training()
        if datasets is None:
            raise ConfigError("A stream's classes cannot be counted. Leave streaming unset, and run `wdsmodule index`.")
        whole = Dataset([part for dataset in datasets for part in dataset.parts])
        return class_counts(without(whole, configs["train"].selection.exclude), self.num_classes or 0)

    @property
    def bad_samples(self) -> list[BadSample]:
        """The bad samples that this rank has met, each once."""
        return list(self._loaders.bad_samples.found)

    def prepare_data(self) -> None:
        """Index, count and scan the data into the cache. Lightning runs this once per node, with no time limit."""
        stage = self.trainer.state.fn if self.trainer is not None else None
        self._arguments.is_batch_size_searched = is_finding_batch_size(self.trainer)
        self._leave_earlier_run()
        with self._loaders.gathering_doubts():
            for split in _splits_of(stage):
                if self._is_named(split):  # a subclass may name them in `setup`
                    self._prepared(split)

    def setup(self, stage: str | None = None) -> None:
        """Open what a stage needs and schedule it, so that every mistake is refused before the first step."""
        if self.trainer is not None:
            redact_saved_config(self.trainer)
            self._is_set_up = True
            # The batch size finder takes itself off the Trainer while it searches, so this cannot be asked later.
            self._arguments.is_batch_size_searched = is_finding_batch_size(self.trainer)
            self._leave_earlier_run()
            self._loaders.class_lists.is_training |= is_fitting(self.trainer)
            offer_state_of_other_classes(self.trainer)
        self._set_up_splits(stage)

    def _set_up_splits(self, stage: str | None) -> None:
        summaries = []
        splits = [split for split in _splits_of(stage) if self._is_named(split) or self._is_required(split, stage)]
        with self._loaders.gathering_doubts():
            for split in splits:
                for loader in self._prepared(split):
                    loader.schedule()
                    summaries.append(summary(split, loader, self._loaders.settled_num_classes(loader.rendering.config)))
        if summaries:
            rank_zero_info("\n".join(reversed(summaries)))
        open_files.close_all()

    def _leave_earlier_run(self) -> None:
        """Drop what was decided for another model. This run's checkpoint is loaded after `setup`."""
        if not is_running(self.trainer):
            return
        model, split = mark_of_model(self.trainer), evaluated_split(self.trainer)
        if is_fitting(self.trainer) and not has_trained(self.trainer):
            self._loaders.position.reset()
            self._memory.begin_run(has_same_model=model == self._trained_model)
        elif self._memory.evaluated and split and model == self._evaluated_model:
            self._memory.evaluate(self._memory.evaluated, split)
        elif self._memory.evaluated:
            self._memory.leave_evaluation()
        if has_trained(self.trainer) and not self._memory.evaluated:
            self._memory.keep_run()
        if is_fitting(self.trainer) and self._trained_model:
            self._loaders.forget_data()  # which may have been added to or corrected since the last fit

    def train_dataloader(self) -> TrainLoader | EndlessTrainLoader:
        """Return the training loader. It is made anew only if an argument has been changed."""
        if is_running(self.trainer) and not is_fitting(self.trainer) and not self._is_named("train"):
            return []  # type: ignore[return-value]  # DeepSpeed asks for it even to validate
        self._loaders.class_lists.is_training |= evaluated_split(self.trainer) is None
        return self._train_loader()

    def val_dataloader(self) -> EvalLoader | dict[str, EvalLoader] | list[EvalLoader]:
        """Return a loader, a dict of them for named sets, or an empty list if there is nothing to validate."""
        return self._eval_dataloader("val") if self._is_named("val") else []

    def _lacks_validation(self) -> bool:
        """Say whether to hide `val_dataloader` from the Trainer, which warns if it returns an empty list.

        Before `setup`, it stays visible if the model has a `validation_step`, or Lightning would warn of its lack.
        """
        is_ours = type(self).val_dataloader is ImageDataModule.val_dataloader
        if not is_ours or not is_fitting(self.trainer) or self._is_named("val"):
            return False
        return self._is_set_up or not has_validation_step(self.trainer)

    def test_dataloader(self) -> EvalLoader | dict[str, EvalLoader]:
        return self._eval_dataloader("test")

    def predict_dataloader(self) -> EvalLoader | dict[str, EvalLoader]:
        """Without predict_dir, return the loader of the samples that val_split holds out."""
        return self._eval_dataloader("predict")

    def denormalize(self, images: Any) -> Any:
        """Undo the normalisation of an image, a batch or its views, and return values in [0, 1] to show or save."""
        settings = self._checked_configs()["train"].images
        has_training = self._is_named("train")
        has_evaluation = any(map(self._is_named, EVALUATION_SPLITS))
        normalisation = normalisation_to_undo(settings, has_training=has_training, has_evaluation=has_evaluation)
        if has_training:
            self._loaders.doubts.settle(checks.of_denormalize(self._arguments.configs()["train"], normalisation))

        def undone(view: torch.Tensor) -> torch.Tensor:
            mean, std = torch.tensor([normalisation.mean, normalisation.std], device=view.device)[..., None, None]
            return (view * std + mean).clamp(0, 1)

        return map_tensors(images, undone)

    def state_dict(self) -> dict[str, Any]:
        position = self._loaders.position
        cut_short = position.step < position.stop and is_stopping(self.trainer)
        return {**position.state_dict(), "cut_short": cut_short, **self._memory.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaders.class_lists.restore(state_dict.get("classes"), evaluated_split(self.trainer))
        if split := evaluated_split(self.trainer):
            self._evaluated_model = mark_of_model(self.trainer)
            self._memory.evaluate(state_dict, split)
            return
        self._loaders.position.load_state_dict(state_dict)
        configs, drawn = self._arguments.configs(), self._loaders.held_out_state() or {}
        holds_out_others = drawn.get("units") != (state_dict.get("held out") or drawn).get("units")
        self._memory.resume(state_dict, by_user=not is_running(self.trainer))
        if is_fitting(self.trainer):
            self._loaders.class_lists.is_training = True
            self._loaders.doubts.settle(untested_version(self.trainer))
            settle_counters(self.trainer, state_dict)
            reopen_accumulated_step(self.trainer, self._loaders.position)
            if state_dict.get("cut_short"):
                reopen_epoch(self.trainer)
            if self._arguments.configs() != configs or (drawn and holds_out_others):
                rank_zero_info("wdsmodule: the checkpoint has decided what was not set.")
                self._set_up_splits("fit")

    def teardown(self, stage: str | None = None) -> None:
        if stage == "fit" and self.trainer is not None:
            self._trained_model = mark_of_model(self.trainer)
            self._memory.end_run()
        self._loaders.close()
        self._is_set_up = self._arguments.is_batch_size_searched = False

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()
        if isinstance(exception, Changed):
            self._loaders.forget_data()

    def _checked_configs(self) -> Configs:
        configs = self._arguments.configs()
        self._loaders.doubts.allow = configs["train"].checking.allow
        self._loaders.doubts.settle(checks.of_arguments(configs["train"]))
        return configs

    def _from_classes(self, configs: Configs, ask: Callable[[ClassResolver], T]) -> T:
        """Ask the data, or else a checkpoint: where a model is only evaluated, its training data may be gone."""
        of_checkpoint = self._loaders.class_lists.by_checkpoint(self._loaders.splits(configs))
        has_labelled_data = any(map(self._is_named, ("train", "val", "test")))
        evaluated = evaluated_split(self.trainer) or self._loaders.class_lists.evaluated_split
        split = self._stored_split(evaluated or ("train" if has_labelled_data else "predict"))
        try:
            return ask(self._loaders.labelled(configs, split).class_resolver)
        except ConfigError:
            if of_checkpoint is None:
                raise
            return ask(of_checkpoint.class_resolver)

    def _train_loader(self) -> TrainLoader | EndlessTrainLoader:
        if self._arguments.is_batch_size_searched:
            self._keep_batch_within_data()
        with self._loaders.gathering_doubts():
            loader = self._loaders.for_training(self._checked_configs(), self._driver())
            self._loaders.doubts.settle(self._memory.doubts_of_training())
        self._memory.settled()
        if is_fitting(self.trainer):
            self._memory.state()  # its first call reads data, which a signal handler that saves a checkpoint must not
        loader.compared_order = self._loaders.position.order_of_checkpoint
        return loader

    def _keep_batch_within_data(self) -> None:
        """Lightning's batch size finder doubles the batch past the data's size before it looks at that size."""
        loader = self._loaders.for_training(self._checked_configs(), self._driver())
        if (most := loader.largest_batch()) < loader.batch_size:
            self.batch_size = most

    def _driver(self) -> Driver:
        return self.plain_driver if self.trainer is None else TrainerDriver(self.trainer)

    def _stored_split(self, split: str) -> str:
        """Return the split whose data `split` reads: without predict_dir, prediction reads the held-out samples."""
        is_out_of_fold = split == "predict" and self._arguments["predict_dir"] is None and self._arguments["val_split"]
        if is_out_of_fold and self._arguments["predict_filter"]:
            raise ConfigError("Without predict_dir, all held-out samples are predicted on. Unset predict_filter.")
        return "val" if is_out_of_fold else split

    def _is_named(self, split: str) -> bool:
        return self._arguments[f"{split}_dir"] is not None or (split == "val" and bool(self._arguments["val_split"]))

    def _is_required(self, split: str, stage: str | None) -> bool:
        """Say whether it is an error that a split is not named."""
        if split == "train":
            return is_fitting(self.trainer) or (stage is not None and self._arguments["val_dir"] is None)
        return stage not in (None, "fit")

    def _prepared(self, split: str) -> Sequence[TrainLoader | EndlessTrainLoader | EvalLoader]:
        """Open a split, and return the loaders that can be made by now."""
        stored = self._stored_split(split)
        if split == evaluated_split(self.trainer) and self._is_named(stored):
            self._loaders.splits(self._checked_configs()).open_sources(stored)
            return []  # the class list may yet come from a checkpoint
        if split == "train":
            return [self._train_loader()]
        return list(self._loaders.for_evaluation(self._checked_configs(), self._driver(), stored).values())

    def _eval_dataloader(self, split: str) -> EvalLoader | dict[str, EvalLoader]:
        configs, stored = self._checked_configs(), self._stored_split(split)
        with self._loaders.gathering_doubts():
            loaders = self._loaders.for_evaluation(configs, self._driver(), stored)
        if split == evaluated_split(self.trainer):  # `setup` had to wait for the checkpoint's class list
            splits = self._loaders.labelled(configs, stored)
            self._loaders.doubts.settle(changes.of_evaluation(self._memory.of_weights, splits, configs[stored]))
            for loader in loaders.values():
                classes = None if split == "predict" else self._loaders.settled_num_classes(loader.rendering.config)
                rank_zero_info(summary(stored, loader, classes))
        for loader in loaders.values():
            loader.passes = self._loaders.predictions if split == "predict" else None
            if split == "predict" and is_running(self.trainer) and callbacks_of(self.trainer, "BasePredictionWriter"):
                give_batch_indices(self.trainer, loader)
        if None in loaders:  # a single set, without a name
            return loaders[None]
        return {name: loader for name, loader in loaders.items() if name is not None}


_validation = HiddenWhenIdle(ImageDataModule.val_dataloader, ImageDataModule._lacks_validation)
ImageDataModule.val_dataloader = _validation  # type: ignore[method-assign,assignment]
for _name in RULES.keys() - vars(ImageDataModule).keys():
    setattr(ImageDataModule, _name, Argument(_name))
