import os

import pytest

from cluster.config import Config
from cluster.launch.download import fetch_model
from cluster.launch.private_ray import ENVIRONMENT

os.environ.update(ENVIRONMENT)


@pytest.fixture(scope="session", autouse=True)
def _model(request):
    """Fetches the default model once, so that no server that a test starts need ask the hub."""
    if any(item.get_closest_marker("engine") for item in request.session.items):
        fetch_model(Config())
        os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=15, help="random requests for each route")
