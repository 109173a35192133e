"""Starts all of a replica's engines, on whichever nodes they belong, or none of them."""

import asyncio
import contextlib
import secrets
import socket
from dataclasses import replace
from typing import NamedTuple

import msgspec

from actors.common.messages import EngineFailed, EngineReady
from actors.common.replica import node_address
from actors.config.settings import EngineSettings, HostCacheError, Place, StartupError
from actors.worker.engine_process import EngineProcess, describe_exit
from actors.worker.gang import Followers, RemoteEngine

Engine = EngineProcess | RemoteEngine


class Started(NamedTuple):
    engine: Engine
    ready: EngineReady
    place: Place
    schedules: bool
    """It is its rank's first. The others only compute what that one has scheduled."""


def engines_of(replica: EngineSettings, host: str = "", port: int = 0) -> list[EngineSettings]:
    """One for each rank on each node. They divide their node's part of the replica among them."""
    layout = replica.layout
    places = [(node, rank) for node in range(layout.nodes) for rank in layout.ranks_on(node)]
    if len(places) == 1:
        return [replica]
    each_node, seed = len(layout.ranks_on(0)), secrets.randbits(31)
    host_bytes = replica.host_cache_bytes
    return [
        replace(
            replica,
            # All the devices of a rank must sample alike. A seed among the flags comes later.
            vllm_args=["--seed", str(seed + rank), *replica.vllm_args],
            gpus=replica.gpus // each_node,
            node_share=replica.node_share / each_node,
            host_cache_bytes=host_bytes and host_bytes // layout.ranks,
            place=Place(node, rank, number, len(places), host, port),
        )
        for number, (node, rank) in enumerate(places)
    ]


async def launch(settings: EngineSettings, followers: Followers) -> list[Started]:
    """A replica that fails to start with a host cache is started again without one."""
    try:
        return await _start_all(settings, followers)
    except HostCacheError as error:
        fault = f"the engine did not start with one ({str(error).rstrip('.')})"
        without = replace(settings, host_cache_bytes=0, host_cache_fault=fault)
        return await _start_all(without, followers)


def as_one(engines: list[Started]) -> EngineReady:
    """What gateways and admission need to know of the replica."""
    ranks = [started.ready for started in engines if started.schedules]
    return msgspec.structs.replace(
        ranks[0],
        max_model_len=min(rank.max_model_len for rank in ranks),
        host_cache_bytes=sum(rank.host_cache_bytes for rank in ranks),
        warnings=list(dict.fromkeys(text for each in engines for text in each.ready.warnings)),
    )


async def _start_all(replica: EngineSettings, followers: Followers) -> list[Started]:
    engines: list[Engine] = []
    with contextlib.ExitStack() as stack:
        listener, members = None, engines_of(replica)
        if len(members) > 1:
            # The kernel picks the port, and it is never let go, so no other replica can have it.
            family = socket.AF_INET6 if ":" in (host := node_address()) else socket.AF_INET
            listener = stack.enter_context(socket.create_server((host, 0), family=family))
            members = engines_of(replica, host, listener.getsockname()[1])
        for own in members:
            if own.place.node:
                engines.append(followers.start(own))
            else:
                engines.append(await EngineProcess.start(own, None if engines else listener))
    waits = [asyncio.create_task(_ready(*pair)) for pair in zip(engines, members, strict=True)]
    try:
        started = await asyncio.gather(*waits)
        if len({each.ready.model for each in started}) > 1:
            raise StartupError(f"The nodes of one replica have different files in {replica.model}.")
    except Exception:
        for wait in waits:
            wait.cancel()
        await asyncio.gather(*(engine.stop() for engine in engines))
        raise
    return started


async def _ready(engine: Engine, settings: EngineSettings) -> Started:
    match await engine.receive():
        case [EngineReady() as ready]:
            place = settings.place
            return Started(engine, ready, place, settings.layout.schedules_on(place.node))
        case [EngineFailed(reason, had_host_cache)]:
            pass
        case _:
            # The kernel kills a process that pins more than its cgroup or /dev/shm can give.
            reason, asked = describe_exit(await engine.stop()), settings.host_cache_bytes
            had_host_cache = bool(settings.gpus if asked is None else asked)
    raise HostCacheError(reason) if had_host_cache else StartupError(reason)
