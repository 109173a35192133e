"""Copies KV blocks to and from a host cache, on a platform whose device memory is the host's."""

import ctypes
from collections.abc import Iterator

import numpy as np
from vllm.v1.kv_offload.base import (
    BlockIDsLoadStoreSpec,
    CanonicalKVCaches,
    DevicePointers,
    OffloadingWorker,
    TransferResult,
)
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups


class Copier(OffloadingWorker):
    """Holds a row for each chunk: its blocks in turn, each with all its group's layers."""

    def __init__(self, caches: CanonicalKVCaches, chunks: int, blocks_per_chunk: int) -> None:
        sizes = [sum(ref.page_size_bytes for ref in group) for group in caches.group_data_refs]
        self._rows = np.empty((chunks, blocks_per_chunk, max(sizes)), np.uint8)
        self._ended: list[TransferResult] = []

    def submit_store(
        self, job_id: int, device: DevicePointers, host: BlockIDsLoadStoreSpec
    ) -> bool:
        for page, copy, size in self._pages(device, host):
            ctypes.memmove(copy, page, size)
        self._ended.append(TransferResult(job_id, success=True))
        return True

    def submit_load(
        self,
        job_id: int,
        host: BlockIDsLoadStoreSpec,
        device: DevicePointers,
        expedited: bool = False,
    ) -> bool:
        for page, copy, size in self._pages(device, host):
            ctypes.memmove(page, copy, size)
        self._ended.append(TransferResult(job_id, success=True))
        return True

    def get_finished(self) -> list[TransferResult]:
        ended, self._ended = self._ended, []
        return ended

    def wait(self, job_ids: set[int]) -> None:
        """Each copy has ended by the time that it is submitted."""

    def _pages(
        self, device: DevicePointers, host: BlockIDsLoadStoreSpec
    ) -> Iterator[tuple[int, int, int]]:
        """For each layer of each block: its address, that of its copy, and its size."""
        per_chunk, first_chunk = self._rows.shape[1], 0
        pages, sizes = device.ptrs.tolist(), device.sizes.tolist()
        for group in iter_pointer_groups(device, per_chunk):
            for block in range(group.group_size):
                chunk, slot = divmod(group.skip + block, per_chunk)
                copy = self._rows[host.block_ids[first_chunk + chunk], slot].ctypes.data
                for layer in range(group.n_data_refs):
                    at = group.dev_ptr_offset + layer * group.group_size + block
                    yield pages[at], copy, sizes[at]
                    copy += sizes[at]
            first_chunk += group.n_chunks
