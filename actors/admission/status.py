"""Admission's picture of the cluster, as JSON for `/cluster` and as gauges for `/metrics`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.metrics_core import Metric

from actors.messages import GatewayJoined, WorkerJoined
from actors.ray_compat import name_of
from scheduler.admission.core import Admission, ReplicaView
from scheduler.targets import ServiceClass, Targets

# Metric name: (field of a replica's status, the factor to the metric's unit, help).
REPLICA_GAUGES = {
    "memory_bytes": ("memory_bytes", 1, "Device memory that the replica probed."),
    "chunk_size_tokens": ("chunk_size", 1, "The largest chunk that the replica takes."),
    "grant_tokens": ("prefill_budget", 1, "Prefill tokens a step under the current grant."),
    "running_requests": ("running", 1, "Requests that the replica holds."),
    "best_effort_requests": ("best_effort", 1, "Those of them that are best-effort."),
    "backlog_tokens": ("backlog_tokens", 1, "Prompt tokens that it has yet to compute."),
    "blocks": ("total_blocks", 1, "KV blocks in all."),
    "free_blocks": ("free_blocks", 1, "KV blocks unused or evictable."),
    "reserved_blocks": ("reserved_blocks", 1, "Free KV blocks kept for running streams."),
    "step_error_ratio": ("step_error", 1, "Relative error of the step-time model."),
    "gap_target_seconds": ("gap_ms", 0.001, "The longest wait between tokens that it aims for."),
    "missing_gap": ("missing_gap", 1, "1 while its decodes alone overrun the gap target."),
}


def describe(
    admission: Admission,
    workers: Mapping[str, WorkerJoined],
    gateways: Mapping[str, GatewayJoined],
    starting: Mapping[str, int],
    pid: int,
) -> dict[str, Any]:
    targets = admission.targets
    return {
        "admission": {
            "pid": pid,
            "queued": admission.queued_requests,
            "queued_tokens": admission.queued_tokens,
            "jitter_ms": admission.jitter_ms,
            "queued_best_effort": admission.queued_best_effort,
            "gap_ms": targets.gap_ms,
            "ttft_ms": targets.ttft_ms,
        },
        "classes": {name: _service_class(name, targets) for name in targets.class_names},
        "starting": starting,
        "gateways": [
            {"id": name_of(address), "pid": gateway.pid, "node": gateway.node}
            for address, gateway in gateways.items()
        ],
        "replicas": [_replica(view, workers[view.id]) for view in admission.replicas()],
    }


def _service_class(name: str, targets: Targets) -> dict[str, Any]:
    if targets.is_best_effort(name):
        return dataclasses.asdict(ServiceClass(best_effort=True))
    return dataclasses.asdict(ServiceClass(targets.of(name).gap_ms, targets.of(name).ttft_ms))


def _replica(view: ReplicaView, worker: WorkerJoined) -> dict[str, Any]:
    report = view.report
    return {
        "id": name_of(view.id),
        "group": worker.group,
        "pid": worker.pid,
        "engine_pid": worker.engine.pid,
        "node": worker.node,
        "state": "draining" if report.draining else "ready",
        "device": worker.engine.device,
        "memory_bytes": worker.engine.memory_bytes or 0,
        "chunk_size": report.chunk_size,
        "prefill_budget": view.prefill_budget,
        "running": report.all_running,
        "best_effort": report.all_running - report.running,
        "backlog_tokens": view.backlog_tokens,
        "block_size": report.block_size,
        "total_blocks": report.total_blocks,
        "free_blocks": report.free_blocks,
        "reserved_blocks": report.reserved_blocks,
        "max_sequences": report.max_sequences,
        "gap_ms": view.gap_ms,
        "missing_gap": report.missing_gap,
        "step_time": dataclasses.asdict(report.step_time),
        "step_error": report.step_error,
        "warnings": worker.engine.warnings,
    }


def gauges(cluster: Mapping[str, Any]) -> Iterator[Metric]:
    queue, replicas = cluster["admission"], cluster["replicas"]
    yield GaugeMetricFamily("paceline_queued_requests", "Requests in the queue.", queue["queued"])
    yield GaugeMetricFamily(
        "paceline_queued_tokens", "Prompt tokens in the queue.", queue["queued_tokens"]
    )
    yield GaugeMetricFamily(
        "paceline_queued_best_effort_requests",
        "Best-effort requests in a queue of their own.",
        queue["queued_best_effort"],
    )
    states = GaugeMetricFamily("paceline_replicas", "Replicas, by state.", labels=["state"])
    for state in ("ready", "draining"):
        states.add_metric([state], sum(replica["state"] == state for replica in replicas))
    states.add_metric(["starting"], sum(cluster["starting"].values()))
    yield states
    for name, (field, factor, description) in REPLICA_GAUGES.items():
        gauge = GaugeMetricFamily(
            f"paceline_replica_{name}", description, labels=["replica", "group"]
        )
        for replica in replicas:
            gauge.add_metric([replica["id"], replica["group"]], replica[field] * factor)
        yield gauge
