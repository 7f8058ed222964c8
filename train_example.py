"""Train from a config: `python train_example.py fit --config configs/demo.yaml`."""

from __future__ import annotations

import os
import warnings
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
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


def network(arch: str, num_classes: int, *, pretrained: bool) -> nn.Module:
    if arch.startswith("timm:"):
        import timm

        return timm.create_model(arch.removeprefix("timm:"), pretrained=pretrained, num_classes=num_classes)
    if pretrained:
        raise ValueError(f"Only timm's models start from pretrained weights. Set arch to 'timm:{arch}' or the like.")
    return small_net(num_classes) if arch == "small" else torchvision.models.get_model(arch, num_classes=num_classes)


def set_names(paths: Any) -> list[str]:
    """Return a suffix for the metrics of each validation or test set. A single set needs none."""
    return [f"/{name}" for name in paths] if isinstance(paths, dict) else [""]


class Classifier(pl.LightningModule):
    """An image classifier, trained with SGD under a warm-up and a cosine decay.

    Args:
        num_classes: Linked from the data.
        arch: "small", any of torchvision's classification models, or "timm:NAME".
        lr: The peak learning rate.
        weight_decay: Of SGD.
        label_smoothing: Of the loss. Leave it at 0 with a recipe that smooths its targets itself.
        pretrained: Start from the published weights of a timm model.
    """

    def __init__(
        self,
        num_classes: int,
        arch: str = "resnet50",
        lr: float = 0.1,
        weight_decay: float = 1e-4,
        label_smoothing: float = 0.0,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.hparams["num_classes"] = num_classes  # Lightning 2.5.0 saves None for an argument that is linked
        self.lr, self.weight_decay = lr, weight_decay
        self.net = network(arch, num_classes, pretrained=pretrained)
        self.loss = nn.CrossEntropyLoss(label_smoothing=label_smoothing)  # takes labels and soft targets alike

    def forward(self, images: Tensor) -> Tensor:
        logits = self.net(images)
        return logits[0] if isinstance(logits, tuple) else logits  # Inception and GoogLeNet add auxiliary outputs

    def training_step(self, batch: Any) -> Tensor:
        images, targets = (batch["image"], batch["target"]) if isinstance(batch, dict) else batch
        loss = self.loss(self(images), targets)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def setup(self, stage: str) -> None:
        """Give each validation or test set metrics of its own."""
        if stage == "predict":
            return
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        self.set_names = set_names(data.test_dir if stage == "test" else data.val_dir)
        classes = self.hparams["num_classes"]
        # Ranks get batches of different sizes, over which torchmetrics is exact and a logged mean is not.
        self.accuracies = nn.ModuleList(MulticlassAccuracy(classes, average="micro") for _ in self.set_names)
        self.samples = nn.ModuleList(SumMetric() for _ in self.set_names)

    def _evaluate(self, batch: Any, split: str, set_number: int) -> None:
        images, labels = (batch["image"], batch["target"]) if isinstance(batch, dict) else batch
        accuracy: Any = self.accuracies[set_number]
        samples: Any = self.samples[set_number]
        accuracy.update(self(images), labels)
        samples.update(len(labels))
        name = self.set_names[set_number]
        self.log(f"{split}_accuracy{name}", accuracy, prog_bar=True, batch_size=len(labels), add_dataloader_idx=False)
        self.log(f"{split}_samples{name}", samples, batch_size=len(labels), add_dataloader_idx=False)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val", dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test", dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        return self(batch["image"] if isinstance(batch, dict) else batch[0]).argmax(dim=1)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=self.weight_decay)
        steps = max(100, int(self.trainer.estimated_stepping_batches))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps, pct_start=0.05, cycle_momentum=False)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data", "model.init_args.num_classes", self.num_classes, apply_on="instantiate")

    def num_classes(self, data: wdsmodule.ImageDataModule) -> int | None:
        """A model that is only evaluated has its checkpoint's classes, and the training data may be gone."""
        checkpoint = self.config[self.subcommand].get("ckpt_path")
        if self.subcommand == "fit" or not checkpoint or not os.path.isfile(checkpoint):
            return data.num_classes
        saved = torch.load(checkpoint, map_location="meta", weights_only=True).get("hyper_parameters", {})
        return saved.get("num_classes") or data.num_classes

    def after_fit(self) -> None:
        metrics = self.trainer.callback_metrics
        for name in getattr(self.model, "set_names", []):
            if self.trainer.is_global_zero and f"val_accuracy{name}" in metrics:
                accuracy, samples = metrics[f"val_accuracy{name}"], metrics[f"val_samples{name}"]
                print(f"validation{name} accuracy {accuracy:.4f} over {samples:.0f} samples")


def main(arguments: list[str] | None = None) -> CLI:
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch has deprecated
    return CLI(
        pl.LightningModule,
        wdsmodule.ImageDataModule,
        subclass_mode_model=True,
        subclass_mode_data=True,
        save_config_kwargs={"overwrite": True},  # a requeued job, and a prediction, use the directory of their fit
        args=arguments,
    )


def end_process_group() -> None:
    """Lightning leaves Gloo's threads running, and one that still frees a tensor aborts the exiting process."""
    is_gloo = dist.get_backend() == "gloo"
    gloo = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu")) if is_gloo else None
    dist.destroy_process_group()
    del gloo  # last, since in torch 2.7 the group would hold the GIL while it waits for those threads


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        end_process_group()
