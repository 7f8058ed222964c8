"""`timm:NAME` against timm's own evaluation transform."""

import pytest
import timm
import torch
from PIL import Image

from tests.helpers.making import encoded, photo, write_files
from tests.helpers.reading import module
from wdsmodule import ConfigError


@pytest.mark.parametrize(
    "name",
    ["resnet18.a1_in1k", "resnet50.tv2_in1k", "vit_base_patch16_224.augreg_in21k", "convnext_tiny.in12k_ft_in1k_384"],
)
def test_evaluation_matches_timms_transform(name, tmp_path):
    pictures = [photo(1, 301, 450), photo(2, 500, 333)]
    write_files(tmp_path, {f"a/{place}.png": encoded(picture) for place, picture in enumerate(pictures)})
    settings = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    transform = timm.data.create_transform(**settings)
    dm = module(tmp_path, tmp_path, recipe=f"timm:{name}", image_size=None, batch_size=2, target_type="none")
    expected = torch.stack([transform(Image.fromarray(picture)) for picture in pictures])

    (batch,) = dm.val_dataloader()
    assert (dm.denormalize(batch["image"]) - dm.denormalize(expected)).abs().max() < 2.5 / 255
    assert next(iter(dm.train_dataloader()))["image"].shape == expected.shape


@pytest.mark.parametrize(
    ("name", "finding"),
    [("resnet18.a1_in1kk", "Choose one of.*resnet18.a1_in1k"), ("nothing", "no model 'nothing'")],
)
def test_an_unknown_model_is_refused_with_near_names(name, finding):
    with pytest.raises(ConfigError, match=finding):
        module("x", recipe=f"timm:{name}")
