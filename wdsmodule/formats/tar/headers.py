"""One pass over a tar's headers.

`tarfile` is several times slower, and takes a shard that was cut between two members for a whole one.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from zlib import adler32, crc32

from wdsmodule.formats.names import is_media
from wdsmodule.storage.records import ReadAt

BLOCK = 512
_ZEROS = bytes(BLOCK)
_MAX_EXTENDED_HEADER = 16 << 20
_MAX_PADDING = 4 << 20  # more zeros than any blocking factor gives are the unwritten rest of a download
_PLAIN_FILE = ord("0")
_MOST_LINKS_IN_A_ROW = 40
# Type flags.
_FILE = b"0\x007"
_LINK = b"12"
_SYMLINK = b"2"
_WITHOUT_DATA = b"123456"
_EXTENDED = b"xXLKg"
_GLOBAL = b"g"
_SPARSE = b"S"

Member = tuple[bytes, int, int, int]  # name, offset of the data, its size, CRC-32 of the header before it


@dataclass
class Members:
    members: list[Member] = field(default_factory=list)
    problem: str | None = None  # completes a sentence that begins with the shard's name
    cut_member: bytes | None = None


class BadTar(Exception):
    """The message completes a sentence that begins with the shard's name."""

    def __init__(self, problem: str, cut_member: bytes | None = None) -> None:
        super().__init__(problem)
        self.cut_member = cut_member


def ends_inside(name: bytes) -> BadTar:
    return BadTar(f"is truncated: it ends inside {_shown(name)}", name)


def not_a_tar(head: bytes) -> str:
    """Say what a file is whose first block is no tar header."""
    start = head.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not head:
        return "is an empty file"
    if start.startswith(b"<") and (b"html" in start or b"<body" in start):
        return "is an HTML page, probably a sign-in or error page that a downloader saved"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, which `git lfs pull` replaces with the shard"
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        return "is compressed with zstd, which has to be undone first (`zstd -d`, or a `pipe:` command)"
    if head.startswith(b"PK\x03\x04"):
        return "is a zip archive, not a tar"
    return f"is not a tar, or is truncated or damaged in its first header (it begins with {head[:16]!r})"


def _number(digits: bytes) -> int:
    try:
        return int(digits.rstrip(b"\0"), 8)
    except ValueError:
        if digits[0] == 0x80:  # GNU's base 256, for 8 GiB and more
            return int.from_bytes(digits[1:], "big")
        return int(digits.partition(b"\0")[0].strip() or b"0", 8)


def _size(header: bytes) -> int:
    """Return the size that a header states, or -1 if it is no valid header."""
    checksum = header[148:156]
    try:
        stated = int(checksum.strip(b"\0 "), 8)
        size = _number(header[124:136])
    except ValueError:
        return -1
    # Adler-32's low half is one more than the sum of the bytes, modulo 65521: the checksum, at C speed.
    if ((adler32(header) & 0xFFFF) - (adler32(checksum) & 0xFFFF) + 256 - stated) % 65521 == 0:
        return size
    signed = sum(memoryview(header[:148] + header[156:]).cast("b")) + 256
    return size if signed == stated else -1


def _extended(kind: int, data: bytes) -> dict[bytes, bytes]:
    """Read what a GNU or PAX header says of the next member."""
    if kind in b"LK":
        return {b"path" if kind in b"L" else b"linkpath": data.partition(b"\0")[0]}
    values, start = {}, 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        end = start + int(data[start:space])
        if not space < end <= len(data) or data[end - 1] != 10:
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        values[key], start = value.partition(b"\0")[0], end
    return values


def _after_end_marker(read_at: ReadAt, marker: int, size: int) -> int | None:
    """Return where the next of several tars that were joined with `cat` begins, or None if none follows."""
    at, following = marker, None
    while following is None and at < size and (chunk := read_at(1 << 16, at)):
        if chunk.count(0) < len(chunk):
            following = at = at + (len(chunk) - len(chunk.lstrip(b"\0"))) // BLOCK * BLOCK
        else:
            at += len(chunk)
    if at - marker > _MAX_PADDING:
        raise BadTar(f"is truncated: it holds only zeros from byte {marker:,}, as an unfinished download does")
    if following is not None and following - marker < 2 * BLOCK:
        raise BadTar(f"is damaged: the header at byte {marker:,} is blank")
    return following


def _no_header(block: bytes, at: int, size: int) -> BadTar:
    if at == 0:
        return BadTar(not_a_tar(block))
    if len(block) < BLOCK:
        return BadTar(f"is truncated: it ends at byte {min(size, at + len(block)):,} without the end-of-archive marker")
    return BadTar(f"is damaged: there is no valid header at byte {at:,}")


