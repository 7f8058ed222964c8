"""Values that tell the truth about themselves: each encodes its split, its sample and its role."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.helpers.making import encoded, npy

SPLITS = ("train", "val", "predict")
ROLES = ("image", "other image", "control", "mask", "latent", "other latent", "target")
CLASS_NAMES = ("ant", "bee", "cat", "dog")
WIDE, TALL = (8, 16), (16, 8)
_LEVELS_APART = 20  # far more than JPEG moves a flat colour


class Identity(NamedTuple):
    split: str
    number: int
    role: str

    @property
    def digits(self):
        return SPLITS.index(self.split), self.number, ROLES.index(self.role)

    @classmethod
    def of_digits(cls, split, number, role):
        return cls(SPLITS[split], number, ROLES[role])

    @property
    def code(self):
        """A whole number that fits a byte."""
        split, number, role = self.digits
        return 80 * split + 7 * number + role

    @classmethod
    def of_code(cls, code):
        split, rest = divmod(int(code), 80)
        return cls.of_digits(split, *divmod(rest, 7))

    @property
    def shape(self):
        """Neighbouring samples differ in it, and so do the two images of one sample."""
        return WIDE if (self.number + (self.role == "other image")) % 2 else TALL


def picture(identity, suffix):
    colour = tuple(_LEVELS_APART * (digit + 1) for digit in identity.digits)
    return encoded(Image.new("RGB", identity.shape[::-1], colour), {"jpg": "JPEG", "png": "PNG"}[suffix])


def mask(identity):
    return encoded(np.full(identity.shape, identity.code, np.uint8))


def array(identity, shape=(1, 2, 2)):
    return np.full(shape, identity.code, np.int64)


def stored_array(identity, shape=(1, 2, 2)):
    return npy(array(identity, shape))


def npz(arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def caption(identity):
    return f"a picture with the code {identity.code}"


def label(identity, classes):
    """Training has every class, and the other splits lack the first."""
    if identity.split == "train":
        return identity.number % classes
    return 1 + identity.number % (classes - 1)


def labels(identity, classes):
    """One class, and for some samples a second."""
    own = label(identity, classes)
    return sorted({own, classes - 1} if identity.number % 4 == 2 else {own})


def identity_of(value):
    """Return what an image in [-1, 1], a mask or an array says of itself."""
    if value.is_floating_point():
        assert value.shape[0] == 3, f"a float {tuple(value.shape)} is no image, and no array that was stored"
        levels = (value.mean(dim=(1, 2)) + 1) * 127.5
        digits = [round(level / _LEVELS_APART) - 1 for level in levels.tolist()]
        assert digits[0] in range(len(SPLITS)) and digits[2] in range(len(ROLES)), f"{levels} is no image's colour"
        return Identity.of_digits(*digits)
    assert len(value.unique()) == 1, f"a mask or array holds {value.unique().tolist()}, as none that was stored does"
    return Identity.of_code(value.flatten()[0])
