"""Tiny data sets. Sample `n` has the key `s0000n`, the label `n % 3`, and pixels that no other sample has."""

import io
import json
import tarfile
import zipfile
from itertools import accumulate, count, pairwise

import numpy as np
import torch
from PIL import Image

CLASSES = ["ant", "bee", "cat"]


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def noise(number, height=12, width=16):
    return np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)


def png(number, height=12, width=16):
    return encoded(noise(number, height, width))


def flat(colour, format="PNG", size=(16, 16)):
    return encoded(Image.new("RGB", size, colour), format)


def photo(number, height=96, width=128):
    """Smooth shapes with some grain, as a photograph has."""
    smooth = np.asarray(Image.fromarray(noise(number, 6, 8)).resize((width, height), Image.Resampling.BICUBIC))
    return (smooth * 0.9 + noise(number + 1, height, width) * 0.1).astype(np.uint8)


def npy(array, **options):
    buffer = io.BytesIO()
    np.save(buffer, array, **options)
    return buffer.getvalue()


def npz(arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def safetensors(**arrays):
    from safetensors.torch import save

    return save({name: torch.as_tensor(array) for name, array in arrays.items()})


def as_bytes(value):
    if isinstance(value, bytes):
        return value
    return (json.dumps(value) if isinstance(value, (dict, list)) else str(value)).encode()


def write_tar(path, members, format=tarfile.USTAR_FORMAT, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as archive:
        for name, value in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data := as_bytes(value))
            archive.addfile(info, io.BytesIO(data))
    return path


def write_files(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(as_bytes(value))
    return root


def key(number):
    return f"s{number:05d}"


def labelled(number):
    return {"png": png(number), "cls": number % 3}


def rich(number):
    """With a caption, metadata and one of three shapes."""
    shape = [(16, 16), (12, 24), (24, 12), (16, 16)][number % 4]
    return {"png": png(number, *shape), "cls": number % 3, "txt": f"caption {number}", "json": {"score": number % 10}}


def write_shards(root, sizes, sample=labelled, first=0, name="shard-{:03d}.tar", mode="w", manifest=False):
    numbers = count(first)
    for shard, size in enumerate(sizes):
        samples = {key(n): sample(n) for n in [next(numbers) for _ in range(size)]}
        members = {f"{k}.{field}": value for k, fields in samples.items() for field, value in fields.items()}
        write_tar(root / name.format(shard), members, mode=mode)
    if manifest:
        (root / "sizes.json").write_text(json.dumps({name.format(shard): size for shard, size in enumerate(sizes)}))
    return root


def write_folders(root, samples, first=0):
    return write_files(root, {f"{CLASSES[n % 3]}/{key(n)}.png": png(n) for n in range(first, first + samples)})


def write_table(root, samples, sample=rich, first=0):
    numbers = range(first, first + samples)
    write_files(root, {f"{key(n)}.png": sample(n)["png"] for n in numbers})
    rows = [f"{key(n)}.png,{n % 3},caption {n},{n % 10}\n" for n in numbers]
    (root / "metadata.csv").write_text("file_name,label,caption,score\n" + "".join(rows))
    return root


def write_zip(path, files, method=zipfile.ZIP_STORED, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, value in files.items():
            with archive.open(name, "w", **options) as member:
                member.write(as_bytes(value))
    return path


def hub_table(numbers, sample=rich):
    """As `datasets` lays it out, with class names in the schema."""
    import pyarrow

    rows = [
        {
            "__key__": key(n),
            "image": {"bytes": sample(n)["png"], "path": None},
            "label": n % 3,
            "text": f"caption {n}",
            "score": n % 10,
        }
        for n in numbers
    ]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": CLASSES}}
    return pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def write_parquet(root, sizes, sample=rich, first=0, name="part-{:05d}.parquet", compression="snappy"):
    import pyarrow.parquet

    root.mkdir(parents=True, exist_ok=True)
    for shard, (start, stop) in enumerate(pairwise(accumulate([first, *sizes]))):
        table = hub_table(range(start, stop), sample)
        pyarrow.parquet.write_table(table, root / name.format(shard), row_group_size=4, compression=compression)
    return root


def write_arrow(root, sizes, sample=rich, first=0, name="data-{:05d}.arrow", compression=None):
    import pyarrow.ipc

    root.mkdir(parents=True, exist_ok=True)
    for shard, (start, stop) in enumerate(pairwise(accumulate([first, *sizes]))):
        table, options = hub_table(range(start, stop), sample), pyarrow.ipc.IpcWriteOptions(compression=compression)
        with pyarrow.ipc.new_stream(root / name.format(shard), table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=4)
    return root


def write_zipped_table(root, samples, sample=rich, first=0, method=zipfile.ZIP_STORED):
    table = write_table(root / "unpacked", samples, sample, first)
    return write_zip(root / "set.zip", {path.name: path.read_bytes() for path in sorted(table.iterdir())}, method)


class Pictures(torch.utils.data.Dataset):
    """A user's map-style Dataset of the same samples."""

    classes = CLASSES

    def __init__(self, samples: int):
        self.samples = samples

    def __len__(self):
        return self.samples

    def __getitem__(self, n):
        image = Image.open(io.BytesIO(rich(n)["png"]))
        return {"__key__": key(n), "image": image, "label": n % 3, "text": f"caption {n}", "score": n % 10}
