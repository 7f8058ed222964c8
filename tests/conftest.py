import os

from tests.helpers.servers import Hub

os.environ["OMP_NUM_THREADS"] = "1"  # ranks are forked from this process, which OpenMP's threads do not survive
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it would ask PyPI for its latest version
os.environ["ALBUMENTATIONS_NO_TELEMETRY"] = "1"  # of AlbumentationsX
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if not os.environ.get("WDSMODULE_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Lightning initialises CUDA even for the CPU, after which no rank can fork
# Each test has a cache of its own, and would compile the kernels into it.
os.environ.setdefault("NUMBA_CACHE_DIR", os.path.join(os.path.dirname(os.path.dirname(__file__)), ".pytest_cache"))

import gc
import logging
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.helpers.servers import FileServer

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
for name in ("pytorch_lightning", "lightning", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


def pytest_collection_finish():
    """Keep the collector off the imported libraries. It takes a second to walk them, and each fork would copy them."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_cache_and_environment(tmp_path_factory, monkeypatch):
    before = dict(os.environ)
    os.environ["WDSMODULE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr("wdsmodule.storage.service.FIRST_WAIT_S", 0.01)
    monkeypatch.setattr("wdsmodule.loading.ranks.PATIENCE_S", 3)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def cache():
    return Path(os.environ["WDSMODULE_CACHE_DIR"])


@pytest.fixture
def server(tmp_path):
    """Serves tmp_path over HTTP on loopback."""
    with FileServer(tmp_path) as running:
        yield running


@pytest.fixture
def hub(tmp_path):
    """A stand-in for the Hugging Face Hub on loopback, with no commit yet."""
    with Hub(tmp_path / "hub") as running:
        os.environ.update(HF_ENDPOINT=running.url, HF_TOKEN=Hub.TOKEN)
        yield running
