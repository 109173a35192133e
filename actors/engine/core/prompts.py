"""Describes vLLM's requests in the terms that `scheduler/` plans in."""

from collections.abc import Sequence

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from scheduler.reservation import blocks_for, unwritten_tokens
from scheduler.worker.chunks import Decodes, Prefill


def decodes_of(running: Sequence[Request]) -> Decodes:
    streams = [request for request in running if not request.is_prefill_chunk]
    # Under async scheduling a stream's newest token is unknown, so its length is what is computed.
    outputs = [(r.max_tokens, r.num_computed_tokens + 1 - r.num_prompt_tokens) for r in streams]
    context_tokens = sum([request.num_computed_tokens for request in streams])
    return Decodes(len(streams), context_tokens, unwritten_tokens(outputs))


def prefill_of(scheduler: Scheduler, request: Request, due_ms: float) -> Prefill:
    cache = scheduler.kv_cache_manager
    tokens, computed = request.num_tokens, request.num_computed_tokens
    hit = cache.empty_kv_cache_blocks
    if not computed:
        hit, computed, _ = cache.get_computed_blocks(request)
    # The sum that vLLM will do. Only it knows what sharing saves, or what a hybrid model takes.
    missing_blocks = cache.coordinator.get_num_blocks_to_allocate(
        request_id=request.request_id,
        num_tokens=tokens,
        new_computed_blocks=hit.blocks,
        num_encoder_tokens=0,
        total_computed_tokens=computed,
        num_local_computed_tokens=computed,
        num_tokens_main_model=tokens,
        apply_admission_cap=True,
        prefill_end=max(request.num_prompt_tokens, tokens - 1),
    )
    return Prefill(
        id=request.request_id,
        tokens=tokens,
        computed_tokens=min(computed, tokens - 1),
        max_tokens=request.max_tokens,
        due_ms=due_ms,
        held_blocks=blocks_for(tokens, scheduler.block_size) - missing_blocks,
        started=request.status == RequestStatus.RUNNING,
        generated_tokens=request.num_output_tokens,
        priority=request.priority,
        media=_unencoded_media(scheduler, request, computed),
    )


def _unencoded_media(
    scheduler: Scheduler, request: Request, computed: int
) -> list[tuple[int, int]]:
    encoded = scheduler.encoder_cache_manager.get_cached_num_encoder_embeds
    return [
        (item.mm_position.offset, request.get_num_encoder_embeds(index))
        for index, item in enumerate(request.mm_features)
        if item.mm_position.offset + item.mm_position.length > computed
        and encoded(request, index) is None
    ]


def smallest_chunk(scheduler: Scheduler, request: Request, start: int) -> int:
    """The fewest tokens from `start` that vLLM will agree to compute."""
    least = scheduler.num_prefill_lookahead + 1
    if scheduler.need_mamba_block_aligned_split:
        least = max(least, scheduler.cache_config.block_size)
    if scheduler.scheduler_config.disable_chunked_mm_input:
        for item in request.mm_features:
            if item.mm_position.offset < start + least:
                least = max(least, item.mm_position.offset + item.mm_position.length - start)
    return least
