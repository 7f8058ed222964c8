"""One pass over a tar's headers, and which of its members form one sample.

`tarfile` is several times slower, and takes a shard that was cut between two members for a whole one.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from zlib import adler32, crc32

from wdsmodule.formats.names import SAFETENSORS, alternatives, field_kind, is_hidden, is_media, is_media_field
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

Group = tuple[bytes, dict[bytes, Member]]  # a key and its fields

_METADATA = re.compile(rb"__[^/]*__(/|$)")  # what the webdataset library passes over
_MOST_VIEWS = 16  # more images than this under one key are separate files with dots in their names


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


def _not_a_tar(head: bytes) -> str:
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
        return BadTar(_not_a_tar(block))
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
    listing = Members()
    link_targets: list[bytes] = []
    try:
        listing.members.extend(read_members(read_at, size, link_targets))
    except BadTar as error:
        listing.problem, listing.cut_member = str(error), error.cut_member
    if link_targets:
        _resolve(listing.members, link_targets)
    return listing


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
    listing = Members(problem=outer.problem)
    for name, start, size, _ in tars:
        inner = walk(partial(_read_within, read_at, start, size), size)
        if inner.problem:
            listing.problem = listing.problem or f"holds {_shown(name)}, which {inner.problem}"
        for inner_name, offset, length, check in inner.members:
            path = name[: -len(b".tar")] + b"/" + inner_name.removeprefix(b"./")
            listing.members.append((path, offset if offset < 0 else start + offset, length, check))
    return listing


def _read_within(read_at: ReadAt, start: int, length: int, size: int, offset: int) -> bytes:
    return read_at(max(0, min(size, length - offset)), start + offset)


def as_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


@lru_cache(maxsize=1024)
def _is_hidden_folder(folder: bytes) -> bool:
    return any(is_hidden(as_text(part)) for part in folder.split(b"/")) or bool(_METADATA.match(folder))


def key_and_field(name: bytes, *, in_hidden_folders: bool = False) -> tuple[bytes, bytes] | None:
    """Cut a name at the first dot of its last part. Litter and names without a dot give None."""
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot <= base or name.endswith((b"/", b"Thumbs.db", b"desktop.ini")):
        return None
    if base and not in_hidden_folders and _is_hidden_folder(name[:base]):
        return None
    return name[:dot], name[dot + 1 :].lower()


def group_members(contents: Members, main_field: str | None) -> tuple[list[Group], str | None]:
    """Return the whole samples in stored order, and what is wrong with the shard."""
    groups, repeated = _by_key(contents.members, in_hidden_folders=False)
    if not groups:  # the whole data set may have been packed from under a hidden folder
        groups, repeated = _by_key(contents.members, in_hidden_folders=True)
    problem = contents.problem
    if problem and groups:
        cut = key_and_field(contents.cut_member or b"")
        if cut:
            groups = [group for group in groups if group[0] != cut[0]]
        elif len(groups) > 1 and groups[-1][1].keys() < groups[-2][1].keys():
            groups.pop()
    if repeated:
        problem = problem or f"has a duplicate key, {as_text(next(iter(repeated)))!r}"
        # Copies with equal fields are whole samples; otherwise there is no telling which copy a member is from.
        shapes: dict[bytes, set[frozenset[bytes]]] = {}
        for key, members in groups:
            shapes.setdefault(key, set()).add(frozenset(members))
        groups = [group for group in groups if len(shapes[group[0]]) == 1]

    censuses = [_census(fields, main_field) for fields in {tuple(members) for _, members in groups}]
    with_media = [others for media, others, _ in censuses if media]
    archived_folder = bool(with_media) and not any(with_media) and any(b"/" in key.lstrip(b"./") for key, _ in groups)
    if archived_folder:  # as on disk, a README beside the images is no sample
        groups = [group for group in groups if _census(tuple(group[1]), main_field)[0]]
    if any(media > 1 for media, _, _ in censuses):
        groups = [piece for group in groups for piece in _regrouped(group, main_field, loose_files=archived_folder)]
    return groups, problem


def _by_key(members: list[Member], *, in_hidden_folders: bool) -> tuple[list[Group], dict[bytes, None]]:
    """Group members by key, and also return the keys that occur again with a field that they already have."""
    groups: list[Group] = []
    latest: dict[bytes, dict[bytes, Member]] = {}
    repeated: dict[bytes, None] = {}
    for member in members:
        if (parts := key_and_field(member[0], in_hidden_folders=in_hidden_folders)) is None:
            continue
        key, field = parts
        fields = latest.get(key)
        if fields is None or field in fields:
            if fields is not None:
                repeated[key] = None
            fields = latest[key] = {}
            groups.append((key, fields))
        fields[field] = member
    return groups, repeated


def _regrouped(group: Group, main_field: str | None, *, loose_files: bool) -> list[Group]:
    """Split a group whose dots turn out to be part of its files' names."""
    members = group[1]
    media, others, picked = _census(tuple(members), main_field)
    if media < 2 or picked:
        return [group]
    if not others and (loose_files or media > _MOST_VIEWS):
        return [piece for field, member in members.items() for piece in _at_last_dot({field: member})]
    pieces = _at_last_dot(members)
    return pieces if sum(_has_image_and_target(fields) for _, fields in pieces) > 1 else [group]


@lru_cache(maxsize=1024)
def _census(fields: tuple[bytes, ...], main_field: str | None) -> tuple[int, int, bool]:
    """Return how many fields are images or arrays, how many are not, and whether `main_field` names one."""
    names = [as_text(field) for field in fields]
    media = sum(is_media_field(name) and not name.endswith(SAFETENSORS) for name in names)
    picked = main_field is not None and any(field in names for field, _ in alternatives(main_field))
    return media, len(names) - media, picked


def _at_last_dot(members: dict[bytes, Member]) -> list[Group]:
    groups: dict[bytes, dict[bytes, Member]] = {}
    for member in members.values():
        key, _, field = member[0].rpartition(b".")
        groups.setdefault(key, {})[field.lower()] = member
    return list(groups.items())


def _has_image_and_target(members: dict[bytes, Member]) -> bool:
    kinds = {field_kind(as_text(field)) for field in members}
    return bool(kinds & {"image", "array"}) and bool(kinds & {"label", "caption", "json"})
