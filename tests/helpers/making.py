"""Tiny data sets. Sample `n` has the key `s0000n`, the label `n % 3`, and pixels that no other sample has."""

import io
import json
import tarfile
from itertools import count

import numpy as np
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
