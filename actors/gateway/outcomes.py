"""Judges each stream against the latency targets, as its client sees it."""

from dataclasses import dataclass
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from actors.metrics import LATENCY_BUCKETS_S
from scheduler.messages import DEFAULT_GAP_MS, SLOW_GAP_SHARE, STALL_GAPS, Reason

Outcome = Literal["good", "late", "uneven", "refused", "failed", "cancelled"]
REFUSALS = (*(reason.value for reason in Reason), "unauthorized", "bad_request", "gateway_full")


@dataclass(slots=True)
class Pace:
    """The timing of one stream so far."""

    arrived_ms: float
    due_ms: float | None = None
    gap_ms: float = DEFAULT_GAP_MS
    first_ms: float | None = None
    last_ms: float = 0.0
    gaps: int = 0
    slow_gaps: int = 0
    stalled: bool = False

    @property
    def outcome(self) -> Outcome:
        if self.first_ms is not None and self.due_ms is not None and self.first_ms > self.due_ms:
            return "late"
        return "uneven" if self.stalled or self.slow_gaps > SLOW_GAP_SHARE * self.gaps else "good"


class Outcomes:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def seconds(name: str, description: str) -> Histogram:
            full_name = f"paceline_{name}_seconds"
            return Histogram(full_name, description, buckets=LATENCY_BUCKETS_S, registry=registry)

        self._first_token = seconds("first_token", "From arrival to the first token.")
        self._gap = seconds("gap", "Between two tokens of a stream.")
        self.queue_wait = seconds("queue_wait", "From arrival to placement on a replica.")
        self.open_streams = Gauge(
            "paceline_open_streams", "Streams queued or running.", registry=registry
        )
        self.failovers = Counter(
            "paceline_failovers", "Streams that lost their worker.", registry=registry
        )
        self.requests = Counter(
            "paceline_requests", "Streams, by how they ended.", ["outcome"], registry=registry
        )
        self.refusals = Counter(
            "paceline_refusals", "Requests turned away, by reason.", ["reason"], registry=registry
        )
        # A series that begins at its first event would hide that event from `rate`.
        for outcome in get_args(Outcome):
            self.requests.labels(outcome)
        for reason in REFUSALS:
            self.refusals.labels(reason)

    def token(self, pace: Pace, now_ms: float) -> None:
        if pace.first_ms is None:
            pace.first_ms = now_ms
            self._first_token.observe((now_ms - pace.arrived_ms) / 1000)
        else:
            gap_ms = now_ms - pace.last_ms
            self._gap.observe(gap_ms / 1000)
            pace.gaps += 1
            if gap_ms > pace.gap_ms:
                pace.slow_gaps += 1
                pace.stalled |= gap_ms > STALL_GAPS * pace.gap_ms
        pace.last_ms = now_ms
