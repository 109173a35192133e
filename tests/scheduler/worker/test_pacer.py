import math
import random
from dataclasses import replace

import pytest

from cluster.planning.profiles import H100
from scheduler.messages import Grant
from scheduler.reservation import blocks_for
from scheduler.targets import Targets
from scheduler.tuning import TUNING
from scheduler.worker.chunks import ChunkKind, Decodes, Prefill, step_shape
from scheduler.worker.kv_space import Room
from scheduler.worker.reports import Reporter
from tests.scheduler.support import CPU, DEVICES, exact_pacer

ROOMY = Room(free_blocks=100_000, free_sequences=100, budget_tokens=100_000)
STREAMS = Decodes(10, 10_000, 1000)
NOBODY = Decodes()


def prompt(name, tokens, computed=0, due_ms=1e6, **fields):
    fields = {"held_blocks": blocks_for(computed, 16), "started": computed > 0} | fields
    return Prefill(name, tokens, computed, fields.pop("max_tokens", 100), due_ms, **fields)


def grant(epoch=1, sequence=1, tokens=8192, step_ms=50.0, gap_ms=None):
    return Grant(epoch, sequence, tokens, step_ms, 1000, Targets(gap_ms))


def names(chunks):
    return [chunk.id for chunk in chunks]


def test_a_long_prompt_is_a_first_chunk_then_extends_then_a_last_that_alone_reserves():
    pacer, computed, chunks = exact_pacer(ttft_ms=10_000), 0, []
    while computed < 20_000:
        chunks += pacer.plan(NOBODY, ROOMY, [prompt("a", 20_000, computed)], 0)
        computed += chunks[-1].tokens
    assert [(c.kind, c.tokens, c.reserved_blocks) for c in chunks] == [
        (ChunkKind.FIRST, 8192, 0),
        (ChunkKind.EXTEND, 8192, 0),
        (ChunkKind.LAST, 3616, 5),
    ]


def test_a_prompt_that_fits_in_one_chunk_is_last_and_its_reservation_is_clipped():
    [chunk] = exact_pacer().plan(NOBODY, ROOMY, [prompt("a", 50, max_tokens=10**6)], 0)
    assert (chunk.kind, chunk.reserved_blocks) == (ChunkKind.LAST, 180)


def test_the_reservation_ratio_falls_over_600_steps_and_rises_after_a_preemption():
    pacer, decodes = exact_pacer(), Decodes(1, 100, 1600)
    reserved = [pacer.reserved_blocks(decodes)]
    for _ in range(3):
        for _ in range(300):
            pacer.tick()
        reserved.append(pacer.reserved_blocks(decodes))
    pacer.preempted()
    assert [*reserved, pacer.reserved_blocks(decodes)] == [71, 40, 10, 10, 20]


def test_chunks_shrink_deep_in_a_prompt_and_grow_when_nobody_is_decoding():
    def tokens(decodes, computed):
        return exact_pacer().plan(decodes, ROOMY, [prompt("a", 120_000, computed)], 0)[0].tokens

    assert tokens(STREAMS, 100_000) < tokens(STREAMS, 0) / 5 < tokens(NOBODY, 0) / 15


def test_the_host_s_time_to_attach_a_cached_context_is_learned_and_comes_out_of_the_step():
    pacer = exact_pacer()
    turns = [prompt(name, 101_000, 100_000, started=False) for name in "ab"]

    def first_tokens(host_ms):
        for _ in range(30):
            pacer.attached(100_000, host_ms)
        return pacer.plan(STREAMS, ROOMY, turns, 0)[0].tokens

    assert first_tokens(0) > 1.5 * first_tokens(20) > first_tokens(500) > 0


def test_a_prompt_does_not_start_on_blocks_that_a_started_one_still_needs():
    prompts = [prompt("started", 9600, 1600), prompt("new", 9600, due_ms=5000)]
    room = ROOMY._replace(free_blocks=900)
    assert names(exact_pacer().plan(NOBODY, room, prompts, 0)) == ["started"]


def test_with_nothing_running_a_prompt_starts_even_if_its_reservation_does_not_fit():
    whole = [prompt("a", 1600, max_tokens=4096)]
    assert exact_pacer().plan(NOBODY, ROOMY._replace(free_blocks=100), whole, 0)
    assert not exact_pacer().plan(NOBODY, ROOMY._replace(free_blocks=99), whole, 0)


def test_small_prompts_pass_one_that_lacks_blocks_until_it_has_aged():
    room = ROOMY._replace(free_blocks=500)
    for now_ms, expected in (0, ["small"]), (60_000, []):
        prompts = [prompt("large", 16_000, due_ms=400), prompt("small", 100, due_ms=now_ms + 500)]
        assert names(exact_pacer().plan(STREAMS, room, prompts, now_ms)) == expected


