"""Latent diffusion in small: encode images and captions once, then train a generator on what was stored.

The two encoders have no weights, so that nothing is downloaded. A VAE and a text model would take their places.
"""

from __future__ import annotations

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from examples.generators import Generator, tokenize

_PATCH = 2
_LATENT_CHANNELS = _PATCH * _PATCH
_TEXT_WIDTH = 32


def encode_images(images: Tensor) -> Tensor:
    return F.pixel_unshuffle(images.mean(dim=1, keepdim=True), _PATCH)


def decode_latents(latents: Tensor) -> Tensor:
    return F.pixel_shuffle(latents, _PATCH).expand(-1, 3, -1, -1)


def encode_captions(captions: list[str]) -> Tensor:
    """Give each word a fixed pattern of waves, and add those of a caption."""
    words = tokenize(captions)[..., None]
    return (torch.sin(words * torch.arange(1, _TEXT_WIDTH + 1)) * (words > 0)).sum(dim=1)


class Encoder(pl.LightningModule):
    """Run with `predict` and a SampleWriter."""

    def predict_step(self, batch: tuple[Tensor, list[str]]) -> dict[str, Tensor]:
        images, captions = batch
        return {"latents": encode_images(images), "text": encode_captions(captions)}


class LatentTextToImage(Generator):
    """Draws a column for each prompt. The data's image is the stored latent, and its target the stored text."""

    def __init__(
        self, prompts: list[str], width: int = 64, lr: float = 3e-3, picture: str = "samples/latent.png"
    ) -> None:
        embed, null = nn.Linear(_TEXT_WIDTH, width), torch.zeros(_TEXT_WIDTH)
        super().__init__(embed, encode_captions(prompts), null, width, lr, picture, _LATENT_CHANNELS)

    def pictures(self) -> Tensor:
        return decode_latents(super().pictures())
