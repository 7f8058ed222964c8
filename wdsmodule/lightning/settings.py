"""A DataModule's arguments, regrouped into what one split's loader needs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from wdsmodule.lightning.checks import crop_sizes, recipe_of
from wdsmodule.lightning.splits import Splits
from wdsmodule.loading.loader import LoaderSettings
from wdsmodule.loading.planning import OrderSettings
from wdsmodule.loading.rendering import Rendering

if TYPE_CHECKING:
    from wdsmodule.lightning.image import ImageDataModule


def loader_settings(dm: ImageDataModule, splits: Splits, split: str) -> LoaderSettings:
    recipe, training = recipe_of(dm.recipe), split == "train"
    train_crop, val_resize, val_crop = crop_sizes(dm)
    by_recipe = training and dm.train_transform is None
    needs_count = dm.target_dropout or (by_recipe and (recipe.mixup_alpha or recipe.cutmix_alpha))
    rendering = Rendering(
        recipe=recipe,
        training=training,
        crop_size=train_crop if training else val_crop,
        resize_size=train_crop if training else val_resize,
        erasing_p=recipe.default_erasing_p if dm.random_erasing_p is None else dm.random_erasing_p,
        transform=dm.train_transform if training else dm.val_transform,
        target_type=dm.target_type,
        target_transform=dm.target_transform,
        tokenizer=dm.tokenizer,
        target_dropout=dm.target_dropout,
        num_classes=dm.num_classes if training and needs_count else None,
        stored_augmentations=dm.stored_augmentations,
        exif_transpose=dm.exif_transpose,
        as_dict=dm.output == "dict",
        limits=dm.limits,
    )
    store = splits.catalog.options.cache.bounded
    order = OrderSettings(
        batch_size=dm.batch_size,
        per_device_batch_size=dm.per_device_batch_size,
        seed=None if dm.seed is None else int(dm.seed),
        size=int({"train": dm.train_size, "val": dm.val_size}.get(split, 0)),
        pad=dm.ddp_equalize == "pad",
        weights=tuple(map(float, dm.train_weights)) if dm.train_weights else None,
        balance_classes=dm.balance_classes,
        repeats=recipe.repeats if by_recipe else 1,
        shuffle_window=dm.shuffle_window,
        cache_bytes=store.limit,
    )
    return LoaderSettings(
        order, rendering, dm.num_workers, dm.multiprocessing_context, store if dm.cache_decoded else None
    )
