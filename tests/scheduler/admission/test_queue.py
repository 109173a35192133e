"""The queue's promises. Each test runs under the invariant checker, and so does a planted bug."""

from collections import Counter
from dataclasses import replace

import pytest

from cluster.planning.profiles import H100
from scheduler.admission.fleet.in_flight import InFlight
from scheduler.admission.placement import offers
from scheduler.admission.placement.backfill import Backfill
from scheduler.admission.queue import bounds
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import Reason, Usage
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.workload import Request, Workload
from scheduler.targets import Targets
from tests.scheduler.faults.invariants import BrokenInvariantError
from tests.scheduler.support import SPAN, checked_admission, no_room, placed, report, ticket

SMALL_CACHE = {"total_blocks": 1000, "free_blocks": 1000}


def with_slots(running, sequence=1, **changes):
    return report(sequence=sequence, running=running, decodes=running, max_sequences=4, **changes)


def decide_until(admission, start_ms, end_ms, every_ms=50):
    return [d for now_ms in range(start_ms, end_ms, every_ms) for d in admission.decide(now_ms)]


def submit_all(admission, tickets, now_ms=0):
    assert [admission.submit(t, now_ms) for t in tickets] == [None] * len(tickets)


def test_a_slot_that_comes_free_goes_at_once_to_a_late_request():
    admission = checked_admission(a=with_slots(4))
    admission.submit(ticket("urgent", 100, priority=-5), 0)
    assert decide_until(admission, 0, 2000) == []
    admission.report("a", with_slots(3, sequence=2), 2000)
    assert placed(decide_until(admission, 2000, 5000)[:1]) == {"urgent": "a"}


@pytest.mark.parametrize("since_review_ms", [1, 20])
def test_a_new_request_does_not_take_the_slot_that_a_more_urgent_one_waits_for(since_review_ms):
    admission, now_ms = checked_admission(a=with_slots(4)), 2000 + since_review_ms
    admission.submit(ticket("urgent", 100, priority=-5), 0)
    assert admission.decide(2000) == []
    admission.report("a", with_slots(3, sequence=2), now_ms)
    admission.submit(ticket("new", 100, priority=9), now_ms)
    assert placed(decide_until(admission, now_ms, 2100)) == {"urgent": "a"}


def test_room_goes_to_a_late_request_before_a_less_urgent_one_that_is_on_time():
    admission = checked_admission(a=with_slots(3))
    admission.submit(ticket("late", 100, priority=-5, waited_ms=5000), 50)
    admission.submit(ticket("new", 100, priority=9), 50)
    assert placed(decide_until(admission, 50, 2000)) == {"late": "a"}


def held_for_a_large_prompt():
    """Its one replica has no free slot, and is held for a large prompt that is long overdue."""
    admission = checked_admission(a=with_slots(4, **SMALL_CACHE))
    admission.submit(ticket("large", 8000, gateway="its", waited_ms=20_000), 0)
    assert decide_until(admission, 0, 100) == []
    return admission


def test_a_prompt_that_holds_a_replica_still_follows_a_more_urgent_request():
    admission = held_for_a_large_prompt()
    admission.submit(ticket("urgent", 100, priority=-5), 100)
    admission.report("a", with_slots(3, sequence=2, **SMALL_CACHE), 100)
    assert placed(admission.decide(100)) == {"urgent": "a"}


def test_a_replica_is_not_kept_for_a_prompt_whose_gateway_cannot_reach_it():
    admission = held_for_a_large_prompt()
    admission.cut_off("its", ["a"])
    admission.submit(ticket("other", 100), 100)
    admission.report("a", with_slots(0, sequence=2, **SMALL_CACHE), 100)
    assert placed(decide_until(admission, 100, 3000)) == {"other": "a"}


