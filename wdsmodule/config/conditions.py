"""The conditions of `train_filter` and `val_filter`."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wdsmodule.config import rules
from wdsmodule.errors import ConfigError

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(==|!=|>=|<=|>|<)\s*([^<>=\s].*?)\s*")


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
            stored = str(stored)
        else:
            try:
                stored = float(stored)
            except ValueError:
                return None
        return None if stored is None or stored != stored else _COMPARISONS[self.comparison](stored, self.value)


def conditions(name: str, value: Any) -> tuple[Condition, ...]:
    """The rule for a filter argument: one condition, or a list of them."""
    written = rules.list_of(rules.text)(name, [value] if isinstance(value, str) else value)
    return tuple(map(Condition.parse, written))
