"""Text as it was saved: UTF-8, or what its byte-order mark says, or else Windows-1252."""

from __future__ import annotations

import codecs
from collections.abc import Iterable

LEGACY = "cp1252"
LEGACY_NOTE = "Some text is not UTF-8 and is read as Windows-1252. If it looks wrong, save it as UTF-8."
ERRORS = "wdsmodule-windows"

_MARKS = (  # UTF-32 first: its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ANY_MARK = tuple(mark for mark, _ in _MARKS)


def _as_windows_does(error: UnicodeError) -> tuple[str, int]:
    """Windows maps the five bytes that its code page leaves out to the control characters of the same number."""
    if not isinstance(error, UnicodeDecodeError) or error.encoding != "charmap":
        raise error
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error(ERRORS, _as_windows_does)


def encoding_of(chunks: Iterable[bytes]) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for number, chunk in enumerate(chunks):
            if number == 0 and chunk.startswith(_ANY_MARK):
                return next(name for mark, name in _MARKS if chunk.startswith(mark))
            if number == 0 and len(head := chunk[:64]) >= 8:  # UTF-16 without a mark: every other byte is zero
                for name, high in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
                    if high.count(0) > 0.75 * len(high):
                        return name
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return LEGACY
    return "utf-8"


def decode_text(data: bytes) -> tuple[str, bool]:
    """Return the text, and whether Windows-1252 had to be assumed. Raises UnicodeDecodeError if a mark lies."""
    if data.isascii() and b"\0" not in data:
        return data.decode("ascii"), False
    encoding = encoding_of([data])
    return data.decode(encoding, ERRORS), encoding == LEGACY
