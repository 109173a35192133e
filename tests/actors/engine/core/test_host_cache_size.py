"""A machine with 2 TB, eight GPUs and a /dev/shm of 1 TB, unless a test says otherwise."""

from types import SimpleNamespace as Fields

import pytest

from actors.config.settings import EngineSettings
from actors.engine.core.host_cache import setup
from scheduler.targets import Targets

GB = 10**9


@pytest.fixture
def size(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    def sized(asked=None, gpus=1, cgroup=2000, free=2000, shm=1000, cards=8, **changes):
        nvml = Fields(nvmlInit=int, nvmlShutdown=int, nvmlDeviceGetCount=lambda: cards)
        machine, shared = Fields(total=2000 * GB, available=free * GB), shm * GB
        monkeypatch.setattr(setup, "import_pynvml", lambda: nvml)
        monkeypatch.setattr(setup.psutil, "virtual_memory", lambda: machine)
        monkeypatch.setattr(setup.resources, "memory_bytes", lambda: cgroup * GB)
        monkeypatch.setattr(setup.shutil, "disk_usage", lambda _: Fields(total=shared, free=shared))
        config = {
            "kv_transfer_config": None,
            "model_config": Fields(runner_type="generate", is_encoder_decoder=False),
            "cache_config": Fields(enable_prefix_caching=True),
        }
        asked = asked and asked * GB
        settings = EngineSettings("", [], Targets(), gpus, 1, None, True, None, asked)
        found = setup.size_for(settings, Fields(**config | changes))
        return found.why_not or round(found.bytes / GB)

    return sized


def test_a_replica_takes_half_of_its_gpus_share_of_the_memory(size):
    assert [size(gpus=gpus, shm=2000) for gpus in (1, 2, 8)] == [125, 250, 1000]


def test_it_stays_within_shared_memory_its_cgroup_and_what_is_free(size):
    assert size(shm=400) == 45
    assert size(cgroup=40, cards=1) == 16
    assert size(free=60) == 36


def test_where_it_cannot_be_had_the_reason_names_what_is_short(size):
    assert "/dev/shm has 0.0 GB to spare, of 4.0 needed" in size(shm=0.064)
    assert "memory has 0.0 GB" in size(cgroup=24, cards=1)
    assert "memory has 250.0 GB to spare, of 300.0 needed" in size(300, shm=4000)


def test_a_pod_with_no_memory_limit_does_not_take_its_whole_node(size, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes")
    assert "no memory limit" in size(cards=1)
    assert size(cgroup=48, cards=1) == 24


def test_the_cpu_has_one_only_when_asked_and_needs_no_shared_memory(size):
    assert (size(gpus=0), size(3, gpus=0, shm=0), size(0)) == (0, 3, 0)


def test_a_connector_that_the_user_names_wins(size):
    assert size(kv_transfer_config=object()) == 0
    assert "KV connector" in size(100, kv_transfer_config=object())
