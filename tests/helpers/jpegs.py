"""JPEGs of every kind, and a fuzzer for the kernels: `NUMBA_BOUNDSCHECK=1 python -m tests.helpers.jpegs TRIALS`."""

import sys
from random import Random

import numpy as np
from PIL import Image, ImageFile

from tests.helpers.making import encoded, noise, photo
from wdsmodule import Limits, SampleError
from wdsmodule.sample import Box
from wdsmodule.transforms.compiled import kernels
from wdsmodule.transforms.decode import Picture
from wdsmodule.transforms.jpeg import scanned_entry_points


def some_jpeg(rng):
    height, width = (rng.choice([rng.randint(1, 40), rng.randint(40, 300)]) for _ in range(2))
    pixels = rng.choice([photo, photo, noise])(rng.randrange(99), height, width)
    if rng.random() < 0.2:
        pixels[: height // 2, width // 3 :] = rng.choice([0, 255])  # large DC differences, beside none at all
    options = {"quality": rng.choice([5, 50, 90, 100]), "subsampling": rng.randrange(3), "optimize": rng.random() < 0.5}
    options |= rng.choice([{}, {}, {}, {"restart_marker_rows": rng.randint(1, 3)}, {"restart_marker_blocks": 5}])
    exif = Image.Exif()
    exif[0x0112] = rng.choice([1, 1, 1, rng.randint(2, 8)])
    image = Image.fromarray(pixels).convert(rng.choice(["RGB", "RGB", "RGB", "L"]))
    ImageFile.MAXBLOCK = max(ImageFile.MAXBLOCK, 1 << 20)  # noise with optimised tables overflows Pillow's guess
    return encoded(image, "JPEG", exif=exif, progressive=rng.random() < 0.05, **options)


def some_box(rng, height, width, least=1):
    """Often at an edge."""

    def span(side):
        length = rng.randint(min(least, side), side)
        return rng.choice([0, side - length, rng.randint(0, side - length)]), length

    (top, rows), (left, columns) = span(height), span(width)
    return Box(top, left, rows, columns)


def decoded(data, box, reduce=1, points=None):
    """Return the pixels, or why there are none."""
    try:
        picture = Picture(data, Limits(max_pixels=1 << 22), exif_transpose=True)
        picture.entry_points = points and (lambda _: points)
        return picture.pixels(box, reduce).tobytes()
    except SampleError as error:
        return str(error)


def damaged(data, rng):
    content = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 20])):
        at = rng.randrange(min(len(content), rng.choice([700, len(content)])))
        content[at : at + rng.choice([1, 1, 1, 0, 30])] = bytes([rng.choice([0, 0xFF, rng.randrange(256)])])
    return bytes(content[: rng.randrange(1, len(content) + 1)] if rng.random() < 0.1 else content)


def fuzz(trials):
    """Return how many damaged files could still be cut. Each must give what it gives without entry points."""
    still_cut = 0
    for trial in range(trials):
        rng = Random(trial)
        whole = some_jpeg(rng)
        data = damaged(whole, rng)
        points = scanned_entry_points(data, rng.choice([3, 50, 5000]))
        if points.stride and isinstance(decoded(data, None), bytes):
            box = some_box(rng, *Picture(data, Limits(), exif_transpose=True).size)
            assert decoded(data, box, points=points) == decoded(data, box), trial
            still_cut += 1

        # Entries that are damaged, or belong to another file, may give any JPEG but must stay in bounds.
        true = scanned_entry_points(whole, 5000)
        entries = true.entries.copy()
        for _ in range(rng.choice([0, 1, len(entries)]) if len(entries) else 0):
            entries[rng.randrange(len(entries))] ^= rng.getrandbits(rng.choice([4, 28, 63]))
        stride = rng.choice([true.stride, true.stride, rng.randint(-1, 9)])
        for source in (whole, data):
            top, left = rng.randint(-1, 2), rng.randint(-1, 2)
            out = np.empty(rng.choice([0, 300, 800, len(source), 3 * len(source)]), np.uint8)
            spans = top, top + rng.randint(0, 5), left, left + rng.randint(0, 4)
            assert kernels.cut(np.frombuffer(source, np.uint8), entries, stride, *spans, out) <= len(out)
    return still_cut


if __name__ == "__main__":
    print(fuzz(int(sys.argv[1])), "damaged files were still cut")
