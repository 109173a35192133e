"""Finds the prompts on a worker that begin alike, so that their common part is computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from scheduler.prefix_keys import common_spans
from scheduler.worker.chunks import Prefill


def shared_tokens(prompt: Prefill, leaders: Iterable[Prefill], span_tokens: int) -> int:
    """How much of a waiting prompt will be cached once the leaders are done, or 0 if no more than
    now. With no prefix cache, `span_tokens` is 0."""
    if prompt.started or not span_tokens:
        return 0
    keys, cached = prompt.prefix_keys, prompt.computed_tokens // span_tokens
    spans = max([common_spans(keys, leader.prefix_keys, cached) for leader in leaders], default=0)
    if spans <= cached:
        return 0
    return min(spans * span_tokens, prompt.tokens - 1)


def leaders_first(prompts: Sequence[Prefill], span_tokens: int) -> Sequence[Prefill]:
    """Moves a started prompt ahead of any waiting one whose next tokens it is computing.

    The waiting one would otherwise start too, and both would compute the same tokens.
    """
    started = [prompt for prompt in prompts if prompt.started and prompt.prefix_keys]
    if not started or len(started) == len(prompts):
        return prompts
    ordered: dict[str, Prefill] = {}
    for prompt in prompts:
        for leader in started:
            level = leader.computed_tokens >= prompt.computed_tokens
            if level and shared_tokens(prompt, [leader], span_tokens) > leader.computed_tokens:
                ordered.setdefault(leader.id, leader)
        ordered.setdefault(prompt.id, prompt)
    return list(ordered.values())


def without_shared_work(
    prefills: Sequence[Prefill], span_tokens: int, block_size: int
) -> Sequence[Prefill]:
    """The prompts, each as it will be when those before it are done."""
    if len(prefills) < 2:
        return prefills
    # Prompts that share a span share their first, so only those need be compared.
    leaders: dict[int, Prefill] = {}
    counted = []
    for prompt in prefills:
        if prompt.prefix_keys:
            leader = leaders.get(prompt.prefix_keys[0])
            leaders[prompt.prefix_keys[0]] = prompt
            shared = shared_tokens(prompt, [leader] if leader else [], span_tokens)
            if shared > prompt.computed_tokens:
                blocks = prompt.held_blocks + (shared - prompt.computed_tokens) // block_size
                prompt = replace(prompt, computed_tokens=shared, held_blocks=blocks)
        counted.append(prompt)
    return counted
