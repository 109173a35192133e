"""Hashes a prompt into the keys by which admission finds the replicas that have it cached."""

import hashlib

import numpy as np
from vllm.v1.engine import EngineCoreRequest

from actors.common.messages import SPAN_TOKENS


def prefix_keys(request: EngineCoreRequest) -> list[int]:
    """One key for every `SPAN_TOKENS` tokens. Like vLLM's block hashes, each covers the cache
    salt, the adapter, and all the tokens and media up to its end.
    """
    tokens = np.asarray(request.prompt_token_ids, np.int32).data
    media: dict[int, list[tuple[str, int]]] = {}
    for item in request.mm_features or ():
        start = item.mm_position.offset
        media.setdefault(start // SPAN_TOKENS, []).append((item.identifier, start))

    origin = request.cache_salt, request.lora_request and request.lora_request.lora_int_id
    chain = hashlib.blake2b(ascii(origin).encode(), digest_size=8)
    keys = []
    for span in range(len(tokens) // SPAN_TOKENS):
        chain.update(tokens[span * SPAN_TOKENS : (span + 1) * SPAN_TOKENS])
        if span in media:
            chain.update(ascii(media[span]).encode())
        keys.append(int.from_bytes(chain.digest(), signed=True))
    return keys
