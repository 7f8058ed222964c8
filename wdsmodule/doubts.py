"""Doubts: signs that the data or the arguments do not mean what the user thinks.

A check is a plain function that yields doubts, and never decides what becomes of them. `ENDINGS` and `allow` do.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from wdsmodule.errors import ConfigError, bounded, warn

Ending = Literal["refuse", "warn"]

# docs/doubts.md explains each name.
ENDINGS: dict[str, Ending] = {
    # splits
    "overlap": "warn",
    "unclear_split": "warn",
    "stored_folds": "warn",
    # files that are not read
    "unread_files": "warn",
    "unread_sidecar": "warn",
    "imagenet_size": "warn",
    # labels
    "guessed_classes": "warn",
    "guessed_target": "warn",
    "odd_labels": "warn",
    "class_count": "warn",
    "unlisted_shards": "warn",
    "foreign_shards": "refuse",
    "labels_from_one": "refuse",
    "splits_as_classes": "refuse",
    # joins and pairs
    "unmatched_join": "warn",
    "stale_join": "warn",
    "reused_keys": "warn",
    "unclear_pair": "warn",
    "mask_values": "warn",
    # other values
    "deep_images": "warn",
    "text_encoding": "warn",
    "uneven_values": "warn",
    # arguments
    "unclear_selection": "warn",
    "idle_argument": "warn",
    "unlike_transforms": "warn",
    "unmoved_arrays": "warn",
    # runs
    "inexact_stream": "warn",
    "no_process_group": "warn",
    "changed_evaluation": "warn",
    "changed_training": "warn",
    "inexact_resume": "warn",
}


@dataclass(frozen=True)
class Doubt:
    name: str  # what `allow` takes, such as "overlap"
    finding: str  # the place, and what was seen there
    remedy: str  # the arguments that settle it

    def __str__(self) -> str:
        return bounded(f"{self.finding} {self.remedy}".strip())

    @property
    def is_refused(self) -> bool:
        return ENDINGS[self.name] == "refuse"

    def at(self, place: str) -> Doubt:
        """Complete a finding that was written as the rest of a sentence."""
        return replace(self, finding=f"{place} {self.finding}")


Notice = Doubt | str  # plain text tells of something that only costs time or space


class DoubtError(ConfigError):
    """Lists all refused doubts, so that the user can mend them all before the next start."""

    def __str__(self) -> str:
        return str(self.args[0])  # each doubt is cut to length by itself


class Doubts:
    """Decides whether each doubt of one DataModule or command is refused, warned of or allowed."""

    def __init__(self, allow: Collection[str] | None = None, *, only_collects: bool = False) -> None:
        self.allow = allow  # None for a command, which has no such argument
        self.only_collects = only_collects  # as `inspect` does, to list them in its report
        self._met: dict[Notice, None] = {}
        self._refused: list[Doubt] | None = None  # the refusals that a `gathered` block has put off so far

    @property
    def found(self) -> list[Doubt]:
        """The doubts that were met and are not allowed."""
        return [notice for notice in self._met if isinstance(notice, Doubt) and not self._is_allowed(notice)]

    def settle(self, notices: Iterable[Notice]) -> None:
        """Refuse each doubt, or warn of it once, unless it is allowed."""
        with self.gathered() as refused:
            for notice in notices:
                is_new = notice not in self._met
                self._met[notice] = None
                if isinstance(notice, str):
                    if is_new:
                        warn(notice)
                elif self.only_collects or self._is_allowed(notice):
                    continue
                elif notice.is_refused:
                    refused.append(notice)
                elif is_new:
                    warn(f"{notice}{self._offer([notice])}")

    @contextmanager
    def gathered(self) -> Iterator[list[Doubt]]:
        """Put off refusals until the outermost such block ends.

        The refusals replace any ConfigError that ends the block sooner, since the doubts may have caused that error.
        """
        if self._refused is not None:
            yield self._refused
            return
        refused: list[Doubt] = []
        self._refused = refused
        try:
            yield refused
        except ConfigError as error:
            if refused:
                raise self._refusal(refused) from error
            raise
        finally:
            self._refused = None
        if refused:
            raise self._refusal(refused)

    def _is_allowed(self, doubt: Doubt) -> bool:
        return doubt.name in (self.allow or ())

    def _refusal(self, refused: Sequence[Doubt]) -> DoubtError:
        distinct = list(dict.fromkeys(refused))
        if len(distinct) == 1:
            return DoubtError(f"{distinct[0]}{self._offer(distinct)}")
        lines = [f"There are {len(distinct)} doubts about the data.", *(f"- {doubt}" for doubt in distinct)]
        return DoubtError("\n".join([*lines, self._offer(distinct).strip()]).strip())

    def _offer(self, doubts: Sequence[Doubt]) -> str:
        if self.allow is None:
            return ""
        names = list(dict.fromkeys([*self.allow, *(doubt.name for doubt in doubts)]))
        return f" To go on as it is, set allow={names}."
