"""An earlier release of this package as a contender."""

from __future__ import annotations

import importlib
import io
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path
from typing import Any

RELEASE = "caf8df6"


def unpack_release(folder: Path, commit: str = RELEASE) -> None:
    """Take it from the history of the clone that this file lies in."""
    repository = Path(__file__).parents[1]
    archive = subprocess.run(
        ["git", "archive", commit, "wdsmodule"], cwd=repository, stdout=subprocess.PIPE, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as members:
        members.extractall(folder, filter="data")


@cache  # a second import would load the compiled kernels again
def released_datamodule(folder: Path) -> Any:
    """Import it in the place of today's package. Call this only in a process that is given over to it."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "wdsmodule"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    return importlib.import_module("wdsmodule").ImageDataModule
