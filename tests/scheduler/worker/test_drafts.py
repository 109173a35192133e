"""Which draft length the pacer chooses, on a device where a draft token costs one decode."""

import pytest

from scheduler.messages import Grant, Placement
from scheduler.step_budget import headroom
from scheduler.targets import Targets
from scheduler.worker.chunks import Decodes, Prefill
from tests.scheduler.support import admission_over, exact_pacer, report, ticket

LENGTHS = range(8)


def streams(count):
    return Decodes(count, count * 500)


def step_ms(pacer, count, length):
    return pacer.step_time.decode_step_ms(count, count * 500, count * length)


def prompt(due_ms, **fields):
    return Prefill("p", 20_000, 0, 100, due_ms, **fields)


@pytest.mark.parametrize("count", [1, 100, 200, 400, 800])
def test_drafts_are_as_long_as_the_gap_allows(count):
    pacer = exact_pacer(gap_ms=50)
    length = pacer.draft_length(LENGTHS, streams(count), [], 0)
    limit_ms = 50 * headroom(pacer.timer.error)
    assert step_ms(pacer, count, length) <= limit_ms
    assert length == 7 or step_ms(pacer, count, length + 1) > limit_ms


def test_only_the_lengths_on_offer_are_chosen():
    pacer = exact_pacer(gap_ms=50)
    assert 1 < pacer.draft_length(LENGTHS, streams(300), [], 0) < 7
    assert pacer.draft_length([0, 1, 7], streams(300), [], 0) == 1


def test_streams_that_miss_the_gap_by_themselves_get_no_drafts():
    pacer = exact_pacer(gap_ms=5)
    assert pacer.draft_length(LENGTHS, streams(4), [], 0) == 0


def test_drafts_keep_within_a_grant_while_it_lasts():
    pacer = exact_pacer(gap_ms=50)
    pacer.accept(Grant(1, 1, 8192, 20, 1000, Targets(50)), 0)
    granted, lapsed = (pacer.draft_length(LENGTHS, streams(150), [], at) for at in (0, 1001))
    assert step_ms(pacer, 150, granted) <= 20 < step_ms(pacer, 150, lapsed)


def test_drafts_shorten_as_a_prompt_s_deadline_nears():
    pacer = exact_pacer(gap_ms=50)
    dues_ms = 60_000, 3000, -1
    lengths = [pacer.draft_length(LENGTHS, streams(200), [prompt(due)], 0) for due in dues_ms]
    assert lengths[0] > lengths[1] > lengths[2] == 0


def test_an_interrupted_stream_goes_before_drafts_whatever_its_deadline():
    interrupted = prompt(60_000, generated_tokens=5)
    assert exact_pacer(gap_ms=50).draft_length(LENGTHS, streams(200), [interrupted], 0) == 0


def test_drafts_that_cost_next_to_nothing_outlast_any_backlog():
    assert exact_pacer(gap_ms=50).draft_length(LENGTHS, streams(4), [prompt(-1)], 0) == 7


def test_admission_places_a_stream_that_fits_the_gap_only_without_drafts():
    assert step_ms(exact_pacer(), 500, 3) > 50
    busy = report(running=500, decodes=500, context_tokens=500 * 500, max_sequences=1024)
    admission = admission_over(Targets(50), replica=busy)
    admission.submit(ticket("new", 100), 0)
    assert [type(decision) for decision in admission.decide(0)] == [Placement]
