"""What every layer shares: samples, limits and the error types."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, fields

GIB = 1 << 30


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


@dataclass(slots=True)
class Sample:
    """One undecoded sample. A field that the reader did not ask for is present and empty."""

    origin: str
    key: str
    fields: dict[str, bytes]
    folder: str | None = None  # the class folder that it lies in
    note: str | None = None  # something to tell the user once


@dataclass(frozen=True, slots=True)
class BadSample:
    """A sample that could not be used: its shard, folder or table, its name there, and why."""

    origin: str
    key: str
    reason: str

    def __str__(self) -> str:
        return f"{self.origin}: sample {self.key!r} {self.reason}"


@dataclass(frozen=True)
class Limits:
    """Bounds on what input may cost.

    Args:
        max_pixels: Larger images are bad samples. The default is the size at which Pillow refuses.
        max_member_gb: Larger files, tar members and arrays are bad samples. In GiB.
        max_expanded_gb: A compressed shard that expands to more is a bad shard. In GiB.
        timeout_s: How long an HTTP server may stay silent.
        retries: How often a request that makes no progress is repeated.
    """

    max_pixels: int = 178_956_970
    max_member_gb: float = 1.0
    max_expanded_gb: float = 32.0
    timeout_s: float = 30.0
    retries: int = 8

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value < 0 or (value == 0 and field.name != "retries"):
                raise ConfigError(f"limits.{field.name} is {value}. Give a positive number.")

    def check_member(self, name: str, size: int) -> None:
        if size > self.max_member_gb * GIB:
            raise SampleError(
                f"has {size:,} bytes in {name!r}, over the limit of {self.max_member_gb:g} GiB. "
                "Raise limits.max_member_gb to read it"
            )
