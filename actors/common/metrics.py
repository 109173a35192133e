"""Gathers each actor's Prometheus samples into one page.

Every series carries the name of the actor that counts it. So it appears once whichever gateway is
scraped, and a restart begins a new series instead of making a shared one fall.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

LATENCY_BUCKETS_S = (
    *(0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0),
)


class _Family(NamedTuple):
    name: str
    documentation: str
    type: str
    samples: list[tuple[str, dict[str, str], float]]


def pack(metrics: Iterable[Metric], **labels: str) -> bytes:
    """An actor's metrics as a message, with `labels` set on every sample."""
    families = [
        _Family(
            metric.name,
            metric.documentation,
            metric.type,
            [
                (sample.name, sample.labels | labels, sample.value)
                for sample in metric.samples
                if not sample.name.endswith("_created")
            ],
        )
        for metric in metrics
    ]
    return msgspec.msgpack.encode(families)


def labelled(metrics: Iterable[Metric], **labels: str) -> list[Metric]:
    return unpack(pack(metrics, **labels)) if labels else list(metrics)


def unpack(packed: bytes) -> list[Metric]:
    metrics = []
    for family in msgspec.msgpack.decode(packed, type=list[_Family]):
        metrics.append(Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            metrics[-1].add_sample(*sample)
    return metrics


class Page:
    """The exposition format wants each family in one place, so this merges them by name."""

    def __init__(
        self,
        parts: Iterable[bytes],
        hidden: tuple[str, ...] = (),
        tenants: Collection[str] | None = (),
    ) -> None:
        """`hidden` has the beginnings of the names to leave out.

        A series that names a tenant is left out too, unless `tenants` has that one or is None.
        """
        self._families: dict[str, Metric] = {}
        for part in parts:
            for metric in unpack(part):
                if metric.name.startswith(hidden):
                    continue
                if tenants is not None:
                    metric.samples = [
                        sample
                        for sample in metric.samples
                        if "tenant" not in sample.labels or sample.labels["tenant"] in tenants
                    ]
                family = self._families.setdefault(metric.name, metric)
                if family is not metric:
                    family.samples += metric.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def render(self) -> bytes:
        return generate_latest(self)