def _full_name(header: bytes, extended: dict[bytes, bytes]) -> bytes:
    name = extended.get(b"path") or header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0" and b"path" not in extended:
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def read_members(read_at: ReadAt, size: int, link_targets: list[bytes]) -> Iterator[Member]:
    """Yield the files and links of a tar, reading forwards only. Raise BadTar at the first thing that is wrong.

    A link has the offset -1, and its target is appended to `link_targets`.
    """
    at = 0
    extended: dict[bytes, bytes] = {}
    while True:
        header = read_at(BLOCK, at) if at < size else b""
        if header == _ZEROS and not extended:
            following = _after_end_marker(read_at, at, size)
            if following is None:
                return
            at = following
            continue
        length = _size(header) if len(header) == BLOCK else -1
        if length < 0:
            raise _no_header(header, at, size)
        kind = header[156]
        at += BLOCK
        if kind == _PLAIN_FILE and not extended and not header[345] and at + length <= size:  # nearly every member
            yield header[:100].partition(b"\0")[0], at, length, crc32(header)
            at += length + -length % BLOCK
            continue
        try:
            if kind in _EXTENDED:
                if length > _MAX_EXTENDED_HEADER:
                    raise ValueError
                if kind not in _GLOBAL and at + length <= size and len(data := read_at(length, at)) == length:
                    extended.update(_extended(kind, data))
                at += length + -length % BLOCK
                continue
            length = int(extended.get(b"size", length))
            if length < 0:
                raise ValueError
        except ValueError:
            raise BadTar(f"is damaged: the extended header before byte {at:,} is malformed") from None
        name = _full_name(header, extended)
        if kind in _SPARSE or any(key.startswith(b"GNU.sparse") for key in extended):
            raise BadTar(f"holds {_shown(name)} as a sparse file, which `tar` without --sparse avoids")
        if kind in _WITHOUT_DATA:
            length = 0
        if at + length > size:
            raise ends_inside(name)
        if kind in _FILE:
            yield name, at, length, crc32(header)
        elif kind in _LINK:
            target = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
            link_targets.append(posixpath.join(posixpath.dirname(name), target) if kind in _SYMLINK else target)
            yield name, -1, 0, 0
        at += length + -length % BLOCK
        extended = {}


def walk(read_at: ReadAt, size: int) -> Members:
    """List the files of a tar, with links resolved, up to its end or to the first thing that is wrong."""
    found = Members()
    link_targets: list[bytes] = []
    try:
        found.members.extend(read_members(read_at, size, link_targets))
    except BadTar as error:
        found.problem, found.cut_member = str(error), error.cut_member
    if link_targets:
        _resolve(found.members, link_targets)
    return found


def _resolve(members: list[Member], link_targets: list[bytes]) -> None:
    """Give each link its target's data. One that leads out of the archive keeps the offset -1."""
    links = dict(zip((place for place, member in enumerate(members) if member[1] < 0), link_targets, strict=True))
    places = {posixpath.normpath(member[0]): place for place, member in enumerate(members)}
    for place in links:
        target: int | None = place
        for _ in range(_MOST_LINKS_IN_A_ROW):
            if target is None or target not in links:
                break
            target = places.get(posixpath.normpath(links[target]))
        if target is not None:
            members[place] = (members[place][0], *members[target][1:])


def _shown(name: bytes) -> str:
    return repr(name.decode(errors="replace"))


def with_inner_tars(outer: Members, read_at: ReadAt) -> Members:
    """Read a tar that holds only tars as if each were a folder, as ImageNet's original training set is."""
    visible = [member for member in outer.members if not posixpath.basename(member[0]).startswith(b".")]
    tars = [member for member in visible if member[0].lower().endswith(b".tar") and member[1] >= 0]
    if not tars or any(is_media(os.fsdecode(member[0])) for member in visible):
        return outer
    found = Members(problem=outer.problem)
    for name, start, size, _ in tars:
        inner = walk(partial(_read_within, read_at, start, size), size)
        if inner.problem:
            found.problem = found.problem or f"holds {_shown(name)}, which {inner.problem}"
        for own_name, offset, length, check in inner.members:
            path = name[: -len(b".tar")] + b"/" + own_name.removeprefix(b"./")
            found.members.append((path, offset if offset < 0 else start + offset, length, check))
    return found


def _read_within(read_at: ReadAt, start: int, length: int, size: int, offset: int) -> bytes:
    return read_at(max(0, min(size, length - offset)), start + offset)
