import random
from collections import Counter
from dataclasses import replace

import msgspec
import pytest

from cluster.planning.profiles import A100_40, H100
from scheduler.admission.core import Admission
from scheduler.admission.fleet.lag import Lag
from scheduler.admission.fleet.prefix_index import PrefixIndex
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import AdapterLoad, Placement, Reason, Report
from scheduler.targets import Targets
from tests.scheduler.support import (
    CPU,
    DEVICES,
    SPAN,
    admission_over,
    no_room,
    placed,
    report,
    ticket,
)


def submit_all(admission, tickets, now_ms=0):
    assert [admission.submit(t, now_ms) for t in tickets] == [None] * len(tickets)


def drain(admission, now_ms=0):
    """The order in which one replica, which keeps up with everything, is given the queue."""
    order = []
    for sequence in range(10, 10_000):
        if not admission.queued_requests:
            break
        now_ms += 20
        admission.report("a", report(sequence=sequence, received=order[-100:]), now_ms)
        order += placed(admission.decide(now_ms))
    return order


def test_messages_survive_encoding():
    admission = admission_over(a=report(backlog=[(1.0, 2.0)]))
    admission.submit(ticket(1), 0)
    for message, kind in (admission.decide(0)[0], Placement), (report(), Report):
        data = msgspec.msgpack.encode(message)
        assert msgspec.msgpack.encode(msgspec.msgpack.decode(data, type=kind)) == data


@pytest.mark.parametrize("tokens", [16, 200, 1000])
def test_a_burst_spreads_evenly_although_replicas_have_learned_different_step_times(tokens):
    guesses = {
        name: report(step_time=replace(H100.step_time, prefill_token_ms=0.02 * error))
        for name, error in zip("abcd", (0.95, 1, 1, 1.05), strict=True)
    }
    admission = admission_over(**guesses)
    submit_all(admission, [ticket(n, tokens) for n in range(64 if tokens < 1000 else 16)])
    counts = Counter(placed(admission.decide(0)).values())
    assert len(counts) == 4
    assert max(counts.values()) - min(counts.values()) <= 2


def test_a_burst_spreads_evenly_although_only_one_replica_has_reported_since_jitter_rose():
    admission = admission_over(**{name: report() for name in "abcd"})
    admission.jittered(10)
    admission.report("c", report(sequence=2), 0)
    submit_all(admission, [ticket(n, 4) for n in range(256)])
    assert set(Counter(placed(admission.decide(0)).values()).values()) == {64}


def test_an_idle_replica_is_used_although_its_error_margin_takes_all_its_spare_time():
    cpu = replace(H100.step_time, base_ms=50, prefill_token_ms=1.5, decode_ms=1.7)
    replicas = {"steady": report(step_time=cpu), "unsteady": report(step_time=cpu, step_error=0.3)}
    admission = admission_over(Targets(gap_ms=100), **replicas)
    submit_all(admission, [ticket(n, 10) for n in range(4)])
    assert set(placed(admission.decide(0)).values()) == set(replicas)


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)
def test_streams_reach_a_replica_that_was_timed_while_its_machine_was_busy(device):
    """It can learn its true speed only from the work that it is given."""
    stale = report(device, step_time=device.step_time.scaled(3))
    admission = admission_over(Targets(ttft_ms=5000), true=report(device), stale=stale)
    for streams in range(1, 5):
        admission.submit(ticket(streams, 10), 0)
        if (chosen := placed(admission.decide(0))[str(streams)]) == "stale":
            break
        decoding = {"running": streams, "decodes": streams, "received": [str(streams)]}
        admission.report("true", report(device, 1 + streams, **decoding), 0)
    assert chosen == "stale"


def test_a_batch_job_is_shared_evenly_although_one_replica_s_steps_are_less_steady():
    replicas = {"steady": report(CPU), "shaky": report(CPU, step_error=0.2)}
    admission = admission_over(Targets(gap_ms=600_000, ttft_ms=5000), **replicas)
    submit_all(admission, [ticket(n, 100, waited_ms=10_000) for n in range(80)])
    counts = Counter(placed(admission.decide(0)).values())
    assert counts == {"steady": 40, "shaky": 40}


