from tests.scheduler.support import admission_over, report, ticket


def wanted(admission, now_ms=0):
    return sum(admission.replicas_wanted(now_ms).values())


def streams(count, length):
    used_blocks = count * length // 16
    free_blocks = report().shape.total_blocks - used_blocks
    return report(
        running=count, decodes=count, context_tokens=count * length, free_blocks=free_blocks
    )


def test_idle_and_draining_replicas_are_not_wanted():
    admission = admission_over(a=report(), b=report(draining=True, running=5, decodes=5))
    assert admission.replicas_wanted(0) == {"a": 0}


def test_a_few_huge_prompts_want_more_replicas():
    admission = admission_over(a=report())
    for name in range(4):
        admission.submit(ticket(name, 100_000), 0)
    admission.decide(0)
    assert wanted(admission) > 3


def test_many_cheap_streams_within_target_do_not():
    assert 0.3 < wanted(admission_over(a=streams(400, 200))) < 1


def test_busy_replicas_with_an_empty_queue_are_all_still_wanted():
    assert 2 < wanted(admission_over(**dict.fromkeys("abc", streams(30, 10_000)))) <= 3


def test_a_replica_that_is_missing_deadlines_wants_help():
    assert wanted(admission_over(a=report(running=1, backlog=[(-100, 50)]))) > 1


def test_steady_prefill_counts_although_it_never_queues_and_fades_when_it_stops():
    admission = admission_over(a=report())
    for n in range(600):
        admission.submit(ticket(n, 2000), n * 100)
        assert admission.decide(n * 100)
        admission.report("a", report(sequence=n + 2, received=[str(n)]), n * 100 + 50)
    assert 0.5 < wanted(admission, 60_000) < 0.75
    assert wanted(admission, 120_000) < 0.05
