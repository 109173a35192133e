"""`PACELINE_FAULT_SEEDS=1000 pytest tests/scheduler/faults/test_faults.py` is the long run."""

import math
import os
import random
from dataclasses import replace

import pytest

from actors.worker.watchdog import Watchdog
from cluster.planning.profiles import A100_40, H100
from scheduler.admission.fleet.ledger import Rank
from scheduler.admission.fleet.prefix_index import PrefixIndex
from scheduler.admission.queue import quotas
from scheduler.gateway import fallback
from scheduler.gateway.failover import Failover
from scheduler.gateway.groups import Groups
from scheduler.gateway.streams import Failure, Stream
from scheduler.worker.lockstep.pacer import RankPacer
from scheduler.worker.pacer import Pacer
from tests.scheduler.faults.cluster import KINDS, Faults, FaultyCluster
from tests.scheduler.faults.invariants import BrokenInvariantError
from tests.scheduler.support import WIDE, conversations

SEEDS = range(int(os.environ.get("PACELINE_FAULT_SEEDS", "8")))
FLEET = [
    replace(H100, total_blocks=4000),
    replace(H100, total_blocks=1000, max_sequences=4),
    replace(A100_40, total_blocks=2000),
]
RANKS = [replace(WIDE, ranks=2, total_blocks=2000), replace(WIDE, total_blocks=1000)] * 2


def run(seed, faults, mixed=False, fleet=FLEET):
    requests = 200 if fleet is FLEET else 70  # A step of ranks is slower to simulate.
    workload = conversations(seed, requests, rate_rps=8 + seed % 4 * 8, longest=12_000, output=150)
    if mixed:
        choice = random.Random(seed).choice
        requests = [
            request._replace(
                priority=choice([-1, 0, 0, 0, 1]),
                tenant=choice("ab"),
                service_class=choice(["", "", "agent", "flex"]),
            )
            for request in workload.requests
        ]
        workload = replace(workload, requests=requests)
    cluster = FaultyCluster(workload, fleet, faults, seed)
    cluster.run()
    return cluster


def only(*kinds, every_ms=2000, harmful_share=0):
    return Faults(kinds, every_ms, harmful_share)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_token_is_lost_or_repeated_and_the_invariants_hold(seed):
    cluster = run(seed, Faults(), mixed=seed % 8 >= 4)
    assert cluster.struck
    assert not any(client.finished for client in cluster.clients if client.harmful)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_the_invariants_hold_for_ranks_that_step_together(seed):
    cluster = run(seed, Faults((*KINDS, "hang_rank")), mixed=seed % 8 >= 4, fleet=RANKS)
    assert cluster.struck


@pytest.mark.parametrize("kind", ["crash_engine", "hang_rank"])
def test_losing_one_rank_loses_no_stream(kind):
    assert all(client.finished for client in run(1, only(kind, every_ms=5000), fleet=RANKS).clients)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "invariant"),
    [
        (Watchdog, "stalled", lambda *_: False, "all requests end"),
        (RankPacer, "budget", lambda pacer, *_: (pacer.chunk_size, 1e3), "within its time"),
    ],
    ids=["unnoticed hang", "unshared step"],
)
def test_the_checker_catches_a_planted_bug_among_ranks(monkeypatch, owner, name, bug, invariant):
    monkeypatch.setattr("tests.scheduler.faults.cluster.GIVE_UP_MS", 60_000)
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(BrokenInvariantError, match=invariant):
        run(1, only("hang_rank", every_ms=1e9), fleet=RANKS)


@pytest.mark.parametrize("kind", ["lose_node", "block_link", "stop_worker", "kill_admission"])
def test_every_stream_ends_whole(kind):
    assert all(client.finished for client in run(1, only(kind, every_ms=5000)).clients)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_harmful_request_is_given_up_after_three_crashes_and_takes_no_other_with_it(seed):
    workload = conversations(seed, 100, rate_rps=20, output=300)
    cluster = FaultyCluster(workload, FLEET, only(), seed)
    harmful = cluster.clients[30]
    harmful.harmful = True
    cluster.run()
    assert (harmful.error, harmful.fruitless_tries) == (Failure.HARMFUL, 3)
    assert [client for client in cluster.clients if not client.finished] == [harmful]


