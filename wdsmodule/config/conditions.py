"""The conditions of `train_filter` and `val_filter`."""

from __future__ import annotations

import json
import operator
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wdsmodule.config import rules
from wdsmodule.errors import Ambiguous, ConfigError

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(==|!=|>=|<=|>|<)\s*([^<>=\s].*?)\s*")
_WHOLE = re.compile(r"-?[0-9]{1,40}")
_EITHER_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<separator>[\s.,'])\d{3}((?P=separator)\d{3})*((?!(?P=separator))[.,]\d+)?")


@dataclass(frozen=True)
class Condition:
    """`key operator value`, parsed and never evaluated as code."""

    key: str
    comparison: str
    value: str | float | bool

    @classmethod
    def parse(cls, text: str) -> Condition:
        """
        >>> Condition.parse("json:aesthetic >= 5")
        Condition(key='json:aesthetic', comparison='>=', value=5)
        """
        match = _CONDITION.fullmatch(text)
        if not match or (match[3][0] not in "'\"" and re.search(r"[<>]|[=!]=", match[3])):
            raise ConfigError(
                f"The filter {text!r} is not 'key operator value' with one of {list(_COMPARISONS)}. "
                "Write it like 'json:aesthetic >= 5', and several as a list."
            )
        key, comparison, written = match.groups()
        try:
            value = json.loads(written.lower() if written in ("True", "False") else written)
        except ValueError:
            value = written.strip("'")
        if not isinstance(value, (str, int, float)) or (isinstance(value, str) and comparison not in ("==", "!=")):
            raise ConfigError(f"The filter {text!r} compares with {written}, which is no number. Write it like 5.5.")
        return cls(key, comparison, value)

    def test(self, stored: Any) -> bool | None:
        """Return None if the stored value is absent or of another kind. A CSV holds its numbers as text."""
        if stored is None:
            return None
        if isinstance(self.value, bool):
            stored = {"true": True, "1": True, "false": False, "0": False}.get(str(stored).strip().lower())
        elif isinstance(self.value, str):
            stored = unicodedata.normalize("NFC", str(stored))
            return _COMPARISONS[self.comparison](stored, unicodedata.normalize("NFC", self.value))
        elif _WHOLE.fullmatch(text := str(stored).strip()):  # a float would lose the last digits of an id or a hash
            stored = int(text)
        else:
            stored = parse_number(stored)
        return None if stored is None or stored != stored else _COMPARISONS[self.comparison](stored, self.value)


def parse_number(stored: Any) -> float | None:
    """Read a number as spreadsheets write it. Raise Ambiguous where its comma could mean two things.

    >>> [parse_number(text) for text in ("5,5", "1,234.5", "1.234,5", "1 234", "1,234,567", "n/a")]
    [5.5, 1234.5, 1234.5, 1234.0, 1234567.0, None]
    """
    with suppress(ValueError, TypeError):
        return float(stored)
    text = str(stored).strip()
    if _EITHER_COMMA.fullmatch(text):
        raise Ambiguous(
            f"has the value {text!r}, whose comma may mark decimals or thousands. "
            "Save the column with a decimal point and without thousands separators."
        )
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped["separator"], "")
    with suppress(ValueError):
        return float(text.replace(",", "."))
    return None


def conditions(name: str, value: Any) -> tuple[Condition, ...]:
    """The rule for a filter argument: one condition, or a list of them."""
    written = rules.one_or_list_of(rules.text)(name, value)
    return tuple(map(Condition.parse, written))
