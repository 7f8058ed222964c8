"""SampleWriter's output as shards."""

from __future__ import annotations

import io
import json
import re
import tarfile
from itertools import pairwise
from pathlib import Path

import numpy as np

from wdsmodule.errors import ConfigError, listed
from wdsmodule.formats.names import STORED_TARGET, is_hidden
from wdsmodule.formats.written import WRITING, key_of_member, member_key
from wdsmodule.hashing import digest_of
from wdsmodule.writing.outputs import Values, as_json
from wdsmodule.writing.parts import PartFile
from wdsmodule.writing.store import Origin, Prediction
from wdsmodule.writing.tars import END_OF_TAR, Shard, files_of_shards, listed_as_ours, member
from wdsmodule.writing.workspace import Workspace

_PATTERN = "shard-%06d.tar"


class ShardStore:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.workspace = Workspace(out / WRITING)

    def earlier_output(self) -> list[Path]:
        out = self.out
        if out.is_file():
            raise ConfigError(f"{out} is a file. Give a directory, or a name that ends in .csv, .jsonl or .parquet.")
        present = [path for path in out.glob("*") if not is_hidden(path.name)]
        ours = listed_as_ours(out, present, by_sample_writer=True)
        if plan := self.workspace.plan():
            ours |= {*plan.removals, *(target for _, target, _ in plan.moves)}
        elif self.workspace.job() is not None and not self.workspace.run():  # release 0.2 placed shards with no plan
            ours |= {path.name for path in present if re.fullmatch(r"shard-\d{6}\.tar", path.name)}
        if foreign := sorted(path.name for path in present if path.name not in ours):
            raise ConfigError(
                f"{out} already holds {listed(foreign, 3)}, which SampleWriter did not write. "
                "Choose an empty directory."
            )
        return present

    def encoded(self, entry: Prediction, origin: Origin, repeat: int) -> bytes:
        values, fields = dict(entry.values), {}
        if entry.target is not None:
            fields = origin.target.encode(entry.target)
            if not fields:
                values[STORED_TARGET] = origin.target.kept(entry.target)
        plain = {}
        for name, value in values.items():
            if isinstance(value, np.ndarray) and value.ndim:
                np.save(buffer := io.BytesIO(), value, allow_pickle=False)
                fields[f"{name}.npy"] = buffer.getvalue()
            else:
                plain[name] = as_json(value)
        fields["json"] = json.dumps(plain).encode()
        key = member_key(entry.key, repeat)
        return b"".join(piece for name, data in fields.items() for piece in member(f"{key}.{name}", data))

    def rows_in(self, content: bytes) -> list[bytes]:
        with _opened(content) as tar:
            starts = {own.name.partition(".")[0]: own.offset for own in reversed(tar.getmembers())}
        return [content[start:end] for start, end in pairwise([*sorted(starts.values()), len(content)])]

    def decoded(self, row: bytes) -> Values:
        values: Values = {}
        with _opened(row) as tar:
            for own in tar:
                key, _, field = own.name.partition(".")
                data = row[own.offset_data :][: own.size]
                if field == "json":
                    values |= {"key": key_of_member(key), **json.loads(data)}
                elif field.endswith(".npy"):
                    values[field.removesuffix(".npy")] = np.load(io.BytesIO(data), allow_pickle=False)
                else:
                    values[field] = data
        return values

    def files(self, parts: list[PartFile], origin: Origin) -> dict[Path, Path]:
        shards = [
            Shard(part.path, part.count, part.size, digest_of([entry.checksum for entry in part.entries]))
            for part in parts
        ]
        return files_of_shards(
            self.workspace, self.out, _PATTERN, shards, classes=origin.classes, made_from=origin.provenance
        )


def _opened(members: bytes) -> tarfile.TarFile:
    return tarfile.open(fileobj=io.BytesIO(members + END_OF_TAR), mode="r:")