def test_every_prompt_is_charged_once_however_often_it_asks(monkeypatch):
    monkeypatch.setattr(quotas, "MINUTE_MS", math.inf)  # Nothing is made up.
    cluster = run(2, only("kill_worker", "crash_engine", "stop_worker", every_ms=700))
    [debt] = cluster._admission.core.quotas.debts(0)
    assert debt.tokens == sum(client.job.request.prompt_tokens for client in cluster.clients)


def run_long_prompts():
    """Only one replica of the three holds every tenth prompt."""
    workload = conversations(3, 100, rate_rps=5, output=150)
    for index in range(0, 100, 10):
        workload.requests[index] = workload.requests[index]._replace(prompt_tokens=40_000)
    cluster = FaultyCluster(workload, FLEET, only("stop_worker", "kill_admission"), 3)
    cluster.run()
    return cluster


def test_a_long_prompt_outwaits_the_loss_of_the_only_replica_that_holds_it():
    assert all(client.finished for client in run_long_prompts().clients)


def forget_the_missing_groups(groups, serving, follow=Groups.follow):
    follow(groups, serving)
    groups.longest = groups._longest_serving or groups.longest


def ignore_lengths(streams, lengths, placements=fallback.placements):
    return placements(streams, dict.fromkeys(lengths, math.inf))


@pytest.mark.parametrize(
    ("owner", "name", "bug", "invariant"),
    [
        (Groups, "follow", forget_the_missing_groups, "fails only"),
        (fallback, "placements", ignore_lengths, "holds it"),
    ],
)
def test_the_checker_catches_a_long_prompt_that_is_mistreated(
    monkeypatch, owner, name, bug, invariant
):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(BrokenInvariantError, match=invariant):
        run_long_prompts()


def accept_any_grant(pacer, grant, now_ms):
    pacer.grant = grant


def never_expire(replica, charge, now_ms):
    replica.charges[f"{charge.ticket.id}-{now_ms}"] = charge._replace(
        expires_ms=1e18, work_ms=0, blocks=0
    )


def never_evict(index, bit, added, evicted, change=PrefixIndex._change):
    change(index, bit, added, ())


def forget_the_last_token(failover, stream, *rest, move=Failover._move):
    del stream.delivered[-1:]
    move(failover, stream, *rest)


def swallow_the_first_token_after_a_move(failover, run_id, *rest, output=Failover.output):
    resuming = any(s.run_id == run_id and s.deaths for s in failover)
    stream = output(failover, run_id, *rest)
    return None if resuming and not rest[-1] else stream


def wait_for_the_whole_fleet(failover, stream, now_ms):
    return len(failover.reachable) < len(FLEET)


@pytest.mark.parametrize(
    ("owner", "name", "bug", "faults", "invariant"),
    [
        (Pacer, "accept", accept_any_grant, only(), "older grant"),
        (Rank, "charge", never_expire, only(), "every charge|all requests end|fails only"),
        (PrefixIndex, "_change", never_evict, only(), "prefix index"),
        (Failover, "_move", forget_the_last_token, only("kill_worker"), "lost or repeated"),
        (Failover, "output", swallow_the_first_token_after_a_move, only("kill_worker"), "lost or"),
        (
            Failover,
            "_awaits_a_spare",
            wait_for_the_whole_fleet,
            only("lose_node", every_ms=1e9),
            "as soon as",
        ),
        (Failover, "_set_cut_off", lambda *_: None, only("block_link"), "out of reach"),
        (Stream, "suspect", True, only("kill_worker"), "fails only"),
    ],
    ids=["grants", "charges", "prefixes", "repeat", "loss", "freeze", "cut", "blame"],
)
def test_the_checker_catches_a_planted_bug(monkeypatch, owner, name, bug, faults, invariant):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(BrokenInvariantError, match=invariant):
        run(0, faults)


def test_the_checker_catches_best_effort_work_that_does_not_give_way(monkeypatch):
    def plan_too_little(pacer, decodes, room, *rest, plan=Pacer.plan):
        return plan(pacer, decodes, room._replace(budget_tokens=100), *rest)

    monkeypatch.setattr(Pacer, "plan", plan_too_little)
    with pytest.raises(BrokenInvariantError, match="left over"):
        run(0, only(), mixed=True)


def test_the_checker_catches_a_harmful_request_that_is_never_given_up(monkeypatch):
    monkeypatch.setattr(Stream, "suspect", False)
    cluster = FaultyCluster(conversations(0, 1), FLEET, only(harmful_share=1), 0)
    with pytest.raises(BrokenInvariantError, match="is given up"):
        cluster.run()
