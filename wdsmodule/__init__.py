"""Exact, fast PyTorch Lightning DataModules for WebDataset shards, image folders and tables.

`__init__.pyi` lists the public names. They are imported on first use, so that the command line starts without torch.
"""

import lazy_loader

from wdsmodule import forking  # noqa: F401  # it must be imported before the user chooses a start method

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
