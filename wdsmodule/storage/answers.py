"""What one of a node's ranks has asked a server or a disk, shared with the others."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from wdsmodule.storage.atomic import published
from wdsmodule.storage.locks import is_alive, this_process, turn_at
from wdsmodule.storage.records import Damaged, Records, no_rows, opened

_FRESH_S = 600


class Answers:
    """Values are plain data. A question that fails is not remembered."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._known: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": {}}

    def for_good(self, key: str, ask: Callable[[], Any]) -> Any:
        """Return an answer that cannot change, as `key` names all that it depends on."""
        return self._answer(key, lambda earlier: ask(), lambda stored: True)

    def for_this_start(
        self, key: str, ask: Callable[[Any], Any], *, suffices: Callable[[Any], bool] = lambda value: True
    ) -> Any:
        """Return an answer that may change between runs. `ask` gets the last one, or None."""
        if key in self._known and not suffices(self._known[key]):
            del self._known[key]
        return self._answer(key, ask, lambda stored: _is_as_good_as_asking(stored) and suffices(stored["value"]))

    def forget(self, key: str) -> None:
        self._known.pop(key, None)
        with suppress(OSError):
            (self.directory / key).unlink()

    def _answer(self, key: str, ask: Callable[[Any], Any], holds: Callable[[dict[str, Any]], bool]) -> Any:
        if key not in self._known:
            with ExitStack() as stack:
                with suppress(OSError):  # without a cache, each rank asks for itself
                    stack.enter_context(turn_at(self.directory / f"{key}.turn"))
                stored = self._load(key)
                if stored is None or not holds(stored):
                    stored = {"value": ask(stored and stored["value"]), "by": this_process(), "at": time.time()}
                    self._store(key, stored)
            self._known[key] = stored["value"]
        return self._known[key]

    def _load(self, key: str) -> dict[str, Any] | None:
        with suppress(Damaged), opened(str(self.directory / key)) as (read_at, size):
            return Records.load(read_at, size).about
        return None

    def _store(self, key: str, stored: dict[str, Any]) -> None:
        with suppress(OSError), published(self.directory / key) as file:
            Records.write(no_rows(stored), file.write)


def _is_as_good_as_asking(stored: dict[str, Any]) -> bool:
    """Another process, which still runs, got it lately and after this one had started."""
    if stored["by"] == this_process() or not is_alive(stored["by"]):
        return False
    return stored["at"] >= max(_started_at(), time.time() - _FRESH_S)


def _started_at() -> float:
    if sys.platform != "linux":
        return psutil.Process().create_time()
    # The boot time, from which psutil counts, is known only to a second.
    since_boot_s = psutil.Process().create_time() - psutil.boot_time()
    return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot_s)
