"""Admission over replicas with sliding windows. The engine's tests check the sums against vLLM."""

import random

from scheduler.admission.fleet.prefix_index import PrefixIndex
from scheduler.kv_layout import KVGroups, KVLayout
from tests.scheduler.support import admission_over, placed, report, ticket

GEMMA = KVLayout((KVGroups(1, 16), KVGroups(5, 16, kept_tokens=1023, most_blocks=200)))


def test_a_prompt_waits_until_there_are_blocks_for_all_its_groups():
    def is_placed(free_blocks, layout):
        busy = report(running=1, decodes=1, free_blocks=free_blocks, kv_layout=layout)
        admission = admission_over(replica=busy)
        admission.submit(ticket("t", 1000), 0)
        return bool(placed(admission.decide(0)))

    assert is_placed(100, None)
    assert not is_placed(370, GEMMA)
    assert is_placed(390, GEMMA)


def test_queued_prompts_ask_for_replicas_by_the_blocks_of_all_their_groups():
    def wanted(layout):
        full = report(running=1, decodes=1, total_blocks=1000, free_blocks=0, kv_layout=layout)
        admission = admission_over(replica=full)
        for number in range(10):
            admission.submit(ticket(number, 800), 0)
        return admission.replicas_wanted(0)["replica"]

    assert wanted(GEMMA) / wanted(None) == (1000 + 6 * 500) / (1000 + 500)


def test_the_index_finds_each_replica_s_last_checkpoint_beside_replicas_that_hold_whole_prefixes():
    chance, keys = random.Random(0), list(range(100, 130))
    for _ in range(200):
        index, expected = PrefixIndex(100), {}
        for bit in (1, 2, 4, 8):
            if chance.random() < 0.5:
                spans = chance.sample(range(30), chance.randrange(3))
                index.holds_checkpoints(bit)
                index.update(bit, [keys[span] for span in spans], ())
                expected[bit] = max(spans, default=0)
            else:
                expected[bit] = chance.randrange(31)
                index.update(bit, keys[: expected[bit]], ())
        matches = index.matches(keys)
        assert matches == sorted(matches, reverse=True)
        found = {bit: sum(m.spans for m in matches if m.holders & bit) for bit in expected}
        assert found == expected


def test_a_plain_replica_does_not_inherit_the_checkpoints_of_one_that_left():
    index = PrefixIndex(100)
    index.holds_checkpoints(1)
    index.forget(1)
    index.update(1, [7, 8], ())
    assert index.matches([7, 8]) == [(2, 1)]
