"""PNGs with every filter, WebPs, and a fuzzer: `NUMBA_BOUNDSCHECK=1 python -m tests.helpers.pngs TRIALS`."""

import io
import struct
import sys
import zlib
from random import Random

import numpy as np
from PIL import Image

from tests.helpers.jpegs import damaged, decoded, some_box
from tests.helpers.making import encoded, noise, photo
from wdsmodule.transforms import operations, png
from wdsmodule.transforms.geometry import View, cut_of
from wdsmodule.transforms.resizing import SUPPORT

COLOUR_TYPES = {"L": 0, "RGB": 2, "P": 3, "LA": 4, "RGBA": 6}


def chunk(kind, content):
    return struct.pack(">I4s", len(content), kind) + content + struct.pack(">I", zlib.crc32(kind + content))


def some_png(rng, harm=bytes):
    """Any bytes are valid differences, so this needs no encoder. `harm` changes the rows before they are compressed."""
    mode, height, width = rng.choice(list(COLOUR_TYPES)), rng.randint(1, 40), rng.randint(1, 40)
    largest = rng.choice([3, 256])  # small differences make Paeth's neighbours tie
    rows = [[rng.randrange(5), *rng.choices(range(largest), k=width * len(mode))] for _ in range(height)]
    stream = zlib.compress(harm(b"".join(map(bytes, rows))))
    split = rng.randint(0, len(stream))
    chunks = [
        chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8, COLOUR_TYPES[mode])),
        chunk(b"tEXt", b"Title\0noise") * rng.randrange(2),
        chunk(b"PLTE", rng.randbytes(3 * rng.choice([5, 256]))) * (mode == "P"),
        *(chunk(b"IDAT", part) for part in (stream[:split], stream[split:])),
        chunk(b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def some_webp(rng):
    pixels = rng.choice([photo, noise])(rng.randrange(99), rng.randint(1, 90), rng.randint(1, 90))
    return encoded(pixels, "WEBP", **rng.choice([{"quality": 20}, {"quality": 95}, {"lossless": True}]))


def by_pillow(data):
    """Return the RGB pixels, on white."""
    image = Image.open(io.BytesIO(data)).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]


def fuzz_operations(rng):
    pixels = noise(rng.randrange(99), rng.randint(1, 70), rng.randint(1, 70))[..., : rng.choice([1, 3])]
    shape, planes = (rng.randint(1, 90), rng.randint(1, 90)), operations.planes_of(pixels)
    view = View(shape, rng.choice(list(SUPPORT)), crop=some_box(rng, *shape), down_first=rng.random() < 0.5)
    for layout in (pixels, pixels[::-1], planes.transpose(1, 2, 0)):
        assert cut_of(layout, view).shape == (*view.shape, len(planes))
    matrix = tuple(rng.uniform(-1, 1) * rng.choice([0, 1, 2, 100, 1e9]) for _ in range(6))
    operations.Affine(matrix, rng.choice(["nearest", "bilinear", "bicubic"]))(planes)
    operations.gaussian_blur(planes, tuple(rng.randrange(1, 2 * side, 2) for side in planes.shape[1:]), 9)
    for change in (operations.sharpness, operations.contrast, operations.saturation, operations.hue):
        change(operations.mirror(operations.equalize(planes)), rng.random())


def fuzz(trials):
    """Return how many damaged files the fast way still decoded. Each must give Pillow's pixels."""
    still_decoded = 0
    for trial in range(trials):
        rng = Random(trial)
        data = rng.choice([damaged(some_png(rng), rng), some_png(rng, lambda rows, rng=rng: damaged(rows, rng))])
        pixels = decoded(data, None)
        file = png.read_header(data) if data.startswith(png.MAGIC) else None
        if file and file.decode(slice(0, file.height), slice(0, file.width)) is not None:
            assert pixels == by_pillow(data).tobytes(), trial
            still_decoded += 1
        decoded(damaged(some_webp(rng), rng), None)
        fuzz_operations(rng)
    return still_decoded


if __name__ == "__main__":
    print(fuzz(int(sys.argv[1])), "damaged files were still decoded")
