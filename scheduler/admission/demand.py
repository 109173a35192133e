"""How many replicas the load needs, for an autoscaler."""

from collections.abc import Sequence

from scheduler.admission.ledger import Replica

# Of a replica's time, cache or sequence slots. The rest absorbs bursts while another one starts.
TARGET_USE = 0.8
# A backlog asks for the replicas that would clear it in this many gaps.
CLEAR_WITHIN_GAPS = 200


def replicas_wanted(
    replicas: Sequence[Replica], queued_requests: int, queued_tokens: int, now_ms: float
) -> dict[str, float]:
    """Each replica's own load and an even part of the queue's, in replicas like itself."""
    parts = max(len(replicas), 1)
    return {
        replica.id: _use(replica, queued_requests / parts, queued_tokens / parts, now_ms)
        / TARGET_USE
        for replica in replicas
    }


def _use(replica: Replica, queued_requests: float, queued_tokens: float, now_ms: float) -> float:
    """The use of whichever resource is scarcest, where 1 is all of it."""
    report, forecast, step_time = replica.report, replica.forecast(now_ms), replica.report.step_time
    usable_ms = forecast.ceiling_ms - step_time.base_ms

    work_ms = forecast.work_ms
    if queued_requests:
        work_ms += queued_requests * step_time.chunk_ms(0, int(queued_tokens / queued_requests))
    clearing = work_ms / (CLEAR_WITHIN_GAPS * replica.gap_ms)
    prefill = max(replica.recent_prefill_share(now_ms), clearing) * forecast.ceiling_ms / usable_ms
    decode_ms = forecast.decode_ms - step_time.base_ms + queued_requests * step_time.decode_ms

    blocks = report.total_blocks - forecast.free_blocks + queued_tokens / report.block_size
    return max(
        prefill + decode_ms / usable_ms,
        blocks / report.total_blocks,
        (forecast.requests + queued_requests) / report.max_sequences,
        # Whatever the sums say, a replica that is missing deadlines has nothing to spare.
        1.0 if forecast.late or report.missing_gap else 0.0,
    )
