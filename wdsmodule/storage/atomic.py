"""Files that appear whole or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

DRAFT_PATTERN = ".*.wdsmodule-draft"


@contextmanager
def published(path: Path) -> Iterator[BinaryIO]:
    """Give a file that takes the name `path` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(DRAFT_PATTERN.replace("*", uuid4().hex))
    try:
        with open(draft, "xb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