def test_room_that_large_late_requests_cannot_use_goes_only_to_a_small_one_that_is_on_time():
    admission = checked_admission(a=report(running=5, decodes=5, free_blocks=300))
    submit_all(admission, [ticket(n, 9000, waited_ms=5000) for n in range(40)])
    submit_all(admission, [ticket("late", 100, waited_ms=4000), ticket("on time", 100)])
    assert placed(decide_until(admission, 0, 3000)) == {"on time": "a"}


def queue_full_of_tokens():
    admission = checked_admission(limits=QueueLimits(10_000, 20_000_000), a=no_room())
    submit_all(admission, [ticket(f"small-{n}", 100, tenant="small") for n in range(1000)])
    submit_all(admission, [ticket(f"large-{n}", 130_000, tenant="large") for n in range(153)])
    return admission


def test_in_a_queue_full_of_tokens_it_is_the_tenant_with_most_tokens_that_gives_way():
    admission = queue_full_of_tokens()
    assert admission.submit(ticket("more", 130_000, tenant="large"), 0).reason is Reason.QUEUE_FULL
    assert admission.decide(0) == []
    assert admission.submit(ticket("other", 130_000, tenant="small"), 0) is None
    assert [refusal.ticket_id for refusal in admission.decide(0)] == ["large-152"]


def test_nobody_is_pushed_out_unless_the_newcomer_then_fits():
    admission = checked_admission(limits=QueueLimits(queued_tokens=1000))
    submit_all(admission, [ticket("a", 100), ticket("resumed", 900, resumed=True)])
    assert admission.submit(ticket("new", 300, tenant="other"), 0).reason is Reason.QUEUE_FULL
    assert admission.submit(ticket("tiny", 50, tenant="other"), 0) is None
    assert [refusal.ticket_id for refusal in admission.decide(0)] == ["a"]


def test_a_request_is_not_refused_inside_its_own_target():
    admission = checked_admission(Targets(ttft_ms=300_000), a=no_room())
    submit_all(admission, [ticket(n) for n in range(100)])
    assert decide_until(admission, 0, 300_000, 1000) == []
    assert Reason.WAITED_TOO_LONG in [getattr(d, "reason", None) for d in admission.decide(601_000)]


def test_the_rest_of_an_accepted_request_is_neither_refused_nor_counted_against_others():
    admission = checked_admission(limits=QueueLimits(queued_requests=2), a=no_room())
    submit_all(admission, [ticket(n, accepted=True) for n in range(100)])
    assert admission.submit(ticket("other"), 0) is None
    decisions = admission.decide(61_000) + admission.decide(900_000)
    assert [d.ticket_id for d in decisions if hasattr(d, "reason")] == ["other"]
    admission.remove_replica("a")
    assert decide_until(admission, 901_000, 1_200_000, 10_000) == []
    assert {refusal.reason for refusal in admission.decide(1_202_000)} == {Reason.NO_REPLICA}


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_a_replica_is_held_for_each_prompt_that_needs_nearly_a_whole_cache(replicas):
    device = replace(H100, total_blocks=6000)
    small = [Request(n * 250.0 / replicas, 1000, 400) for n in range(400 * replicas)]
    large = [Request(10_000.0 + n, int(0.92 * device.kv_tokens), 20) for n in range(4)]
    workload = Workload(sorted(small + large))
    score = Scenario(workload, [device] * replicas).run(Paceline(), workload.rate_rps)
    assert score.refused == 0
    assert max(j.first_token_ms for j in score.jobs if j.request.prompt_tokens > 1000) < 90_000


def test_the_choices_of_one_prompt_and_a_burst_with_one_system_prompt_stay_together():
    admission = checked_admission(**{name: report() for name in "abcdefgh"})
    choices = [ticket(n, 30 * SPAN + 5, prefix_keys=range(30)) for n in range(8)]
    burst = [ticket(f"b{n}", 31 * SPAN, prefix_keys=[*range(100, 130), -n]) for n in range(8)]
    for tickets in choices, burst:
        submit_all(admission, tickets)
        placements = admission.decide(0)
        assert (len(placements), len(set(placed(placements).values()))) == (8, 1)
        assert sum(placement.charged_tokens for placement in placements) < 40 * SPAN


