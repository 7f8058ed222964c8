"""Write scikit-learn's handwritten digits as class folders, and as the data of each shipped config.

The data is the test part of UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
"""

from __future__ import annotations

import csv
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import webdataset
from PIL import Image
from sklearn.datasets import load_digits

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SHARD_SIZE = 200
RUN_LENGTH = 60  # the data does not name its writers, so runs of neighbouring digits stand in for groups


def _save(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def _write_table(path: Path, rows: Sequence[tuple[str, ...]]) -> None:
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)


def _write_scenes(root: Path, digits: Any) -> None:
    """Each scene has four digits. Its mask is 0 for the background, and one more than the digit where there is ink."""
    for first in range(0, len(digits.images) - 3, 4):
        ink = digits.images[first : first + 4]
        labels = (ink > 5) * (1 + digits.target[first : first + 4, None, None])
        for folder, values in (("images", ink * 255 / 16), ("masks", labels)):
            scene = np.block([[values[0], values[1]], [values[2], values[3]]]).repeat(2, 0).repeat(2, 1)
            split = "val" if first % 20 == 0 else "train"
            _save(Image.fromarray(scene.round().astype(np.uint8)), root / split / folder / f"{first:04d}.png")


def _write_coco(root: Path, digits: Any, split: str, numbers: Sequence[int]) -> None:
    """Each image has up to three digits, each in a quarter of its own. A category's id is one more than its digit."""
    rng, unused = np.random.default_rng(0), list(numbers)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    while len(unused) >= 3:
        scene, name = Image.new("L", (64, 64)), f"{len(images):04d}.png"
        for quarter in rng.permutation(4)[: rng.choice(4, p=[0.05, 0.25, 0.35, 0.35])].tolist():
            number, side = unused.pop(), int(rng.integers(16, 29))
            ink = Image.fromarray((digits.images[number] * 255 / 16).round().astype(np.uint8)).resize((side, side))
            left, top = (32 * half + int(rng.integers(33 - side)) for half in divmod(quarter, 2))
            scene.paste(ink, (left, top))
            category = 1 + int(digits.target[number])
            annotations.append({"image_id": len(images), "category_id": category, "bbox": [left, top, side, side]})
        _save(scene, root / split / name)
        images.append({"id": len(images), "file_name": name, "width": scene.width, "height": scene.height})
    categories = [{"id": 1 + digit, "name": word} for digit, word in enumerate(WORDS)]
    (root / "annotations").mkdir(exist_ok=True)
    document = {"images": images, "annotations": annotations, "categories": categories}
    (root / f"annotations/instances_{split}.json").write_text(json.dumps(document))


def _write_scraped(root: Path, digits: Any, scale: int) -> None:
    """Write shards as img2dataset does. Each image has four digits of one kind, in a row, a column or a square."""
    rng = np.random.default_rng(scale)
    root.mkdir(parents=True, exist_ok=True)
    for shard in range(4):
        with webdataset.TarWriter(str(root / f"{shard:05d}.tar")) as writer:
            for number in range(SHARD_SIZE):
                label, rows = rng.integers(10), rng.choice([1, 2, 4])
                four = rng.choice(digits.images[digits.target == label], 4)
                ink = np.block([list(row) for row in np.split(four, rows)]).repeat(scale, 0).repeat(scale, 1)
                image = Image.fromarray((ink * 255 / 16).round().astype(np.uint8))
                about = {"width": image.width, "height": image.height, "ink": ink.mean()}
                caption = f"handwritten {WORDS[label]}s"
                writer.write({"__key__": f"{shard:05d}{number:04d}", "png": image, "txt": caption, "json": about})
        (root / f"{shard:05d}_stats.json").write_text(json.dumps({"count": SHARD_SIZE, "successes": SHARD_SIZE}))


def write_digits(root: Path) -> None:
    digits = load_digits()
    captions, pairs = [("file_name", "caption")], [("file_name", "coarse")]
    grouped = [("file_name", "label", "run")]
    for number, (values, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        split = "val" if number % 5 == 0 else "train"
        name = f"{split}/{label}/{number:04d}.png"
        image = Image.fromarray((values * 255 / 16).round().astype(np.uint8))
        _save(image, root / name)
        grouped.append((name, str(label), str(number // RUN_LENGTH)))
        if split == "train":
            _save(image.reduce(2), root / f"coarse/{number:04d}.png")
            captions.append((name, f"a handwritten {WORDS[label]}"))
            pairs.append((name, f"coarse/{number:04d}.png"))
    _write_scenes(root / "scenes", digits)
    _write_coco(root / "coco", digits, "train", [number for number in range(len(digits.images)) if number % 5])
    _write_coco(root / "coco", digits, "val", range(0, len(digits.images), 5))
    _write_scraped(root / "scraped/small", digits, scale=1)
    _write_scraped(root / "scraped/large", digits, scale=2)
    _write_table(root / "grouped.csv", grouped)
    _write_table(root / "pairs.csv", pairs)
    _write_table(root / "captions.csv", captions)
    training = len(captions) - 1
    print(f"wrote {training} training and {len(digits.images) - training} validation images to {root}")


if __name__ == "__main__":
    write_digits(Path(sys.argv[1]))
