"""Loads a LoRA adapter just before its first chunk, where a failure harms only its requests.

vLLM would load it inside the step, and end the engine if that failed.
"""

import logging
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from tempfile import TemporaryDirectory

import msgspec
from cachetools import TTLCache
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from actors.engine.adapter_files import private_copy, refusal
from actors.engine.core.adapter_ranks import add_on_every_rank
from scheduler.worker.adapters import AdapterCache

logger = logging.getLogger(__name__)

# A failed load holds up a step and may unload another adapter, so it is not repeated this soon.
RETRY_S = 10
# A copy on disk is dropped after this long, in case the requests that wanted it have gone.
KEEP_COPY_S = 1800
MOST_ADAPTERS = 1024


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
        token = core.vllm_config.model_config.hf_token
        self._token = token if isinstance(token, str) else None
        self._copies = TTLCache[int, Future[TemporaryDirectory[str]]](MOST_ADAPTERS, KEEP_COPY_S)
        self._refusals = TTLCache[int, str](MOST_ADAPTERS, RETRY_S)

    def is_ready(self, request: Request) -> bool:
        """Whether `load` can answer at once. If not, the adapter is being fetched."""
        adapter = adapter_of(request)
        if not adapter or self.cache.use(adapter) or adapter in self._refusals:
            return True
        if (copy := self._copies.get(adapter)) is None:
            copy = self._fetcher.submit(private_copy, request.lora_request, self._token)
            self._copies[adapter] = copy
        return copy.done()

    def load(self, request: Request, needed: Collection[int]) -> bool:
        """Call it for a request that `is_ready`. `needed` are the adapters that must stay."""
        adapter, began_s = adapter_of(request), time.monotonic()
        if not adapter or self.cache.use(adapter):
            return True
        if reason := self._refusals.get(adapter):
            self.failed[request.request_id] = reason
            return False
        if (copy := self._copies.pop(adapter, None)) is None:
            return False  # It has just been unloaded for another request's, and is fetched again.
        try:
            with copy.result() as folder:
                if (victim := self.cache.make_room(needed)) is not None:
                    self._core.remove_lora(victim)
                on_disk = msgspec.structs.replace(request.lora_request, lora_path=folder)
                add_on_every_rank(self._core, on_disk)
        except Exception as error:
            reason = refusal(request.lora_request.lora_name, error)
            logger.warning(reason)
            self.failed[request.request_id] = self._refusals[adapter] = reason
            return False
        self.cache.loaded(adapter, 1000 * (time.monotonic() - began_s))
        return True
