"""Agents' sessions on Paceline and on `vllm serve` behind `vllm-router`, all really running."""

import functools
import sys
from dataclasses import replace

from benchmarks.harness import agent_fleet, servers
from benchmarks.harness.forecast import vllm_flags
from benchmarks.harness.modelled_gpu.presets import NOISE
from benchmarks.harness.results import Case, Results
from benchmarks.harness.session_replay import replay_sessions
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.carrying import SessionRun, SessionScenario, most_carried
from scheduler.simulation.peers.session_search import SessionPeerSearch
from scheduler.simulation.sessions import SessionWorkload, Turn
from scheduler.targets import Targets

# Two cores can feed two replicas if every length, cache and pause is this many times smaller,
SHRINK = 8
# and the clock is this many times slower.
SLOWDOWN = 2
JUDGED_MS = 60_000
# Each try takes over two minutes, so the search is coarser than the simulator's.
STRIDE, TOLERANCE = 1.1, 0.06
ROUTER_POLICIES = "consistent_hash", "cache_aware"
# The modelled GPU's blocks are tiny, so vLLM rounds each chunk of a host cache up to one page.
PAGE_BYTES, OUR_CHUNK_TOKENS = 4096, 256


def run() -> Results:
    scenario = _scaled(agent_fleet.scenario())
    profile, targets = scenario.fleet[0], scenario.targets
    flags = servers.modelled_flags(profile, max_model_len=32_768, noise=NOISE)
    search = SessionPeerSearch(scenario, lambda ps, n: [scenario.run(p, n) for p in ps], False)
    search.tune(["sticky"], hosts=["default"])
    forecast = most_carried(
        functools.partial(scenario.run, Paceline()), scenario.cached_sessions, False
    )
    assert forecast and search.winner and search.record

    host_bytes = profile.host_tokens // OUR_CHUNK_TOKENS * PAGE_BYTES
    config = {"replicas": len(scenario.fleet), "chunk_size": profile.chunk_size}
    settings = {"gap_ms": targets.gap_ms, "ttft_ms": targets.ttft_ms}
    host_cache = {"host_cache": f"{host_bytes / 1e6}MB"}
    with servers.paceline(*flags, config=config | settings | host_cache) as server:
        ours = _capacity(functools.partial(_try, "Paceline", server.url, scenario), forecast)

    host_gib = profile.host_tokens // profile.block_size * PAGE_BYTES / 2**30
    flags += [*vllm_flags(search.winner), "--kv-offloading-size", str(host_gib)]
    with servers.vllm_serve(len(scenario.fleet), *flags, "--enable-prompt-tokens-details") as stock:

        @functools.cache
        def routed(policy: str, clients: int) -> SessionRun:
            with servers.vllm_router(stock, policy) as router:
                return _try(policy, router.url, scenario, clients)

        near = search.record
        policy = max(ROUTER_POLICIES, key=lambda policy: routed(policy, near.sessions).good)
        theirs = _capacity(functools.partial(routed, policy), near)
    notes = [
        f"Paceline: {_described(ours)}. The simulator says {_described(forecast)}.",
        f"{policy}, {search.winner}: {_described(theirs)}. The simulator says {_described(near)}.",
    ]
    case = Case(ours.turns_per_s, theirs.turns_per_s, "turns/s", "modelled GPU", True)
    return Results({"agents": case}, notes)


def _scaled(whole: SessionScenario) -> SessionScenario:
    def turn(own: Turn) -> Turn:
        prompt, output = max(own.prompt_tokens // SHRINK, 1), own.output_tokens // SHRINK + 1
        return Turn(own.pause_ms * SLOWDOWN / SHRINK, prompt, output, own.shared_tokens // SHRINK)

    sessions = [
        s._replace(turns=[*map(turn, s.turns)], system_tokens=s.system_tokens // SHRINK)
        for s in whole.workload.sessions
    ]
    profile = servers.slowed(whole.fleet[0], SLOWDOWN)
    profile = replace(
        profile,
        total_blocks=profile.total_blocks // SHRINK,
        host_tokens=profile.host_tokens // SHRINK,
        load_token_ms=0.0,
    )
    targets = Targets(50 * SLOWDOWN, whole.targets.ttft_ms * SLOWDOWN / SHRINK)
    workload = SessionWorkload(sessions, whole.workload.span_tokens // SHRINK)
    return SessionScenario(workload, [profile] * 2, targets, judged_ms=JUDGED_MS)


def _try(who: str, url: str, scenario: SessionScenario, clients: int) -> SessionRun:
    run = replay_sessions(url, scenario, clients)
    print(f"{who}: {_described(run)}", file=sys.stderr, flush=True)
    return run


def _capacity(run: "functools.partial[SessionRun]", guess: SessionRun) -> SessionRun:
    if (found := most_carried(run, guess.sessions, False, STRIDE, TOLERANCE)) is None:
        raise RuntimeError("A side carried not even one session.")
    return found


def _described(run: SessionRun) -> str:
    return (
        f"{run.sessions} sessions, {run.turns_per_s:.2f} turns/s, {run.good:.1%} good "
        f"({run.good_by_mean_gap:.1%} by mean gap), {run.hit_rate:.1%} of tokens cached"
    )
