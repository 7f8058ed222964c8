"""A DataFrame or pyarrow Table, as the JSON Lines that it would be saved as."""

from __future__ import annotations

import io
import json
from typing import Any, BinaryIO

import xxhash

from wdsmodule.config.rules import FrameObject, frame_library
from wdsmodule.errors import ConfigError
from wdsmodule.forking import cached_property


class Frame:
    """It is named after its content, so an equal frame resumes exactly and shares the cached rows."""

    directory = "."

    def __init__(self, entry: FrameObject) -> None:
        self._frame = entry.dataset

    @cached_property
    def identity(self) -> list[object]:
        return [xxhash.xxh3_128_hexdigest(self._json_lines())]

    @property
    def origin(self) -> str:
        return f"{type(self._frame).__name__} {str(self.identity[0])[:8]}"

    def open(self) -> BinaryIO:
        return io.BytesIO(self._json_lines())

    def _json_lines(self) -> bytes:
        write = {"pandas": _of_pandas, "polars": _of_polars, "pyarrow": _of_pyarrow}[frame_library(self._frame) or ""]
        try:
            return write(self._frame).encode()
        except (ValueError, TypeError, OverflowError) as error:
            raise ConfigError(
                f"A {type(self._frame).__name__} cannot be read as a table: {error}. Give each column its own name, "
                "and keep text, numbers and lists in it. For images in memory, pass a Dataset."
            ) from None


def _of_pandas(frame: Any) -> str:
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named_levels) if named_levels else frame
    return frame.to_json(orient="records", lines=True, double_precision=15, date_format="iso", default_handler=_plain)


def _of_polars(frame: Any) -> str:
    if any(kind.is_object() or str(kind) == "Binary" for kind in frame.dtypes):
        return "\n".join(json.dumps(row, default=_plain) for row in frame.iter_rows(named=True))
    return frame.write_ndjson()


def _of_pyarrow(table: Any) -> str:
    encode = json.JSONEncoder(default=_plain).encode
    return "\n".join(encode(row) for batch in table.to_batches(8192) for row in batch.to_pylist())


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        raise TypeError("it holds bytes")
    return value.tolist() if hasattr(value, "tolist") else str(value)
