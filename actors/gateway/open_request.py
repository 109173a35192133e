"""What a gateway keeps for a stream, and what it makes of that for admission and for a worker."""

from dataclasses import dataclass

from actors.api.caller import Caller, StreamAccount
from actors.api.errors import ApiError
from actors.api.generations import Generation
from actors.common.messages import SPAN_TOKENS, Run
from actors.gateway.outcomes import Latencies
from actors.gateway.payments import Payer
from actors.gateway.speech import Answer
from scheduler.gateway.speech import Speech
from scheduler.gateway.streams import Failure, Siblings, StartRun
from scheduler.messages import Reason, Refusal, SpeechTicket, Ticket

REFUSAL_STATUS = {Reason.TOO_LARGE: 400, Reason.NO_REPLICA: 503}


@dataclass(frozen=True, slots=True)
class OpenRequest:
    """What the gateway keeps for each stream, beside what `Failover` does."""

    encoded: bytes
    seed: int | None
    caller: Caller
    account: StreamAccount
    payer: Payer
    latencies: Latencies | None
    """None for a best-effort stream, whose waits would swamp every percentile."""
    speech: Speech[Answer] | None = None


def join_siblings(generation: Generation, caller: Caller) -> Siblings:
    """Prompts that a route names only after others have run are weighed apart, as they come."""
    if (unweighed := generation.request_tokens - caller.bill.weighed) > 0:
        caller.bill.weighed += unweighed
        caller.siblings = Siblings(prompt_tokens=unweighed)
    return caller.siblings


def ticket_for(
    generation: Generation, caller: Caller, gateway: str, model: str, speech: SpeechTicket | None
) -> Ticket:
    priority, best = generation.priority, caller.best_priority
    return Ticket(
        id=generation.id,
        gateway=gateway,
        prompt_tokens=generation.prompt_tokens,
        max_tokens=generation.max_tokens,
        waited_ms=caller.unread_ms,
        priority=priority if best is None else max(priority, best),
        tenant=caller.tenant,
        prefix_keys=generation.prefix_keys,
        encoder_tokens=generation.encoder_tokens,
        model=model,
        service_class=caller.service_class,
        best_effort=caller.best_effort,
        weight=caller.weight,
        quota=caller.quota,
        quota_tokens=caller.siblings.prompt_tokens,
        adapter=generation.adapter,
        speech=speech,
        session=caller.session,
        patient=caller.keep_alive is not None,
    )


def note_start(start: StartRun[OpenRequest], now_ms: float) -> None:
    request, placement = start.stream.request, start.placement
    pace = request.account.pace
    request.account.worker = start.worker
    request.account.failovers += start.stream.moved
    if placement is not None:
        request.caller.quota_left = placement.quota_left
        pace.gap_ms = placement.gap_ms
        if pace.due_ms is None:
            pace.due_ms = now_ms + placement.due_in_ms + placement.margin_ms
            request.account.hint = placement.hint
            if spans := placement.hint.system_tokens // SPAN_TOKENS:
                request.account.system_prompt = start.stream.ticket.prefix_keys[:spans][-1]
    if request.latencies is not None and not start.stream.moved:
        request.latencies.queue_wait.observe((now_ms - pace.arrived_ms) / 1000)
    request.caller.admitted = True


def run_for(start: StartRun[OpenRequest]) -> Run:
    ticket, request = start.stream.ticket, start.stream.request
    return Run(
        id=start.run_id,
        request=request.encoded,
        priority=ticket.priority,
        prefix_keys=ticket.prefix_keys,
        delivered=start.delivered,
        placement=start.placement,
        suspect=start.suspect,
        service_class=ticket.service_class,
        best_effort=ticket.best_effort,
        seed=request.seed,
        listen=request.speech is not None and not start.delivered,
    )


def error_for(cause: Failure | Refusal, deaths: int) -> ApiError:
    if isinstance(cause, Refusal):
        status, reason = REFUSAL_STATUS.get(cause.reason, 429), cause.reason.value
        return ApiError(status, cause.message, retry_after_s=cause.retry_after_s, reason=reason)
    message, reason = cause.value.format(deaths=deaths), cause.name.lower()
    if cause is Failure.HARMFUL:
        # OpenAI's and Anthropic's clients, and `paceline batch`, would otherwise send it again.
        return ApiError(500, message, headers={"x-should-retry": "false"}, reason=reason)
    return ApiError(503, message, reason=reason)
