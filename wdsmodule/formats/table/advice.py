"""What to tell a user whose table cannot be read, or names files that are not there."""

from __future__ import annotations

import re

from wdsmodule.errors import shortened
from wdsmodule.formats.names import PICKLE_REMEDY, PICKLE_SUFFIXES, is_media, suffix

_BASE64 = re.compile(r"(data:[\w/+-]+;base64,)?[A-Za-z0-9+/=_-]{100,}")
_MAY_BE_A_FILE = re.compile(r"[^\s#,;\[\]{}]+")


def dataframe_offer(first_line: str) -> str:
    shown = f"Its first line is {shortened(first_line, 120)!r}. " if first_line else ""
    return f"{shown}For any other layout, read it yourself, and pass a DataFrame with a column of file names."


def absent_files(name: str, column: str, root: str) -> tuple[str, bool]:
    """Complete a sentence that names the table, and say whether its layout may have been misread."""
    shown = repr(shortened(name, 80))
    if _BASE64.fullmatch(name):
        return f"has base64 text in {column!r}, not file names. Pass a Dataset that returns the decoded bytes.", False
    if name.startswith("["):
        return f"has lists in {column!r}, not file names. If they are arrays, set image_key={column!r}.", False
    if re.match(r"\w+://", name):
        return f"has URLs in {column!r}, such as {shown}. Download the images first, as img2dataset does.", False
    if suffix(name) in PICKLE_SUFFIXES:
        return f"names files such as {shown}. {PICKLE_REMEDY}.", False
    if is_media(name) or _MAY_BE_A_FILE.fullmatch(name):
        remedy = "Set image_root to the directory that the names start from."
        return f"names files such as {shown} that are not in {root}. {remedy}", not is_media(name)
    return f"has {shown} in {column!r}, which is no file in {root}.", True
