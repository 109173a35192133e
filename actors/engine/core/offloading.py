"""Reads the state of vLLM's `OffloadingConnector`, under a host cache or `--kv-offloading-size`.

The connector's public lookup is meant for the step that starts a request: it takes a lock until
that step is built, and spends the step's budget for loads. So this relies on private names of
`OffloadingConnectorScheduler`, and `test_offloading.py` fails when they change.
"""

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.store_triggers import (
    OnComputeStoreHandler,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_offload.base import StoreTrigger
from vllm.v1.request import Request

from actors.engine.core.host_cache.connector import HostCacheConnector


class Offloader:
    """A view of the tier in host memory that holds copies of KV blocks."""

    def __init__(self, connector: OffloadingConnector, block_size: int) -> None:
        self._connector = connector
        self._tier = connector.connector_scheduler
        self._block_size = block_size

    def cached_tokens(self, request: Request, on_device: int) -> int:
        """The length of a waiting request's prefix that is on the device, or can be loaded."""
        tier = self._tier
        state = tier._req_status[request.request_id]
        can_load = tier._offloading_enabled and tier.access_mode.can_read and not state.load_failed
        if not can_load or request.skip_reading_external_kv or state.transfer_jobs:
            return on_device
        start = on_device - on_device % self._block_size
        state.update_offload_keys()
        state.num_locally_computed_tokens = start
        with tier._manager_locked():
            # None means that some of the blocks are being copied, and vLLM will wait for them.
            found = tier._lookup(state, self._connector._max_loadable_tokens(request, start))
        return max(on_device, start + int(found or 0))

    def has_blocks_to_store(self, request: Request) -> bool:
        """Whether the tier has yet to accept some of a decoding request's full blocks."""
        tier = self._tier
        copier = tier._store_handlers[StoreTrigger.ON_COMPUTE]
        if not tier.access_mode.can_write or not isinstance(copier, OnComputeStoreHandler):
            return False
        state = tier._req_status[request.request_id]
        tokens = state.num_offloadable_tokens(request.num_tokens)
        stored = copier._next_idxs(state)
        groups = zip(tier.config.kv_group_configs, state.group_states, stored, strict=True)
        return any(
            done < state.storable_chunks(kind, group, tokens) for kind, group, done in groups
        )


def offloader_of(scheduler: Scheduler) -> Offloader | None:
    if type(scheduler.connector) not in (OffloadingConnector, HostCacheConnector):
        return None
    return Offloader(scheduler.connector, scheduler.block_size)
