"""Progressive resizing: small crops in the first epochs, and larger ones later."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl


class ProgressiveResizing(pl.Callback):
    """Changes the training crop between epochs.

    Args:
        sizes: The crop size from each of some epochs on.
    """

    def __init__(self, sizes: dict[int, int]) -> None:
        self.sizes = sizes

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # Here and not at the epoch's end, so that every checkpoint after the last batch holds the new size.
        if trainer.is_last_batch and trainer.current_epoch + 1 in self.sizes:
            trainer.datamodule.train_crop_size = self.sizes[trainer.current_epoch + 1]
