"""Pillow plugins for HEIC and JPEG XL, which are used if the user has installed one."""

from __future__ import annotations

import importlib
import sys
from importlib.util import find_spec

PLUGINS = {"pillow_heif": ("heic", "heif"), "pi_heif": ("heic", "heif"), "pillow_jxl": ("jxl",)}
INSTALL_PLUGINS = "Run `pip install pillow-heif` for HEIC, or `pip install pillow-jxl-plugin` for JPEG XL"


def _installed() -> list[str]:
    return [name for name in PLUGINS if name in sys.modules or find_spec(name)]


def plugin_suffixes() -> frozenset[str]:
    return frozenset(ending for name in _installed() for ending in PLUGINS[name])


def register_plugins() -> None:
    for name in _installed():
        plugin = importlib.import_module(name)  # which registers JPEG XL
        if hasattr(plugin, "register_heif_opener"):
            plugin.register_heif_opener()
