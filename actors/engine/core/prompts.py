"""Describes vLLM's requests in the terms that `scheduler/` plans in."""

from bisect import bisect_left
from collections.abc import Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.request import Request

from actors.engine.core.adapters import adapter_of
from actors.engine.core.layout import group_of, releases_blocks
from actors.engine.core.offloading import offloader_of
from scheduler.kv_layout import KVLayout
from scheduler.reservation import unwritten_tokens
from scheduler.worker.chunks import Decodes, Prefill

# Waiting prompts' progress, by their contents. A prompt's choices share one walk of the cache.
Alike = dict[object, tuple[int, int]]


def started_prompts(scheduler: Scheduler) -> list[Request]:
    if not scheduler._inflight_prefills:
        return []
    return [request for request in scheduler.running if request.is_prefill_chunk]


def decodes_of(running: Sequence[Request], layout: KVLayout | None) -> Decodes:
    streams = [request for request in running if not request.is_prefill_chunk]
    # Under async scheduling a stream's newest token is unknown, so its length is what is computed.
    outputs = [(r.max_tokens, r.num_computed_tokens + 1 - r.num_prompt_tokens) for r in streams]
    lengths = [request.num_computed_tokens for request in streams]
    decodes = Decodes(len(streams), sum(lengths), unwritten_tokens(outputs))
    if layout is None:
        return decodes
    return decodes._replace(
        draft_tokens=sum([len(request.spec_token_ids) for request in streams]),
        streams=[(n, unwritten_tokens((out,))) for n, out in zip(lengths, outputs, strict=True)],
    )


def each_decode_of(running: Sequence[Request], layout: KVLayout | None) -> Decodes:
    """As `decodes_of`, with `streams` filled in for any kind of cache."""
    return decodes_of(running, layout or KVLayout(()))


def prefill_of(
    scheduler: Scheduler, request: Request, due_ms: float, prefix_keys: Sequence[int], alike: Alike
) -> Prefill:
    """`alike` starts empty for each pass over the prompts."""
    tokens = request.num_tokens
    if request.num_computed_tokens or not request.block_hashes or offloader_of(scheduler):
        computed, held_blocks = _progress(scheduler, request)
    else:
        key = request.block_hashes[-1], tokens, request.prefix_cache_hit_limit
        computed, held_blocks = alike[key] = alike.get(key) or _progress(scheduler, request)
    return Prefill(
        id=request.request_id,
        tokens=tokens,
        computed_tokens=min(computed, tokens - 1),
        max_tokens=request.max_tokens,
        due_ms=due_ms,
        held_blocks=held_blocks,
        # A prompt whose prefix is being loaded holds blocks before it runs.
        started=request.num_computed_tokens > 0,
        generated_tokens=request.num_output_tokens,
        priority=request.priority,
        media=_unencoded_media(scheduler, request, computed),
        prefix_keys=prefix_keys,
        adapter=adapter_of(request),
    )


def _progress(scheduler: Scheduler, request: Request) -> tuple[int, int]:
    """The tokens that a prompt need not compute, and the blocks that it need not take."""
    cache, computed = scheduler.kv_cache_manager, request.num_computed_tokens
    if not computed and _is_plain(scheduler):
        computed, held_blocks = _plain_hit(cache, request)
    else:
        hit = cache.empty_kv_cache_blocks
        if not computed:
            hit, computed, _ = cache.get_computed_blocks(request)
        groups = zip(cache.coordinator.single_type_managers, hit.blocks, strict=True)
        held_blocks = sum(_held_blocks(scheduler, m, request, b, computed) for m, b in groups)
    if not request.num_computed_tokens and (offloader := offloader_of(scheduler)):
        computed = offloader.cached_tokens(request, computed)  # These need blocks, but no prefill.
    return computed, held_blocks


def _is_plain(scheduler: Scheduler) -> bool:
    """Whether the cache is one group of full attention, with a hash for each block."""
    hashed_tokens = scheduler.kv_cache_manager.block_pool.hash_block_size
    return scheduler.pacer.reservations.layout is None and hashed_tokens == scheduler.block_size


def _plain_hit(cache: KVCacheManager, request: Request) -> tuple[int, int]:
    """The tokens that are cached, and their blocks that running requests hold.

    vLLM's own lookup visits every block, which for a long context takes as long as a step. A
    prompt's blocks are freed and evicted from its end, so bisection finds the same.
    """
    if not cache.prefix_cache_lookup_enabled(request):
        return 0, 0
    pool, hashes = cache.block_pool, request.block_hashes

    def users(index: int) -> int:
        found = pool.get_cached_block(hashes[index], [0])
        return found[0].ref_cnt if found else -1

    blocks = range(min(len(hashes), request.get_max_cache_hit_length() // pool.hash_block_size))
    cached = bisect_left(blocks, True, key=lambda index: users(index) < 0)
    in_use = bisect_left(blocks, True, hi=cached, key=lambda index: users(index) < 1)
    return cached * pool.hash_block_size, in_use


def _held_blocks(
    scheduler: Scheduler,
    manager: SingleTypeKVCacheManager,
    request: Request,
    hit: Sequence[KVCacheBlock],
    computed: int,
) -> int:
    """The blocks of one group that a prompt has already, or would share with running requests."""
    if releases_blocks(manager):
        # Sharing a window or a state saves nothing, since the prompt soon needs one of its own.
        if not request.num_computed_tokens:
            return 0
        return group_of(scheduler, manager).blocks(computed, computed)
    tokens = request.num_tokens
    missing: int = manager.get_num_blocks_to_allocate(
        request.request_id, tokens, hit, computed, computed, tokens
    )
    return group_of(scheduler, manager).blocks(0, tokens) - missing


def release_passed_blocks(scheduler: Scheduler, request: Request) -> None:
    """Frees the blocks that a half-done prompt's windows and states have moved on from.

    vLLM does so only when it schedules the next chunk, which may be waiting for those very blocks.
    """
    processed = request.num_computed_tokens - request.num_in_flight_tokens
    scheduler.kv_cache_manager.remove_skipped_blocks(
        request.request_id, processed, request.num_prompt_tokens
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
    if not scheduler.scheduler_config.enable_chunked_prefill:
        return int(request.num_tokens - start)
    least = scheduler.num_prefill_lookahead + 1
    if scheduler.scheduler_config.disable_chunked_mm_input:
        for item in request.mm_features:
            if item.mm_position.offset < start + least:
                least = max(least, item.mm_position.offset + item.mm_position.length - start)
    return least
