"""The routers that people put in front of vLLM.

Each gets the best information that it could have: every replica's true load and cache as of the
last report, plus all that the router itself has sent since.
"""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Option(NamedTuple):
    """What a router knows of one replica, for one request."""

    replica: int
    requests: int
    backlog_tokens: int
    context_tokens: int
    cached_tokens: int
    new_tokens: int
    slowness: float
    """1, or with weighting the replica's prefill time over the fastest one's."""


Router = Callable[[Sequence[Option], random.Random], Option]


def _busyness(option: Option) -> float:
    return (option.requests + 1) * option.slowness


def two_choices(options: Sequence[Option], rng: random.Random) -> Option:
    """Ray Serve's default."""
    return min(rng.sample(options, min(2, len(options))), key=_busyness)


def cache_aware(options: Sequence[Option], rng: random.Random) -> Option:
    """SGLang's gateway and vllm-router, with their default thresholds. Ties go to the first."""
    options = sorted(options)
    least, most = min(map(_busyness, options)), max(map(_busyness, options))
    best = min(options, key=lambda option: (option.new_tokens, _busyness(option)))
    balanced = most - least <= 64 or most <= 1.5 * least
    if balanced and best.cached_tokens > 0.3 * (best.cached_tokens + best.new_tokens):
        return best
    return min(options, key=_busyness)


def token_load(options: Sequence[Option], rng: random.Random) -> Option:
    """Dynamo and Ray's KV-aware router."""
    return min(
        options, key=lambda o: (o.backlog_tokens + o.new_tokens + o.context_tokens) * o.slowness
    )


def lmetric(options: Sequence[Option], rng: random.Random) -> Option:
    """Prefill tokens times batch size (arXiv 2603.15202)."""
    return min(options, key=lambda o: (o.backlog_tokens + o.new_tokens) * _busyness(o))


ROUTERS: dict[str, Router] = {
    "two-choices": two_choices,
    "cache-aware": cache_aware,
    "token-load": token_load,
    "lmetric": lmetric,
}
