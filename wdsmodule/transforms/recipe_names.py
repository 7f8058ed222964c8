"""Each recipe's name as a class.

LightningCLI takes `--data.recipe.mixup_alpha=0.1` over `recipe: deit` to mean a class named `deit`, and saves its path
in config.yaml. So these classes keep their names and this module its place.
"""

from wdsmodule.transforms import recipes


class trivial_augment(recipes.TrivialAugmentRecipe): ...


class torchvision_v1(recipes.TorchvisionV1Recipe): ...


class torchvision_v2(recipes.TorchvisionV2Recipe): ...


class deit(recipes.DeiTRecipe): ...


class clip(recipes.CLIPRecipe): ...


class adm(recipes.ADMRecipe): ...


class adm_random_crop(recipes.ADMRandomCropRecipe): ...


class aspect_buckets(recipes.AspectBucketsRecipe): ...
