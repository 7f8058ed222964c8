"""Stops `make gpu-test` before it starts, if a package or the GPU is missing."""

import sys
from importlib.util import find_spec

# By the names that they are imported under.
PACKAGES = {"bs4": "beautifulsoup4", "PIL": "pillow", "yaml": "pyyaml", "pytest_timeout": "pytest-timeout"} | {
    name.replace("-", "_"): name
    for name in (
        *("aiohttp", "braceexpand", "deflate", "docstring-parser", "fsspec", "hypothesis", "jsonargparse"),
        "lazy-loader",
        *("lightning", "numba", "platformdirs", "psutil", "pytest", "pytorch-lightning", "requests", "simplejpeg"),
        *("soupsieve", "timm", "torch", "torchvision", "tqdm", "typeshed-client", "webdataset", "xxhash"),
    )
}

if __name__ == "__main__":
    if missing := [package for module, package in PACKAGES.items() if find_spec(module) is None]:
        sys.exit(f"The GPU tests lack packages. Run `{sys.executable} -m pip install {' '.join(missing)}`.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} sees no GPU, so nothing can be tested. Check the driver and torch's build."
        )
