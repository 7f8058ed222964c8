"""Bytes to text, and text to a spreadsheet's cell."""

from __future__ import annotations

import codecs
import json
import re

from bs4 import UnicodeDammit

from wdsmodule.doubts import Remark

FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+@-])")  # with or without a guard
_LEGACY_ENCODINGS = ("windows-1252", "iso-8859-1")  # the second has the five bytes that the first leaves out
_EMPTY_TEXTS = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def legacy_text_in(origin: str) -> Remark:
    return Remark(f"{origin} has text that is not UTF-8, which is read as Windows-1252.")


def decode_text(data: bytes) -> tuple[str, bool]:
    """Return the text, and whether a legacy encoding had to be assumed."""
    if data in _EMPTY_TEXTS:  # UnicodeDammit takes empty texts for failures, and would log a warning for each
        return "", False
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), *_LEGACY_ENCODINGS])
    return decoded.unicode_markup or "", decoded.original_encoding in _LEGACY_ENCODINGS


def never_a_formula(cell: object) -> object:
    """Keep a spreadsheet from running a cell as a formula. Text that looks guarded is guarded too, so none is lost."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def without_formula_guard(text: str) -> str:
    """
    >>> without_formula_guard("'-1x"), without_formula_guard("'tis")
    ('-1x', "'tis")
    """
    return text.removeprefix("'") if FORMULA.match(text) else text
