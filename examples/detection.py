"""torchvision's Faster R-CNN on a small backbone. See configs/detection.yaml."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, box_iou

CHANNELS = 32
IMAGE_SIZE = 64


def _backbone() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, stride in ((3, 2), (CHANNELS, 2), (CHANNELS, 1)):
        layers += [nn.Conv2d(inputs, CHANNELS, 3, stride, padding=1), nn.BatchNorm2d(CHANNELS), nn.ReLU()]
    backbone: Any = nn.Sequential(*layers)
    backbone.out_channels = CHANNELS
    return backbone


class Detector(pl.LightningModule):
    """
    Args:
        box_classes: One more than the greatest label, since torchvision keeps 0 for the background.
        lr: Of Adam.
    """

    def __init__(self, box_classes: int = 11, lr: float = 1e-3) -> None:
        super().__init__()
        self.lr = lr
        self.net = FasterRCNN(
            _backbone(),
            box_classes,
            min_size=IMAGE_SIZE,
            rpn_anchor_generator=AnchorGenerator(((12, 24),), ((1.0, 1.5),)),
            rpn_pre_nms_top_n_train=100,
            rpn_pre_nms_top_n_test=100,
            box_roi_pool=MultiScaleRoIAlign(["0"], 4, sampling_ratio=1),
            box_batch_size_per_image=32,
        )
        self.recall = MeanMetric()

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        objects = zip(batch["boxes"], batch["boxes_labels"], strict=True)
        losses = self.net(batch["image"], [{"boxes": boxes, "labels": labels} for boxes, labels in objects])
        loss = torch.stack(list(losses.values())).sum()
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any]) -> None:
        for found, boxes, labels in zip(self.net(batch["image"]), batch["boxes"], batch["boxes_labels"], strict=True):
            is_match = (box_iou(boxes, found["boxes"]) > 0.5) & (labels[:, None] == found["labels"])
            self.recall.update((is_match & (found["scores"] > 0.5)).any(dim=1).float())
        self.log("val_recall", self.recall, prog_bar=True, batch_size=len(batch["key"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)
