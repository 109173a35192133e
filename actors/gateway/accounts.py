"""Sums a request's streams into one record, for the log, the traces, tenants' usage and the quota.

A request that was answered costs what its `usage` says. One that its client left costs the prompts
that were sent to a worker, and one that failed those that were answered, each with its output. One
of which nothing was sent costs nothing, though its record has the prompts that it asked for.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter

from actors.api.caller import Caller, Outcome
from actors.api.errors import reason_for
from actors.api.record import Record, Sink
from actors.common.clock import now_ms
from actors.common.ray_compat import name_of
from actors.gateway.sessions import in_hex
from scheduler.audio import Playback
from scheduler.messages import NO_SESSION

# Tenants that only an X-Tenant header names get a label each up to this number, and then share one.
MOST_UNLISTED_TENANTS = 100
UNNAMED_TENANT, OTHER_TENANTS = "default", "other"
TOKEN_KINDS = "prompt", "cached", "completion"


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
        cost = record.prompt_tokens + record.completion_tokens if caller.admitted else 0
        if caller.bill.settle is not None:
            caller.bill.total = cost
            caller.bill.settle(caller)
        if cost:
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
        prompts = streams
        if caller.admitted and caller.error is not None:
            prompts = [stream for stream in streams if stream.pace.first_ms is not None]
        elif caller.admitted:
            prompts = [stream for stream in streams if stream.worker]
        prompt_tokens = sum([stream.prompt_tokens for stream in prompts])
        output_tokens = sum([stream.output_tokens for stream in streams])
        # The client's own figure leaves out the beams that lost, and tokens after a stop string.
        if caller.error is None and (usage := metadata and metadata.final_usage_info):
            prompt_tokens, output_tokens = usage.prompt_tokens, usage.completion_tokens or 0
        hint, system_prompt = next(((s.hint, s.system_prompt) for s in streams), (NO_SESSION, 0))
        session = caller.session or hint.session
        frames, played = (
            (audio.frames, audio.playback) if (audio := caller.audio) else (0, Playback())
        )
        return Record(
            timestamp=datetime.fromtimestamp(time.time() - (ended_ms - arrived_ms) / 1000, UTC),
            id=metadata.request_id if metadata else _pooling_id(caller),
            request_id=caller.request_id,
            route=caller.route,
            model=caller.model or self._model,
            key=caller.key_name,
            tenant=caller.tenant or UNNAMED_TENANT,
            service_class=caller.service_class,
            replica=next((name_of(s.worker) for s in streams if s.worker), None),
            streams=len(streams),
            prompt_tokens=prompt_tokens,
            cached_tokens=sum([min(s.cached_tokens, s.prompt_tokens) for s in prompts]),
            completion_tokens=output_tokens + frames,
            audio_tokens=frames,
            first_audio_ms=played.first_ms and round(played.first_ms - arrived_ms, 1),
            underruns=played.underruns,
            session=in_hex(session) if session else None,
            shared_tokens=hint.shared_tokens,
            system_prompt=in_hex(system_prompt) if system_prompt else None,
            system_tokens=hint.system_tokens,
            queue_ms=round(max(waits_ms, default=0.0), 1),
            first_token_ms=round(max(firsts_ms), 1) if firsts_ms else None,
            worst_gap_ms=round(max(gaps_ms), 1) if gaps_ms else None,
            total_ms=round(ended_ms - arrived_ms, 1),
            failovers=sum([stream.failovers for stream in streams]),
            status=status,
            outcome=_outcome(caller, status),
            reason=_reason(caller, status or 0),
        )


def _pooling_id(caller: Caller) -> str | None:
    """Relies on vLLM numbering a pooling request's inputs after its response's id."""
    return caller.first_prompt_id and caller.first_prompt_id.rpartition("-")[0]


def _reason(caller: Caller, status: int) -> str | None:
    if caller.error is not None:
        return caller.error.reason
    return reason_for(status) if status >= 400 else None


def _outcome(caller: Caller, status: int | None) -> Outcome:
    if caller.error is not None or (status or 0) >= 400:
        return "failed" if caller.admitted or status == 500 else "refused"
    # vLLM may end a stream only after its handler has returned, when the client has gone.
    outcomes: list[Outcome] = [stream.outcome or "cancelled" for stream in caller.streams]
    if (audio := caller.audio) and (audio.playback.underruns or not audio.is_whole):
        outcomes.append("uneven" if audio.is_whole else "cancelled")
    return max(outcomes, key=get_args(Outcome).index, default="cancelled")
