"""A small model that learns from groups to place like images near each other. See configs/embedding.yaml."""

from __future__ import annotations

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric

MARGIN = 0.3


class Embedder(pl.LightningModule):
    """Trains on the hardest triplets of each batch, which needs several samples of each label in it.

    Args:
        lr: Of Adam.
    """

    def __init__(self, lr: float = 2e-3) -> None:
        super().__init__()
        self.lr = lr
        layers: list[nn.Module] = []
        for inputs, stride in ((3, 1), (32, 2)):
            layers += [nn.Conv2d(inputs, 32, 3, stride, padding=1), nn.BatchNorm2d(32), nn.ReLU()]
        self.net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 16))
        self.precision_at_1 = MeanMetric()

    def _distances(self, images: Tensor) -> Tensor:
        embeddings = nn.functional.normalize(self.net(images))
        return 1 - embeddings @ embeddings.T

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        distances, is_alike = self._distances(images), labels[:, None] == labels
        farthest_alike = distances.masked_fill(~is_alike, 0).amax(dim=1)
        nearest_other = distances.masked_fill(is_alike, 2).amin(dim=1)
        loss = (farthest_alike - nearest_other + MARGIN).relu().mean()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        """The batch is its own gallery."""
        images, labels = batch
        nearest = self._distances(images).fill_diagonal_(2).argmin(dim=1)
        self.precision_at_1.update((labels[nearest] == labels).float())
        self.log("val_precision_at_1", self.precision_at_1, prog_bar=True, batch_size=len(labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)
