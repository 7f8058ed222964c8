"""Write scikit-learn's handwritten digits as class folders, with a caption table for the training part.

The data is the test part of UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak.
"""

from __future__ import annotations

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def write_digits(root: Path) -> None:
    digits, captions = load_digits(), [("file_name", "caption")]
    for number, (values, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        split = "val" if number % 5 == 0 else "train"
        name = f"{split}/{label}/{number:04d}.png"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((values * 255 / 16).round().astype(np.uint8)).save(root / name)
        if split == "train":
            captions.append((name, f"a handwritten {WORDS[label]}"))
    with open(root / "captions.csv", "w", newline="") as file:
        csv.writer(file).writerows(captions)
    print(
        f"wrote {len(captions) - 1} training and {len(digits.images) - len(captions) + 1} validation images to {root}"
    )


if __name__ == "__main__":
    write_digits(Path(sys.argv[1]))