def test_short_prompt_overtakes_a_half_done_long_one():
    prompts = [prompt("long", 50_000, 20_000, due_ms=10_000), prompt("short", 20, due_ms=500)]
    assert names(exact_pacer().plan(STREAMS, ROOMY, prompts, 0)) == ["short", "long"]


def test_interrupted_streams_go_first_and_then_priority_beats_deadline():
    prompts = [
        prompt("soon", 20, due_ms=100),
        prompt("important", 20, priority=-1),
        prompt("interrupted", 20, generated_tokens=5),
    ]
    order = names(exact_pacer().plan(STREAMS, ROOMY, prompts, 0))
    assert order == ["interrupted", "important", "soon"]


def test_one_large_prompt_is_made_late_rather_than_several_small_ones():
    small = [prompt(f"small-{n}", 4000, due_ms=500 + n) for n in range(4)]
    chunks = exact_pacer().plan(STREAMS, ROOMY, [prompt("large", 12_000, due_ms=450), *small], 0)
    assert names(chunks) == ["small-0"]


def test_a_late_prompt_goes_ahead_of_one_that_has_time_to_spare():
    prompts = [prompt("long", 3000, 100, due_ms=60_000), prompt("late", 20, due_ms=-1)]
    assert names(exact_pacer(CPU).plan(NOBODY, ROOMY, prompts, 0))[0] == "late"


def test_an_aged_prompt_gets_turns_whatever_its_priority():
    pacer = exact_pacer()
    prompts = [prompt("aged", 50_000, 16, due_ms=-60_000, priority=9), prompt("urgent", 50_000)]
    firsts = [pacer.plan(STREAMS, ROOMY, prompts, 0)[0].id for _ in range(8)]
    assert firsts.count("aged") == 2


def test_a_grant_caps_tokens_and_time_until_it_expires():
    pacer, long = exact_pacer(), [prompt("a", 50_000)]
    ungranted = pacer.plan(STREAMS, ROOMY, long, 0)
    pacer.accept(grant(tokens=100), 0)
    assert pacer.plan(STREAMS, ROOMY, long, 1)[0].tokens == pacer.granted_tokens(STREAMS, 1) == 100
    pacer.accept(grant(sequence=2, step_ms=20), 0)
    shape = step_shape(STREAMS, pacer.plan(STREAMS, ROOMY, long, 1))
    assert 19.9 < H100.step_time.step_ms(shape) <= 20
    assert pacer.plan(STREAMS, ROOMY, long, 1000) == ungranted


def test_only_a_newer_grant_is_accepted_and_its_targets_outlive_it():
    pacer = exact_pacer()
    pacer.accept(grant(epoch=2, sequence=5, gap_ms=30), 0)
    pacer.accept(grant(epoch=1, sequence=9, gap_ms=80), 0)
    pacer.accept(grant(epoch=2, sequence=4, gap_ms=80), 0)
    assert pacer.gap_ms == 30
    pacer.accept(grant(epoch=3, sequence=1, gap_ms=40), 0)
    shape = step_shape(STREAMS, pacer.plan(STREAMS, ROOMY, [prompt("a", 50_000)], 5000))
    assert 39.9 < H100.step_time.step_ms(shape) <= 40


def test_prefill_advances_when_the_target_cannot_be_met_and_the_report_says_so():
    pacer, prompts = exact_pacer(gap_ms=5), [prompt("a", 5000)]
    assert pacer.plan(STREAMS, ROOMY, prompts, 0)[0].tokens > TUNING.min_chunk_tokens
    assert Reporter(pacer, "", 1000, 64).report(STREAMS, prompts, 500, 0).missing_gap


def test_streams_that_fill_the_gap_make_a_prompt_wait_until_it_has_aged():
    pacer, streams = exact_pacer(CPU, gap_ms=200), Decodes(16, 400, 100)
    pacer.timer.error = 0.15
    assert pacer.plan(streams, ROOMY, [prompt("a", 600, due_ms=0)], 1000) == []
    chunks = pacer.plan(streams, ROOMY, [prompt("a", 600, due_ms=0)], 60_000)
    assert chunks and CPU.step_time.step_ms(step_shape(streams, chunks)) <= 200


def test_an_image_beyond_the_chunk_is_not_encoded_and_one_too_large_goes_ahead_alone():
    pacer, image = exact_pacer(CPU), [(30, 500)]
    streams = Decodes(1, 100, 10)
    [before] = pacer.plan(streams, ROOMY, [prompt("a", 600, media=image)], 0)
    assert (before.tokens, before.encoder_tokens) == (30, 0)
    [at] = pacer.plan(streams, ROOMY, [prompt("a", 600, 30, media=image), prompt("b", 900)], 0)
    assert at.tokens > 0
    assert at.encoder_tokens == 500


