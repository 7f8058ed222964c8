"""The same samples in each container."""

import csv
import io
import json
import re
from dataclasses import dataclass, field

import numpy as np
import pandas
import torch

import wdsmodule
from tests.helpers.making import write_files, write_tar, write_zip


@dataclass
class Item:
    """A sample to store. Its first file is the main one."""

    name: str
    files: dict[str, bytes] = field(default_factory=dict)
    values: dict[str, object] = field(default_factory=dict)
    class_names: list[str] | None = None  # that its container declares for its label


def _members(items):
    members = {}
    for item in items:
        members |= {f"{item.name}.{ending}": data for ending, data in item.files.items()}
        members |= {f"{item.name}.json": item.values} if item.values else {}
    return members


def folder(path, items):
    return write_files(path, _members(items))


def zip_file(path, items):
    return write_zip(path.with_suffix(".zip"), _members(items))


def shards(path, items, ending="tar", mode="w"):
    for number, own in enumerate([items[:2], items[2:]]):
        write_tar(path / f"{number}.{ending}", _members(own), mode=mode)
    write_files(path, {"sizes.json": {f"0.{ending}": 2, f"1.{ending}": len(items) - 2}})
    if items[0].class_names:
        write_files(path, {"classnames.txt": "\n".join(items[0].class_names)})
    return path


def compressed_shards(path, items):
    return shards(path, items, "tgz", "w:gz")


def packed(path, items):
    """`pack` numbers the samples from 0, and keeps their names in a field."""
    loose = folder(path.with_name(f"{path.name}-loose"), items)
    wdsmodule.pack(loose, path, target_type="none", processes=1, cache_dir=path.with_name("pack-cache"))
    return path


def _rows(path, items):
    """Write the files, and return rows that name them."""
    rows = []
    for item in items:
        names = {ending: f"{item.name}.{ending}" for ending in item.files}
        write_files(path, {names[ending]: data for ending, data in item.files.items()})
        main, *further = names
        rows.append({"file_name": names[main], **{own.partition(".")[0]: names[own] for own in further}, **item.values})
    return rows


def json_lines(path, items):
    lines = "".join(json.dumps(row) + "\n" for row in _rows(path, items))
    return write_files(path, {"table.jsonl": lines}) / "table.jsonl"


def spreadsheet(path, items):
    rows, text = _rows(path, items), io.StringIO()
    table = csv.DictWriter(text, list(rows[0]))
    table.writeheader()
    table.writerows(rows)
    return write_files(path, {"table.csv": text.getvalue()}) / "table.csv"


def ids(path, items):
    """A spreadsheet that names the main files without their suffix."""
    table = spreadsheet(path, items)
    table.write_text(re.sub(r"^([^,.\n]+)\.\w+", r"\1", table.read_text(), flags=re.MULTILINE))
    return table


def frame(path, items):
    """Its file names start from `path`."""
    return pandas.DataFrame(_rows(path, items))


def _arrow_table(items):
    import pyarrow

    rows = []
    for item in items:
        (_, main), *further = item.files.items()
        cells = {ending.partition(".")[0]: {"bytes": data, "path": None} for ending, data in further}
        rows.append({"__key__": item.name, "photo": {"bytes": main, "path": None}, **cells, **item.values})
    features = {"label": {"_type": "ClassLabel", "names": items[0].class_names}} if items[0].class_names else {}
    return pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def parquet(path, items):
    import pyarrow.parquet

    path.mkdir(parents=True)
    pyarrow.parquet.write_table(_arrow_table(items), path / "0.parquet", row_group_size=3)
    return path


def arrow(path, items):
    import pyarrow.ipc

    path.mkdir(parents=True)
    table = _arrow_table(items)
    with pyarrow.ipc.new_stream(path / "0.arrow", table.schema) as writer:
        writer.write_table(table)
    return path


class Items(torch.utils.data.Dataset):
    def __init__(self, _, items):
        self.items = items
        self.classes = items[0].class_names

    def __len__(self):
        return len(self.items)

    def __getitem__(self, number):
        item = self.items[number]
        (_, main), *further = item.files.items()
        values = {ending.partition(".")[0]: _in_memory(ending, data) for ending, data in further}
        return {"__key__": item.name, "image": _in_memory(next(iter(item.files)), main), **values, **item.values}


def _in_memory(ending, data):
    return torch.from_numpy(np.load(io.BytesIO(data))) if ending.endswith("npy") else data


def keyed_table(path, items):
    """A table to join."""
    lines = "".join(json.dumps({"key": item.name, **item.values}) + "\n" for item in items)
    return write_files(path, {"rows.jsonl": lines}) / "rows.jsonl"


WITH_FIELDS = {"folder": folder, "zip": zip_file, "shards": shards, "tgz": compressed_shards}
TABLES = {"csv": spreadsheet, "ids": ids, "jsonl": json_lines, "frame": frame}
WITH_COLUMNS = {"parquet": parquet, "arrow": arrow, "dataset": Items}
CONTAINERS = {**WITH_FIELDS, **TABLES, **WITH_COLUMNS, "packed": packed}
TARS = ("shards", "tgz")
SERVED = (*TARS, "parquet", "arrow", "packed")  # which can be read over HTTP
