"""How one step is shared out among ranks that run it together."""

import random

import pytest

from scheduler.step_time import StepShape, attention_pairs
from scheduler.worker.lockstep.shares import Ask, Limits, Want, share_out, step_limit
from tests.scheduler.support import WIDE

CURVE = WIDE.step_time
LIMITS = Limits(CURVE, 0.0, 2**20, idle_step_ms=200, best_effort_step_ms=200)


def prompts(tokens, start=0):
    return Want(tokens, CURVE.own_token_ms + CURVE.pair_ms * start, CURVE.pair_ms)


def streams(count, gap_ms=50, **more):
    return Ask(StepShape(0, count, 1000 * count), gap_ms, **more)


def tokens(*asks):
    return [share.tokens for share in share_out(asks, LIMITS)]


@pytest.mark.parametrize("seed", range(20))
def test_a_step_is_filled_to_the_tightest_gap_and_no_further(seed):
    rng = random.Random(seed)
    starts = [rng.choice([0, 5000, 30_000]) for _ in range(4)]
    asks = [
        streams(rng.randint(1, 40), rng.choice([50, 80]), prompts=prompts(8192, start))
        for start in starts
    ]
    shapes = [
        ask.streams._replace(prefill_tokens=given, pairs=attention_pairs(start, given))
        for ask, start, given in zip(asks, starts, tokens(*asks), strict=True)
    ]
    limit_ms = step_limit(asks, LIMITS).ms
    assert limit_ms - 0.5 < CURVE.together_ms(shapes) <= limit_ms <= min(a.gap_ms for a in asks)


def test_a_rank_with_no_stream_keeps_to_the_gap_of_another():
    alone = Ask(prompts=prompts(8192))
    assert tokens(alone, streams(1))[0] < tokens(alone, Ask())[0] / 4


def test_ranks_with_like_prompts_share_alike_and_do_more_than_one_would():
    each = streams(2, prompts=prompts(8192))
    (share,) = set(tokens(each, each, each, each))
    assert 4 * share > 1.25 * tokens(each, streams(2))[0]


def test_a_prompt_that_would_be_late_gets_what_it_needs_first():
    easy = streams(2, prompts=prompts(8192))
    assert tokens(easy._replace(needed_tokens=800), easy, easy)[0] >= 800
    assert tokens(easy, easy, easy)[0] < 500


def test_best_effort_work_gets_nothing_while_another_rank_has_a_prompt():
    batch = Ask(best_effort_prompts=prompts(8192))
    assert tokens(batch, streams(2, prompts=prompts(8192)))[0] == 0
    assert tokens(batch, streams(2))[0] > 500
