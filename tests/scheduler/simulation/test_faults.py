"""`PACELINE_FAULT_SEEDS=1000 pytest tests/scheduler/simulation/test_faults.py` is the long run."""

import os
from dataclasses import replace

import pytest

from cluster.planning.profiles import A100_40, H100
from scheduler.admission.ledger import Replica
from scheduler.admission.prefix_index import PrefixIndex
from scheduler.simulation.faults import Faults, FaultyCluster
from scheduler.simulation.invariants import BrokenInvariantError
from scheduler.worker.pacer import Pacer
from tests.scheduler.support import conversations

SEEDS = range(int(os.environ.get("PACELINE_FAULT_SEEDS", "8")))
FLEET = [
    replace(H100, total_blocks=4000),
    replace(H100, total_blocks=1000, max_sequences=4),
    replace(A100_40, total_blocks=2000),
]


def run(seed, faults):
    workload = conversations(seed, 200, rate_rps=8 + seed % 4 * 8, longest=12_000, output=150)
    cluster = FaultyCluster(workload, FLEET, faults, seed)
    cluster.run()
    return cluster


@pytest.mark.parametrize("seed", SEEDS)
def test_no_token_is_lost_or_repeated_and_the_invariants_hold(seed):
    cluster = run(seed, Faults(kill_every_ms=700))
    assert cluster.kills
    assert cluster.score.refused == len(cluster.abandoned)
    for job in set(cluster.score.jobs) - cluster.abandoned:
        assert job.generated == job.request.output_tokens


def accept_any_grant(pacer, grant, now_ms):
    pacer.grant = grant


def never_expire(replica, ticket, charge, now_ms):
    replica.charges[f"{ticket.id}-{now_ms}"] = charge._replace(expires_ms=1e18, work_ms=0, blocks=0)


def never_evict(index, bit, added, evicted, update=PrefixIndex.update):
    update(index, bit, added, ())


@pytest.mark.parametrize(
    ("owner", "method", "bug", "invariant"),
    [
        (Pacer, "accept", accept_any_grant, "older grant"),
        (Replica, "charge", never_expire, "every charge|all requests end"),
        (PrefixIndex, "update", never_evict, "prefix index"),
    ],
    ids=["grants", "charges", "prefixes"],
)
def test_the_checker_catches_a_planted_bug(monkeypatch, owner, method, bug, invariant):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(BrokenInvariantError, match=invariant):
        run(0, Faults(kill_every_ms=1e9))
