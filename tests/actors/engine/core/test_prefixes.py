import random
from types import SimpleNamespace

import pytest
from vllm import SamplingParams

from actors.common.messages import SPAN_TOKENS, Run
from actors.engine.core import prompts
from actors.engine.frontend.prefix_keys import prefix_keys
from benchmarks.harness.engines import ModelledEngine
from tests.actors.engine.harness import finish, image, prompt

pytestmark = pytest.mark.engine


def keys(tokens, salt=None, media=None, adapter=None):
    request = {"prompt_token_ids": tokens, "cache_salt": salt, "mm_features": media}
    return prefix_keys(SimpleNamespace(**request, lora_request=adapter))


def test_keys_agree_for_as_long_as_the_tokens_the_salt_the_adapter_and_the_media_do():
    text = prompt(1, 4 * SPAN_TOKENS + 5)
    edited = [*text[:300], 7, *text[301:]]
    cat, dog = ([image(name, SPAN_TOKENS + 3, 20)] for name in ("cat", "dog"))

    def shared(a, b):
        return [x == y for x, y in zip(a, b, strict=True)]

    assert shared(keys(text), keys(edited)) == [True, True, False, False]
    assert shared(keys(text, media=cat), keys(text, media=dog)) == [True, False, False, False]
    assert shared(keys(text, "one"), keys(text, "two")) == [False] * 4
    adapted = keys(text, adapter=SimpleNamespace(lora_int_id=1))
    assert shared(keys(text), adapted) == [False] * 4


@pytest.mark.parametrize("block_size", [16, 48, 256])
def test_reports_follow_what_the_cache_really_holds(block_size):
    engine = ModelledEngine("--block-size", str(block_size), kv_tokens=3072, chunk_size=200)
    texts = [prompt(seed % 2, 256) + prompt(seed + 2, 513) for seed in range(8)]
    told = set()
    for number, text in enumerate(texts):
        engine.scheduler.expect(Run(f"r{number}", b"", prefix_keys=keys(text)), 0)
        engine.add(f"r{number}", text, 1)
        finish(engine)
        report = engine.scheduler.report()
        told = (told - set(report.prefixes.evicted)) | set(report.prefixes.added)

        held = set()
        for earlier in texts[: number + 1]:
            probe = engine.request("probe", earlier, SamplingParams())
            hit_tokens = engine.scheduler.kv_cache_manager.get_computed_blocks(probe)[1]
            held.update(keys(earlier)[: hit_tokens // SPAN_TOKENS])
        assert told == held
    assert not told >= set(keys(texts[0])) and told >= set(keys(texts[-1]))


def test_the_planner_finds_what_vllm_s_own_lookup_does(monkeypatch):
    engine = ModelledEngine(kv_tokens=4096, chunk_size=200)
    scheduler, found = engine.scheduler, set()
    plain_hit = prompts._plain_hit

    def checked(cache, request):
        hit, tokens, _ = cache.get_computed_blocks(request)
        expected = tokens, sum(block.ref_cnt > 0 for block in hit.blocks[0])
        assert plain_hit(cache, request) == expected
        found.add((tokens > 0, expected[1] > 0, tokens > 16 * expected[1]))
        return expected

    monkeypatch.setattr(prompts, "_plain_hit", checked)
    rng = random.Random(0)
    for number in range(60):
        text = prompt(1, 100) + prompt(rng.randrange(2, 9), 900)[: rng.randrange(900)]
        engine.add(f"r{number}", text, rng.randrange(1, 20))
        for _ in range(rng.randrange(12)):
            engine.step()
    assert scheduler.tally.prompt_tokens
    assert {(False, False, False), (True, True, True), (True, False, True)} <= found
