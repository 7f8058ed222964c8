"""A small model that doubles an image's resolution. See configs/super_resolution.yaml."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError


class Upscaler(pl.LightningModule):
    """
    Args:
        lr: Of Adam.
    """

    def __init__(self, lr: float = 2e-3) -> None:
        super().__init__()
        self.lr = lr
        widening = [nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()]
        self.net = nn.Sequential(*widening, nn.Conv2d(64, 3 * 4, 3, padding=1), nn.PixelShuffle(2))
        self.error, self.bicubic_error = MeanAbsoluteError(), MeanAbsoluteError()

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        loss = nn.functional.l1_loss(self.net(batch["image"]), batch["sharp"])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any]) -> None:
        self.error.update(self.net(batch["image"]), batch["sharp"])
        enlarged = nn.functional.interpolate(batch["image"], scale_factor=2, mode="bicubic")
        self.bicubic_error.update(enlarged, batch["sharp"])
        self.log("val_error", self.error, prog_bar=True, batch_size=len(enlarged))
        self.log("val_bicubic_error", self.bicubic_error, prog_bar=True, batch_size=len(enlarged))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)
