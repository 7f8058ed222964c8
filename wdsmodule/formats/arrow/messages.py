"""The messages of an Arrow stream, as far as their FlatBuffers headers tell of them before pyarrow allocates."""

from __future__ import annotations

import struct

CONTINUATION = b"\xff\xff\xff\xff"  # which each begins with, before the length of its header
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


class Header:
    def __init__(self, data: bytes) -> None:
        self._data = data
        message = self._number("<I", 0)
        self._kind = self._number("<B", self._field(message, 1))
        self.body_bytes = self._number("<Q", self._field(message, 3))
        self._batch = self._table(message, 2) if self._kind in (_DICTIONARY_BATCH, _RECORD_BATCH) else None
        if self._batch is not None and self._kind == _DICTIONARY_BATCH:
            self._batch = self._table(self._batch, 1)

    @property
    def rows(self) -> int:
        return self._number("<Q", self._field(self._batch, 0)) if self._batch and self._kind == _RECORD_BATCH else 0

    def expanded_bytes(self, body: bytes) -> int:
        """A compressed buffer begins with its full length, or with -1 if it is stored as it is."""
        buffers = self._table(self._batch, 2) if self._batch and self._field(self._batch, 3) else None
        if buffers is None:
            return len(body)
        spans = (
            struct.unpack_from("<QQ", self._data, buffers + 4 + 16 * n) for n in range(self._number("<I", buffers))
        )
        return sum(max(length, struct.unpack_from("<q", body, offset)[0]) for offset, length in spans if length)

    def _number(self, form: str, at: int | None) -> int:
        return 0 if at is None else struct.unpack_from(form, self._data, at)[0]

    def _field(self, table: int, slot: int) -> int | None:
        layout = table - self._number("<i", table)
        offset = self._number("<H", layout + 4 + 2 * slot) if 4 + 2 * slot < self._number("<H", layout) else 0
        return table + offset if offset else None

    def _table(self, table: int, slot: int) -> int | None:
        """Follow a field that points to a table or a vector."""
        at = self._field(table, slot)
        return None if at is None else at + self._number("<I", at)
