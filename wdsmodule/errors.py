"""The error and warning types, and help with their messages."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Any

_MOST_NAME_CHARACTERS = 120
_MOST_WORD_CHARACTERS = 400  # room for a long path
_MOST_MESSAGE_CHARACTERS = 2000


class DataError(Exception):
    """The data or the settings cannot be used; the message gives the place, the finding and the remedy."""

    def __str__(self) -> str:
        return bounded(super().__str__())


class ConfigError(DataError, ValueError):
    """The arguments contradict each other or do not fit the data."""


class Ambiguous(ConfigError):
    """A sample fits two interpretations, or none. The message completes a sentence that names the sample."""

    def at(self, origin: str, key: str) -> ConfigError:
        return ConfigError(f"{origin}: sample {key!r} {self}")


class NoLabels(ConfigError):
    """The data itself declares that it has no labels."""


class ShardError(DataError):
    """A shard is damaged, changed or out of reach."""


class Changed(ShardError):
    """Data is no longer what it was when it was opened. Opening it again gives the new data."""


class SampleError(DataError):
    """One sample cannot be used, or too many cannot."""


class DiskFull(DataError, OSError):
    """There is no room for an output."""


class DataWarning(UserWarning):
    """The run goes on, but perhaps not as the user meant it to."""


def warn(message: str) -> None:
    warnings.warn(bounded(message), DataWarning, stacklevel=2)


def shortened(text: str, most: int) -> str:
    """
    >>> shortened("abcdefghijkl", 7)
    'ab...kl'
    """
    kept = (most - 3) // 2
    return text if len(text) <= most else f"{text[:kept]}...{text[-kept:]}"


def bounded(message: str) -> str:
    """Keep a cell of base64, or an embedding, from filling the log. The place and the remedy are at the two ends."""
    words = (shortened(word, _MOST_WORD_CHARACTERS) for word in message.split(" "))
    return shortened(" ".join(words), _MOST_MESSAGE_CHARACTERS)


def listed(names: Iterable[object], most: int = 20) -> str:
    """Return a list that is short enough for a message."""
    every = list(names)
    shown = ", ".join(shortened(repr(name), _MOST_NAME_CHARACTERS) for name in every[:most])
    return f"[{shown}]" + (f" and {len(every) - most:,} more" if len(every) > most else "")


_DECODING_PACKAGES = (
    "wdsmodule",
    "PIL",
    "numpy",
    "simplejpeg",
    "pillow_",
    "pi_heif",
    "jxlpy",
    "pyarrow",
    "scipy",
    "tifffile",
    "cv2",
    "imagecodecs",
)


def reraise_if_foreign(error: BaseException) -> None:
    """Raise `error` again unless a decoder raised it. A signal handler's error must not pass for a bad sample."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not package.startswith(_DECODING_PACKAGES) and package not in sys.stdlib_module_names:
            raise error


def required(module: str, needed_by: object, extra: str, package: str = "") -> Any:
    """Import a package that only some features need."""
    try:
        return import_module(module)
    except ImportError:
        package = package or module.partition(".")[0]
        remedy = f"Run `pip install {package}` (the extra wdsmodule[{extra}])"
        raise ConfigError(f"{needed_by} needs {package}. {remedy}.") from None
