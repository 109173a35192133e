"""Helpers for tests on `ModelledEngine`: vLLM's real scheduler, in this process."""

import random
from collections import defaultdict

from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager


def prompt(seed, length):
    return random.Random(seed).choices(range(1000, 40_000), k=length)


def image(name, offset, length):
    where = PlaceholderRange(offset=offset, length=length)
    return MultiModalFeatureSpec(MultiModalKwargsItem.dummy(), "image", name, where)


def give_encoder(engine, cache_tokens):
    """Makes the scheduler that of a model that takes media."""
    engine.scheduler.max_num_encoder_input_tokens = cache_tokens
    engine.scheduler.encoder_cache_manager = EncoderCacheManager(cache_tokens)
    return engine


def finish(engine, tokens=None):
    """Steps until idle. Returns each request's tokens, in the order that their first ones came."""
    tokens = defaultdict(list) if tokens is None else tokens
    for _ in range(100_000):
        if not engine.busy:
            return tokens
        for output in engine.step():
            tokens[output.request_id] += output.new_token_ids
    raise AssertionError("the engine never finished")
