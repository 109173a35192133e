"""Clients that replay sessions, and the judge of their turns.

A turn is good if it keeps its gap, and its first token comes as soon as it would be due with an
endless cache: only its new tokens earn it time. A refused turn is bad, and is sent again.
"""

import heapq
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from scheduler.simulation.job import Job
from scheduler.simulation.judging.scoring import Judge
from scheduler.simulation.sessions import SessionWorkload, Turn
from scheduler.simulation.workload import Profile, Request, fastest
from scheduler.targets import Targets

WARM_UP_MS, JUDGED_MS = 600_000.0, 1_200_000.0
# A run waits this long for the turns that were open when the judged time ended.
MOST_OVERTIME_MS = 120_000.0


@dataclass(slots=True)
class _Client:
    turns: Iterator[tuple[Turn, Request, int]]
    request: Request
    new_tokens: int
    first_sent_ms: float | None = None
    """Of a turn that has been refused, and is sent again."""


class ClosedLoop(Judge):
    """Holds the clients, and the turns that they sent in the judged time."""

    lookahead_ms = 100.0

    def __init__(
        self,
        workload: SessionWorkload,
        clients: int,
        fleet: Sequence[Profile],
        targets: Targets,
        seed: int,
        judged_ms: float = JUDGED_MS,
    ) -> None:
        self._curve, self._targets = fastest(fleet).step_time, targets
        super().__init__([targets.gap_for(self._curve)])
        self.judged: list[Job] = []
        self.clients = clients
        self._answered = 0
        self.longest_wait_ms = 0.0
        """From the first sending of any turn to its first token, or to the end of the run."""
        self._workload = workload
        self._warm_ms = min(WARM_UP_MS, judged_ms)
        self._ends_ms = self._warm_ms + judged_ms
        self._numbers = itertools.count(1)
        self._open: dict[Job, _Client] = {}
        self._next: list[tuple[float, int, _Client]] = []
        for number in range(clients):
            rng = random.Random(f"{seed}-{number}")
            turns = self._turns(rng)
            client = _Client(turns, *next(turns)[1:])
            self._send_at(rng.uniform(0, self._warm_ms / 2), client)

    def _turns(self, rng: random.Random) -> Iterator[tuple[Turn, Request, int]]:
        """One client's turns, each with its new tokens. It starts at a random one of all turns."""
        workload, sessions = self._workload, self._workload.sessions
        (session,) = rng.choices(sessions, [len(session.turns) for session in sessions])
        first = rng.randrange(len(session.turns))
        while True:
            replay = rng.getrandbits(60) + 1
            turns = zip(session.turns, workload.prefix_keys(session, replay), strict=True)
            for number, (turn, keys) in enumerate(itertools.islice(turns, first, None)):
                cached = max(turn.shared_tokens if number else 0, session.system_tokens)
                request = Request(0.0, *turn[1:3], keys, tenant=session.tenant, session=replay)
                yield turn, request, max(turn.prompt_tokens - cached, 1)
            session, first = rng.choice(sessions), 0

    def _send_at(self, when_ms: float, client: _Client) -> None:
        heapq.heappush(self._next, (when_ms, next(self._numbers), client))

    @property
    def turns_per_s(self) -> float:
        """Of those that ended in the judged time."""
        return 1000 * self._answered / (self._ends_ms - self._warm_ms)

    @property
    def next_arrival_ms(self) -> float:
        return self._next[0][0] if self._next else float("inf")

    def arrive(self, now_ms: float) -> Job:
        _, number, client = heapq.heappop(self._next)
        request, tokens = client.request._replace(arrival_ms=now_ms), client.request.prompt_tokens
        if client.first_sent_ms is None:
            client.first_sent_ms = now_ms
        allowed_ms = self._targets.first_token_ms(self._curve, tokens, tokens - client.new_tokens)
        job = Job(str(number), request, client.first_sent_ms + allowed_ms, self.gap_ms)
        self._open[job] = client
        if self._warm_ms <= now_ms < self._ends_ms:
            self.judged.append(job)
        return job

    def finish(self, job: Job) -> None:
        client, now_ms = self._open.pop(job), job.last_token_ms
        self._waited(client, job.first_token_ms)
        self._answered += self._warm_ms <= now_ms < self._ends_ms
        turn, client.request, client.new_tokens = next(client.turns)
        client.first_sent_ms = None
        self._send_at(now_ms + turn.pause_ms, client)
        self._end(job)

    def refuse(self, job: Job, retry_at_ms: float | None = None) -> None:
        client = self._open.pop(job)
        self.refused += job.request.arrival_ms >= self._warm_ms
        if retry_at_ms is None:
            raise ValueError(f"No replica holds a turn of {job.tokens:,} tokens.")
        self._send_at(retry_at_ms, client)
        self._end(job)

    def _end(self, job: Job) -> None:
        job.ended, job.request = True, job.request._replace(prefix_keys=())
        self.on_finish(job)

    def expire(self, now_ms: float) -> None:
        if now_ms < self._ends_ms or self.decided:
            return
        undecided = (
            job.request.arrival_ms < self._ends_ms
            and min(job.first_token_ms, now_ms) <= job.deadline_ms
            for job in self._open
        )
        if now_ms >= self._ends_ms + MOST_OVERTIME_MS or not any(undecided):
            self.decided = True
            for job, client in self._open.items():
                self._waited(client, min(job.first_token_ms, now_ms))
            for _, _, client in self._next:
                self._waited(client, now_ms)

    def _waited(self, client: _Client, until_ms: float) -> None:
        if client.first_sent_ms is not None:
            self.longest_wait_ms = max(self.longest_wait_ms, until_ms - client.first_sent_ms)
