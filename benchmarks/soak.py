"""20,000 requests on four modelled GPUs, at up to 3 times capacity, while actors are killed."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import psutil

from benchmarks.harness import servers
from benchmarks.harness.client import ClientStream, connect
from benchmarks.harness.judge import Judge
from benchmarks.harness.modelled_tokens import answer
from benchmarks.harness.results import Case, Results
from cluster.planning.profiles import H100
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.workload import Request, Workload
from scheduler.targets import Targets

REQUESTS = 20_000
REPLICAS = 4
LOADS = (1, 2, 3)
KILL_EVERY_S = 30
# Two cores must feed the GPUs and restart an engine at the same time.
SLOWDOWN = 5
TARGETS = Targets(gap_ms=50 * SLOWDOWN, ttft_ms=500 * SLOWDOWN)
PROFILE = servers.slowed(H100, SLOWDOWN)
JUDGE = Judge(TARGETS, PROFILE.step_time)


@dataclass
class SoakScore:
    ends: Counter[str] = field(default_factory=Counter)
    good: Counter[int] = field(default_factory=Counter)
    longest_gap_s: float = 0.0

    async def request(self, session: aiohttp.ClientSession, load: int) -> None:
        prompt_tokens, length = _sizes(random.Random())
        stream = ClientStream(random.choices(range(1000, 40_000), k=prompt_tokens), length)
        await stream.run(session)
        if stream.status == 429:
            self.ends["refused"] += 1
        elif stream.error is not None:
            self.ends["lost"] += 1
        elif stream.tokens != answer(stream.prompt, length):
            self.ends["corrupted"] += 1
        else:
            self.ends["whole"] += 1
            self.longest_gap_s = max(self.longest_gap_s, *stream.gaps_s)
            verdict = JUDGE.verdict(prompt_tokens, stream.first_token_s, stream.gaps_s)
            self.good[load] += verdict == "good"


def _sizes(chance: random.Random) -> tuple[int, int]:
    return chance.randint(200, 1800), chance.randint(4, 20)


def _capacity_rps() -> float:
    chance = random.Random(0)
    arrivals_ms = itertools.accumulate(chance.expovariate(1) for _ in range(3000))
    workload = Workload([Request(at_ms, *_sizes(chance)) for at_ms in arrivals_ms])
    return Scenario(workload, [PROFILE] * REPLICAS, TARGETS).capacity_rps(Paceline())


def _memory_mb(server: servers.Server) -> dict[str, int]:
    """Of the largest actor of each kind."""
    cluster = server.cluster()
    pids = {
        "gateway": [gateway["pid"] for gateway in cluster["gateways"]],
        "admission": [cluster["admission"]["pid"]],
        "worker": [replica["pid"] for replica in cluster["replicas"]],
        "engine": [replica["engine_pid"] for replica in cluster["replicas"]],
    }
    return {
        kind: max(psutil.Process(pid).memory_info().rss for pid in own) >> 20
        for kind, own in pids.items()
    }


async def _kill(server: servers.Server, kills: Counter[str]) -> None:
    for kind in itertools.cycle(["worker", "engine", "worker", "admission"]):
        await asyncio.sleep(KILL_EVERY_S)
        cluster = await asyncio.to_thread(server.cluster)
        # The newest, so that the oldest shows what a whole run does to an actor's memory.
        newest = max(cluster["replicas"], key=lambda replica: replica["pid"])
        pids = {"worker": newest["pid"], "engine": newest["engine_pid"]}
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pids.get(kind, cluster["admission"]["pid"])).kill()
            kills[kind] += 1


async def _soak(server: servers.Server, capacity_rps: float, kills: Counter[str]) -> SoakScore:
    score, loop = SoakScore(), asyncio.get_running_loop()
    killer = asyncio.create_task(_kill(server, kills))
    async with connect(server.url) as session, asyncio.TaskGroup() as requests:
        due_s = loop.time()
        for load in LOADS:
            for _ in range(round(REQUESTS * load / sum(LOADS))):
                due_s += random.expovariate(load * capacity_rps)
                await asyncio.sleep(due_s - loop.time())
                requests.create_task(score.request(session, load))
        killer.cancel()
    return score


def run() -> Results:
    capacity_rps, kills = _capacity_rps(), Counter[str]()
    config = {"replicas": REPLICAS, "gap_ms": TARGETS.gap_ms, "ttft_ms": TARGETS.ttft_ms}
    flags = servers.modelled_flags(slowdown=SLOWDOWN, noise=0.03)
    with servers.paceline(*flags, config=config) as server:
        before = _memory_mb(server)
        score = asyncio.run(_soak(server, capacity_rps, kills))
        after = _memory_mb(server)
        failovers = server.metric("paceline_failovers_total")
    phase_s = REQUESTS / sum(LOADS) / capacity_rps
    at_capacity = score.good[1] / phase_s
    cases = {
        f"goodput-{load}x": Case(
            score.good[load] / phase_s, at_capacity, "good/s", "modelled GPU", True
        )
        for load in LOADS[1:]
    }
    ends = ", ".join(
        f"{score.ends[end]:,} {end}" for end in ("whole", "refused", "lost", "corrupted")
    )
    notes = [
        f"Simulated capacity: {capacity_rps:.1f} requests a second. Streams: {ends}.",
        f"Kills: {dict(kills)}. {failovers:.0f} streams moved; the longest pause was "
        f"{score.longest_gap_s:.1f} s.",
        "Memory in MB: " + ", ".join(f"{kind} {before[kind]} to {after[kind]}" for kind in before),
    ]
    return Results(cases, notes)
