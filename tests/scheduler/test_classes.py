"""Service classes and best-effort work, in admission and in whole simulated fleets."""

from dataclasses import replace

import pytest

from cluster.planning.profiles import H100
from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import BestEffortLoad
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Scenario, Trial
from scheduler.simulation.workload import EndlessJob, Request, Workload
from scheduler.targets import ServiceClass, Targets
from tests.scheduler.support import admission_over, conversations, no_room, placed, report, ticket

TARGETS = Targets(30, classes={"agent": ServiceClass(150, 5000)})


def holding(service_class, streams, **changes):
    return report(running=streams, decodes=streams, classes={service_class: streams}, **changes)


def flex(name, tokens=1000):
    return ticket(name, tokens, service_class="flex", best_effort=True)


def test_each_class_gets_its_own_deadline_and_is_judged_by_its_own_gap():
    admission = admission_over(TARGETS, a=report())
    admission.submit(ticket("agent", 10, service_class="agent"), 0)
    admission.submit(ticket("chat", 10), 0)
    terms = [(p.ticket_id, p.gap_ms, round(p.due_in_ms, -2)) for p in admission.decide(0)]
    assert terms == [("chat", 30, 500), ("agent", 150, 4900)]


def test_a_grant_follows_the_tightest_class_on_the_replica_and_a_change_of_targets():
    backlog = {"backlog_tokens": 90_000, "backlog": [(60_000, 9000)]}
    admission = admission_over(TARGETS, a=holding("agent", 5, **backlog))
    assert admission.grant("a", 0).step_ms == 150
    admission.retarget(replace(TARGETS, classes={"agent": ServiceClass(90)}))
    assert admission.grant("a", 0).step_ms == 90
    admission.submit(ticket("chat", 10), 0)
    assert admission.decide(0)[0].grant.step_ms == 30


def test_best_effort_work_waits_for_ever_in_its_own_queue_and_adds_no_replicas():
    admission = admission_over(limits=QueueLimits(queued_requests=50), a=no_room())
    wanted = admission.replicas_wanted(0)
    assert [admission.submit(flex(n), 0) for n in range(50)] == [None] * 50
    assert admission.decide(0) == admission.decide(1e9) == []
    assert admission.replicas_wanted(0) == wanted
    assert admission.submit(ticket("chat"), 1e9) is None


def test_a_replica_full_of_best_effort_work_is_idle_to_other_requests_and_to_the_autoscaler():
    load = BestEffortLoad(1024, H100.kv_tokens, H100.total_blocks, 0, 0.0)
    admission = admission_over(a=report(free_blocks=0, best_effort=load))
    assert admission.replicas_wanted(0)["a"] == pytest.approx(0, abs=0.01)
    admission.submit(flex("job"), 0)
    admission.submit(ticket("chat", 50_000), 0)
    assert placed(admission.decide(0)) == {"chat": "a"}


@pytest.mark.parametrize("cause", ["their size", "their gateway"])
def test_best_effort_work_that_cannot_use_an_idle_replica_keeps_nobody_from_it(cause):
    small = replace(H100, total_blocks=1000)
    admission = admission_over(busy=no_room(), idle=report(small))
    admission.cut_off("far", ["idle"])
    limit = {"prompt_tokens": small.kv_tokens} if cause == "their size" else {"gateway": "far"}
    for number in range(100):
        admission.submit(replace(flex(number), **limit), 0)
    admission.submit(flex("last"), 1)
    assert placed(admission.decide(1)) == {"last": "idle"}

    admission.cancel("5")
    served = []
    for turn in range(1, 100):
        admission.report("busy", report(sequence=1 + turn), 3000 * turn)
        served += placed(admission.decide(3000 * turn))
    assert served == [str(number) for number in range(100) if number != 5]


def test_a_tenant_s_large_best_effort_prompts_do_not_wait_behind_all_of_another_s():
    small = replace(H100, total_blocks=1000)
    admission = admission_over(busy=no_room(), idle=report(small))
    for tenant, count in ("flood", 100), ("other", 10):
        for number in range(count):
            admission.submit(replace(flex(f"{tenant}-{number}", small.kv_tokens), tenant=tenant), 0)
    assert admission.decide(0) == []
    served = []
    for turn in range(1, 120):
        admission.report("busy", report(sequence=1 + turn), 3000 * turn)
        served += placed(admission.decide(3000 * turn))
    assert len(served) == 110 and served.index("other-9") < 25


def test_smaller_best_effort_work_leaves_a_replica_to_the_large_prompts_that_wait_for_it():
    small = replace(H100, total_blocks=1000)
    nearly_full = report(running=1, decodes=1, free_blocks=H100.total_blocks // 2)
    admission = admission_over(large=nearly_full, small=report(small))
    for number in range(4):
        admission.submit(flex(f"large-{number}", H100.kv_tokens // 2), 0)
    for number in range(100):
        admission.submit(flex(number), 1)
    assert set(placed(admission.decide(1)).values()) == {"small"}


@pytest.mark.parametrize("scarce", [{}, {"total_blocks": 2000}, {"max_sequences": 12}], ids=str)
def test_an_endless_job_fills_a_fleet_and_the_other_requests_stay_good(scarce):
    """One step that noise takes over the gap spoils every short answer in it, and so 1% of one
    run's requests. That rate is therefore judged over several runs."""
    fleet, attainments = [replace(H100, **scarce)] * 2, []
    for workload in (conversations(seed, 150, rate_rps=4) for seed in range(3)):
        scenario = Scenario(workload, fleet, endless=EndlessJob(500, 100, 200))
        summary = scenario.summary(Trial(Paceline(), workload.rate_rps, repeat=False))
        assert (summary.refused, summary.preemptions) == (0, 0) and summary.endless_rates[1] > 1000
        attainments.append(summary.attainment)
    assert sum(attainments) / len(attainments) >= 0.99


def test_best_effort_rows_of_a_trace_are_all_served_and_never_judged():
    job = [Request(n, 20_000, 50, service_class="flex") for n in range(60)]
    chat = [Request(100 + 200 * n, 300, 50) for n in range(50)]
    workload = Workload(job + chat)
    score = Scenario(workload, [H100]).run(Paceline(), workload.rate_rps)
    assert (score.attainment, score.refused, len(score.judged)) == (1, 0, 50)
    assert all(each.generated == 50 for each in score.jobs)
