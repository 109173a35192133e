"""Admission's promises, on seeded loads that press on each. A planted bug must break each one."""

import random
from dataclasses import replace

import pytest

from cluster.planning.profiles import H100
from scheduler.admission.fleet.ledger import Rank
from scheduler.admission.placement import offers, search
from scheduler.admission.queue.shares import Shares, Waiter
from scheduler.admission.queue.waiting import Waiting
from scheduler.simulation.workload import Request, Workload
from tests.scheduler.faults.cluster import Faults, FaultyCluster
from tests.scheduler.faults.invariants import BrokenInvariantError

# Long steps keep a minute's simulation short.
DEVICE = replace(H100, step_time=replace(H100.step_time, base_ms=15))
FEW_SLOTS = replace(DEVICE, max_sequences=4)


def steady(seed, every_ms, *sizes, seconds=70, **fields):
    jitter = random.Random(seed).uniform
    times_ms = range(0, 1000 * seconds, every_ms)
    return [Request(ms + jitter(0, every_ms / 4), *sizes, **fields) for ms in times_ms]


def large_among_small(seed):
    device = replace(DEVICE, total_blocks=3000)
    return device, [*steady(seed, 500, 1000, 200), Request(2000, int(0.9 * device.kv_tokens), 5)]


def patient_among_urgent(seed):
    return FEW_SLOTS, [*steady(seed, 350, 100, 100, priority=-1), Request(5000, 100, 5, priority=1)]


def rare_adapter_beside_a_busy_one(seed):
    device = replace(DEVICE, adapter_slots=1, adapter_load_ms=20)
    return device, [*steady(seed, 500, 100, 200, adapter=1), Request(2000, 100, 5, adapter=2)]


def two_priorities(seed):
    low = steady(seed, 400, 200, 100, seconds=10, priority=1)
    return FEW_SLOTS, low + steady(seed + 1, 500, 100, 100, seconds=10)


def two_floods(seed):
    first = steady(seed, 20, 4000, 20, seconds=1, tenant="first")
    return FEW_SLOTS, first + steady(seed + 1, 40, 4000, 20, seconds=2, tenant="second")


def run(scene, seed=0):
    device, requests = scene(seed)
    workload = Workload(sorted(requests, key=lambda request: request.arrival_ms))
    cluster = FaultyCluster(workload, [device], Faults(kinds=(), harmful_share=0), seed)
    cluster.run()
    return cluster


def ignore_the_holds(ask, replica, cached_tokens, holds):
    return offers.offer(ask, replica, cached_tokens, ())


def drain_no_adapter(adapter, replica, holds, fullness=offers._adapter_fullness):
    return fullness(adapter, replica, ())


def count_no_service(shares, waiter, served_tokens, remove=Shares.remove):
    remove(shares, waiter, 0)


NO_PRIORITY = property(lambda waiter: (False, True, True, 0))
PROMISES = {
    "blocks": (large_among_small, search, "offer", ignore_the_holds, "starves"),
    "slot": (patient_among_urgent, Waiting, "_move_up", lambda *_: None, "starves"),
    "adapter": (
        rare_adapter_beside_a_busy_one,
        offers,
        "_adapter_fullness",
        drain_no_adapter,
        "starves",
    ),
    "priority": (two_priorities, Waiter, "urgency", NO_PRIORITY, "order of priority"),
    "shares": (two_floods, Shares, "remove", count_no_service, "their shares"),
    "twice": (two_floods, Rank, "charge", lambda *_: None, "reserved twice"),
}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("scene", dict.fromkeys(promise[0] for promise in PROMISES.values()))
def test_the_promises_hold_and_every_request_is_served(scene, seed):
    assert all(client.finished for client in run(scene, seed).clients)


@pytest.mark.parametrize(
    ("scene", "owner", "name", "bug", "broken"), PROMISES.values(), ids=PROMISES
)
def test_the_checker_catches_a_planted_bug(monkeypatch, scene, owner, name, bug, broken):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(BrokenInvariantError, match=broken):
        run(scene)
