"""Judges each stream against the latency targets, as its client sees it."""

from collections.abc import Iterable
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.metrics_core import Metric

from actors.api.caller import Outcome
from actors.common.metrics import LATENCY_BUCKETS_S
from scheduler.messages import Reason
from scheduler.targets import Pace, Targets

REFUSALS = (*(reason.value for reason in Reason), "unauthorized", "bad_request", "gateway_full")


class Latencies(NamedTuple):
    """One class's histograms."""

    first_token: Histogram
    gap: Histogram
    queue_wait: Histogram

    def token(self, pace: Pace, now_ms: float) -> None:
        if (gap_ms := pace.token(now_ms)) is None:
            self.first_token.observe((now_ms - pace.arrived_ms) / 1000)
        else:
            self.gap.observe(gap_ms / 1000)


class Outcomes:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def seconds(name: str, description: str) -> Histogram:
            full_name, buckets = f"paceline_{name}_seconds", LATENCY_BUCKETS_S
            return Histogram(full_name, description, ["class"], buckets=buckets, registry=registry)

        self._histograms = Latencies(
            seconds("first_token", "From arrival to the first token."),
            seconds("gap", "Between two tokens of a stream."),
            seconds("queue_wait", "From arrival to placement on a replica."),
        )
        self.open_streams = Gauge(
            "paceline_open_streams", "Streams queued or running.", registry=registry
        )
        self.failovers = Counter(
            "paceline_failovers", "Streams that lost their worker.", registry=registry
        )
        self.first_audio = Histogram(
            "paceline_first_audio_seconds",
            "From arrival to the first chunk of streamed audio.",
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.underruns = Counter(
            "paceline_audio_underruns",
            "Chunks of audio that came after their listener had run out.",
            registry=registry,
        )
        self.requests = Counter(
            "paceline_requests",
            "Streams, by how they ended.",
            ["outcome", "class"],
            registry=registry,
        )
        self.refusals = Counter(
            "paceline_refusals", "Requests turned away, by reason.", ["reason"], registry=registry
        )
        # A series that begins at its first event would hide that event from `rate`.
        for reason in REFUSALS:
            self.refusals.labels(reason)
        self.expect(Targets())

    def expect(self, targets: Targets) -> None:
        """Begins each class's series."""
        for name in targets.class_names:
            unused: Iterable[Outcome] = ["good", "late", "uneven"]
            if not targets.is_best_effort(name):
                unused = ["done"]
                self.latencies(name)
            for outcome in set(get_args(Outcome)).difference(unused):
                self.requests.labels(outcome, name)

    def collect_for_no_model(self) -> list[Metric]:
        """What a gateway of several models counts before it knows a request's, or for them all."""
        own = "paceline_refusals", "paceline_gateway_", "paceline_request_log_"
        return [metric for metric in self.registry.collect() if metric.name.startswith(own)]

    def latencies(self, service_class: str) -> Latencies:
        return Latencies(*[histogram.labels(service_class) for histogram in self._histograms])
