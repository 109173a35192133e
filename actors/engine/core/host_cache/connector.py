"""vLLM's offloading connector, with Paceline's eviction and with copies that a CPU can make."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingWorker, OffloadKey, ReqContext
from vllm.v1.kv_offload.cpu.policies.base import CachePolicy, ChunkStatus
from vllm.v1.kv_offload.cpu.policies.factory import CachePolicyFactory
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.factory import OffloadingSpecFactory

from actors.engine.cpu.copies import Copier

# vLLM's scheduler spends host time on each chunk that it stores or loads, between two steps. With
# larger chunks, more of a loaded prompt's end is computed again.
CHUNK_TOKENS = 256


class HostCacheConnector(OffloadingConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        # A block's size is known only now that the model has been loaded.
        block_size = max(group.block_size for group in kv_cache_config.kv_cache_groups)
        vllm_config.kv_transfer_config.kv_connector_extra_config |= {
            "blocks_per_chunk": max(CHUNK_TOKENS // block_size, 1),
            "spec_name": HostCacheSpec.__name__,
            "eviction_policy": Chunks.__name__,
        }
        super().__init__(vllm_config, role, kv_cache_config)


class HostCacheSpec(CPUOffloadingSpec):
    def get_manager(self) -> Any:
        manager = super().get_manager()
        manager.chunk_bytes = self.kv_bytes_per_chunk
        return manager

    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        if current_platform.is_cpu():
            return Copier(kv_caches, self.num_chunks, self.blocks_per_chunk)
        return super().get_worker(kv_caches)


class Keeper(Protocol):
    def stored(self, key: OffloadKey, request: ReqContext) -> None: ...

    def dropped(self, key: OffloadKey) -> None: ...

    def victims(self, count: int, kept: set[OffloadKey]) -> Iterable[OffloadKey]: ...


class Chunks(CachePolicy):
    """Holds the host cache's chunks for vLLM. Its `keeper` is told of each, and says which go."""

    keeper: Keeper

    def __init__(self, cache_capacity: int) -> None:
        super().__init__(cache_capacity)
        self.chunks: dict[OffloadKey, ChunkStatus] = {}

    def get(self, key: OffloadKey) -> ChunkStatus | None:
        return self.chunks.get(key)

    def insert(self, key: OffloadKey, chunk: ChunkStatus, req_context: ReqContext) -> None:
        self.chunks[key] = chunk
        self.keeper.stored(key, req_context)

    def remove(self, key: OffloadKey) -> None:
        del self.chunks[key]
        self.keeper.dropped(key)

    def evict(
        self, n: int, protected: set[OffloadKey]
    ) -> Sequence[tuple[OffloadKey, ChunkStatus]] | None:
        evicted = [(key, self.chunks[key]) for key in self.keeper.victims(n, protected)]
        if len(evicted) < n:
            return None
        for key, _ in evicted:
            self.remove(key)
        return evicted

    def clear(self) -> None:
        for key in list(self.chunks):
            self.remove(key)

    def on_request_finished(self, *_: Any, **__: Any) -> None:
        """The keeper hears of that from the scheduler, with the request's session."""


OffloadingSpecFactory.register_spec(HostCacheSpec.__name__, __name__, HostCacheSpec.__name__)
CachePolicyFactory.register_cache_policy(Chunks.__name__, __name__, Chunks.__name__)
