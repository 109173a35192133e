import importlib
import os

import huggingface_hub.constants
import pytest

from actors.common.heap import lasting_objects
from benchmarks.harness.servers import EMBEDDER, RERANKER
from cluster.config import DEFAULT_MODEL, Config
from cluster.launch.download import fetch_model
from cluster.launch.private_ray import ENVIRONMENT
from tests.warm.start import warm_parent

# Tests share the cores, so a thread that spun would keep the one that it waits for from running.
os.environ.update(ENVIRONMENT, OMP_WAIT_POLICY="PASSIVE")
# A stray call must not start a Ray in this process, with none of the private Ray's precautions.
with pytest.MonkeyPatch.context() as patch:
    patch.setenv("RAY_ENABLE_AUTO_CONNECT", "0")
    importlib.import_module("ray")

# These join the quick tests, so that both processes end together. They come last, and in this
# order, because an engine changes the process for good.
AFTER_THE_QUICK_TESTS = (
    "tests/deploy/test_live.py",
    "tests/cluster/test_cli.py",
    "tests/benchmarks/",
    "tests/actors/engine/",
)


def turn_of(item):
    turns = enumerate(AFTER_THE_QUICK_TESTS, 1)
    return next((turn for turn, path in turns if item.nodeid.startswith(path)), 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `make test`, one process runs most of the clusters, and another the rest."""
    if hasattr(config, "workerinput"):
        items.sort(key=turn_of)
        for item in items:
            starts_a_cluster = item.get_closest_marker("engine") and not turn_of(item)
            item.add_marker(pytest.mark.xdist_group("clusters" if starts_a_cluster else "rest"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_objects():
        return (yield)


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


@pytest.fixture(scope="session")
def warm(_model, tmp_path_factory):
    with warm_parent(tmp_path_factory.mktemp("warm")) as parent:
        yield parent


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=15, help="random requests for each route")


@pytest.fixture(scope="module")
def one_thread():
    """For tiny models. Their threads would only spin for one another, beside other processes."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
