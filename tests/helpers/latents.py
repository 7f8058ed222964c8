"""Latents as REPA and kohya's scripts store them."""

import numpy as np

from tests.helpers.making import flat, npy, npz, write_files
from wdsmodule import Join


def repa(root):
    files = {"images/dataset.json": {"labels": [[f"00000/img{n:08d}.png", n % 2] for n in range(6)]}}
    for n in range(6):
        files[f"images/00000/img{n:08d}.png"] = flat((n, 0, 0))
        files[f"vae-sd/00000/img-mean-std-{n:08d}.npy"] = npy(np.full((8, 2, 2), n, np.float32))
    write_files(root, files)
    return {"train": root / "images", "join": Join(root / "vae-sd", strip="-mean-std-"), "extras": ["npy"]}


def kohya(root):
    for n in range(8):
        height, width = (2, 4) if n % 2 else (4, 2)
        latent = np.full((4, height, width), n, np.float32)
        arrays = {f"latents_{height}x{width}": latent, f"latents_flipped_{height}x{width}": latent + 100}
        files = {".png": flat(n), ".txt": f"caption {n}", f"_{8 * width:04d}x{8 * height:04d}_sdxl.npz": npz(arrays)}
        files["_te_outputs.npz"] = npz({"hidden_state1": np.zeros(3)})
        write_files(root, {f"photo_{n}{ending}": content for ending, content in files.items()})
    return root
