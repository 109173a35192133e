"""Replicas on one node, which all get the same flags for their connectors."""

import mmap
import os
import signal
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from vllm import SamplingParams, envs
from vllm.config import KVEventsConfig, KVTransferConfig
from vllm.distributed.kv_events import EventPublisherFactory
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import (
    NixlPullConnectorScheduler,
)
from vllm.utils.network_utils import get_open_port
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.kv_offload.cpu import shared_offload_region

from actors.common.messages import Run
from actors.config.settings import StartupError
from actors.engine import wire
from actors.engine.core import connectors
from actors.engine.core.block_hashes import BlockHashes
from actors.engine.core.loop import EngineLoop
from benchmarks.harness.engines import ModelledEngine
from tests.actors.engine.harness import prompt

pytestmark = [
    pytest.mark.engine,
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """A node of this test's own. Returns its shared memory."""
    (shared := tmp_path / "shm").mkdir()
    monkeypatch.setattr(connectors, "SEAT_ADDRESS", f"\0{uuid.uuid4()}-{{}}")
    monkeypatch.setattr(connectors, "SHARED_MEMORY", shared)
    monkeypatch.setattr(shared_offload_region, "SHM_PATH", str(shared))
    monkeypatch.setattr(os, "environ", os.environ.copy())
    envs.disable_envs_cache()  # An earlier test's engine has frozen them.
    return shared


def config(events=None, **transfer):
    return SimpleNamespace(
        kv_transfer_config=KVTransferConfig(**transfer) if transfer else None,
        kv_events_config=events and KVEventsConfig(enable_kv_cache_events=True, **events),
        ec_events_config=None,
    )


def start(replica):
    """Returns the replica's config, and the ports that vLLM would read from its environment."""
    inherited = os.environ.copy()
    with connectors.starting_apart(replica):
        ports = [getattr(envs, name) for name in connectors.PORT_VARIABLES]
    os.environ.clear()
    os.environ.update(inherited)
    return replica, ports


def open_tier(replica):
    """Maps host memory as vLLM's tiered offloading does, which leaves the file in place."""
    return shared_offload_region.SharedOffloadRegion(
        replica.kv_transfer_config.engine_id, 4, None, mmap.PAGESIZE, mmap.PAGESIZE, populate=False
    )


def test_eight_replicas_share_no_port_or_engine_id():
    ports, ids = [], set()
    for _ in range(8):
        replica, variables = start(config({"replay_endpoint": "tcp://*:5558"}, engine_id="mine"))
        events, transfer = replica.kv_events_config, replica.kv_transfer_config
        endpoints = events.endpoint, events.replay_endpoint
        ports += [*variables, transfer.kv_port, *(int(e.rpartition(":")[2]) for e in endpoints)]
        ids.add(transfer.engine_id)
    assert ports[:6] == [5600, 5710, 8998, 14579, 5557, 5558]
    assert len(set(ports)) == 48
    assert len(ids) == 8


def test_vllm_s_event_publishers_bind_side_by_side(tmp_path):
    events = {
        "endpoint": f"ipc://{tmp_path}/events",
        "replay_endpoint": f"tcp://127.0.0.1:{get_open_port() % 10_000 + 20_000}",
    }
    publishers = [
        EventPublisherFactory.create(start(config(events))[0].kv_events_config) for _ in range(2)
    ]
    assert len(list(tmp_path.glob("events*"))) == 2
    for publisher in publishers:
        publisher.shutdown()


@pytest.mark.parametrize("endpoint", ["tcp://127.0.0.1:5557", "tcp://*:0"])
def test_a_collector_s_address_and_any_free_port_are_left_alone(endpoint):
    for _ in range(2):
        assert start(config({"endpoint": endpoint}))[0].kv_events_config.endpoint == endpoint


def test_a_port_that_would_pass_the_last_is_refused():
    start(config(kv_port=65_500))
    with pytest.raises(StartupError, match="port 65500 is too high"):
        start(config(kv_port=65_500))


def test_every_side_channel_of_vllm_s_is_moved():
    found = {name for name in envs.environment_variables if name.endswith("_PORT")}
    # The first two are for a process group, and the last for a connector that Paceline refuses.
    others = {"VLLM_PORT", "VLLM_DP_MASTER_PORT", "VLLM_EC_SIDE_CHANNEL_PORT"}
    assert found - others == set(connectors.PORT_VARIABLES)


def test_a_started_engine_keeps_its_host_memory_but_no_file(node):
    replica = config(engine_id="mine")
    with connectors.starting_apart(replica):
        scheduler, worker = open_tier(replica), open_tier(replica)
        assert Path(worker.mmap_path).exists()
    assert not list(node.iterdir())
    worker.mmap_obj[0] = 7
    assert scheduler.mmap_obj[0] == 7


def test_the_replacement_of_an_engine_killed_while_starting_gets_its_ports_and_memory(node):
    (node / "vllm_offload_not-ours.mmap").touch()
    with connectors.starting_apart(neighbour := config(engine_id="mine")):
        tier = open_tier(neighbour)
        others = set(node.iterdir())
        if not (child := os.fork()):
            try:
                with connectors.starting_apart(killed := config(engine_id="mine")):
                    open_tier(killed)
                    os.kill(os.getpid(), signal.SIGKILL)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert {path.suffix for path in set(node.iterdir()) - others} == {".mmap", ".paceline-lock"}

        replacement, _ = start(config(engine_id="mine"))
        assert replacement.kv_transfer_config.kv_port == 14579 + connectors.PORT_STRIDE
        assert set(node.iterdir()) == others
        assert Path(tier.mmap_path).exists()


@pytest.mark.parametrize(("delivered", "fetched"), [([], 100), ([7, 8, 9], 0)])
def test_nixl_fetches_no_remote_blocks_for_a_continued_stream(delivered, fetched):
    engine = ModelledEngine()
    ready = SimpleNamespace(max_model_len=1000)
    loop = SimpleNamespace(_core=engine.core, _ready=ready, _hashes=BlockHashes(engine.core))
    params = SamplingParams(extra_args={"kv_transfer_params": {"do_remote_prefill": True}})
    sent = EngineCoreRequest("a", prompt(0, 100), None, params, None, 0.0, None, None, None)
    request = EngineLoop._prepare(loop, Run("a", wire.encode_request(sent), delivered=delivered))

    nixl = SimpleNamespace(_get_remote_prefill_token_count=lambda r: r.num_prompt_tokens)
    assert NixlPullConnectorScheduler.get_num_new_matched_tokens(nixl, request, 0)[0] == fetched
