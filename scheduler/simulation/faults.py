"""The simulated cluster with its processes killed and its messages lost, late and repeated.

Invariants are checked at every step, and again once all is quiet. A failure replays from its seed.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from scheduler.admission.bounds import QueueLimits
from scheduler.admission.core import Admission
from scheduler.admission.lag import Lag
from scheduler.messages import Placement, Refusal
from scheduler.simulation import invariants
from scheduler.simulation.cache import Holding
from scheduler.simulation.cluster import SimulatedCluster, SimulatedWorker
from scheduler.simulation.scoring import Job, Score
from scheduler.simulation.workload import Profile, Workload
from scheduler.targets import Targets

GATEWAYS = 3
ASK_AGAIN_MS = 1000.0
NOTICE_DEATH_MS = 200.0
RESTART_MS = 2000.0
SETTLE_MS = 8000.0
GIVE_UP_MS = 3_600_000.0


@dataclass(frozen=True)
class Faults:
    lost: float = 0.05
    """The share of messages. So are `repeated` and `late`."""
    repeated: float = 0.05
    late: float = 0.1
    latest_ms: float = 1500.0
    kill_every_ms: float = 2000.0
    """On average, for as long as requests arrive."""


class FaultyCluster(SimulatedCluster):
    def __init__(
        self, workload: Workload, fleet: Sequence[Profile], faults: Faults, seed: int
    ) -> None:
        self.kills: Counter[str] = Counter()
        self.abandoned: set[Job] = set()
        """Requests whose gateway died, and their clients' connections with it."""
        self._faults = faults
        self._random = random.Random(seed)
        self._asked: set[Job] = set()
        self._placed: dict[Job, SimulatedWorker] = {}
        self._grants: dict[SimulatedWorker, tuple[int, int]] = {}
        super().__init__(workload, fleet, Targets(), Score(workload, fleet, Targets()), seed)
        self._last_arrival_ms = workload.requests[-1].arrival_ms
        self._plan_a_kill()

    def run(self) -> None:
        while not self.score.decided:
            self.step()
            invariants.require(self.now_ms < self._last_arrival_ms + GIVE_UP_MS, "all requests end")
        self._faults = Faults(lost=0, repeated=0, late=0)
        quiet_ms = max(self.now_ms, self._last_arrival_ms) + SETTLE_MS
        while self.now_ms < quiet_ms:
            self.step()
        invariants.check_at_rest(self)

    def send(self, delay_ms: float, handler: Callable[..., None], *arguments: Any) -> None:
        faults, chance = self._faults, self._random.random
        for _ in range((chance() >= faults.lost) + (chance() < faults.repeated)):
            late_ms = chance() * faults.latest_ms if chance() < faults.late else 0.0
            self.at(self.now_ms + delay_ms + late_ms, handler, *arguments)

    def gateway_of(self, job: Job) -> str:
        return f"gateway-{int(job.id) % GATEWAYS}"

    def ask(self, job: Job) -> None:
        if not job.ended and job not in self._placed:
            self._asked.add(job)
            super().ask(job)
            self.at(self.now_ms + ASK_AGAIN_MS, self.ask, job)

    def on_decision(self, decision: Placement | Refusal) -> None:
        job = self.score.jobs[int(decision.ticket_id)]
        if job.ended or job in self._placed:
            self.send(0, lambda: self.admission.cancel(job.id))
            return
        if isinstance(decision, Placement):
            if not self.workers[decision.replica_id].alive:
                return
            self._placed[job] = self.workers[decision.replica_id]
        super().on_decision(decision)

    def begin_step(self, worker: SimulatedWorker) -> None:
        super().begin_step(worker)
        invariants.check_step(worker.engine)
        if grant := worker.engine.pacer.grant:
            held, before = (grant.epoch, grant.sequence), self._grants.get(worker, (0, 0))
            invariants.require(held >= before, "a worker never goes back to an older grant")
            self._grants[worker] = held

    def _plan_a_kill(self) -> None:
        when_ms = self.now_ms + self._random.expovariate(1 / self._faults.kill_every_ms)
        if when_ms < self._last_arrival_ms:
            kills = self._kill_worker, self._kill_admission, self._kill_gateway
            self.at(when_ms, self._random.choice(kills))
            self.at(when_ms, self._plan_a_kill)

    def _kill_worker(self) -> None:
        if not (living := [worker for worker in self.workers.values() if worker.alive]):
            return
        self.kills["worker"] += 1
        worker = self._random.choice(living)
        worker.alive = False
        for job in [job for job, on in self._placed.items() if on is worker and not job.ended]:
            worker.engine.abort(job)
            job.holding, job.computed = Holding(), 0
            del self._placed[job]
            self.at(self.now_ms + NOTICE_DEATH_MS, self.ask, job)
        self.at(self.now_ms + NOTICE_DEATH_MS, lambda: self.admission.remove_replica(worker.id))
        self.at(self.now_ms + RESTART_MS, self.start_worker, worker.engine.profile)

    def _kill_admission(self) -> None:
        self.kills["admission"] += 1
        epoch = 1 + self.kills["admission"]
        self.admission = Admission(self.targets, QueueLimits(), epoch, self.span_tokens, Lag(0, 0))

    def _kill_gateway(self) -> None:
        self.kills["gateway"] += 1
        gateway = f"gateway-{self._random.randrange(GATEWAYS)}"
        for job in self.score.jobs:
            if job in self._asked and not job.ended and self.gateway_of(job) == gateway:
                if job in self._placed:
                    self._placed[job].engine.abort(job)
                self.abandoned.add(job)
                self.score.refuse(job)
        self.admission.drop_gateway(gateway)
