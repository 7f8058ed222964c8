"""Each recipe's validation transform, written with torchvision and Pillow alone."""

import math

from PIL import Image
from torchvision import transforms as T

from wdsmodule import ImageDataModule

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
SIGNED = (0.5,) * 3, (0.5,) * 3
BUCKETS = [(128, 512), (192, 320), (256, 256), (320, 192), (512, 128)]


def middle(image, height, width):
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def scaled(image, factor):
    return image.resize([round(side * factor) for side in image.size], Image.Resampling.BICUBIC)


def adm(image):
    while min(image.size) >= 512:
        image = image.resize([side // 2 for side in image.size], Image.Resampling.BOX)
    return middle(scaled(image, 256 / min(image.size)), 256, 256)


def bucketed(image):
    height, width = min(BUCKETS, key=lambda shape: abs(math.log(shape[0] / shape[1] * image.width / image.height)))
    return middle(scaled(image, max(height / image.height, width / image.width)), height, width)


def central(side, mode="bilinear"):
    return T.Compose([T.Resize(side, T.InterpolationMode(mode)), T.CenterCrop(224)])


REFERENCES = {
    "trivial_augment": (central(232), ((0,) * 3, (1,) * 3)),
    "torchvision_v1": (central(256), IMAGENET),
    "torchvision_v2": (central(232), IMAGENET),
    "deit": (central(256, "bicubic"), IMAGENET),
    "clip": (central(224, "bicubic"), CLIP),
    "adm": (adm, SIGNED),
    "adm_random_crop": (adm, SIGNED),
    "aspect_buckets": (bucketed, SIGNED),
}


def reference(path, recipe):
    crop, statistics = REFERENCES[recipe]
    with Image.open(path) as image:
        return T.Normalize(*statistics)(T.ToTensor()(crop(image.convert("RGB"))))


def levels_apart(folder, recipe):
    """The greatest difference in each image, in 8-bit levels."""
    size = 256 if recipe == "aspect_buckets" else None
    options = {"recipe": recipe, "image_size": size, "target_type": "none", "output": "dict", "exif_transpose": False}
    std = REFERENCES[recipe][1][1]
    return [
        round(
            max(
                float(d.abs().max()) * s * 255
                for d, s in zip(image - reference(folder / name, recipe), std, strict=True)
            )
        )
        for batch in ImageDataModule(None, folder, 25, 0, **options).val_dataloader()
        for name, image in zip(batch["key"], batch["image"], strict=True)
    ]
