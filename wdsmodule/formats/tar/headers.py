"""One pass over a tar's headers.

`tarfile` is several times slower, and takes a shard that was cut between two members for a whole one.
"""

from __future__ import annotations

import posixpath
from dataclasses import dataclass, field
from zlib import adler32, crc32

from wdsmodule.storage.records import ReadAt

BLOCK = 512
_ZEROS = bytes(BLOCK)
_MAX_EXTENDED_HEADER = 16 << 20
_MAX_PADDING = 4 << 20  # more zeros than any blocking factor gives are the unwritten rest of a download
_PLAIN_FILE = ord("0")
_FILE, _LINK, _WITHOUT_DATA, _EXTENDED = b"0\x007", b"12", b"123456", b"xXLKg"

Member = tuple[bytes, int, int, int]  # name, offset of the data, its size, CRC-32 of the header before it


@dataclass
class Contents:
    members: list[Member] = field(default_factory=list)
    problem: str | None = None  # completes a sentence that begins with the shard's name
    cut_member: bytes | None = None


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


def _skip_zeros(read_at: ReadAt, start: int, size: int) -> int:
    """Return the first block from `start` that is not all zeros. Tars joined with `cat` go on there."""
    while start < size and (chunk := read_at(1 << 16, start)):
        if chunk.count(0) < len(chunk):
            return start + (len(chunk) - len(chunk.lstrip(b"\0"))) // BLOCK * BLOCK
        start += len(chunk)
    return size


def walk(read_at: ReadAt, size: int) -> Contents:
    """List the files of a tar, with links resolved, up to its end or to the first thing that is wrong."""
    contents, links = Contents(), {}
    members, at = contents.members, 0
    extended: dict[bytes, bytes] = {}
    while True:
        header = read_at(BLOCK, at) if at < size else b""
        if header == _ZEROS and not extended:
            after = _skip_zeros(read_at, at, size)
            if after - at > _MAX_PADDING:
                contents.problem = f"is truncated: it holds only zeros from byte {at:,}, as an unfinished download does"
            elif after < size and after - at < 2 * BLOCK:
                contents.problem = f"is damaged: the header at byte {at:,} is blank"
            elif after < size:
                at = after
                continue
            break
        length = _size(header) if len(header) == BLOCK else -1
        if length < 0:
            if at == 0:
                contents.problem = not_a_tar(header)
            elif len(header) < BLOCK:
                contents.problem = f"is truncated: it ends at byte {size:,} without the end-of-archive marker"
            else:
                contents.problem = f"is damaged: there is no valid header at byte {at:,}"
            break
        kind = header[156]
        at += BLOCK
        if kind == _PLAIN_FILE and not extended and not header[345] and at + length <= size:  # nearly every member
            members.append((header[:100].partition(b"\0")[0], at, length, crc32(header)))
            at += length + -length % BLOCK
            continue
        try:
            if kind in _EXTENDED:
                if length > _MAX_EXTENDED_HEADER:
                    raise ValueError
                if kind not in b"g" and at + length <= size:
                    extended.update(_extended(kind, read_at(length, at)))
                at += -(-length // BLOCK) * BLOCK
                continue
            if extended and (length := int(extended.get(b"size", length))) < 0:
                raise ValueError
        except ValueError:
            contents.problem = f"is damaged: the extended header before byte {at:,} is malformed"
            break
        name = extended.get(b"path") or header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0" and b"path" not in extended:
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        if kind in b"S" or (extended and any(key.startswith(b"GNU.sparse") for key in extended)):
            contents.problem = f"holds {_shown(name)} as a sparse file, which `tar` without --sparse avoids"
            break
        if kind in _WITHOUT_DATA:
            length = 0
        if at + length > size:
            contents.problem, contents.cut_member = f"is truncated: it ends inside {_shown(name)}", name
            break
        if kind in _FILE:
            members.append((name, at, length, crc32(header)))
        elif kind in _LINK:
            target = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
            links[len(members)] = posixpath.join(posixpath.dirname(name), target) if kind in b"2" else target
            members.append((name, -1, 0, 0))
        at += -(-length // BLOCK) * BLOCK
        if extended:
            extended = {}
    if links:
        _resolve(members, links)
    return contents


def _resolve(members: list[Member], links: dict[int, bytes]) -> None:
    """Give each link its target's data. One that leads out of the archive keeps the offset -1."""
    places = {posixpath.normpath(member[0]): place for place, member in enumerate(members)}
    for place in links:
        target: int | None = place
        for _ in range(40):
            if target is None or target not in links:
                break
            target = places.get(posixpath.normpath(links[target]))
        if target is not None:
            members[place] = (members[place][0], *members[target][1:])


def _shown(name: bytes) -> str:
    return repr(name.decode(errors="replace"))
