"""A zip's directory as cached records, sorted by name."""

from __future__ import annotations

import re
import struct
import zipfile
from typing import NamedTuple
from zlib import crc32

import numpy as np
import xxhash

from wdsmodule.errors import ShardError
from wdsmodule.formats.names import is_hidden
from wdsmodule.storage.records import Rows

_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1
_UNICODE_PATH = 0x7075  # the id of an extra field
_NUMBERS = struct.Struct("<QQQIB")


class ZipMember(NamedTuple):
    offset: int  # of its local header
    stored_size: int
    size: int
    crc: int
    is_deflated: bool
    name: str

    @classmethod
    def of(cls, record: bytes) -> ZipMember:
        offset, stored_size, size, crc, is_deflated = _NUMBERS.unpack_from(record)
        return cls(offset, stored_size, size, crc, bool(is_deflated), record[_NUMBERS.size :].decode())


def name_hash(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace"))


def zip_rows(path: str) -> Rows:
    """One record per file, and a last one with the hashes of their names."""
    try:
        with zipfile.ZipFile(path) as archive:
            infos = archive.infolist()
            members = sorted(zip(_names(infos), infos, strict=True), key=lambda pair: pair[0])
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error) as error:
        raise ShardError(f"{path} is a truncated or damaged zip ({error}). Fetch or write it again.") from None
    members = [(name, info) for name, info in members if _is_visible_file(name)]
    for (name, info), (following, _) in zip(members, [*members[1:], ("", None)], strict=False):
        _check(path, name, info, is_repeated=name == following)
        is_deflated = info.compress_type == zipfile.ZIP_DEFLATED
        yield (
            _NUMBERS.pack(info.header_offset, info.compress_size, info.file_size, info.CRC, is_deflated) + name.encode()
        )
    yield np.array([name_hash(name) for name, _ in members], np.uint64).tobytes()
    return {"growth": sum(info.file_size - info.compress_size for _, info in members)}


def _names(infos: list[zipfile.ZipInfo]) -> list[str]:
    """Names that state no encoding are in code page 437, unless all are UTF-8, as many programs write them."""
    stated = list(map(_stated_name, infos))
    unstated = [info.orig_filename.encode("cp437") for info, name in zip(infos, stated, strict=True) if name is None]
    try:
        decoded = iter([name.decode() for name in unstated])
    except UnicodeDecodeError:
        decoded = (name.decode("cp437") for name in unstated)
    names = [next(decoded) if name is None else name for name in stated]
    return [_with_slashes(name.partition("\0")[0]).lstrip("/").removeprefix("./") for name in names]


def _with_slashes(name: str) -> str:
    """Some programs on Windows write backslashes. Beside slashes, one may be half of a letter in Shift JIS or Big5."""
    is_half_a_letter = "/" in name and re.search(r"[^\x00-\x7f]\\", name)
    return name if is_half_a_letter else name.replace("\\", "/")


def _stated_name(info: zipfile.ZipInfo) -> str | None:
    """`info.filename` cannot serve, since only some versions of Python read the Unicode field into it."""
    if info.flag_bits & _UTF8_FLAG:
        return info.orig_filename
    extra = info.extra
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        content, extra = extra[4 : 4 + length], extra[4 + length :]
        # The field holds only while the name that it was made for is unchanged.
        if kind == _UNICODE_PATH and content[:5] == struct.pack("<BI", 1, crc32(info.orig_filename.encode("cp437"))):
            return content[5:].decode() or None
    return None


def _is_visible_file(name: str) -> bool:
    return not any(part in ("", ".", "..") or is_hidden(part) for part in name.split("/"))


def _check(path: str, name: str, info: zipfile.ZipInfo, *, is_repeated: bool) -> None:
    if is_repeated or info.header_offset < 0:
        raise ShardError(f"{path} holds {name!r} twice, or at no valid place. Fetch or write it again.")
    if info.flag_bits & _ENCRYPTED_FLAG or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ShardError(f"{path} holds {name!r} encrypted, or neither stored nor deflated. Unpack the zip.")
