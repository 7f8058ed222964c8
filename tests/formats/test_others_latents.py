"""Latents as REPA and kohya's scripts store them."""

import numpy as np
import pytest
from torchvision.transforms import v2

from tests.helpers.latents import kohya, repa
from tests.helpers.making import flat, npy, npz, write_files
from tests.helpers.reading import colours, generic, logs, only_batch
from wdsmodule import ConfigError, DataError

pytestmark = pytest.mark.filterwarnings("error::wdsmodule.DataWarning")
SDXL = "_*_sdxl.npz"


def test_repas_images_arrive_with_their_latents_and_labels(tmp_path):
    dm = generic(**repa(tmp_path), target_type="c2i", batch_size=6, recipe={"name": "adm", "flip_p": 0})
    batch = only_batch(dm.train_dataloader())
    shown = [red for red, _, _ in colours(batch["image"])]

    assert sorted(shown) == list(range(6))
    assert batch["npy"][:, 0, 0, 0].tolist() == shown
    assert batch["target"].tolist() == [n % 2 for n in shown]


@pytest.mark.parametrize("options", [{}, {"train_transform": v2.RandomHorizontalFlip()}])
def test_flipping_the_image_without_its_latent_is_refused(tmp_path, options):
    with pytest.raises(ConfigError, match=r"'npy', an array from .* stays as it is stored"):
        generic(**repa(tmp_path), **options).train_dataloader()


def test_a_transform_that_moves_nothing_at_random_gets_no_warning(tmp_path):
    dm = generic(**repa(tmp_path), train_transform=v2.Compose([v2.Resize(8), v2.ColorJitter(0.1)]))

    assert len(dm.train_dataloader()) == 6


def test_a_star_finds_kohyas_latents_of_any_size_with_their_captions(tmp_path):
    image_key = {f"{SDXL}:latents_*": 1, f"{SDXL}:latents_flipped_*": 1}
    dm = generic(
        kohya(tmp_path), target_type="t2i", recipe="aspect_buckets", image_key=image_key, batch_size=2, image_size=256
    )
    loader = dm.train_dataloader()
    batches = [batch for _ in range(10) for batch in loader]
    rows = {
        (int(own.max()), caption)
        for batch in batches
        for own, caption in zip(batch["image"], batch["target"], strict=True)
    }

    assert rows == {(n + flipped, f"caption {n}") for n in range(8) for flipped in (0, 100)}


def test_the_advice_for_kohyas_files_works(tmp_path):
    folder = kohya(tmp_path)
    with pytest.raises(DataError, match=r"set image_key='_\*_sdxl.npz:latents_\*'"):
        generic(None, folder, target_type="t2i", image_key="npz:latents").val_dataloader()
    dm = generic(None, folder, target_type="t2i", image_key=f"{SDXL}:latents_*", val_batch_size=1)

    assert [int(batch["image"].max()) for batch in dm.val_dataloader()] == list(range(8))


def test_a_star_never_chooses_between_two(tmp_path):
    folder = kohya(tmp_path)
    options = {"image_key": f"{SDXL}:latents_*", "val_batch_size": 1, "on_bad_sample": "raise"}
    second = write_files(folder, {"photo_0_0064x0064_sdxl.npz": npz({"latents_8x8": np.zeros((4, 8, 8))})})
    with pytest.raises(DataError, match="several files that fit"):
        list(generic(None, folder, **options).val_dataloader())

    (second / "photo_0_0016x0032_sdxl.npz").unlink()
    write_files(folder, {"photo_0_0064x0064_sdxl.npz": npz({"latents_8x8": np.zeros(1), "latents_4x4": np.zeros(1)})})
    with pytest.raises(DataError, match="several arrays that fit"):
        list(generic(None, folder, **options).val_dataloader())


def test_repas_numbered_folders_do_not_become_classes_in_silence(tmp_path):
    write_files(tmp_path, {f"{n:05d}/img-mean-std-{n:08d}.npy": npy(np.zeros(2)) for n in range(2)})
    with pytest.raises(ConfigError, match="folders only number the files"):
        generic(tmp_path, target_type="c2i").train_dataloader()


def test_the_choices_for_a_missing_array_fit_every_size(tmp_path):
    with pytest.raises(DataError, match=r"_sdxl.npz:latents_\*'"):
        generic(kohya(tmp_path), image_key=f"{SDXL}:other").train_dataloader()


def test_images_that_were_never_encoded_are_not_left_out_in_silence(tmp_path):
    write_files(tmp_path, {"a.png": flat(0), "a.npz": npz({"latents": np.zeros(2)}), "b.png": flat(1)})
    with logs("'b.png' has no array beside it"):
        assert only_batch(generic(tmp_path, image_key="npz:latents").train_dataloader())["key"] == ["a.npz"]


def test_a_resume_notices_latents_of_another_encoder(tmp_path):
    options = {**repa(tmp_path), "recipe": {"name": "adm", "flip_p": 0}}
    next(iter(first := generic(**options).train_dataloader()))
    write_files(tmp_path, {f"vae-sd/00000/img-mean-std-{n:08d}.npy": npy(np.ones((8, 2, 2))) for n in range(6)})
    (resumed := generic(**options).train_dataloader()).load_state_dict(first.state_dict())

    with pytest.raises(ConfigError, match="joined data has changed"):
        next(iter(resumed))


def test_an_image_of_a_repeated_folder_is_excluded_without_a_warning(tmp_path):
    dm = generic([kohya(tmp_path)] * 2, exclude=["photo_0.png"])

    assert {key for batch in dm.train_dataloader() for key in batch["key"]} == {f"photo_{n}.png" for n in range(1, 8)}
