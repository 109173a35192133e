"""Sums a request's streams into one record, for the request log, the traces and tenants' usage."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, get_args

import msgspec
from prometheus_client import CollectorRegistry, Counter

from actors.clock import now_ms
from actors.gateway.caller import Caller, Outcome
from actors.ray_compat import name_of

# Tenants that only an X-Tenant header names get a label each up to this number, and then share one.
MOST_UNLISTED_TENANTS = 100
UNNAMED_TENANT, OTHER_TENANTS = "default", "other"
TOKEN_KINDS = "prompt", "cached", "completion"


class Record(msgspec.Struct, kw_only=True, rename={"service_class": "class"}):
    """A line of the request log, as in docs/operations.md. It holds no prompt or answer."""

    version: int = 1
    timestamp: datetime
    id: str | None
    model: str
    tenant: str
    service_class: str
    replica: str | None
    streams: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    queue_ms: float
    first_token_ms: float | None
    worst_gap_ms: float | None
    total_ms: float
    failovers: int
    status: int | None
    outcome: Outcome


Sink = Callable[[Record, Mapping[str, str]], None]
"""Takes a record and its request's headers. It must not block."""


class Accounts:
    def __init__(
        self,
        model: str,
        tenants: Iterable[str],
        registry: CollectorRegistry,
        sinks: Sequence[Sink] = (),
    ) -> None:
        """`tenants` are those of the API keys."""
        self._model = model
        self._sinks = sinks
        self._tokens = Counter(
            "paceline_tenant_tokens",
            "Tokens of the requests that have ended. The cached ones are among the prompt's.",
            ["tenant", "kind"],
            registry=registry,
        )
        self._labelled: set[str] = set()
        self._most_labels = MOST_UNLISTED_TENANTS
        self.expect(set(tenants) or {UNNAMED_TENANT})

    def expect(self, tenants: Iterable[str]) -> None:
        """Gives each of these tenants series of its own."""
        for tenant in set(tenants) - self._labelled:
            self._labelled.add(tenant)
            self._most_labels += 1
            for kind in TOKEN_KINDS:
                self._tokens.labels(tenant, kind)

    def close(
        self,
        caller: Caller,
        arrived_ms: float,
        status: int | None,
        metadata: Any,
        headers: Mapping[str, str],
    ) -> None:
        """`metadata` is vLLM's `RequestResponseMetadata`, or None if vLLM made none."""
        record = self._record(caller, arrived_ms, status, metadata)
        if record.completion_tokens or record.first_token_ms is not None:
            if len(self._labelled) < self._most_labels:
                self._labelled.add(record.tenant)
            tenant = record.tenant if record.tenant in self._labelled else OTHER_TENANTS
            for kind in TOKEN_KINDS:
                self._tokens.labels(tenant, kind).inc(getattr(record, f"{kind}_tokens"))
        for sink in self._sinks:
            sink(record, headers)

    def _record(
        self, caller: Caller, arrived_ms: float, status: int | None, metadata: Any
    ) -> Record:
        streams, ended_ms = caller.streams, now_ms()
        # A stream that never began waited until the end. Of several, the slowest counts.
        waits_ms = [(s.prefill_began_ms or ended_ms) - s.pace.arrived_ms for s in streams]
        firsts_ms = [s.pace.first_ms - arrived_ms for s in streams if s.pace.first_ms is not None]
        gaps_ms = [s.pace.worst_gap_ms for s in streams if s.pace.gaps]
        # The client's own figure leaves out any tokens that followed a stop string.
        usage = metadata and metadata.final_usage_info
        output_tokens = sum([stream.output_tokens for stream in streams])
        return Record(
            timestamp=datetime.fromtimestamp(time.time() - (ended_ms - arrived_ms) / 1000, UTC),
            id=metadata.request_id if metadata else _pooling_id(caller),
            model=caller.model or self._model,
            tenant=caller.tenant or UNNAMED_TENANT,
            service_class=caller.service_class,
            replica=next((name_of(s.worker) for s in streams if s.worker), None),
            streams=len(streams),
            prompt_tokens=sum([stream.prompt_tokens for stream in streams]),
            cached_tokens=sum([min(s.cached_tokens, s.prompt_tokens) for s in streams]),
            completion_tokens=usage.completion_tokens if usage else output_tokens,
            queue_ms=round(max(waits_ms, default=0.0), 1),
            first_token_ms=round(max(firsts_ms), 1) if firsts_ms else None,
            worst_gap_ms=round(max(gaps_ms), 1) if gaps_ms else None,
            total_ms=round(ended_ms - arrived_ms, 1),
            failovers=sum([stream.failovers for stream in streams]),
            status=status,
            outcome=_outcome(caller, status),
        )


def _pooling_id(caller: Caller) -> str | None:
    """Relies on vLLM numbering a pooling request's inputs after its response's id."""
    return next((prompt_id.rpartition("-")[0] for prompt_id in caller.prompt_ids), None)


def _outcome(caller: Caller, status: int | None) -> Outcome:
    if caller.error is not None or (status or 0) >= 400:
        return "failed" if caller.admitted or status == 500 else "refused"
    # vLLM may end a stream only after its handler has returned, when the client has gone.
    outcomes: list[Outcome] = [stream.outcome or "cancelled" for stream in caller.streams]
    return max(outcomes, key=get_args(Outcome).index, default="cancelled")
