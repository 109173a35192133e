"""How many replicas the load needs, for an autoscaler."""

from collections import defaultdict
from collections.abc import Sequence

from scheduler.admission.fleet.ledger import Rank
from scheduler.admission.queue.waiting import Waiting

# Longer than Serve's window for metrics, so that it misses no short request.
IDLE_AFTER_MS = 5000
# Rounds up to one replica, and adds nothing to any other load.
KEPT_USE = 1e-5


def replicas_wanted(ranks: Sequence[Rank], waiting: Waiting, now_ms: float) -> dict[str, float]:
    """Each replica's own load plus an even part of the queue's, where 1 is one such replica.

    The working set, with the sessions that wait to join it, is a load on every replica's caches.
    """
    requests, tokens = (total / max(len(ranks), 1) for total in waiting.servable())
    seats = waiting.working_set
    caches = (seats.tokens + seats.line_tokens) / (seats.most_tokens or 1)
    uses = defaultdict(list)
    for rank in ranks:
        use = max(_use(rank, requests, tokens, now_ms), caches)
        uses[rank.replica_id].append(use / rank.tuning.target_use)
    return {replica_id: sum(own) / len(own) for replica_id, own in uses.items()}


def _use(rank: Rank, queued_requests: float, queued_tokens: float, now_ms: float) -> float:
    """The use of whichever resource is scarcest, where 1 is all of it."""
    report, forecast, step_time = rank.report, rank.forecast(now_ms), rank.report.step_time
    busy = forecast.requests or queued_requests or now_ms - rank.placed_ms < IDLE_AFTER_MS
    if not busy:
        # Exactly 0 lets a group scale to zero. Best-effort work keeps one replica, and adds none.
        return KEPT_USE if rank.has_best_effort else 0.0
    # A full step of a mixture of experts can have a fixed cost above a tight ceiling.
    usable_ms = max(forecast.ceiling_ms - step_time.base_ms, forecast.ceiling_ms / 10)

    work_ms = forecast.work_ms
    if queued_requests:
        work_ms += queued_requests * step_time.chunk_ms(0, int(queued_tokens / queued_requests))
    clearing = work_ms / (rank.tuning.clear_backlog_gaps * rank.gap_ms)
    prefill = max(rank.recent_prefill_share(now_ms), clearing) * forecast.ceiling_ms / usable_ms
    decode_ms = forecast.beside_ms - step_time.base_ms + queued_requests * step_time.decode_ms

    queued_blocks = queued_tokens / report.shape.block_size
    if report.shape.kv_layout and queued_requests:
        mean_tokens = int(queued_tokens / queued_requests)
        queued_blocks = queued_requests * report.shape.kv_layout.blocks(mean_tokens, mean_tokens)
    blocks = report.shape.total_blocks - forecast.free_blocks + queued_blocks
    return max(
        prefill + decode_ms / usable_ms,
        blocks / report.shape.total_blocks,
        (forecast.requests + queued_requests) / report.shape.max_sequences,
        # Whatever the figures above say, a replica that is missing deadlines has nothing to spare.
        1.0 if forecast.late or report.missing_gap else 0.0,
    )
