"""Two Ray nodes, each in a network namespace of its own, joined by a cable that can be cut.

The tests share the cluster, and run in order: the first cuts one node off, and the last stops the
worker that is left.
"""

import asyncio
import contextlib
import json
from functools import partial

import anthropic
import openai
import psutil
import pytest

from benchmarks.harness.client import connect
from benchmarks.harness.servers import BIN, modelled_flags, spawn
from cluster.config import DEFAULT_MODEL
from tests import rays
from tests.rays import HEAD, OTHER
from tests.streams import assert_whole, fresh, start, until

pytestmark = pytest.mark.engine

PORT = 8000
GB = 10**9


def with_memory(folder, limit_bytes):
    """A command prefix under which the cgroup limit and the machine's memory are `limit_bytes`.

    A real cgroup cannot offer more than the machine has, and chunk sizes differ only from 40 GB.
    """
    (meminfo := folder / f"meminfo-{limit_bytes}").write_text(
        "".join(f"{n}: {200 * GB // 1024} kB\n" for n in ("MemTotal", "MemFree", "MemAvailable"))
        + "".join(f"{n}: 0 kB\n" for n in ("Buffers", "Cached", "Shmem", "Active", "Inactive"))
    )
    script = (
        f"mount --bind {meminfo} /proc/meminfo && mount -t tmpfs none /sys/fs/cgroup && "
        f"mkdir /sys/fs/cgroup/memory && cd /sys/fs/cgroup && "
        f"echo {limit_bytes} | tee memory.max > memory/memory.limit_in_bytes && "
        'echo 0 | tee memory.current > memory/memory.usage_in_bytes && cd / && exec "$@"'
    )
    return ["unshare", "--mount", "sh", "-c", script, "sh"]


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory, warm):
    tmp_path = tmp_path_factory.mktemp("nodes")
    with contextlib.ExitStack() as stack:
        near, far = stack.enter_context(rays.two_machines())
        small, large = with_memory(tmp_path, 30 * GB), far.command(*with_memory(tmp_path, 50 * GB))
        node = partial(rays.node, "--num-cpus=1", variables=warm.variables)
        head = stack.enter_context(node(ip=HEAD, prefix=small))
        stack.enter_context(node(head=head, ip=OTHER, prefix=large))
        timeouts = {"link_s": 4, "failover_s": 10}
        settings = {"groups": {"default": {"replicas": 2, "cpus": 1}}, "timeouts": timeouts}
        (config := tmp_path / "config.yaml").write_text(json.dumps(settings))
        command = [BIN / "paceline", "serve", "--ray-address", head.address, "--config", config]
        flags = ["--verbose", "--no-steady-decode", *modelled_flags(slowdown=3)]
        server = stack.enter_context(spawn([*command, *flags], PORT, **head.environment))
        yield server.await_ready("Paceline is serving"), near


def test_each_node_sizes_its_own_chunks_and_cutting_one_off_loses_no_stream(two_nodes):
    server, near = two_nodes

    def replicas(field):
        return {replica["node"]: replica[field] for replica in server.cluster()["replicas"]}

    async def scenario():
        async with connect(server.url) as session:
            streams = [fresh(100, 200) for _ in range(8)]
            running = start(streams, session)
            await until(lambda: all(len(stream.tokens) > 5 for stream in streams))
            assert replicas("running")[OTHER]
            near.run("ip", "link", "set", "cable", "down")
            assert_whole(await running)

    assert replicas("memory_bytes") == {HEAD: 30 * GB, OTHER: 50 * GB}
    assert replicas("chunk_size") == {HEAD: 2048, OTHER: 4096}
    asyncio.run(scenario())
    assert server.metric("paceline_failovers_total") > 0


def test_the_flag_turns_steady_decode_off(two_nodes):
    server, _ = two_nodes
    assert server.metric("paceline_steady_decode_hits_total") == 0
    assert server.metric("paceline_steady_decode_fallbacks_total", reason="off") > 8


def test_a_stream_that_cannot_go_on_ends_in_an_error_on_every_route(two_nodes):
    server, _ = two_nodes
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    options = {"model": DEFAULT_MODEL, "stream": True}
    ask = [{"role": "user", "content": "Tell a long story."}]

    def one_on_each_route(length):
        return [
            client.completions.create(prompt="Once", max_tokens=length, **options),
            client.chat.completions.create(messages=ask, max_tokens=length, **options),
            client.responses.create(input=ask, max_output_tokens=length, **options),
            claude.messages.create(messages=ask, max_tokens=length, **options),
        ]

    assert all(map(list, one_on_each_route(2)))
    (pid,) = (r["pid"] for r in server.cluster()["replicas"] if r["node"] == HEAD)
    streams = one_on_each_route(10_000)
    # Serve would replace a killed worker at once. It takes 30 s to give up on a stopped one.
    (worker := psutil.Process(pid)).suspend()
    try:
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIError), match="cannot go on"):
                list(stream)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
