"""The bytes of a tar, and a directory of shards with its manifest."""

from __future__ import annotations

import tarfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zlib import adler32

from wdsmodule.errors import SampleError
from wdsmodule.formats.sidecars import MANIFEST, directory_sidecar, write_manifest
from wdsmodule.formats.tar_members import BLOCK
from wdsmodule.storage.location import literal
from wdsmodule.storage.service import Access
from wdsmodule.writing.workspace import Workspace

END_OF_TAR = bytes(2 * BLOCK)
_MODE_AND_OWNER = b"0000444\0" + b"0000000\0" * 2
_HEADER_END = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_NAME_BYTES = 100


def member(name: str, data: bytes) -> list[bytes]:
    """Return a member with no time or owner. `tarfile` spends more on a header than on copying a photo."""
    if len(data) >= 8**11:
        raise SampleError(f"has {len(data):,} bytes in one field, more than a plain tar holds")
    padding = bytes(-len(data) % BLOCK)
    if len(name) > _NAME_BYTES or not name.isascii():
        header = tarfile.TarInfo(name)
        header.size, header.mode = len(data), 0o444
        return [header.tobuf(tarfile.PAX_FORMAT), data, padding]
    start = name.encode().ljust(_NAME_BYTES, b"\0") + _MODE_AND_OWNER + b"%011o\0" % len(data) + b"00000000000\0"
    checksum = (adler32(start + b" " * 8 + _HEADER_END) & 0xFFFF) - 1  # the sum of these ASCII bytes
    return [start + b"%06o\0 " % checksum + _HEADER_END, data, padding]


@dataclass(frozen=True)
class Shard:
    path: Path  # in the workspace, until the shard is moved into the output
    samples: int
    size: int  # without the end of the tar
    digest: str

    def close(self) -> None:
        with open(self.path, "r+b") as file:
            file.seek(self.size)
            file.write(END_OF_TAR)
            file.truncate()


def files_of_shards(
    workspace: Workspace, directory: Path, pattern: str, shards: Sequence[Shard], **about: Any
) -> dict[Path, Path]:
    """Close the shards, and return the source of each file of `directory`. `about` goes into the manifest."""
    files, listing = {}, []
    for number, shard in enumerate(shards):
        shard.close()
        files[directory / (pattern % number)] = shard.path
        listing.append([pattern % number, shard.samples, shard.size + len(END_OF_TAR), shard.digest])
    files[directory / MANIFEST] = workspace.new_file(".json")
    write_manifest(files[directory / MANIFEST], listing, **about)
    return files


def listed_as_ours(directory: Path, present: Collection[Path], *, by_sample_writer: bool) -> set[str]:
    """Return the names of the files that we wrote, by the manifest of an earlier output.

    A manifest of `wdsmodule index` has no digests, so the shards that it lists do not count as ours.
    """
    listing = directory_sidecar(literal(str(directory)), Access())
    if by_sample_writer:
        return {MANIFEST, *listing.counts} if listing.made_from else set()
    unchanged = (path.name for path in present if listing.sizes.get(path.name) == path.stat().st_size)
    return {MANIFEST, *(name for name in unchanged if name in listing.digests)}
