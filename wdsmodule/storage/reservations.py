"""Notes by which running jobs tell each other what they need of a cache."""

from __future__ import annotations

import os
import re
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from wdsmodule.storage.atomic import published
from wdsmodule.storage.locks import is_alive, this_process

_NAME = re.compile(r"([0-9a-f]{12}-\d+)\.[0-9a-f]{8}")


class Reservation:
    """Lasts as long as this object and its process. A copy in another process reserves nothing."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"{this_process()}.{uuid4().hex[:8]}"
        weakref.finalize(self, _withdraw, self._path, os.getpid())

    def name(self, names: Iterable[str]) -> None:
        """Replace it by `names`, the most urgent first."""
        with suppress(OSError), published(self._path) as file:
            file.write("\n".join(names).encode())


def _withdraw(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            path.unlink()


def reserved(directory: Path, lifetime_s: float) -> dict[str, int]:
    """Return each reserved name's earliest place in any reservation. Those of other machines hold for `lifetime_s`."""
    places: dict[str, int] = {}
    for path in directory.glob("*"):
        if (match := _NAME.fullmatch(path.name)) is None:
            continue
        with suppress(OSError):
            alive = is_alive(match[1])
            if alive is False or (alive is None and time.time() - path.stat().st_mtime > lifetime_s):
                path.unlink()
                continue
            for place, name in enumerate(path.read_text().split()):
                places[name] = min(place, places.get(name, place))
    return places