def test_a_request_stays_in_the_queue_until_a_replica_can_start_it():
    busy = report(running=1, backlog_tokens=15_000, backlog=[(500, 300)])
    admission = admission_over(a=busy, b=busy)
    admission.submit(ticket(1, 8000), 0)
    assert admission.decide(0) == []
    admission.report("b", report(sequence=2), 100)
    assert placed(admission.decide(100)) == {"1": "b"}


@pytest.mark.parametrize("replicas", [4, 40])
def test_a_next_turn_goes_to_its_prefix_and_is_charged_only_its_new_tokens(replicas):
    others = {str(n): report() for n in range(replicas)}
    holder = report(keys_added=range(16), running=3, decodes=3)
    admission = admission_over(**others, holder=holder)
    admission.submit(ticket(1, 17 * SPAN + 5, prefix_keys=[*range(16), 99]), 0)
    [placement] = admission.decide(0)
    assert (placement.replica_id, placement.charged_tokens) == ("holder", SPAN + 5)


def test_evicted_and_lost_prefixes_are_forgotten():
    admission = admission_over(a=report(keys_added=[1, 2, 3]))

    def cached_spans():
        admission.submit(ticket(1, 4 * SPAN, prefix_keys=[1, 2, 3, 4]), 0)
        return 4 - admission.decide(0)[0].charged_tokens // SPAN

    admission.report("a", report(sequence=2, keys_evicted=[3]), 0)
    assert cached_spans() == 2
    assert not admission.grant("a", 0).wants_snapshot
    admission.report("a", report(sequence=4), 0)
    assert admission.grant("a", 0).wants_snapshot
    admission.report("a", report(sequence=5, snapshot=True, keys_added=[1]), 0)
    assert cached_spans() == 1
    assert not admission.grant("a", 0).wants_snapshot


def test_the_prefix_index_agrees_with_a_plain_search_and_is_bounded():
    rng, index = random.Random(0), PrefixIndex(50)
    depths = {1 << n: rng.randrange(70) for n in range(20)}
    for bit, depth in depths.items():
        index.update(bit, range(depth), ())
    found = {bit: spans for spans, bits in index.matches(range(60)) for bit in depths if bit & bits}
    assert found == {bit: min(depth, 50) for bit, depth in depths.items() if depth}
    for bit in depths:
        index.forget(bit)
    assert len(index) == 0


def test_a_long_prompt_goes_to_the_fast_device_and_one_too_large_for_it_to_the_large_one():
    admission = admission_over(slow=report(A100_40), fast=report(running=20, decodes=20))
    admission.submit(ticket(1, 60_000), 0)
    assert placed(admission.decide(0)) == {"1": "fast"}
    admission = admission_over(slow=report(A100_40), fast=report(total_blocks=9, free_blocks=9))
    admission.submit(ticket(2, 2000), 0)
    assert placed(admission.decide(0)) == {"2": "slow"}


@pytest.mark.parametrize(
    "unfit",
    [
        no_room(),
        report(running=1024, decodes=1024),
        report(running=500, decodes=500, context_tokens=520_000),
        report(draining=True),
        report(model="other"),
    ],
    ids=["cache", "slots", "gap", "draining", "model"],
)
def test_nothing_is_placed_on_an_unfit_replica(unfit):
    admission = admission_over(a=unfit)
    admission.submit(ticket(1), 0)
    assert admission.decide(0) == admission.decide(2000) == []
    admission.report("b", report(), 2100)
    assert placed(admission.decide(2100)) == {"1": "b"}


def test_a_target_that_no_step_can_meet_does_not_stop_service():
    admission = admission_over(Targets(gap_ms=1), a=report(running=8, decodes=8))
    admission.submit(ticket(1), 0)
    assert placed(admission.decide(0)) == {"1": "a"}


