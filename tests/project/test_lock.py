"""The lock holds every requirement on every supported Python, and works with any index."""

import re
from importlib.metadata import metadata, requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers.processes import REPOSITORY

LOCK = (REPOSITORY / "requirements.lock").read_text()
PINS = [Requirement(line) for line in LOCK.splitlines() if not line.startswith("#")]


def applies(requirement, python, extra=""):
    environment = {"python_version": python, "python_full_version": f"{python}.12", "extra": extra}
    return requirement.marker is None or requirement.marker.evaluate(environment)


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"])
def test_every_requirement_has_a_pin_that_fits_it(python):
    versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in PINS if applies(pin, python)}
    extras = metadata("wdsmodule").get_all("Provides-Extra")
    requirements = {
        canonicalize_name(requirement.name): requirement.specifier
        for requirement in map(Requirement, requires("wdsmodule"))
        if requirement.name != "wdsmodule" and any(applies(requirement, python, extra) for extra in extras)
    }

    assert {"torch", "ruff", "mypy", "jsonargparse"} <= requirements.keys()
    assert requirements.keys() <= versions.keys(), "Run `make lock`."
    assert [name for name, bounds in requirements.items() if versions[name] not in bounds] == [], "Run `make lock`."


def test_it_names_no_host_or_file():
    assert re.findall(r".*(?:/|--.*index|--find-links).*", LOCK) == []
