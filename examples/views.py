"""A small model that learns without labels to match two views of an image. See configs/views.yaml."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from examples.embedding import Embedder

TEMPERATURE = 0.2


class ViewMatcher(Embedder):
    """It is validated as an `Embedder` is, with labels that training has not seen."""

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        views, _ = batch
        first, second = (nn.functional.normalize(self.net(view)) for view in views)
        loss = nn.functional.cross_entropy(first @ second.T / TEMPERATURE, torch.arange(len(first), device=self.device))
        self.log("train_loss", loss, prog_bar=True)
        return loss
