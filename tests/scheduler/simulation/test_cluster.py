"""The real pacer and admission together, on simulated devices."""

from dataclasses import replace

import pytest

from cluster.planning.profiles import H100
from scheduler.simulation.cluster import Paceline, SimulatedCluster
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.judging.scoring import Score
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.routers import ROUTERS, Option
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import Request, Workload
from scheduler.targets import Targets
from scheduler.worker.pacer import Pacer
from tests.scheduler.support import CPU, conversations

SMALL = replace(H100, total_blocks=4000)


def serve(requests, fleet, policy=None):
    workload = Workload(sorted(requests, key=lambda request: request.arrival_ms), 128)
    score = Score(workload, fleet, Targets())
    (policy or Paceline()).run(workload, fleet, Targets(), score, seed=0)
    return score


def wait_ms(job):
    return job.first_token_ms - job.request.arrival_ms


def test_two_prompts_of_60_percent_of_the_cache_both_finish():
    score = serve([Request(0, int(0.6 * SMALL.kv_tokens), 50)] * 2, [SMALL])
    assert [job.generated for job in score.jobs] == [50, 50]


def test_five_prompts_of_22_percent_run_with_no_preemption():
    score = serve([Request(0, int(0.22 * SMALL.kv_tokens), 200)] * 5, [SMALL])
    assert [job.generated for job in score.jobs] == [200] * 5
    assert score.preemptions == 0


def test_a_prompt_that_can_never_fit_holds_nobody_up():
    score = serve([Request(0, SMALL.kv_tokens + 1, 10), Request(1, 100, 10)], [SMALL])
    assert score.refused == 1
    assert not score.jobs[1].spoilt


def test_streams_that_outgrow_their_reservations_are_preempted_and_still_finish():
    tiny = replace(H100, total_blocks=600)
    score = serve([Request(n * 500, 100, 3000) for n in range(20)], [tiny])
    assert score.preemptions > 0
    assert {job.generated for job in score.jobs} == {3000}


@pytest.mark.parametrize("with_stream", [True, False])
def test_on_a_cpu_a_long_prompt_neither_freezes_a_stream_nor_blocks_a_short_prompt(with_stream):
    requests = [Request(0, 20, 200)] * with_stream + [Request(1000, 3000, 1), Request(2000, 20, 1)]
    workload = Workload(requests)
    score = Score(workload, [CPU], Targets())
    cluster = SimulatedCluster(workload, [CPU], Targets(), score, seed=0)
    score.gap_ms = 5 * CPU.step_time.quiet_ms
    cluster.run()
    *_, long, short = score.jobs
    assert score.jobs[0].slow_gaps == 0
    assert wait_ms(short) < wait_ms(long) / 5


def test_a_long_prompt_spoils_a_stream_under_the_stock_scheduler_and_not_under_paceline():
    requests = [Request(0, 100, 300), Request(100, 60_000, 1)]
    stock = Routed("lmetric", {"h100": StockSettings()})
    assert serve(requests, [H100], stock).jobs[0].spoilt
    assert serve(requests, [H100]).attainment == 1


def test_a_tenant_that_floods_the_queue_does_not_push_another_past_its_deadline():
    flood = [Request(n, 2000, 20, tenant="flood") for n in range(300)]
    polite = [Request(100 + 400 * n, 2000, 20, tenant="polite") for n in range(20)]
    score = serve(flood + polite, [H100])
    assert score.spoilt > 200
    assert not any(job.spoilt for job in score.jobs if job.request.tenant == "polite")


def test_a_low_priority_request_finishes_under_endless_urgent_ones():
    urgent = [Request(60 * n, 4000, 2, priority=-1) for n in range(800)]
    score = serve([*urgent, Request(100, 5000, 2, priority=1)], [H100])
    [patient] = [job for job in score.jobs if job.request.priority == 1]
    assert patient.generated == 2
    assert patient.last_token_ms < urgent[-1].arrival_ms


def test_an_urgent_request_does_not_wait_for_a_backlog_that_is_due_sooner():
    backlog = [Request(n, 4000, 200) for n in range(20)]
    score = serve([*backlog, Request(300, 12_000, 2, priority=-1)], [H100])
    assert wait_ms(score.jobs[-1]) < 2 * H100.step_time.unloaded_prefill_ms(12_000)


@pytest.mark.parametrize(
    ("longest", "output"), [(16_000, 100), (400, 1000)], ids=["prefill-heavy", "decode-heavy"]
)
def test_goodput_holds_under_three_times_the_load(longest, output):
    fleet = [replace(H100, step_time=replace(H100.step_time, decode_ms=0.4))]
    scenario = Scenario(conversations(0, 500, longest=longest, output=output), fleet)
    capacity_rps = scenario.capacity_rps(Paceline(), tolerance=0.1)
    overload = replace(scenario, workload=conversations(0, 1500, longest=longest, output=output))
    score = overload.run(Paceline(), 3 * capacity_rps)
    assert score.open == 0
    assert 3 * capacity_rps * score.attainment >= 0.9 * capacity_rps


@pytest.mark.parametrize("router", ROUTERS)
def test_every_peer_serves_a_light_load_well_and_repeats_from_its_seed(router):
    scenario = Scenario(conversations(1, 100), [H100] * 3)
    peer = Routed(router, {"h100": StockSettings(1024)}, queue_above_tokens=2048)
    first, second = scenario.run(peer, 60), scenario.run(peer, 60)
    assert first.attainment == 1
    assert list(map(wait_ms, first.jobs)) == list(map(wait_ms, second.jobs))


def test_the_cache_aware_router_gives_a_tie_to_its_first_replica_as_the_real_one_does():
    options = [Option(number, requests=3, new_tokens=100) for number in (2, 0, 1)]
    assert ROUTERS["cache-aware"](options, None).number == 0


@pytest.mark.parametrize("keeps_the_margin", [True, False])
def test_overload_on_an_unsteady_device_makes_prompts_wait_and_keeps_the_pace(
    monkeypatch, keeps_the_margin
):
    if not keeps_the_margin:
        monkeypatch.setattr(Pacer, "_is_full", lambda *_: False)
    workload = Workload([Request(250.0 * n, 20, 60) for n in range(200)])
    scenario = Scenario(workload, [replace(CPU, step_noise=0.1)], Targets(350, 3500))
    jobs = scenario.run(Paceline(), workload.rate_rps).jobs
    assert sum(job.first_token_ms > job.deadline_ms for job in jobs) > 20
    uneven = sum(job.slow_gaps > 0 for job in jobs)
    assert uneven <= 2 if keeps_the_margin else uneven > 20, uneven
