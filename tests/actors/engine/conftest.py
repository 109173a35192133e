import ctypes
import gc
import os
from unittest import mock

import psutil
import pytest

# A scan of the whole heap takes a second or two.
WORTH_A_SCAN_BYTES = 200 * 2**20


@pytest.fixture(scope="session", autouse=True)
def _leave_a_core_to_the_cluster_tests(request):
    """They run beside these under `make test`."""
    if hasattr(request.config, "workerinput"):
        import torch

        # A team of threads would spin while one of its members waits for a core.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def _read_the_environment_afresh():
    """An engine freezes vLLM's view of the environment, which would hide later modules' changes."""
    from vllm import envs

    envs.disable_envs_cache()


@pytest.fixture(scope="module", autouse=True)
def _restore_vllm_s_media_connector():
    """A gateway replaces it for the whole process, with one that works only within a request."""
    from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY

    with mock.patch.dict(MEDIA_CONNECTOR_REGISTRY.name2class):
        yield


@pytest.fixture(scope="module", autouse=True)
def _give_memory_back():
    """Engines and servers freeze the heap, which would keep every module's models to the end."""
    memory = psutil.Process().memory_info
    before = memory().rss
    yield
    if memory().rss - before > WORTH_A_SCAN_BYTES:
        gc.unfreeze()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        gc.freeze()
