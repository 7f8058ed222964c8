"""A zip's directory as cached records, sorted by name."""

from __future__ import annotations

import struct
import zipfile
from typing import NamedTuple

import numpy as np
import xxhash

from wdsmodule.errors import ShardError
from wdsmodule.formats.names import is_hidden
from wdsmodule.storage.records import Rows
from wdsmodule.storage.text import decode_text

_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1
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
            members = sorted(((_name(info), info) for info in archive.infolist()), key=lambda pair: pair[0])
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


def _name(info: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 without setting its flag."""
    name = info.filename
    if not info.flag_bits & _UTF8_FLAG and not name.isascii():
        name = decode_text(name.encode("cp437"))[0]
    return name.replace("\\", "/").lstrip("/").removeprefix("./")


def _is_visible_file(name: str) -> bool:
    return not any(part in ("", ".", "..") or is_hidden(part) for part in name.split("/"))


def _check(path: str, name: str, info: zipfile.ZipInfo, *, is_repeated: bool) -> None:
    if is_repeated or info.header_offset < 0:
        raise ShardError(f"{path} holds {name!r} twice, or at no valid place. Fetch or write it again.")
    if info.flag_bits & _ENCRYPTED_FLAG or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ShardError(f"{path} holds {name!r} encrypted, or neither stored nor deflated. Unpack the zip.")