def test_reports_carry_changes_to_the_cache_until_a_snapshot_is_asked_for():
    pacer = exact_pacer()
    reporter = Reporter(pacer, "", 1000, 64)

    def keys():
        report = reporter.report(NOBODY, [], 1000, 0)
        return report.prefixes.whole, sorted(report.prefixes.added), sorted(report.prefixes.evicted)

    reporter.keys.computed([1, 2])
    assert keys() == (True, [1, 2], [])
    reporter.keys.computed([2, 3, 4])
    reporter.keys.evicted([1, 4, 9])
    assert keys() == (False, [3], [1])
    pacer.accept(replace(grant(), wants_snapshot=True), 0)
    assert [keys(), keys()] == [(True, [2, 3], []), (False, [], [])]


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.name)
def test_any_plan_keeps_to_its_tokens_time_blocks_and_slots(device):
    rng, planned = random.Random(0), 0
    for _ in range(1000):
        pacer = exact_pacer(device)
        granted = grant(tokens=rng.randint(1, 9000), step_ms=pacer.gap_ms * rng.uniform(0.3, 1))
        pacer.accept(granted, 0)
        count = rng.choice([0, rng.randint(1, 12)])
        decodes = Decodes(count, count * rng.randint(1, 900), count * rng.randint(0, 500))
        room = Room(rng.randint(0, 2000), rng.randint(0, 4), rng.randint(0, 9000))
        prompts = {}
        for name in "abcdef"[: rng.randint(1, 6)]:
            tokens = int(2 ** rng.uniform(1, 14))
            computed = rng.choice([0, rng.randrange(tokens)])
            due_ms, priority = rng.uniform(-60_000, 60_000), rng.randint(0, 1)
            prompts[name] = prompt(name, tokens, computed, due_ms, priority=priority)

        chunks = pacer.plan(decodes, room, list(prompts.values()), 0)

        planned += len(chunks)
        shape = step_shape(decodes, chunks)
        assert shape.prefill_tokens <= min(device.chunk_size, granted.tokens, room.budget_tokens)
        if count and shape.prefill_tokens > TUNING.min_chunk_tokens:
            assert device.step_time.step_ms(shape) <= granted.step_ms + 1e-9
        taken = sum(blocks_for(c.start + c.tokens, 16) - prompts[c.id].held_blocks for c in chunks)
        assert taken <= max(room.free_blocks - pacer.reserved_blocks(decodes), 0)
        assert sum(not prompts[c.id].started for c in chunks) <= room.free_sequences
        for chunk in chunks:
            assert 0 < chunk.tokens <= prompts[chunk.id].remaining_tokens
            last = chunk.tokens == prompts[chunk.id].remaining_tokens
            assert (chunk.kind is ChunkKind.LAST) == (chunk.reserved_blocks > 0) == last
    assert planned > 500


def test_a_worker_reports_soon_after_news_seldom_while_steady_and_at_once_when_idle():
    reporter = Reporter(exact_pacer(), "", 1000, 64)
    reporter.report(STREAMS, [], 500, 0)
    assert [reporter.is_due(ms, idle=False) for ms in (20, 199, 200)] == [False, False, True]
    assert reporter.is_due(1, idle=True)
    reporter.news()
    assert [reporter.is_due(ms, idle=False) for ms in (19, 20)] == [False, True]


def test_a_waiting_choice_lends_its_turn_to_the_one_that_is_computing_their_prompt():
    pacer, keys = exact_pacer(), range(6000 // 128)
    pacer.span_tokens = 128
    leader = prompt("leader", 6000, 1000, prefix_keys=keys)
    follower = prompt("follower", 6000, 992, due_ms=500, started=False, prefix_keys=keys)
    assert names(pacer.plan(STREAMS, ROOMY, [leader, follower], 0)) == ["leader"]
    stranger = replace(follower, prefix_keys=[*keys[:7], *range(100, 139)])
    assert names(pacer.plan(STREAMS, ROOMY, [leader, stranger], 0))[0] == "follower"


def test_only_a_few_choices_of_a_long_cached_prompt_start_in_one_step():
    choices = [prompt(str(n), 16_000, 15_984, started=False) for n in range(128)]
    pacer = exact_pacer()
    each_ms = 15_984 * pacer.attach_token_ms + H100.step_time.chunk_ms(15_984, 16)
    fitting = pacer.budget(STREAMS, 0)[1] / each_ms
    assert fitting - 1 < len(pacer.plan(STREAMS, ROOMY, choices, 0)) <= math.ceil(fitting) < 12
