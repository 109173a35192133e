"""Rule 7, on admission's side: how the cluster's prefill work sets each replica's budget."""

from typing import NamedTuple

from scheduler.admission.ledger import Replica
from scheduler.step_budget import (
    MIN_CHUNK_TOKENS,
    headroom,
    idle_step_ms,
    least_prefill_ms,
    step_limit_ms,
)
from scheduler.targets import Targets

# With little to do, a replica spreads it over this many steps, and its streams run faster.
CLEAR_WITHIN_STEPS = 2
# Enough to make a good start on whatever comes next.
LEAST_SHARE_OF_SPARE = 0.5


class Budget(NamedTuple):
    tokens: int
    step_ms: float


def spare_tokens(replica: Replica, step_ms: float) -> int:
    """The prefill that fits a step of this length, beside the batch last reported."""
    report = replica.report
    decode_ms = report.step_time.decode_step_ms(report.decodes, report.context_tokens)
    spare_ms = step_ms * headroom(report.step_error) - decode_ms
    spare_ms = max(spare_ms, least_prefill_ms(report.step_time, replica.target_ms))
    return min(max(report.step_time.tokens_within(spare_ms), 1), report.chunk_size)


def budget(replica: Replica, backlog_steps: float, targets: Targets, now_ms: float) -> Budget:
    """`backlog_steps` is the cluster's prefill work over what all its replicas fit in a step."""
    report, forecast = replica.report, replica.forecast(now_ms)
    limit_ms = step_limit_ms(replica.gap_ms, forecast.decode_ms)
    without_prefill_ms = min(forecast.decode_ms / headroom(report.step_error), limit_ms)
    own_steps = forecast.work_ms / (forecast.share * forecast.step_ms)
    share = min(max(max(own_steps, backlog_steps) / CLEAR_WITHIN_STEPS, LEAST_SHARE_OF_SPARE), 1)
    # The token cap binds when nobody is decoding, and the time cap does not.
    idle_tokens = report.step_time.tokens_within(idle_step_ms(targets, limit_ms))
    return Budget(
        tokens=min(max(idle_tokens, MIN_CHUNK_TOKENS), report.chunk_size),
        step_ms=limit_ms - (1 - share) * (limit_ms - without_prefill_ms),
    )