def test_a_charge_ends_when_it_is_confirmed_cancelled_or_expires():
    admission = admission_over(a=report())
    submit_all(admission, [ticket("confirmed", 100), ticket("cancelled", 20), ticket("lost", 3)])
    admission.decide(0)
    backlogs = [admission.ranks()[0].backlog_tokens]
    admission.cancel("cancelled")
    for sequence, received, now_ms in (2, [], 10), (3, ["confirmed"], 20), (4, [], 5000):
        admission.report("a", report(sequence=sequence, received=received), now_ms)
        backlogs.append(admission.ranks()[0].backlog_tokens)
    assert backlogs == [123, 103, 3, 0]


def test_an_old_report_is_ignored():
    admission = admission_over(a=report(sequence=5, running=5))
    admission.report("a", report(sequence=4, running=4), 1)
    assert admission.ranks()[0].report.running == 5


def test_load_on_one_replica_raises_the_grant_of_another():
    streams = report(running=50, decodes=50, context_tokens=50_000)
    admission = admission_over(a=streams, b=streams)
    slack, slack_tokens = admission.grant("a", 0), admission.ranks()[0].prefill_budget
    loaded = replace(streams, sequence=2, backlog_tokens=50_000, backlog=[(9000, 2500)])
    admission.report("b", loaded, 500)
    backlog = admission.grant("a", 500)
    assert slack.step_ms < 35 < backlog.step_ms == 50
    assert admission.ranks()[0].prefill_budget > 1.8 * slack_tokens
    assert backlog.sequence > slack.sequence


def test_new_targets_reach_the_next_grant():
    admission = admission_over(a=report())
    admission.retarget(Targets(gap_ms=20))
    grant = admission.grant("a", 0)
    assert grant.targets.gap_ms == 20
    assert grant.step_ms <= 20


def test_order_is_resumed_then_priority_then_deadline_with_the_late_last():
    admission = admission_over(a=no_room())
    tickets = [
        ticket("late", 100, waited_ms=5000),
        ticket("long", 3000),
        ticket("short", 100),
        ticket("important", 3000, priority=-1),
        ticket("resumed", 3000, resumed=True),
    ]
    submit_all(admission, tickets)
    assert drain(admission) == ["resumed", "important", "short", "long", "late"]


def test_tenants_share_by_tokens():
    admission = admission_over(Targets(ttft_ms=60_000), a=no_room())
    submit_all(admission, [ticket(f"large-{n}", 2000, tenant="large") for n in range(30)])
    submit_all(admission, [ticket(f"small-{n}", 500, tenant="small") for n in range(60)])
    first = Counter(name.split("-")[0] for name in drain(admission)[:50])
    assert first["large"] == pytest.approx(10, abs=1)


@pytest.mark.parametrize(("room_at_ms", "winner"), [(4900, "urgent"), (5100, "patient")])
def test_a_request_that_always_loses_goes_first_once_it_has_used_half_its_wait(room_at_ms, winner):
    admission = admission_over(limits=QueueLimits(wait_ms=10_000), a=no_room())
    admission.submit(ticket("patient", priority=9), 0)
    admission.submit(ticket("urgent"), 4800)
    assert admission.decide(4800) == []
    admission.report("a", report(sequence=2, running=3, decodes=3, max_sequences=4), room_at_ms)
    assert placed(admission.decide(room_at_ms)) == {winner: "a"}


def test_a_prompt_that_no_replica_could_hold_is_refused_for_good():
    refusal = admission_over(a=report()).submit(ticket(1, H100.kv_tokens), 0)
    assert (refusal.reason, refusal.retry_after_s) == (Reason.TOO_LARGE, None)
    admission = admission_over()
    submit_all(admission, [ticket(1, H100.kv_tokens), ticket(2)])
    admission.report("a", report(), 0)
    assert {d.ticket_id: isinstance(d, Placement) for d in admission.decide(0)} == {
        "1": False,
        "2": True,
    }


