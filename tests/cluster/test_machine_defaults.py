"""What a machine of eight GPUs gets when the configuration does not say."""

import pytest

from actors.common import ray_compat
from actors.worker import engine_process
from cluster import application
from cluster.config import Config


def deploy(monkeypatch, cores, **values):
    node = {"GPU": 8, "CPU": cores, ray_compat.HEAD_NODE_RESOURCE: 1}
    monkeypatch.setattr(application, "_nodes", lambda: [node])
    monkeypatch.setattr(engine_process, "cpu_cores", lambda: cores)
    monkeypatch.setattr(engine_process, "operators_thread_count", lambda: None)
    return application.application(Config(port=8000, **values))._bound_deployment


@pytest.mark.parametrize(
    ("cores", "values", "gateways"),
    [
        (96, {}, 7),
        (16, {}, 4),
        (2, {}, 1),
        (96, {"vllm_args": ["-tp", "4"]}, 2),
        (96, {"device": "cpu", "replicas": 8}, 1),
        (96, {"gateways": 3}, 3),
    ],
)
def test_gateways_follow_the_replicas_and_the_cores(monkeypatch, cores, values, gateways):
    assert deploy(monkeypatch, cores, **values).num_replicas == gateways


@pytest.mark.parametrize("flags", [[], ["-tp", "4"]])
def test_each_gpu_loads_weights_on_its_share_of_the_cores(monkeypatch, flags):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    ((worker,),) = deploy(monkeypatch, 96, vllm_args=flags).init_args[-1].values()
    environment = engine_process._environment(worker._bound_deployment.init_args[1])
    assert environment["OMP_NUM_THREADS"] == "12"
    assert environment["VLLM_OMP_NUM_THREADS_SET_BY_VLLM"] == "1"
