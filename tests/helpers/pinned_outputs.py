"""The pixels and the packed bytes that promised/ pins, made through the public interface alone."""

import hashlib
import shutil
import tarfile
from pathlib import Path

import numpy as np

import wdsmodule
from tests.helpers.making import CLASSES, write_files

PROMISED = Path(__file__).parents[1] / "promised"
PHOTOS = PROMISED / "photos.tar"

VIEWS = {
    **{name: {"recipe": name} for name in ("torchvision_v1", "clip", "adm", "adm_random_crop")},
    **{name: {"recipe": name, "train_size": 48} for name in ("trivial_augment", "torchvision_v2", "deit")},
    "aspect_buckets": {"recipe": wdsmodule.AspectBucketsRecipe(step=4, flip_p=0.5), "batch_size": 2},
    "erasing": {"recipe": "torchvision_v1", "random_erasing_p": 0.8},
    "dropout": {"recipe": "adm", "target_dropout": 0.5},
    "captions": {"recipe": "adm", "target_type": "t2i", "caption_separator": "|", "target_dropout": 0.2},
    "stored augmentations": {"recipe": "adm", "image_key": "npy", "stored_augmentations": True},
}


def views(name, split):
    """Return an epoch's batches, each as its images in levels of 255 and its targets."""
    options = {"batch_size": 4, "num_workers": 0, "image_size": 16, "seed": 3, "allow": "overlap", **VIEWS[name]}
    dm = wdsmodule.ImageDataModule(PHOTOS, PHOTOS, **options)
    loader = dm.train_dataloader() if split == "train" else dm.val_dataloader()
    return [((images.numpy() * 255).round().astype(np.int16), np.asarray(targets)) for images, targets in loader]


PACKS = {
    "shards": ("shards", {"shard_size": 16}),
    "by size and seed": ("shards", {"shard_size": "30KB", "seed": 4}),
    "captions": ("shards", {"target_type": "t2i", "sorted": True}),
    "folders": ("folders", {"shard_size": 16}),
    "fields": ("folders", {"image_field": "img.png", "target_field": "cls.txt", "pattern": "%03d.tar"}),
    "subset": ("folders", {"classes": ["cat", "ant"], "labels": [0, 1], "max_per_class": 5}),
    "val_split": ("folders", {"val_split": 0.25}),
    "table": ("table", {"target_key": "label"}),
}


def write_pack_inputs(root):
    """Write the released shards' images in each layout. They are not encoded anew, so their bytes stay."""
    shutil.copytree(PROMISED / "shards", root / "shards")
    images = []
    for shard in sorted((root / "shards").glob("*.tar")):
        with tarfile.open(shard) as archive:
            images += [archive.extractfile(member).read() for member in archive if member.name.endswith(".png")]
    write_files(root / "folders", {f"{CLASSES[n % 3]}/{n:02d}.png": data for n, data in enumerate(images)})
    rows = "".join(f"{n}.png,{CLASSES[n % 3]},{n / 4}\n" for n in range(len(images)))
    write_files(root / "table", {f"{n}.png": data for n, data in enumerate(images)})
    write_files(root / "table", {"metadata.csv": "file_name,label,score\n" + rows})
    return root


def packed_digests(name, inputs, out):
    layout, options = PACKS[name]
    wdsmodule.pack(inputs / layout, out, **options)
    files = sorted(path for path in out.rglob("*") if path.is_file())
    return {str(path.relative_to(out)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
