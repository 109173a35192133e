"""The device's side of vLLM's real `OffloadingConnector`, with copies that move no bytes."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import get_offloading_group_ids
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingWorker, TransferResult
from vllm.v1.outputs import KVConnectorOutput


class _Copier(OffloadingWorker):
    """A copy ends one step after it starts, or at once if the step waits for it."""

    def __init__(self) -> None:
        self._started: set[int] = set()
        self._ending: set[int] = set()

    def submit_store(self, job_id: int, *_: Any, **__: Any) -> bool:
        self._started.add(job_id)
        return True

    submit_load = submit_store

    def wait(self, job_ids: set[int]) -> None:
        self._ending |= self._started & job_ids
        self._started -= job_ids

    def get_finished(self) -> list[TransferResult]:
        ended, self._ending, self._started = self._ending, self._started, set()
        return [TransferResult(job_id, success=True) for job_id in sorted(ended)]


class ModelledOffloading:
    def __init__(self, config: VllmConfig, cache: KVCacheConfig) -> None:
        self._connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        # This takes the place of `register_kv_caches`, as there are no tensors to register.
        worker = self._connector.connector_worker
        worker.worker = _Copier()
        worker._kv_caches = CanonicalKVCaches([], [[] for _ in get_offloading_group_ids(cache)])

    def transfer(self, step: SchedulerOutput) -> KVConnectorOutput:
        """Makes the calls that vLLM's GPU runner makes around a forward pass."""
        connector = self._connector
        connector.handle_preemptions(step.kv_connector_metadata)
        connector.bind_connector_metadata(step.kv_connector_metadata)
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(step.finished_req_ids)
        connector.clear_connector_metadata()
        return KVConnectorOutput(
            finished_recving=results.finished_recving or None,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
