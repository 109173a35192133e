"""Admission's picture of the cluster, as JSON for `/cluster` and as gauges for `/metrics`."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric

from actors.admission.model import ModelAdmission
from actors.admission.serve_view import ServeView
from actors.common.messages import SpeakerJoined, WorkerJoined
from actors.common.ray_compat import name_of
from actors.config.deployments import is_group_of
from scheduler.admission.core import Admission, RankView
from scheduler.admission.fleet.speakers import Speaker
from scheduler.messages import PromptTokens
from scheduler.targets import ServiceClass, Targets

# A field of a queue's status: (metric name, help).
QUEUE_GAUGES = {
    "queued": ("queued_requests", "Requests in the queue."),
    "queued_tokens": ("queued_tokens", "Prompt tokens in the queue."),
    "queued_best_effort": (
        "queued_best_effort_requests",
        "Best-effort requests in a queue of their own.",
    ),
    "working_set_sessions": ("working_set_sessions", "Long sessions that are kept cached."),
    "working_set_tokens": ("working_set_tokens", "The tokens of their contexts."),
    "working_set_limit_tokens": ("working_set_limit_tokens", "The most that those may come to."),
    "waiting_sessions": ("waiting_sessions", "Sessions with a turn that waits to join them."),
}
QUEUE_COUNTERS = {
    "turns": ("turns", "Requests that continued a session."),
    "moved_turns": ("moved_turns", "Those that went to another replica than the turn before."),
}
SPEAKER_GAUGES = {
    "seats": "The answers that all speakers can keep in real time.",
    "streams": "The answers that they have.",
}
# Metric name: (field of a replica's status, the factor to the metric's unit, help).
REPLICA_GAUGES = {
    "memory_bytes": ("memory_bytes", 1, "Device memory that the replica probed."),
    "chunk_size_tokens": ("chunk_size", 1, "The largest chunk that the replica takes."),
    "grant_tokens": ("prefill_budget", 1, "Prefill tokens a step under the current grant."),
    "running_requests": ("running", 1, "Requests that the replica holds."),
    "best_effort_requests": ("best_effort", 1, "Those of them that are best-effort."),
    "backlog_tokens": ("backlog_tokens", 1, "Prompt tokens that it has yet to compute."),
    "blocks": ("total_blocks", 1, "KV blocks in all."),
    "host_cache_bytes": ("host_cache_bytes", 1, "The size of its host cache."),
    "host_cache_tokens": ("host_cache_tokens", 1, "What its host cache can hold."),
    "free_blocks": ("free_blocks", 1, "KV blocks unused or evictable."),
    "reserved_blocks": ("reserved_blocks", 1, "Free KV blocks kept for running streams."),
    "step_error_ratio": ("step_error", 1, "Relative error of the step-time model."),
    "gap_target_seconds": ("gap_ms", 0.001, "The longest wait between tokens that it aims for."),
    "adapters": ("adapters", 1, "LoRA adapters that it has loaded."),
    "missing_gap": ("missing_gap", 1, "1 while its decodes alone overrun the gap target."),
}


def describe(
    models: Sequence[ModelAdmission], targets: Targets, serve: ServeView, pid: int
) -> dict[str, Any]:
    queues = {model.terms.name: _queue(model.core) for model in models}
    totals = {
        field: sum(queue[field] for queue in queues.values())
        for field in QUEUE_GAUGES | QUEUE_COUNTERS
    }
    gateways = {address: g for model in models for address, g in model.gateways.items()}
    return {
        "admission": {
            "pid": pid,
            **totals,
            "jitter_ms": max((model.core.jitter_ms for model in models), default=0.0),
            "gap_ms": targets.gap_ms,
            "ttft_ms": targets.ttft_ms,
        },
        "models": queues,
        "classes": {name: _service_class(name, targets) for name in targets.class_names},
        "starting": serve.starting,
        "not_started": serve.troubles,
        "gateways": [
            {"id": name_of(address), "pid": gateway.pid, "node": gateway.node}
            for address, gateway in gateways.items()
        ],
        "replicas": [
            _replica([*ranks], model.workers[id], model.unusable.get(id))
            for model in models
            for id, ranks in itertools.groupby(model.core.ranks(), attrgetter("replica_id"))
        ],
        "speakers": [
            _speaker(speaker, model.speakers[speaker.id])
            for model in models
            for speaker in model.core.speakers.by_id.values()
        ],
    }


def _queue(core: Admission) -> dict[str, Any]:
    return {
        "queued": core.queued_requests,
        "queued_tokens": core.queued_tokens,
        "queued_best_effort": core.queued_best_effort,
        **core.sessions()._asdict(),
        "gap_ms": core.targets.gap_ms,
        "ttft_ms": core.targets.ttft_ms,
    }


def _service_class(name: str, targets: Targets) -> dict[str, Any]:
    if targets.is_best_effort(name):
        return dataclasses.asdict(ServiceClass(best_effort=True))
    return dataclasses.asdict(ServiceClass(targets.of(name).gap_ms, targets.of(name).ttft_ms))


def _rank(view: RankView) -> dict[str, int]:
    """A replica's own figures of these names are the sums of its ranks'."""
    report = view.report
    return {
        "running": report.all_running,
        "best_effort": report.all_running - report.running,
        "backlog_tokens": view.backlog_tokens,
        "total_blocks": report.shape.total_blocks,
        "free_blocks": report.free_blocks,
        "reserved_blocks": report.reserved_blocks,
        "max_sequences": report.shape.max_sequences,
        "host_cache_tokens": report.shape.host_tokens,
        "adapters": len(report.adapters.loaded) if report.adapters else 0,
    }


def _replica(views: list[RankView], worker: WorkerJoined, problem: str | None) -> dict[str, Any]:
    views.sort(key=attrgetter("report.rank"))
    first, report, ranks = views[0], views[0].report, [*map(_rank, views)]
    places = [dict(zip(("node", "engine_pid"), place, strict=True)) for place in worker.ranks]
    prompt_tokens = map(sum, zip(*(view.report.prompt_tokens for view in views), strict=True))
    return {
        "id": name_of(worker.address),
        "model": worker.model,
        "group": worker.group,
        "pid": worker.pid,
        "engine_pid": worker.engine.pid,
        "node": worker.node,
        "nodes": worker.nodes,
        "ranks": [places[view.report.rank] | rank for view, rank in zip(views, ranks, strict=True)],
        "state": "draining" if report.draining else "unusable" if problem else "ready",
        "device": worker.engine.device,
        "memory_bytes": worker.engine.memory_bytes or 0,
        "chunk_size": report.shape.chunk_size,
        "prefill_budget": first.prefill_budget,
        **{name: sum(rank[name] for rank in ranks) for name in ranks[0]},
        "block_size": report.shape.block_size,
        "host_cache_bytes": worker.engine.host_cache_bytes,
        "prompt_tokens": PromptTokens(*prompt_tokens)._asdict(),
        "gap_ms": first.gap_ms,
        "missing_gap": any(view.report.missing_gap for view in views),
        "step_time": dataclasses.asdict(report.step_time),
        "step_error": report.step_error,
        "warnings": [*worker.engine.warnings, *filter(None, [problem])],
        "max_model_len": worker.engine.max_model_len,
    }


def _speaker(speaker: Speaker, joined: SpeakerJoined) -> dict[str, Any]:
    return {
        "id": name_of(speaker.id),
        "model": joined.model,
        "pid": joined.pid,
        "node": joined.node,
        "state": "draining" if speaker.report.draining else "ready",
        "device": joined.device,
        "seats": speaker.report.seats,
        "streams": speaker.streams,
    }


def gauges(cluster: Mapping[str, Any], labelled: bool) -> Iterator[Metric]:
    """With `labelled`, each series has its model's name."""
    replicas, label = cluster["replicas"], ["model"] * labelled
    queues = cluster["models"] if labelled else {"": cluster["admission"]}
    for field, (name, description) in (QUEUE_GAUGES | QUEUE_COUNTERS).items():
        kind = GaugeMetricFamily if field in QUEUE_GAUGES else CounterMetricFamily
        family = kind(f"paceline_{name}", description, labels=label)
        for model, queue in queues.items():
            family.add_metric([model], queue[field])
        yield family
    states = GaugeMetricFamily("paceline_replicas", "Replicas, by state.", labels=["state", *label])
    for model in queues:
        own = [replica["state"] for replica in replicas if model in ("", replica["model"])]
        for state in ("ready", "draining", "unusable"):
            states.add_metric([state, model], own.count(state))
        groups = cluster["starting"].items()
        starting = [count for group, count in groups if not model or is_group_of(group, model)]
        states.add_metric(["starting", model], sum(starting))
    yield states
    for field, description in SPEAKER_GAUGES.items():
        gauge = GaugeMetricFamily(f"paceline_speaker_{field}", description, labels=label)
        for model in queues:
            own = [s[field] for s in cluster["speakers"] if model in ("", s["model"])]
            gauge.add_metric([model], sum(own))
        yield gauge
    for name, (field, factor, description) in REPLICA_GAUGES.items():
        labels = ["replica", "group", *label]
        gauge = GaugeMetricFamily(f"paceline_replica_{name}", description, labels=labels)
        for r in replicas:
            gauge.add_metric([r["id"], r["group"], r["model"]], r[field] * factor)
        yield gauge
