"""Judges each stream against the latency targets, as its client sees it."""

from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from actors.metrics import LATENCY_BUCKETS_S
from scheduler.messages import Reason
from scheduler.targets import Pace

Outcome = Literal["good", "late", "uneven", "refused", "failed", "cancelled"]
REFUSALS = (*(reason.value for reason in Reason), "unauthorized", "bad_request", "gateway_full")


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
        if (gap_ms := pace.token(now_ms)) is None:
            self._first_token.observe((now_ms - pace.arrived_ms) / 1000)
        else:
            self._gap.observe(gap_ms / 1000)
