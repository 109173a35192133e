import pytest

from cluster.planning.profiles import H100
from scheduler.simulation.judging.scoring import Score
from scheduler.simulation.judging.summary import RunSummary
from scheduler.simulation.workload import Request, Workload
from scheduler.targets import Targets

WORKLOAD = Workload([Request(0, 100 + n, 4) for n in range(1000)])


def serve(score, job, first_ms=100, gaps_ms=(10, 10, 10)):
    score.token(job, first_ms)
    for gap_ms in gaps_ms:
        score.token(job, job.last_token_ms + gap_ms)
    score.finish(job)


@pytest.mark.parametrize(
    ("late", "sustained"),
    [(range(10), True), (range(11), False), ([999], True), ([998, 999], False)],
    ids=["1% of all", "over 1% of all", "a tenth of the longest", "more of the longest"],
)
def test_a_load_is_sustained_only_if_its_longest_prompts_are_served_too(late, sustained):
    score = Score(WORKLOAD, [H100], Targets())
    for n, job in enumerate(score.jobs):
        serve(score, job, 10_000 if n in late else 100)
    assert score.sustained == sustained


@pytest.mark.parametrize(
    ("gaps_ms", "by_each", "by_mean"),
    [((50, 50, 50), True, True), ((10, 10, 120), False, True), ((10, 10, 140), False, False)],
)
def test_the_mean_gap_rule_forgives_a_slow_gap_that_others_make_up_for(gaps_ms, by_each, by_mean):
    for mean_gap, good in (False, by_each), (True, by_mean):
        score = Score(WORKLOAD, [H100], Targets(), mean_gap=mean_gap)
        serve(score, score.jobs[0], gaps_ms=gaps_ms)
        assert score.jobs[0].spoilt != good


def test_a_run_that_must_be_sustained_ends_when_too_many_requests_are_overdue():
    score = Score(WORKLOAD, [H100], Targets(), must_sustain=True)
    score.expire(score.jobs[10].deadline_ms)
    assert not score.decided
    score.expire(score.jobs[11].deadline_ms)
    assert score.decided and not score.sustained


def test_percentiles_are_over_all_first_tokens_and_all_gaps():
    score = Score(WORKLOAD, [H100], Targets())
    for n, job in enumerate(score.jobs):
        serve(score, job, n + 1, (10, 20, 45 if n < 40 else 30))
    summary = RunSummary.of(score, 1)
    assert (summary.ttft_ms, summary.gap_ms) == ((500, 990), (20, 45))
