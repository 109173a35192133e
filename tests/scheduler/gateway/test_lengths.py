"""A request waits for a replica that holds it, for as long as the configuration has one."""

import pytest

from scheduler.gateway.failover import Failover
from scheduler.gateway.groups import Group, Groups, Worker
from scheduler.gateway.streams import EndInError, Loss, StartRun, SubmitTicket
from scheduler.messages import Reason
from scheduler.tuning import TUNING
from tests.scheduler.support import admission_over, no_room, placed, report, ticket

SMALL, LARGE = Worker("small", 8192, 8192), Worker("large", 131_072, 131_072)


def gateway(large=131_072, **serving):
    groups = Groups([Group("small", 8192, True), Group("large", large, True)])
    failover = Failover("run", 300_000, groups)
    failover.roster(serving)
    for worker in serving:
        failover.worker_answered(worker)
    return failover


def taken(failover, kind):
    return [decision for decision in failover.take_decisions() if isinstance(decision, kind)]


def submitted(failover):
    [(asked,)] = taken(failover, SubmitTicket)
    return asked


@pytest.mark.parametrize("out_of_reach", [False, True])
def test_admission_keeps_a_long_prompt_until_its_replica_comes_and_serves_the_rest(out_of_reach):
    admission = admission_over(small=report(context_length=8192))
    if out_of_reach:
        admission.report("large", report(), 0)
        admission.cut_off("gateway", ["large"])
    assert admission.submit(ticket("long", 20_000, fits_fleet=True), 0) is None
    admission.submit(ticket("short"), 0)
    assert placed(admission.decide(0)) == {"short": "small"}
    late_ms = TUNING.outage_wait_ms - 1000
    assert admission.decide(late_ms) == []
    admission.report("large", report(sequence=2), late_ms)
    admission.cut_off("gateway", [])
    assert placed(admission.decide(late_ms)) == {"long": "large"}


def test_a_long_prompt_is_not_refused_for_its_wait_just_as_its_replica_comes():
    admission = admission_over(small=report(context_length=8192))
    for number in range(40):
        admission.submit(ticket(number, 20_000, fits_fleet=True), 0)
    admission.report("large", no_room(), 200_000)
    decisions = admission.decide(200_000)
    assert len(placed(decisions)) == len(decisions)


def test_prompts_that_wait_for_a_larger_replica_ask_for_no_more_small_ones():
    admission = admission_over(small=report(context_length=8192))
    for number in range(40):
        admission.submit(ticket(number, 20_000, fits_fleet=True), 0)
    admission.cancel("0")
    assert admission.replicas_wanted(60_000) == {"small": 0}
    admission.report("large", no_room(), 60_000)
    assert admission.replicas_wanted(60_000)["large"] > 2


def test_a_long_prompt_whose_replica_never_comes_is_told_to_try_again():
    admission = admission_over(small=report(context_length=8192))
    admission.submit(ticket("long", 20_000, fits_fleet=True), 0)
    [refusal] = admission.decide(TUNING.outage_wait_ms)
    assert refusal.reason is Reason.NO_REPLICA and refusal.retry_after_s


def test_without_admission_a_long_stream_waits_for_its_worker_and_holds_up_no_other():
    failover = gateway(a=SMALL, b=LARGE)
    failover.open(ticket("long", 20_000), None, 0)
    failover.tick(0)
    assert [run.worker for run in taken(failover, StartRun)] == ["b"]
    failover.worker_lost("b", Loss.SILENT, 0)
    failover.open(ticket("short"), None, 0)
    failover.tick(0)
    assert [run.stream.ticket.id for run in taken(failover, StartRun)] == ["short"]
    failover.worker_answered("b")
    failover.tick(0)
    assert [run.worker for run in taken(failover, StartRun)] == ["b"]


def test_only_the_first_sleeping_group_that_a_waiting_prompt_needs_is_woken():
    failover = gateway()
    assert failover.groups_to_wake() == set()
    failover.open(ticket("short"), None, 0)
    assert failover.groups_to_wake() == {"small"}
    failover.roster({"a": SMALL})
    assert failover.groups_to_wake() == set()
    failover.open(ticket("long", 20_000), None, 0)
    assert failover.groups_to_wake() == {"large"}


def test_a_stream_that_fills_the_small_context_waits_for_the_large_group_and_wakes_it():
    failover = gateway(a=SMALL)
    failover.open(ticket(1, 8190), None, 0)
    failover.tick(0)
    [run] = taken(failover, StartRun)
    assert failover.can_grow(run.stream, 2) and not failover.can_grow(run.stream, 100)
    failover.outgrown(failover.output(run.run_id, [1, 2], False), 0)
    assert submitted(failover).fits_fleet and failover.groups_to_wake() == {"large"}


def test_a_group_that_sizes_itself_is_waited_for_until_it_proves_too_small():
    failover = gateway(large=None, a=SMALL)
    failover.open(ticket("fits", 20_000), None, 0)
    failover.open(ticket("does not", 50_000), None, 0)
    assert not taken(failover, EndInError)
    failover.roster({"a": SMALL, "b": Worker("large", 40_000, 30_000)})
    failover.roster({})
    failover.open(ticket("nor this", 30_000), None, 0)
    ended = {stream.ticket.id: cause for stream, cause in taken(failover, EndInError)}
    assert list(ended) == ["does not", "nor this"]
    assert all(c.reason is Reason.TOO_LARGE and "30,000" in c.message for c in ended.values())


def test_a_worker_of_the_last_configuration_does_not_shorten_its_group():
    assert gateway(a=Worker("large", 8192, 8192)).groups.longest == 131_072
