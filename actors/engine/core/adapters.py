"""Loads a LoRA adapter before its first chunk, where a failure harms only its requests.

vLLM would load it inside a step, hold up every stream for that, and end the engine if it failed.
"""

import logging
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import msgspec
from cachetools import TTLCache
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from actors.engine.adapter_files import private_copy, refusal
from actors.engine.core import adapter_ranks
from scheduler.worker.adapters import AdapterCache

logger = logging.getLogger(__name__)

# Asking ranks in other processes waits for their step, so it is not done for each survey.
POLL_S = 0.005
# What has been read is dropped after this long with no request for it.
KEEP_READ_S = 5
# A failed load may unload another adapter, so it is not repeated this soon.
RETRY_S = 10
# A copy on disk is dropped after this long, in case the requests that wanted it have gone.
KEEP_COPY_S = 1800
MOST_ADAPTERS = 1024


def adapter_of(request: Request) -> int:
    return int(request.lora_request.lora_int_id) if request.lora_request else 0


@dataclass
class _Read:
    wanted_s: float
    next_poll_s: float = 0.0
    is_done: bool = False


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
        self._reads: dict[int, _Read] = {}
        """They take the ranks' memory, so there are no more of them than slots."""

    def is_ready(self, request: Request) -> bool:
        """Whether `load` can answer at once. If not, the adapter is being fetched or read."""
        adapter = adapter_of(request)
        if not adapter or self.cache.use(adapter) or adapter in self._refusals:
            return True
        if (copy := self._copies.get(adapter)) is None:
            copy = self._fetcher.submit(private_copy, request.lora_request, self._token)
            self._copies[adapter] = copy
        return copy.done() and (
            bool(copy.exception()) or self._is_read(request, copy.result().name)
        )

    def _is_read(self, request: Request, folder: str) -> bool:
        adapter, now_s = adapter_of(request), time.monotonic()
        if adapter not in self._reads:
            for old in [
                a for a, read in self._reads.items() if now_s > read.wanted_s + KEEP_READ_S
            ]:
                del self._reads[old]
                adapter_ranks.forget(self._core, old)
            if len(self._reads) >= self.cache.slots:
                return False
        read = self._reads.setdefault(adapter, _Read(now_s))
        read.wanted_s = now_s
        if not read.is_done and now_s >= read.next_poll_s:
            on_disk = msgspec.structs.replace(request.lora_request, lora_path=folder)
            read.is_done = adapter_ranks.is_read(self._core, on_disk)
            read.next_poll_s = time.monotonic() + POLL_S
        return read.is_done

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
            with copy.result():
                if self._reads.pop(adapter, None) is None:
                    return False
                if (victim := self.cache.make_room(needed)) is not None:
                    self._core.remove_lora(victim)
                adapter_ranks.add_on_every_rank(self._core, adapter)
        except Exception as error:
            reason = refusal(request.lora_request.lora_name, error)
            logger.warning(reason)
            self.failed[request.request_id] = self._refusals[adapter] = reason
            return False
        self.cache.loaded(adapter, 1000 * (time.monotonic() - began_s))
        return True
