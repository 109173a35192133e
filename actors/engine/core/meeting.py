"""How the engines of one replica find each other: at a store that the first of them opens."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from vllm.config import ParallelConfig
from vllm.distributed.utils import init_gloo_process_group
from vllm.engine.arg_utils import EngineArgs

from actors.config.layout import Layout
from actors.config.settings import Place

T = TypeVar("T")

# The workers notice an engine that has died or hung, so no wait here needs a limit of its own.
PATIENCE = timedelta(days=1)
# A turn takes about 600 at most.
MESSAGE_BYTES = 1024
LENGTH_BYTES = 2

Exchange = Callable[[Any, Any], list[Any]]
"""Takes a rank's message and its type, and gives that of every rank."""


class Meeting:
    def __init__(self, place: Place, listener: int | None) -> None:
        """`listener` is the first engine's socket, which its worker has bound."""
        self._place = place
        # torch then joins this store when vLLM sets up its groups, and opens no other.
        os.environ.update(
            TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR=place.host, MASTER_PORT=str(place.port)
        )
        self._store = dist.TCPStore(
            *(place.host, place.port),
            is_master=listener is not None,
            timeout=PATIENCE,
            wait_for_workers=False,
            master_listen_fd=listener,
        )

    def least(self, name: str, own: int) -> int:
        """The smallest of all the engines' values. Each must call this."""
        self._store.set(f"{name}/{self._place.number}", str(own))
        return min(int(self._store.get(f"{name}/{n}")) for n in range(self._place.engines))

    def exchange(self, ranks: int) -> Exchange:
        """Each rank's first engine must call this."""
        store = dist.PrefixStore("paceline", self._store)
        group = init_gloo_process_group(store, self._place.rank, ranks, PATIENCE)
        own, gathered = bytearray(MESSAGE_BYTES), bytearray(MESSAGE_BYTES * ranks)
        tensors = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in (gathered, own)]

        def exchange(message: T, kind: type[T]) -> list[T]:
            body = msgspec.msgpack.encode(message)
            own[: LENGTH_BYTES + len(body)] = len(body).to_bytes(LENGTH_BYTES) + body
            dist.all_gather_single(*tensors, group=group)
            starts = range(LENGTH_BYTES, len(gathered), MESSAGE_BYTES)
            lengths = [int.from_bytes(gathered[at - LENGTH_BYTES : at]) for at in starts]
            return [
                msgspec.msgpack.decode(gathered[at : at + length], type=kind)
                for at, length in zip(starts, lengths, strict=True)
            ]

        return exchange


def place_arguments(engine_args: EngineArgs, layout: Layout, place: Place) -> None:
    """Replaces what vLLM's flags say of addresses and ranks with what Ray has decided."""
    engine_args.data_parallel_size, engine_args.nnodes = layout.ranks, layout.nodes
    engine_args.node_rank, engine_args.data_parallel_backend = place.node, "mp"
    engine_args.data_parallel_size_local = engine_args.data_parallel_address = None
    engine_args.data_parallel_rank = engine_args.data_parallel_start_rank = None
    engine_args.data_parallel_hybrid_lb = engine_args.data_parallel_external_lb = False
    if place.host:
        engine_args.master_addr, engine_args.master_port = place.host, place.port


def place_config(parallel: ParallelConfig, layout: Layout, place: Place) -> None:
    """As vLLM's own launcher does for each rank, once it has one config for them all.

    Relies on the devices of one node meeting at the last of `_data_parallel_master_port_list`.
    """
    if layout.ranks > 1:
        parallel.data_parallel_rank = parallel.data_parallel_index = place.rank
        parallel.data_parallel_rank_local = place.rank - layout.ranks_on(place.node).start
        parallel.data_parallel_master_ip = place.host
        parallel._data_parallel_master_port_list = [place.port]
