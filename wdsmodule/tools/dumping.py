"""`wdsmodule dump`."""

from __future__ import annotations

import csv
import io
import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from wdsmodule.dataset.dataset import Example
from wdsmodule.errors import ConfigError, SampleError
from wdsmodule.formats.names import field_kind, is_media
from wdsmodule.formats.source import everything
from wdsmodule.formats.tar import manifest
from wdsmodule.parallel import progress
from wdsmodule.sample import BadSample, Limits
from wdsmodule.storage.atomic import published
from wdsmodule.tools.encoding import checked, media_suffix, other_fields, safe_field
from wdsmodule.tools.opening import Split, TargetType, chunks, open_path, read_options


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
    max_pixels: int | None = None,
    cache_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Write samples as files, with a metadata.jsonl that reads back and a samples.csv for spreadsheets.

    Args:
        path: A folder, table, pattern or URL.
        out: An empty or new directory.
        limit: Write only the first this many.
        target_type: Labels, captions or neither. By default it is detected.
        image_key: The field or column of the image.
        target_key: The field or column of the label or caption.
        image_root: The directory that a table's file names start from.
        split: The split to take, where PATH holds several.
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
    options = read_options(cache_dir, image_key, target_key, image_root, max_pixels)
    catalog, dataset = open_path(path, options, target_type, split)
    column = {"c2i": "label", "t2i": "caption", "none": None}[catalog.options.target_type]
    names = catalog.class_list.names if column == "label" else None
    wanted, written, skipped = min(limit or len(dataset), len(dataset)), 0, []
    examples = (
        example for ids in chunks(0, len(dataset), min(wanted, 64)) for example in dataset.read(ids, everything)
    )
    with (
        published(out / "metadata.jsonl") as metadata,
        published(out / "samples.csv") as sheet,
        io.TextIOWrapper(sheet, "utf-8-sig", "backslashreplace", newline="") as text,
        progress("Writing", wanted, "sample") as bar,
    ):
        rows = csv.writer(text)
        rows.writerow(["file_name", *([column] if column else []), *(["class_name"] if names else [])])
        for example in examples:
            row = _write(example, out, written, options.limits) if isinstance(example, Example) else example
            if isinstance(row, BadSample):
                skipped.append(asdict(row))
                continue
            assert isinstance(example, Example)
            cells = [row["file_name"]]
            if isinstance(target := example.target, int):
                row["label"] = target
                cells += [target, *([_as_text(names[target])] if names and target < len(names) else [])]
            elif target:
                row["caption"] = target[0] if len(target) == 1 else target
                cells.append(_as_text("\n".join(target)))
            metadata.write(json.dumps(row).encode() + b"\n")
            rows.writerow(cells)
            bar.update()
            if (written := written + 1) == wanted:
                break
    if names:
        manifest.write_manifest(out / manifest.NAME, [], names)
    return {"samples": written, "skipped": skipped}


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write(example: Example, out: Path, number: int, limits: Limits) -> dict[str, Any] | BadSample:
    """Write a sample's files under names that begin with its number, and return its row of metadata."""
    sample = example.sample
    try:
        ending = media_suffix(example, checked(example, limits, decode=False))
    except SampleError as error:
        return BadSample(sample.origin, sample.key, str(error))
    base = sample.key.rpartition("/")[2]
    stem = f"{number:06d}_" + re.sub(r"[^\w-]", "_", base.rpartition(".")[0] if is_media(base) else base)[:32]
    row: dict[str, Any] = {"file_name": f"{stem}.{ending}", "key": sample.key}
    files = {row["file_name"]: example.data}
    for place, (field, data) in enumerate(other_fields(example).items()):
        if field_kind(field) not in ("image", "array"):
            with suppress(UnicodeDecodeError):
                row.setdefault("fields", {})[field] = data.decode()
                continue
        row.setdefault("files", {})[field] = name = f"{stem}.{place}.{safe_field(field)}"
        files[name] = data
    for name, data in files.items():
        with open(out / name, "xb") as file:
            file.write(data)
    return row
