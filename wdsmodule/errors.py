"""The error and warning types, and help with their messages."""

from __future__ import annotations

import warnings
from collections.abc import Iterable


class DataError(Exception):
    """The data or the settings cannot be used; the message gives the place, the finding and the remedy."""


class ConfigError(DataError, ValueError):
    """The arguments contradict each other or do not fit the data."""


class Ambiguous(ConfigError):
    """A sample has two readings. The message completes a sentence that names the sample."""

    def at(self, origin: str, key: str) -> ConfigError:
        return ConfigError(f"{origin}: sample {key!r} {self}")


class ShardError(DataError):
    """A shard is damaged, changed or out of reach."""


class SampleError(DataError):
    """One sample cannot be used, or too many cannot."""


class DataWarning(UserWarning):
    """The run goes on, but perhaps not as the user meant it to."""


def warn(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def listed(names: Iterable[object], most: int = 20) -> str:
    """Return a list that is short enough for a message."""
    every = list(names)
    return repr(every[:most]) + (f" and {len(every) - most:,} more" if len(every) > most else "")
