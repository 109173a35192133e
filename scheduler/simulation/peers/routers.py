"""The routers that people put in front of vLLM.

Each gets the best information that it could have: every replica's true load and cache as of the
last report, plus all that the router itself has sent since.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Option:
    """What a router knows of one endpoint, and of the request at hand there."""

    number: int
    requests: int = 0
    waiting: int = 0
    cache_use: float = 0.0
    backlog_tokens: int = 0
    context_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    is_home: bool = False
    """The last turn of the request's session went here."""
    sessions: int = 0
    has_adapter: bool = False
    has_adapter_slot: bool = True
    slowness: float = 1.0
    """1, or with weighting the replica's prefill time over the fastest one's."""


Router = Callable[[Sequence[Option], random.Random], Option]


def _busyness(option: Option) -> float:
    return (option.requests + 1) * option.slowness


def two_choices(options: Sequence[Option], rng: random.Random) -> Option:
    """Ray Serve's default."""
    return min(rng.sample(options, min(2, len(options))), key=_busyness)


def cache_aware(options: Sequence[Option], rng: random.Random) -> Option:
    """SGLang's gateway and vllm-router, with their default thresholds. Ties go to the first."""
    loads = [(_busyness(option), option.number, option) for option in options]
    (least, _, idlest), (most, _, _) = min(loads), max(loads)
    *_, best = min([(load[2].new_tokens, *load) for load in loads])
    balanced = most - least <= 64 or most <= 1.5 * least
    if balanced and best.cached_tokens > 0.3 * (best.cached_tokens + best.new_tokens):
        return best
    return idlest


def token_load(options: Sequence[Option], rng: random.Random) -> Option:
    """Dynamo and Ray's KV-aware router."""
    return min(
        options, key=lambda o: (o.backlog_tokens + o.new_tokens + o.context_tokens) * o.slowness
    )


def lmetric(options: Sequence[Option], rng: random.Random) -> Option:
    """Prefill tokens times batch size (arXiv 2603.15202)."""
    return min(options, key=lambda o: (o.backlog_tokens + o.new_tokens) * _busyness(o))


def vllm(options: Sequence[Option], rng: random.Random) -> Option:
    """How vLLM balances its data-parallel ranks, here over those of all the replicas."""
    return min(options, key=lambda o: o.requests + 6 * o.waiting * max(o.cache_use - 0.5, 0))


def sticky(options: Sequence[Option], rng: random.Random) -> Option:
    """Keeps each session on one replica, and starts it on the one with the fewest."""
    return min(options, key=lambda o: (not o.is_home, o.sessions * o.slowness, _busyness(o)))


def adapter_affinity(options: Sequence[Option], rng: random.Random) -> Option:
    """The Gateway API's inference extension: where the adapter is in use, or else fits."""
    return min(options, key=lambda o: (not o.has_adapter, not o.has_adapter_slot, _busyness(o)))


ROUTERS: dict[str, Router] = {
    "vllm": vllm,
    "two-choices": two_choices,
    "cache-aware": cache_aware,
    "token-load": token_load,
    "lmetric": lmetric,
    "sticky": sticky,
    "adapter-affinity": adapter_affinity,
}
