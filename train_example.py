"""Train from a config: `python train_example.py fit --config configs/demo.yaml`."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
import torchvision
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from torch import Tensor, nn
from torchmetrics import SumMetric
from torchmetrics.classification import MulticlassAccuracy

import wdsmodule


def small_net(num_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 32, 1), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, num_classes))


class Classifier(pl.LightningModule):
    """An image classifier, trained with SGD under a warm-up and a cosine decay.

    Args:
        num_classes: Linked from the data.
        arch: "small", or any of torchvision's classification models.
        lr: The peak learning rate.
        weight_decay: Of SGD.
        label_smoothing: Of the loss. Leave it at 0 with a recipe that smooths its targets itself.
    """

    def __init__(
        self,
        num_classes: int,
        arch: str = "resnet50",
        lr: float = 0.1,
        weight_decay: float = 1e-4,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr, self.weight_decay = lr, weight_decay
        self.net = (
            small_net(num_classes) if arch == "small" else torchvision.models.get_model(arch, num_classes=num_classes)
        )
        self.loss = nn.CrossEntropyLoss(label_smoothing=label_smoothing)  # takes labels and soft targets alike
        # Ranks get batches of different sizes, over which torchmetrics is exact and a logged mean is not.
        self.accuracy = MulticlassAccuracy(num_classes, average="micro")
        self.samples = SumMetric()

    def forward(self, images: Tensor) -> Tensor:
        logits = self.net(images)
        return logits[0] if isinstance(logits, tuple) else logits  # Inception and GoogLeNet add auxiliary outputs

    def training_step(self, batch: Any) -> Tensor:
        images, targets = (batch["image"], batch["target"]) if isinstance(batch, dict) else batch
        loss = self.loss(self(images), targets)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def _evaluate(self, batch: Any, split: str) -> None:
        images, labels = (batch["image"], batch["target"]) if isinstance(batch, dict) else batch
        self.accuracy.update(self(images), labels)
        self.samples.update(len(labels))
        self.log(f"{split}_accuracy", self.accuracy, prog_bar=True, batch_size=len(labels))
        self.log(f"{split}_samples", self.samples, batch_size=len(labels))

    def validation_step(self, batch: Any) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any) -> Tensor:
        return self(batch["image"] if isinstance(batch, dict) else batch[0]).argmax(dim=1)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=self.weight_decay)
        steps = max(100, int(self.trainer.estimated_stepping_batches))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps, pct_start=0.05, cycle_momentum=False)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.num_classes", "model.init_args.num_classes", apply_on="instantiate")

    def after_fit(self) -> None:
        metrics = self.trainer.callback_metrics
        if self.trainer.is_global_zero and "val_accuracy" in metrics:
            print(f"validation accuracy {metrics['val_accuracy']:.4f} over {metrics['val_samples']:.0f} samples")


def main(arguments: list[str] | None = None) -> CLI:
    return CLI(
        pl.LightningModule, wdsmodule.ImageDataModule, subclass_mode_model=True, subclass_mode_data=True, args=arguments
    )


if __name__ == "__main__":
    main()
