"""Reading one loose file, for the backends that have them."""

from __future__ import annotations

import errno
import os
import stat

from wdsmodule.errors import ConfigError, DataError, SampleError, reraise_if_foreign
from wdsmodule.sample import Limits
from wdsmodule.storage.location import Location

_OF_THIS_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)


def read_file(path: str, most_bytes: int, limits: Limits) -> bytes:
    """Raise SampleError if the fault is the file's, and DataError if it is the machine's."""
    if not most_bytes:
        return b""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block us
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise SampleError(f"is not a regular file at {path}")
            limits.check_member(os.path.basename(path), status.st_size)
            wanted = min(status.st_size, most_bytes)
            data = os.read(descriptor, wanted)
            while len(data) < wanted and (more := os.read(descriptor, wanted - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)
    except ValueError as error:
        reraise_if_foreign(error)
        raise SampleError("has a name that no file can have") from None
    except OSError as error:
        reraise_if_foreign(error)
        if error.errno in _OF_THIS_FILE:
            raise SampleError(f"cannot be read at {path}: {error.strerror}") from None
        raise DataError(f"{path} cannot be read: {error.strerror}. Check its disk and the process's limits.") from None


def require_local(place: Location) -> None:
    if place.kind != "local":
        raise ConfigError(f"{place}: only shards are read remotely. Download it, or publish `wdsmodule pack` output.")
