"""Hashes only the blocks of a turn that its session's last prompt lacked."""

from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

# About 14 million tokens.
MOST_BYTES = 128 << 20
HASH_BYTES = 80
# A shorter prompt is hashed within a millisecond.
LEAST_TOKENS = 4096


class _Hashed(NamedTuple):
    extras: object
    """All but the tokens that goes into the hashes of a prompt with no media."""
    tokens: NDArray[np.int32]
    hashes: list[bytes]


class BlockHashes:
    """Holds each session's last prompt. Its hashes are reused only where the tokens are equal."""

    def __init__(self, core: EngineCore) -> None:
        self._hasher, self._config = core.request_block_hasher, core.prefix_hash_config
        self._last: LRUCache[int, _Hashed] = LRUCache(MOST_BYTES, _size)

    def add_to(self, request: EngineCoreRequest, session: int) -> None:
        tokens, lora = request.prompt_token_ids, request.lora_request
        if self._config is None or request.mm_features or not session or len(tokens) < LEAST_TOKENS:
            return
        extras = request.cache_salt, lora and (lora.lora_name, lora.lora_path)
        known: list[bytes] = []
        if (last := self._last.get(session)) and last.extras == extras:
            both = min(len(tokens), len(last.tokens))
            differ = tokens[:both] != last.tokens[:both]
            same = int(differ.argmax()) if differ.any() else both
            blocks = (
                max(same - self._config.num_lookahead_tokens, 0) // self._config.hash_block_size
            )
            known = last.hashes[:blocks]
        hashes = Request.from_engine_core_request(request, self._hasher, known).block_hashes
        request.block_hashes = list(hashes)
        if _size(hashed := _Hashed(extras, np.array(tokens), hashes)) <= MOST_BYTES:
            self._last[session] = hashed


def _size(hashed: _Hashed) -> int:
    return hashed.tokens.nbytes + HASH_BYTES * len(hashed.hashes)
