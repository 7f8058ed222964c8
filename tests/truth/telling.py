"""Values that tell the truth about themselves: each encodes its split, its sample and its role."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.helpers.making import encoded, npy

SPLITS = ("train", "val", "predict")
ROLES = ("image", "other image", "control", "mask", "latent", "other latent", "target")
CLASS_NAMES = ("ant", "bee", "cat", "dog")
GROUP_NAMES = ("insects", "insects", "pets", "pets")  # of a folder above each class's
WIDE, TALL = (8, 16), (16, 8)
_LEVELS_APART = 20  # between the colours of two samples
_PATCH_LEVELS = 7  # by which a patch is lighter or darker than its picture's colour
# Each flip, and each shift by a patch, changes what a crop of this shows.
_LIGHT_PATCHES = np.array([[1, 1, 0, 1], [0, 0, 1, 1]], bool).repeat(4, axis=0).repeat(4, axis=1)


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


def light_patches(identity):
    """Where a sample's image, control image and mask all differ from their own colour or code."""
    return _LIGHT_PATCHES if identity.shape == WIDE else _LIGHT_PATCHES.T


def _colour(identity):
    return np.array([_LEVELS_APART * (digit + 1) for digit in identity.digits])


def picture(identity, suffix):
    shades = np.where(light_patches(identity), _PATCH_LEVELS, -_PATCH_LEVELS)
    image = Image.fromarray((_colour(identity) + shades[..., None]).astype(np.uint8))
    return encoded(image, "JPEG", quality=100) if suffix == "jpg" else encoded(image)


def mask(identity):
    return encoded(np.where(light_patches(identity), 255 - identity.code, identity.code).astype(np.uint8))


def patches_in_picture(image):
    """Return 1 where an image in [-1, 1] is clearly light, -1 where it is clearly dark, and 0 at blurred edges."""
    levels = (image.numpy() + 1) * 127.5
    shades = (levels - _colour(identity_of(image))[:, None, None]).mean(axis=0)
    return np.sign(shades) * (abs(shades) > 0.8 * _PATCH_LEVELS)


def patches_in_mask(values, identity):
    """Return 1 where a mask is light, and -1 where it is dark."""
    found = set(values.unique().tolist())
    assert found <= {identity.code, 255 - identity.code}, f"the mask of {identity} holds {found}"
    return np.where(values.numpy() == identity.code, -1, 1)


def array(identity, shape=(1, 2, 2)):
    return np.full(shape, identity.code, np.int64)


def stored_array(identity, shape=(1, 2, 2)):
    return npy(array(identity, shape))


def caption(identity):
    return f"a picture with the code {identity.code}"


def label(identity, classes):
    """Training has every class, and the other splits lack the first."""
    if identity.split == "train":
        return identity.number % classes
    return 1 + identity.number % (classes - 1)


def declared_classes(split, classes):
    """The list that a split's numbers refer to, where it has one. Only training's is in the order of the labels."""
    names = list(CLASS_NAMES[:classes])
    return names if split == "train" else names[:0:-1]


def labels(identity, classes):
    """One class, and for some samples a second."""
    own = label(identity, classes)
    return sorted({own, classes - 1} if identity.number % 4 == 2 else {own})


def identity_of(value):
    """Return what an image in [-1, 1] or an array says of itself."""
    if value.is_floating_point():
        assert value.shape[0] == 3, f"a float {tuple(value.shape)} is no image, and no array that was stored"
        levels = (value.mean(dim=(1, 2)) + 1) * 127.5
        digits = [round(level / _LEVELS_APART) - 1 for level in levels.tolist()]
        assert digits[0] in range(len(SPLITS)) and digits[2] in range(len(ROLES)), f"{levels} is no image's colour"
        return Identity.of_digits(*digits)
    assert len(value.unique()) == 1, f"an array holds {value.unique().tolist()}, as none that was stored does"
    return Identity.of_code(value.flatten()[0])