@pytest.mark.parametrize(
    "limits", [QueueLimits(queued_requests=4), QueueLimits(queued_tokens=4000)]
)
def test_a_full_queue_refuses_the_flooding_tenant_but_not_others_or_resumed_streams(limits):
    admission = admission_over(limits=limits, a=no_room())
    submit_all(admission, [ticket(n) for n in range(4)])
    refusal = admission.submit(ticket(4), 0)
    assert (refusal.reason, refusal.retry_after_s) == (Reason.QUEUE_FULL, 1)
    submit_all(admission, [ticket("other", tenant="other"), ticket("resumed", resumed=True)])
    assert [(d.ticket_id, d.reason) for d in admission.decide(0)] == [("3", Reason.QUEUE_FULL)]


def test_tenants_are_bounded_and_forgotten_with_their_last_request():
    admission = admission_over(limits=QueueLimits(tenants=1))
    admission.submit(ticket(1, tenant="a"), 0)
    assert admission.submit(ticket(2, tenant="b"), 0).reason is Reason.TOO_MANY_TENANTS
    admission.cancel("1")
    assert admission.submit(ticket(2, tenant="b"), 0) is None


@pytest.mark.parametrize(
    ("replicas", "wait_s", "reason"),
    [
        ({"a": no_room()}, 60, Reason.WAITED_TOO_LONG),
        ({"a": report(CPU, running=1, free_blocks=0)}, 237.6, Reason.WAITED_TOO_LONG),
        ({}, 300, Reason.NO_REPLICA),
    ],
    ids=["gpu", "cpu", "none"],
)
def test_the_wait_is_bounded_to_suit_the_devices(replicas, wait_s, reason):
    admission = admission_over(**replicas)
    submit_all(admission, [ticket(1), ticket(2)])
    assert admission.decide(1000 * wait_s - 100) == []
    refusal = admission.decide(1000 * wait_s + 1)[-1]
    assert (refusal.ticket_id, refusal.reason) == ("2", reason)
    assert refusal.retry_after_s > 1
    assert admission.queued_requests == 0


def test_repeats_cancellations_and_a_dead_gateway_leave_nothing_queued():
    admission = admission_over(a=no_room())
    submit_all(admission, [ticket(1), ticket(1), ticket(2, gateway="dead"), ticket(3, model="x")])
    admission.decide(0)
    assert (admission.queued_requests, admission.queued_tokens) == (3, 3000)
    admission.drop_gateway("dead")
    for ticket_id in "1", "3", "unknown":
        admission.cancel(ticket_id)
    admission.report("b", report(model="x"), 50)
    assert (admission.queued_requests, admission.queued_tokens) == (0, 0)
    assert admission.decide(50) == []


def test_requests_wait_for_a_replacement_when_the_last_replica_goes():
    admission = admission_over(a=report())
    admission.submit(ticket(1), 0)
    admission.remove_replica("a")
    assert admission.decide(0) == admission.decide(100_000) == []
    admission.report("b", report(), 200_000)
    assert placed(admission.decide(200_000)) == {"1": "b"}


@pytest.mark.parametrize(("gap_ms", "earlier_ms"), [(50, 100), (60_000, 0.3 * 637.5)])
def test_deadlines_allow_for_lag_and_say_by_how_much(gap_ms, earlier_ms):
    def placement(lag_gaps):
        admission = Admission(Targets(gap_ms), QueueLimits(), 1, SPAN, Lag(lag_gaps, 0))
        admission.report("a", report(), 0)
        submit_all(admission, [ticket(1)])
        return admission.decide(0)[0]

    plain, lagged = placement(0), placement(2)
    assert plain.due_in_ms - lagged.due_in_ms == pytest.approx(earlier_ms)
    assert lagged.due_in_ms + lagged.margin_ms == pytest.approx(637.5)


