"""`wdsmodule dump`."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from wdsmodule.dataset.dataset import Dataset
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.formats.names import is_media_field
from wdsmodule.formats.sidecars import MANIFEST, write_manifest
from wdsmodule.ids import chunks
from wdsmodule.kinds.targets import Classified, TargetType
from wdsmodule.parallel import progress
from wdsmodule.sample import BadSample
from wdsmodule.schema.columns import Example
from wdsmodule.storage.sharing import published
from wdsmodule.text import never_a_formula
from wdsmodule.tools.encode import DumpedSample, checked, dumped_stem, media_suffix, other_fields, safe_field
from wdsmodule.tools.inputs import Split, command_doubts, open_splits, read_as, refuse_overlap


def dump(
    path: str | Path,
    out: str | Path,
    *,
    limit: int | None = None,
    target_type: TargetType | None = None,
    image_key: str | None = None,
    target_key: str | None = None,
    image_root: str | Path | None = None,
    split: Split = "train",
    allow: Sequence[str] | None = None,
    max_pixels: int | None = None,
    cache_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Write samples as files, with a metadata.jsonl that reads back and a samples.csv for spreadsheets.

    Args:
        path: A folder, table, pattern or URL.
        out: An empty or new directory.
        limit: The most samples to write.
        target_type: The kind of target, as in the DataModule. By default it is detected.
        image_key: The field or column of the image.
        target_key: The field or column of the label or caption.
        image_root: The directory that a table's file names start from.
        split: The split to take, where PATH holds several.
        allow: The names of doubts to go on in spite of.
        max_pixels: Larger images are skipped.
        cache_dir: Where indexes and downloads go.

    Returns:
        The number of `samples` written, and the `skipped` ones.
    """
    out = Path(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} is not an empty directory. Choose a new one; nothing is ever overwritten.")
    if limit is not None and limit < 1:
        raise ConfigError(f"A limit of {limit} leaves nothing to write. Give 1 or more.")
    keys = {"target_type": target_type, "image_key": image_key, "target_key": target_key, "image_root": image_root}
    splits = open_splits(
        path, split, command_doubts(allow), keeps_all_files=True, max_pixels=max_pixels, cache_dir=cache_dir, **keys
    )
    dataset = splits.whole(path, read_as(split))
    refuse_overlap(dataset, out)
    report = _write_all(dataset, out, min(limit or len(dataset), len(dataset)))
    if isinstance(dataset.target_kind, Classified) and (names := splits.class_resolver.class_list.names):
        write_manifest(out / MANIFEST, [], names)
    return report


def _write_all(dataset: Dataset, out: Path, wanted: int) -> dict[str, Any]:
    written, skipped = 0, []
    pieces = chunks(0, len(dataset), min(wanted, 64))
    with (
        published(out / "metadata.jsonl") as metadata,
        published(out / "samples.csv") as sheet,
        io.TextIOWrapper(sheet, "utf-8-sig", "backslashreplace", newline="") as text,
        progress("Writing", wanted, "sample") as bar,
    ):
        sheet_rows = csv.writer(text)
        for example in (example for ids in pieces for example in dataset.read(ids, whole=True)):
            if isinstance(example, BadSample):
                skipped.append(asdict(example))
                continue
            try:
                row = _write_files(example, out, written)
            except SampleError as error:
                skipped.append(asdict(BadSample(example.sample.origin, example.sample.key, str(error))))
                continue
            metadata.write(json.dumps(row | dataset.target_kind.row(example.target.value)).encode() + b"\n")
            cells = {"file_name": row["file_name"], **dataset.target_kind.cells(example.target.value)}
            cells["original_name"] = row.get("fields", {}).get("name", row["key"])  # `pack` keeps it in that field
            if not written:
                sheet_rows.writerow(cells)
            sheet_rows.writerow(map(never_a_formula, cells.values()))
            bar.update()
            written += 1
            if written == wanted:
                break
    return {"samples": written, "skipped": skipped}


def _write_files(example: Example, out: Path, number: int) -> dict[str, Any]:
    """Write a sample's files, and return its row of metadata without the target."""
    key, others = example.sample.key, other_fields(example)
    if dumped := DumpedSample.of(example):
        key, others = dumped.key, dumped.fields(example.schema.limits)
    stem = dumped_stem(number, key)
    row: dict[str, Any] = {"file_name": f"{stem}.{media_suffix(example, checked(example, decode=False))}"}
    row["key"] = key
    files = {row["file_name"]: example.data}
    for place, (field, data) in enumerate(others.items()):
        if not is_media_field(field):
            with suppress(UnicodeDecodeError):
                text = data.decode()
                row.setdefault("fields", {})[field] = text
                continue
        name = f"{stem}.{place}.{safe_field(field)}"
        row.setdefault("files", {})[field] = name
        files[name] = data
    for name, data in files.items():
        with open(out / name, "xb") as file:
            file.write(data)
    return row
