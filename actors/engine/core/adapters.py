"""Loads a LoRA adapter just before its first chunk, where a failure harms only its requests.

vLLM would load it inside the step, and end the engine if that failed.
"""

import logging
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from actors.engine.adapter_files import folder_of
from scheduler.worker.adapters import AdapterCache

logger = logging.getLogger(__name__)


def adapter_of(request: Request) -> int:
    return int(request.lora_request.lora_int_id) if request.lora_request else 0


class Adapters:
    """Decides every load and unload itself, so vLLM never evicts one that a request still needs."""

    def __init__(self, core: EngineCore) -> None:
        config = core.vllm_config.lora_config
        self.cache = AdapterCache(config.max_loras, config.max_cpu_loras)
        self.failed: dict[str, str] = {}
        """The requests that the engine must end, each with what to tell its client."""
        self._core = core
        self._fetcher = ThreadPoolExecutor(2, "adapter-fetcher")
        self._folders: dict[int, Future[str]] = {}

    def is_ready(self, request: Request) -> bool:
        """Whether its adapter is loaded, or on this node's disk. If not, it is being fetched."""
        adapter = adapter_of(request)
        if not adapter or self.cache.use(adapter):
            return True
        if adapter not in self._folders:
            self._folders[adapter] = self._fetcher.submit(folder_of, request.lora_request)
        return self._folders[adapter].done()

    def load(self, request: Request, needed: Collection[int]) -> bool:
        """Call it for a request that `is_ready`. `needed` are the adapters that must stay."""
        adapter, began_s = adapter_of(request), time.monotonic()
        if not adapter or self.cache.use(adapter):
            return True
        if (fetched := self._folders.pop(adapter, None)) is None:
            return False  # Another request has just failed with it, or it was unloaded for one.
        try:
            on_disk = msgspec.structs.replace(request.lora_request, lora_path=fetched.result())
            if (victim := self.cache.make_room(needed)) is not None:
                self._core.remove_lora(victim)
            self._core.add_lora(on_disk)
        except Exception as error:
            self._core.remove_lora(adapter)  # It may have been half added.
            reason = f"The adapter {request.lora_request.lora_name} cannot be loaded: {error}"
            logger.warning(reason)
            self.failed[request.request_id] = reason
            return False
        self.cache.loaded(adapter, 1000 * (time.monotonic() - began_s))
        return True
