"""Serve's controller is killed, and Ray restarts it."""

import asyncio
from pathlib import Path

import pytest

from benchmarks.harness.client import connect
from tests.streams import assert_whole, fresh, start

pytestmark = pytest.mark.engine


def actor_pids(server):
    cluster = server.cluster()
    actors = [cluster["admission"], *cluster["gateways"], *cluster["replicas"]]
    return sorted(actor["pid"] for actor in actors)


def serve_logs(server):
    (raylet,) = (process for process in server.processes() if process.name() == "raylet")
    (flag,) = (word for word in raylet.cmdline() if word.startswith("--log_dir="))
    return Path(flag.partition("=")[2]) / "serve"


def test_a_gateway_writes_its_log_file_after_importing_vllm(server):
    for gateway in server.cluster()["gateways"]:
        (log,) = serve_logs(server).glob(f"replica_*Gateway_{gateway['id']}.log")
        assert "Finished initializing replica" in log.read_text()


def test_a_new_controller_replaces_no_actor_and_no_client_notices(server):
    (old,) = (p for p in server.processes() if p.name().startswith("ray::ServeController"))
    before, logs = actor_pids(server), serve_logs(server)
    known_logs = set(logs.glob("controller_*.log"))

    def new_controller_log():
        return "".join(log.read_text() for log in set(logs.glob("controller_*.log")) - known_logs)

    def recovered_replicas():
        return new_controller_log().count("started successfully")

    async def scenario():
        async with connect(server.url, server.api_key) as session, asyncio.timeout(120):
            old.kill()
            while recovered_replicas() < len(before):
                assert_whole(await start([fresh(50, 20) for _ in range(4)], session))

    asyncio.run(scenario())
    assert actor_pids(server) == before
    assert "Traceback" not in new_controller_log()
