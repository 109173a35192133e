from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import Debt, Quota, Reason, Usage
from tests.scheduler.support import admission_over, no_room, report, ticket

QUOTA = Quota("key-1", 6000)


def paying(name, tokens, quota=QUOTA, **fields):
    return ticket(name, tokens, quota=quota, quota_tokens=tokens, **fields)


def test_a_key_s_prompts_and_output_count_across_gateways_and_are_made_up_over_a_minute():
    admission = admission_over(a=report())
    assert admission.submit(paying(1, 2000, gateway="one"), 0) is None
    assert admission.decide(0)[0].quota_left == 4000
    admission.used([Usage("", 1, False, QUOTA, 3500)], 0)
    refusal = admission.submit(paying(2, 1000, gateway="two"), 0)
    assert (refusal.reason, refusal.retry_after_s) == (Reason.RATE_LIMITED, 5)
    assert refusal.quota_left in (499, 500)
    assert admission.submit(paying(3, 1000, Quota("key-2", 6000)), 0) is None
    assert admission.submit(paying(2, 1000), 5000) is None


def test_a_prompt_over_a_whole_minute_s_tokens_is_refused_for_good():
    refusal = admission_over(a=report()).submit(paying(1, 6001), 0)
    assert (refusal.retry_after_s, "tokens_per_minute" in refusal.message) == (None, True)


def test_a_request_that_never_ran_costs_nothing():
    admission = admission_over(limits=QueueLimits(queued_requests=1), a=no_room())
    assert admission.submit(paying(1, 3000), 0) is None
    assert admission.submit(paying(2, 3000), 0).reason is Reason.QUEUE_FULL
    admission.cancel("1")
    assert admission.submit(paying(3, 6000), 0) is None


def test_a_request_under_way_is_never_cut_off_by_its_quota():
    admission = admission_over(a=report())
    admission.used([Usage("", 1, False, QUOTA, 9000)], 0)
    assert admission.submit(paying("sibling", 100, accepted=True), 0) is None
    assert admission.submit(paying("moved", 0, resumed=True), 0) is None
    assert admission.submit(paying("new", 100), 0).retry_after_s == 32


def test_a_placed_request_pays_only_once_its_gateway_has_sent_it_to_a_worker():
    admission = admission_over(a=report())
    for name in "cancelled", "kept", "lost with its link":
        admission.submit(paying(name, 1000), 0)
    assert len(admission.decide(0)) == 3
    admission.cancel("cancelled")
    admission.quotas.spend(QUOTA, 1000, 0, "kept")
    admission.drop_gateway("gateway")
    assert admission.quotas.left(QUOTA, 0) == 5000


def test_a_raised_limit_works_at_once_and_streams_under_way_still_pay():
    admission, raised = admission_over(a=report()), QUOTA._replace(per_minute=9000)
    admission.used([Usage("", 1, False, QUOTA, 80_000)], 0)
    assert admission.submit(paying(1, 1000), 0).reason is Reason.RATE_LIMITED
    assert admission.submit(paying(1, 1000, raised), 0) is None
    admission.quotas.recall([Debt(QUOTA, 80_000)], 0)
    admission.used([Usage("", 1, False, QUOTA, 500)], 0)
    assert admission.quotas.left(raised, 0) == 1500