@pytest.mark.parametrize("ending", ["cancelled", "aborted on the worker", "never cached"])
def test_a_prompt_in_flight_leaves_the_index_if_it_is_not_computed(ending):
    admission = checked_admission(a=report(caches_prefixes=ending != "never cached"))
    admission.submit(ticket(1, 8 * SPAN, prefix_keys=range(8)), 0)
    admission.decide(0)
    if ending == "cancelled":
        admission.cancel("1")
    elif ending == "aborted on the worker":
        admission.report("a", report(sequence=2, received=["1"], keys_added=[0]), 10)
    admission.submit(ticket(2, 8 * SPAN, prefix_keys=range(8)), 20)
    assert admission.decide(20)[0].charged_tokens == (7 if "worker" in ending else 8) * SPAN


def served_in_turn(weights, output_tokens):
    """Who gets one slot over 90 turns, when every tenant always has requests waiting."""
    admission, served = checked_admission(Targets(ttft_ms=1e6), a=with_slots(4)), Counter()
    for tenant, weight in weights.items():
        own = [ticket(f"{tenant}-{n}", 100, tenant=tenant, weight=weight) for n in range(100)]
        submit_all(admission, own)
    received = []
    for turn in range(2, 92):
        admission.report("a", with_slots(3, turn, received=received), 20 * turn)
        received = list(placed(admission.decide(20 * turn)))
        (tenant,) = (name.split("-")[0] for name in received)
        served[tenant] += 1
        admission.used([Usage(tenant, weights[tenant], False, None, output_tokens[tenant])], 0)
    return served


def test_tenants_share_by_weight_and_output_counts_as_well_as_prompts():
    assert served_in_turn({"x": 2, "y": 1}, {"x": 0, "y": 0})["x"] == pytest.approx(60, abs=1)
    assert served_in_turn({"x": 1, "y": 1}, {"x": 700, "y": 0})["x"] == pytest.approx(10, abs=1)


def push_out_one_first(ticket, queue, *rest, make_room=bounds.make_room):
    if refused := make_room(ticket, queue, *rest):
        queue.remove(next(iter(queue)), 0)
    return refused


@pytest.mark.parametrize(
    ("owner", "name", "bug", "scenario", "invariant"),
    [
        (
            offers,
            "_fullness",
            lambda *arguments, fullness=offers._fullness: fullness(*arguments) + 0.1,
            test_a_slot_that_comes_free_goes_at_once_to_a_late_request,
            "never left idle",
        ),
        (
            Backfill,
            "_take_turns",
            lambda backfill, now_ms, before=None, take=Backfill._take_turns: take(backfill, now_ms),
            lambda: test_a_new_request_does_not_take_the_slot_that_a_more_urgent_one_waits_for(1),
            "order of priority",
        ),
        (
            bounds,
            "make_room",
            push_out_one_first,
            test_nobody_is_pushed_out_unless_the_newcomer_then_fits,
            "for nothing",
        ),
        (
            bounds,
            "wait_limit_ms",
            lambda *_: 60_000,
            test_a_request_is_not_refused_inside_its_own_target,
            "within its target",
        ),
        (
            InFlight,
            "add",
            lambda *_: None,
            lambda: test_the_same_prompt_twice_on_one_replica_is_charged_once(),
            "in flight",
        ),
    ],
    ids=["idle", "order", "push-out", "target", "in-flight"],
)
def test_the_checker_catches_a_planted_bug(monkeypatch, owner, name, bug, scenario, invariant):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(BrokenInvariantError, match=invariant):
        scenario()


def test_the_same_prompt_twice_on_one_replica_is_charged_once():
    admission = checked_admission(a=report())
    submit_all(admission, [ticket(n, 4 * SPAN + 1, prefix_keys=range(4)) for n in range(2)])
    assert [placement.charged_tokens for placement in admission.decide(0)] == [4 * SPAN + 1, 1]
