"""How much KV cache to keep free for output that requests have yet to write.

A request's true output length is unknown, so a share of its `max_tokens` is reserved. Workers keep
the blocks free, and admission counts them the same way when it places a request.
"""

import math
from collections.abc import Iterable

from scheduler.tuning import TUNING


def blocks_for(tokens: float, block_size: int) -> int:
    return math.ceil(tokens / block_size)


def unwritten_tokens(requests: Iterable[tuple[int, int]]) -> int:
    """The output still to come from these (max_tokens, generated tokens), up to a cap for each."""
    cap, total = TUNING.max_reserved_tokens, 0
    # This runs over every stream in every step with a prompt, so it makes no calls.
    for max_tokens, generated in requests:
        left = (max_tokens if max_tokens < cap else cap) - generated
        if left > 0:
            total += left
    return total


def reserved_tokens(ratio: float, max_tokens: int, generated: int = 0) -> float:
    """The output tokens to reserve for one request, at a replica's current `ratio`."""
    return unwritten_tokens(((max_tokens, generated),)) * ratio
