"""What must hold in a simulated cluster, whatever faults strike it."""

from collections.abc import Mapping

from scheduler.admission.core import Admission
from scheduler.gateway.streams import Failure
from scheduler.messages import Placement, Ticket
from scheduler.simulation.cache import Holding
from scheduler.simulation.paced import PacedEngine
from scheduler.simulation.replica import PacedReplica
from scheduler.simulation.workload import Workload
from scheduler.step_budget import idle_step_ms, step_limit_ms
from scheduler.step_time import StepShape, attention_pairs
from scheduler.tuning import TUNING
from tests.scheduler.faults.clients import Client


class BrokenInvariantError(AssertionError):
    pass


def require(holds: bool, invariant: str) -> None:
    if not holds:
        raise BrokenInvariantError(f"It is no longer true that {invariant}.")


def check_step(replica: PacedReplica) -> None:
    """Checks a step that has just begun."""
    ranks, pacer = replica.stepping, replica.ranks[0].pacer
    shapes, step_time = [_checked_shape(rank) for rank in ranks], pacer.timer.step_time
    decodes = [StepShape(0, shape.decodes, shape.context_tokens) for shape in shapes]
    timely = [rank for rank in ranks if not all(job.best_effort for job in rank.decoding)]
    limit_ms = idle_step_ms(pacer.targets, pacer.gap_ms)
    if timely:
        gap_ms = min(rank.pacer.gap_ms for rank in timely)
        limit_ms = step_limit_ms(gap_ms, step_time.together_ms(decodes))
    loads = any(rank.stall_ms for rank in ranks)
    require(loads or any(map(any, shapes)), "a replica with requests makes progress")
    least = all(shape.prefill_tokens <= TUNING.min_chunk_tokens for shape in shapes)
    require(least or step_time.together_ms(shapes) <= limit_ms, "a step is planned within its time")


def _checked_shape(engine: PacedEngine) -> StepShape:
    profile = engine.profile
    tokens = sum(tokens for _, tokens in engine.chunks)
    require(tokens <= profile.chunk_size, "a step's prefill fits the chunk size")
    running = len(engine.decoding) + len(engine.prefilling) + engine.paused
    require(running <= profile.max_sequences, "a replica keeps to its sequence slots")

    best_effort_tokens = sum(n for job, n in engine.chunks if job.best_effort)
    unfinished = [j for j in engine.prefilling if not j.best_effort and j.computed < j.tokens]
    gave_way = best_effort_tokens <= TUNING.min_chunk_tokens or not unfinished
    require(gave_way, "best-effort work takes only the time that is left over")

    cache = engine.cache
    require(0 <= cache.free_blocks <= cache.total_blocks, "no block is made or lost")

    decodes = len(engine.decoding)
    pairs = sum(attention_pairs(job.computed - n, n) for job, n in engine.chunks)
    return StepShape(tokens, decodes, engine.context_tokens - decodes, pairs)


def check_client(client: Client) -> None:
    """Checks a client whose request has ended."""
    expected = client.expected_tokens()
    so_far = expected if client.finished else expected[: len(client.tokens)]
    require(client.tokens == so_far, "no token is lost or repeated")
    if client.error is not None:
        blamed = client.error is Failure.HARMFUL and client.fruitless_tries >= 3
        require(blamed, "a request fails only after three workers began it and died")


def check_at_rest(
    admission: Admission, living: Mapping[str, PacedReplica], workload: Workload, now_ms: float
) -> None:
    """Checks a cluster whose last request ended some seconds ago."""
    require(admission.queued_requests == admission.queued_tokens == 0, "the queue empties")
    views = admission.ranks()
    require(
        {view.replica_id for view in views} == set(living), "admission knows the living replicas"
    )
    for view in views:
        report, engine = view.report, living[view.replica_id].ranks[view.report.rank]
        require(not engine.requests and not engine.context_tokens, "workers keep no request")
        require(report.free_blocks == report.shape.total_blocks, "all blocks come back")
        require(report.reserved_blocks == 0, "all reservations come back")
        require(view.backlog_tokens == 0, "every charge is confirmed or expires")

    for request in workload.requests:
        keys, tokens = request.prefix_keys, request.prompt_tokens
        admission.submit(Ticket("probe", "probe", tokens, 1, prefix_keys=keys), now_ms)
        for placed in admission.decide(now_ms):
            if isinstance(placed, Placement):
                cache = living[placed.replica_id].ranks[placed.rank].cache
                _, cached = cache.find(keys, tokens + 1, Holding())
                new_tokens = max(tokens - cached, 1)
                require(placed.charged_tokens == new_tokens, "the prefix index follows the caches")
        admission.cancel("probe")
