import math

import pytest

from benchmarks.harness.modelled_tokens import answer, logprobs_of, top_logprobs

PROMPT = [1, 17, 30_000, 5000]
VOCABULARY = 49_152


def test_an_answer_continues_from_any_of_its_own_tokens_and_from_no_other():
    whole = answer(PROMPT, 20)
    assert answer(PROMPT + whole[:7], 13) == whole[7:]
    assert answer(PROMPT + whole[:6] + whole[7:8], 12) != whole[8:]
    assert answer(PROMPT, 20, seed=1) != whole


def test_logprobs_are_a_distribution_that_the_answer_leads():
    top = top_logprobs(PROMPT, VOCABULARY)
    assert sorted(top) == list(range(VOCABULARY))
    assert list(top.values()) == sorted(top.values(), reverse=True)
    assert sum(map(math.exp, top.values())) == pytest.approx(1, abs=1e-4)
    assert next(iter(top)) == answer(PROMPT, 1)[0]
    for token in (0, 999, 1000, 20_999, 21_000, VOCABULARY - 1):
        assert logprobs_of([*PROMPT, token])[-1] == top[token]


def test_the_logprobs_of_an_answer_differ_from_token_to_token():
    assert len(set(logprobs_of(PROMPT + answer(PROMPT, 20))[-20:])) > 15
