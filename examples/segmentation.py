"""A small model that tells for each pixel which digit it belongs to. See configs/segmentation.yaml."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torchmetrics.classification import MulticlassJaccardIndex


class Segmenter(pl.LightningModule):
    """
    Args:
        mask_classes: The number of values that a mask may hold, with the background's.
        lr: Of Adam.
    """

    def __init__(self, mask_classes: int = 11, lr: float = 3e-3) -> None:
        super().__init__()
        self.lr = lr
        layers: list[nn.Module] = []
        for inputs, dilation in ((3, 1), (32, 2), (32, 4), (32, 2)):
            layers += [nn.Conv2d(inputs, 32, 3, padding=dilation, dilation=dilation), nn.BatchNorm2d(32), nn.ReLU()]
        self.net = nn.Sequential(*layers, nn.Conv2d(32, mask_classes, 1))
        self.overlap = MulticlassJaccardIndex(mask_classes)

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch["image"]), batch["mask"])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any]) -> None:
        self.overlap.update(self.net(batch["image"]), batch["mask"])
        self.log("val_iou", self.overlap, prog_bar=True, batch_size=len(batch["mask"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)
