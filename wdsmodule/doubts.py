"""Doubts: signs that the data or the arguments do not mean what the user thinks.

A check is a plain function that yields doubts, and never decides what becomes of them. `ENDINGS` and `allow` do.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from wdsmodule.errors import ConfigError, bounded, warn

log = logging.getLogger("wdsmodule")

# "argument": refused until an argument says what is meant. "allow": refused, and often only `allow` can settle it.
Ending = Literal["argument", "allow"]

# docs/doubts.md explains each name.
ENDINGS: dict[str, Ending] = {
    # splits
    "overlap": "allow",
    "unclear_split": "argument",
    "mixed_splits": "allow",
    "stored_folds": "allow",
    # lost data
    "lost_samples": "allow",
    "unread_sidecar": "allow",
    # labels
    "guessed_classes": "argument",
    "guessed_target": "argument",
    "odd_labels": "argument",
    "class_count": "argument",
    "unlisted_shards": "argument",
    # joins and pairs
    "unmatched_join": "allow",
    "stale_join": "allow",
    "reused_keys": "allow",
    "unclear_pair": "allow",
    "mask_values": "allow",
    "unclear_boxes": "allow",
    # other values
    "deep_images": "allow",
    "unmoved_arrays": "allow",
    # arguments
    "unclear_selection": "allow",
    "idle_argument": "allow",
    "unlike_transforms": "allow",
    # runs
    "no_process_group": "allow",
    "changed_evaluation": "allow",
    "changed_training": "allow",
    "inexact_resume": "allow",
}


@dataclass(frozen=True)
class Doubt:
    name: str  # what `allow` takes, such as "overlap"
    finding: str  # the place, and what was seen there
    remedy: str  # the arguments that settle it

    def __str__(self) -> str:
        return bounded(f"{self.finding} {self.remedy}".strip())

    def at(self, place: str) -> Doubt:
        """Complete a finding that was written as the rest of a sentence."""
        return replace(self, finding=f"{place} {self.finding}")


@dataclass(frozen=True)
class Remark:
    """A line for the log, where nothing is wrong."""

    text: str


Notice = Doubt | Remark | str  # plain text is a warning of something that only costs time or space


class DoubtError(ConfigError):
    """Lists all refused doubts, so that the user can mend them all before the next start."""

    def __str__(self) -> str:
        return str(self.args[0])  # each doubt is cut to length by itself


class Doubts:
    """Decides whether each doubt of one DataModule or command is refused or allowed."""

    def __init__(
        self,
        allow: Collection[str] = (),
        *,
        ignored: Collection[str] = (),
        is_command: bool = False,
        only_collects: bool = False,
    ) -> None:
        self.allow = allow
        self._ignored = ignored  # as if they were allowed, though the user has not said so
        self.only_collects = only_collects  # as `inspect` does, to list them in its report
        self._is_command = is_command
        self._met: dict[Notice, None] = {}
        self._refused: list[Doubt] | None = None  # the refusals that a `gathered` block has put off so far

    @property
    def found(self) -> list[Doubt]:
        """The doubts that were met and are not allowed."""
        return [notice for notice in self._met if isinstance(notice, Doubt)]

    def settle(self, notices: Iterable[Notice]) -> None:
        """Refuse each doubt that is not allowed. Anything else is told once."""
        with self.gathered() as refused:
            for notice in notices:
                if isinstance(notice, Doubt) and (notice.name in self.allow or notice.name in self._ignored):
                    continue
                if isinstance(notice, Doubt) and not self.only_collects:
                    refused.append(notice)
                elif notice not in self._met:
                    self._tell(notice)
                self._met[notice] = None

    def _tell(self, notice: Notice) -> None:
        if isinstance(notice, Remark):
            log.warning(bounded(notice.text))
        elif isinstance(notice, str):
            warn(notice)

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

    def _refusal(self, refused: Sequence[Doubt]) -> DoubtError:
        distinct = list(dict.fromkeys(refused))
        if len(distinct) == 1:
            return DoubtError(f"{distinct[0]}{self.offer(distinct)}")
        lines = [f"There are {len(distinct)} doubts about the data.", *(f"- {doubt}" for doubt in distinct)]
        return DoubtError("\n".join([*lines, self.offer(distinct).strip()]).strip())

    def offer(self, doubts: Sequence[Doubt]) -> str:
        """Say how to allow the doubts that no other argument settles. A command has few of those other arguments."""
        needed = [doubt.name for doubt in doubts if self._is_command or ENDINGS[doubt.name] != "argument"]
        if not needed:
            return ""
        names = list(dict.fromkeys([*self.allow, *needed]))
        way = f"pass --allow {' '.join(names)}" if self._is_command else f"set allow={names}"
        return f" To go on as it is, {way}."
