"""Tokenizing captions in the workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from wdsmodule.errors import required

_UNSET_LENGTH = 1 << 20  # transformers reports a huge limit for a tokenizer that has none


class HuggingFaceTokenizer:
    """Pads and cuts captions to one length with a `transformers` tokenizer.

    Args:
        name: A model on the Hub, or a folder.
        max_length: The number of tokens for each caption. The default is the model's limit.
    """

    def __init__(self, name: str, max_length: int | None = None) -> None:
        transformers = required("transformers", f"The tokenizer {name!r}", "transformers")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.max_length = max_length
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def __call__(self, captions: list[str]) -> dict[str, torch.Tensor]:
        return _padded(self.tokenizer, captions, self.max_length)


def _padded(tokenizer: Any, captions: list[str], max_length: int | None) -> dict[str, torch.Tensor]:
    bounded = max_length is not None or tokenizer.model_max_length < _UNSET_LENGTH
    padding = "max_length" if bounded else "longest"
    return dict(tokenizer(captions, padding=padding, truncation=bounded, max_length=max_length, return_tensors="pt"))


def tokenize(tokenizer: Callable[[list[str]], Any], captions: list[str]) -> Any:
    if hasattr(tokenizer, "model_max_length"):  # a bare Hugging Face tokenizer would return ragged lists
        return _padded(tokenizer, captions, None)
    tokens = tokenizer(captions)
    return {name: _tensor(value) for name, value in tokens.items()} if isinstance(tokens, Mapping) else _tensor(tokens)


def _tensor(tokens: Any) -> Any:
    """Make a tensor of rows that have one length, and leave anything else as it is."""
    if isinstance(tokens, (list, np.ndarray)):
        try:
            return torch.as_tensor(np.asarray(tokens))
        except (ValueError, TypeError):
            pass
    return tokens
