"""What admission's pure core costs, without Ray: time per message, and memory per ticket."""

import random
import time
import tracemalloc
from collections import deque
from dataclasses import replace

from cluster.planning.profiles import H100, H100_STEP_TIME
from scheduler.admission.core import Admission
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import Placement, PrefixChanges, Report, Shape, Ticket
from scheduler.targets import Targets

SPAN_TOKENS = 128
PROMPT_TOKENS = 1152
PLACEMENTS = 4000
QUEUED = 100_000
REPORT_EVERY_MS = 20.0
# As 2,000 placements a second are to 64 replicas.
PLACEMENTS_PER_REPORT = 0.625

BUSY = Report(
    sequence=0,
    model="",
    shape=Shape(H100.chunk_size, H100.block_size, H100.total_blocks, H100.max_sequences),
    step_time=H100_STEP_TIME,
    step_error=0.03,
    free_blocks=20_000,
    reserved_blocks=2000,
    running=65,
    decodes=64,
    context_tokens=80_000,
    backlog_tokens=500,
    backlog_blocks=60,
    backlog=[(450.0, 10.0)],
    reserve_ratio=0.1,
)


def notes() -> list[str]:
    lines = []
    for replicas in 10, 64, 100, 1000:
        placement_us, report_us = costs_us(replicas)
        lines.append(
            f"core, {replicas:,} replicas (measured): {placement_us:.0f} µs a placement, "
            f"{report_us:.1f} µs a report"
        )
    megabytes = queue_bytes(QUEUED) / 1e6
    return [*lines, f"core, {QUEUED:,} requests queued (measured): {megabytes:.0f} MB"]


def costs_us(replicas: int) -> tuple[float, float]:
    """CPU time of a ticket from submission to placement, and of a report."""
    rng = random.Random(0)
    admission = Admission(Targets(), QueueLimits(), 1, SPAN_TOKENS, Lag(0, 0))
    unreported: list[list[Ticket]] = [[] for _ in range(replicas)]
    cached: list[deque[int]] = [deque() for _ in range(replicas)]
    for index in range(replicas):
        admission.report(str(index), BUSY, 0.0)

    tickets: dict[str, Ticket] = {}
    placing_ns = reporting_ns = placed = reports = 0
    while placed < PLACEMENTS:
        index, now_ms = reports % replicas, reports * REPORT_EVERY_MS / replicas
        reports += 1
        report = _report(reports, unreported[index], cached[index], rng)
        started_ns = time.thread_time_ns()
        admission.report(str(index), report, now_ms)
        reporting_ns += time.thread_time_ns() - started_ns
        if rng.random() < PLACEMENTS_PER_REPORT:
            ticket = tickets[str(reports)] = _ticket(reports, rng)
            started_ns = time.thread_time_ns()
            admission.submit(ticket, now_ms)
            decisions = admission.decide(now_ms)
            placing_ns += time.thread_time_ns() - started_ns
            for decision in decisions:
                assert isinstance(decision, Placement)
                unreported[int(decision.replica_id)].append(tickets.pop(decision.ticket_id))
                placed += 1
    return placing_ns / placed / 1000, reporting_ns / reports / 1000


def queue_bytes(requests: int) -> int:
    """With the tickets themselves, each with its prefix keys."""
    rng = random.Random(0)
    admission = Admission(Targets(), QueueLimits(), 1, SPAN_TOKENS, Lag(0, 0))
    admission.report("0", BUSY, 0.0)
    tracemalloc.start()
    for number in range(requests):
        admission.submit(_ticket(number, rng), 0.0)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert admission.queued_requests == requests
    return held_bytes


def _ticket(number: int, rng: random.Random) -> Ticket:
    """All prompts begin with one of a few system prompts."""
    own = [rng.getrandbits(63) for _ in range(PROMPT_TOKENS // SPAN_TOKENS - 1)]
    keys = [number % 4, *own]
    tenant = str(number % 8)
    return Ticket(str(number), "gateway", PROMPT_TOKENS, 4096, tenant=tenant, prefix_keys=keys)


def _report(
    sequence: int, received: list[Ticket], cached: deque[int], rng: random.Random
) -> Report:
    added = [key for ticket in received for key in ticket.prefix_keys]
    cached.extend(added)
    evicted = [cached.popleft() for _ in range(len(cached) - 64)]
    ids = [ticket.id for ticket in received]
    received.clear()
    return replace(
        BUSY,
        sequence=sequence,
        context_tokens=rng.randrange(60_000, 100_000),
        received=ids,
        prefixes=PrefixChanges(added, evicted),
    )
