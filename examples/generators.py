"""Small generators, trained by flow matching with classifier-free guidance: on labels, captions or an image."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.utils import save_image

_WORDS, _WORDS_PER_CAPTION = 4096, 16
_SAMPLES_PER_CONDITION, _SAMPLING_STEPS, _GUIDANCE = 8, 24, 2.0


class Block(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(8, width, affine=False)
        self.modulation = nn.Linear(width, 2 * width)
        self.first = nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.modulation(context)[..., None, None].chunk(2, dim=1)
        return features + self.second(F.silu(self.first(F.silu(self.norm(features) * (1 + scale) + shift))))


class Generator(pl.LightningModule):
    """Learns the velocity from noise to images in [-1, 1], and draws a picture of samples when training ends."""

    def __init__(
        self, embed: nn.Module, shown: Tensor, null: Tensor, width: int, lr: float, picture: str, channels: int = 3
    ) -> None:
        super().__init__()
        self.embed, self.shown, self.null, self.lr, self.picture = embed, shown, null, lr, Path(picture)
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))
        self.enter, self.leave = nn.Conv2d(channels, width, 3, padding=1), nn.Conv2d(width, channels, 3, padding=1)
        self.blocks = nn.ModuleList(Block(width, dilation) for dilation in (1, 2, 1))
        self.shape: tuple[int, ...] = ()

    def forward(self, noisy: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        context, features = self.time(time[:, None]), self.enter(noisy)
        embedded = self.embed(condition)
        if embedded.ndim == features.ndim:  # a conditioning image says something of each place
            features = features + embedded
        else:
            context = context + embedded
        context = F.silu(context)
        for block in self.blocks:
            features = block(features, context)
        return self.leave(features)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, condition = batch
        self.shape = images.shape[1:]
        noise, time = torch.randn_like(images), torch.rand(len(images), device=self.device)
        loss = F.mse_loss(self(noise.lerp(images, time[:, None, None, None]), time, condition), images - noise)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    @torch.no_grad()
    def sample(self, condition: Tensor) -> Tensor:
        images = torch.randn(len(condition), *self.shape, device=self.device)
        null = self.null.to(self.device).expand_as(condition)
        for step in range(_SAMPLING_STEPS):
            time = torch.full((len(images),), step / _SAMPLING_STEPS, device=self.device)
            images += self(images, time, null).lerp(self(images, time, condition), _GUIDANCE) / _SAMPLING_STEPS
        return images

    def pictures(self) -> Tensor:
        """Return the images to draw, row by row, with a column for each condition in `shown`."""
        return self.sample(torch.cat([self.shown] * _SAMPLES_PER_CONDITION).to(self.device))

    def on_train_end(self) -> None:
        if self.trainer.is_global_zero and self.shape:
            images = self.pictures()
            enlarged = F.interpolate(images, scale_factor=max(1, 48 // images.shape[-1]))
            self.picture.parent.mkdir(parents=True, exist_ok=True)
            save_image(enlarged, self.picture, nrow=len(self.shown), normalize=True, value_range=(-1, 1))
            print(f"samples are in {self.picture}")

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class ClassToImage(Generator):
    """Draws a column for each of the first ten classes. The data's `target_dropout` gives the null label."""

    def __init__(self, num_classes: int, width: int = 48, lr: float = 3e-3, picture: str = "samples/c2i.png") -> None:
        embed = nn.Embedding(num_classes + 1, width)
        super().__init__(embed, torch.arange(min(num_classes, 10)), torch.tensor(num_classes), width, lr, picture)


def tokenize(captions: list[str]) -> Tensor:
    """Hash each word to a number; 0 pads."""
    words = [caption.lower().split()[:_WORDS_PER_CAPTION] for caption in captions]
    tokens = [[1 + zlib.crc32(word.encode()) % (_WORDS - 1) for word in row] for row in words]
    return torch.tensor([row + [0] * (_WORDS_PER_CAPTION - len(row)) for row in tokens])


class TextToImage(Generator):
    """Draws a column for each prompt. The data's `tokenizer` must be `tokenize`."""

    def __init__(self, prompts: list[str], width: int = 48, lr: float = 3e-3, picture: str = "samples/t2i.png") -> None:
        embed = nn.EmbeddingBag(_WORDS, width, mode="sum", padding_idx=0)
        super().__init__(embed, tokenize(prompts), tokenize([""])[0], width, lr, picture)


class ImageToImage(Generator):
    """Draws a column for each of the last batch's first conditioning images, which form the top row.

    The data's `paired_images` must name one `control`.
    """

    def __init__(self, width: int = 48, lr: float = 3e-3, picture: str = "samples/control.png") -> None:
        super().__init__(nn.Conv2d(3, width, 3, padding=1), torch.empty(0), torch.tensor(0.0), width, lr, picture)

    def training_step(self, batch: Any) -> Tensor:
        control = batch["control"]
        self.shown = control[:10]
        is_kept = torch.rand(len(control), 1, 1, 1, device=self.device) > 0.1  # guidance needs some without
        return super().training_step((batch["image"], control * is_kept))

    def pictures(self) -> Tensor:
        return torch.cat([self.shown.to(self.device), super().pictures()])
