import importlib
import os
from pathlib import Path

import huggingface_hub.constants
import pytest

from benchmarks.harness.servers import EMBEDDER, RERANKER
from cluster.config import DEFAULT_MODEL, Config
from cluster.launch.download import fetch_model
from cluster.launch.private_ray import ENVIRONMENT

os.environ.update(ENVIRONMENT)
# A stray call must not start a Ray in this process, with none of the private Ray's precautions.
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
    importlib.import_module("ray")

ENGINE_TESTS = Path(__file__).parent / "actors" / "engine"


def starts_a_cluster(item):
    return bool(item.get_closest_marker("engine")) and not item.path.is_relative_to(ENGINE_TESTS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `make test`, one process runs the tests that start a cluster, and another the rest."""
    if hasattr(config, "workerinput"):
        # Last, because the process stays at a low priority once it has reached them.
        items.sort(key=lambda item: item.path.is_relative_to(ENGINE_TESTS))
        for item in items:
            group = "clusters" if starts_a_cluster(item) else "rest"
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def _model(request):
    """Fetches the models once, so that no server that a test starts need ask the hub."""
    if any(item.get_closest_marker("engine") for item in request.session.items):
        for model in DEFAULT_MODEL, EMBEDDER, RERANKER:
            fetch_model(Config(model=model))
        os.environ["HF_HUB_OFFLINE"] = "1"
        # This process has read the variable already. Left online, its vLLM could move the cache's
        # `main` to a commit whose weights were never fetched.
        huggingface_hub.constants.HF_HUB_OFFLINE = True


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=15, help="random requests for each route")