def test_under_a_relaxed_gap_an_idle_replica_is_not_left_waiting_for_a_busy_one():
    busy = report(CPU, running=1, backlog_tokens=8000, backlog=[(100, 30_000)])
    admission = admission_over(Targets(gap_ms=600_000), busy=busy, idle=report(CPU))
    submit_all(admission, [ticket("short", 50)])
    assert placed(admission.decide(0)) == {"short": "idle"}


def test_the_late_go_in_order_of_arrival_so_that_the_longest_is_not_left_to_the_end():
    admission = admission_over(a=no_room())
    submit_all(admission, [ticket("long", 9000, waited_ms=9000), ticket("short", waited_ms=8900)])
    assert drain(admission) == ["long", "short"]


def test_a_late_request_goes_where_there_is_least_work():
    def owing(work_ms):
        return report(running=1, backlog_tokens=100, backlog=[(60_000, work_ms)])

    admission = admission_over(a=owing(5000), b=owing(50))
    submit_all(admission, [ticket("late", 100, waited_ms=5000)])
    assert placed(admission.decide(0)) == {"late": "b"}


def test_a_grant_is_sent_when_it_changes_and_again_before_it_lapses():
    def renewed(now_ms):
        return [renewal.replica_id for renewal in admission.renew_grants(now_ms)]

    streams = report(running=50, decodes=50, context_tokens=50_000)
    admission = admission_over(a=streams)
    assert [renewed(now_ms) for now_ms in (0, 50, 950, 1000)] == [["a"], [], [], ["a"]]
    loaded = replace(streams, sequence=2, backlog_tokens=50_000, backlog=[(9000, 2500)])
    admission.report("a", loaded, 1010)
    assert [renewed(1050), renewed(1100)] == [["a"], []]


def test_a_short_prompt_avoids_a_replica_whose_long_prompt_has_little_slack():
    def chosen(due_in_ms):
        long = report(running=1, backlog_tokens=90_000, backlog=[(due_in_ms, 8000)])
        admission = admission_over(long=long, busy=report(running=200, decodes=200))
        admission.submit(ticket(1), 0)
        return placed(admission.decide(0))["1"]

    assert (chosen(60_000), chosen(14_000)) == ("long", "busy")


def test_a_prompt_that_fits_nowhere_holds_the_roomiest_replica_until_it_leaves_the_queue():
    def chosen(name, now_ms):
        admission.submit(ticket(name, 100, priority=1), now_ms)
        return placed(admission.decide(now_ms))[name]

    admission = admission_over(
        roomier=report(running=50, decodes=50, free_blocks=5000),
        fuller=report(running=50, decodes=50, free_blocks=3000),
    )
    admission.submit(ticket("large", 100_000), 0)
    assert admission.decide(0) == []
    assert chosen("meanwhile", 20) == "fuller"
    admission.cancel("large")
    assert chosen("afterwards", 40) == "roomier"


def test_a_later_request_starts_beside_a_hold_that_it_does_not_delay():
    holding = report(running=2, decodes=2, adapters=AdapterLoad(2, [1, 2], [1, 2], 100.0))
    admission = admission_over(Targets(ttft_ms=60_000), a=holding)
    for name, adapter in ("third", 3), ("busiest", 1), ("least busy", 2), ("base", 0):
        admission.submit(ticket(name, 100, adapter=adapter), adapter != 3)
    assert set(placed(admission.decide(1))) == {"busiest", "base"}


@pytest.mark.parametrize(("queued", "moved_up"), [(3, 3), (1000, 1)])
def test_the_longer_the_queue_the_fewer_of_the_overdue_move_up(queued, moved_up):
    admission = admission_over(a=no_room())
    submit_all(admission, [ticket(n, 100, waited_ms=11_000) for n in range(queued)])
    assert [d for now_ms in range(0, 300, 20) for d in admission.decide(now_ms)] == []
    admission.submit(ticket("on time", 100), 300)
    assert drain(admission, 300).index("on time") == moved_up
