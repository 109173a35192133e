import random

import pytest

from scheduler.messages import SessionHint
from scheduler.tuning import TUNING
from scheduler.worker import host_cache
from scheduler.worker.held_keys import HeldKeys
from scheduler.worker.host_cache import HostCache

DEVICE_TOKENS = 1000
MARGIN = int(TUNING.saved_share * DEVICE_TOKENS)


def turn(cache, keys, session=0, now_ms=0, pause_ms=0, cached=0):
    """Each key is ten tokens."""
    cache.began("request", keys, session, cached)
    tokens = 10 * len(keys)
    cache.ended("request", keys, SessionHint(session, pause_ms), tokens, tokens, now_ms)


def save_all(cache):
    copied = []
    while saving := cache.next_to_save(0, 0):
        for key in saving[1]:
            cache.stored(key)
        copied += saving[1]
        cache.saved(saving[0])
    return "".join(copied)


def evict(cache, count):
    victims = cache.victims(count, lambda _: 1)
    for key in victims:
        cache.dropped(key)
    return "".join(victims)


def test_a_context_is_copied_only_when_its_blocks_are_about_to_be_reused():
    cache = HostCache(DEVICE_TOKENS)
    turn(cache, "abc")
    turn(cache, "xy")
    assert cache.next_to_save(MARGIN + 50, 0) is None
    context, keys = cache.next_to_save(MARGIN + 49, 0)
    assert keys == list("abc") and cache.next_to_save(MARGIN + 49, 0) is None
    assert cache.unsaved_tokens == 50
    cache.saved(context)
    assert cache.unsaved_tokens == 20


def test_a_waiting_prompt_has_as_much_saved_as_it_needs():
    cache = HostCache(DEVICE_TOKENS)
    turn(cache, "abc")
    assert cache.next_to_save(DEVICE_TOKENS, DEVICE_TOKENS - 30) is None
    assert cache.next_to_save(DEVICE_TOKENS, DEVICE_TOKENS - 29)


def test_a_session_that_comes_back_in_time_is_never_copied():
    cache = HostCache(DEVICE_TOKENS)
    turn(cache, "abc", session=1)
    cache.began("next", "abcd", 1, cached_tokens=30)
    assert cache.unsaved_tokens == 0 and save_all(cache) == ""


def test_the_session_expected_back_last_goes_first_and_from_its_end():
    cache = HostCache(DEVICE_TOKENS)
    turn(cache, "abc", 1, now_ms=0, pause_ms=1000)
    turn(cache, "xyz", 2, now_ms=500, pause_ms=60_000)
    save_all(cache)
    assert evict(cache, 4) == "zyxc"


def test_the_context_of_a_turn_that_is_waiting_goes_last():
    cache = HostCache(DEVICE_TOKENS)
    turn(cache, "ab", 1, now_ms=0)
    turn(cache, "xy", 2, now_ms=500)
    save_all(cache)
    cache.returned(1, now_ms=600)
    assert evict(cache, 2) == "yx"


def test_a_shared_prefix_stays_while_any_context_needs_it():
    cache = HostCache(DEVICE_TOKENS)
    turn(cache, "Sab", 1)
    turn(cache, "Sxy", 2, pause_ms=60_000)
    save_all(cache)
    assert evict(cache, 5) == "yxbaS"


def test_an_abandoned_branch_and_then_a_copy_that_the_device_has_go_before_any_context():
    cache = HostCache(DEVICE_TOKENS)
    turn(cache, "xy", 2, pause_ms=60_000)
    turn(cache, "abcd", 1)
    save_all(cache)
    cache.began("rewritten", "abe", 1, cached_tokens=20)
    assert evict(cache, 5) == "dcbay"
    cache.ended("rewritten", "abe", SessionHint(1), 30, 30, 0)
    assert save_all(cache) == "abe"


def test_a_hybrid_cache_drops_a_running_request_s_copies_last():
    cache = HostCache(DEVICE_TOKENS, lazy=False)
    for name, keys in ("idle", "xy"), ("running", "ab"):
        cache.began(name, keys, 0, 0)
        for key in keys:
            cache.stored(key)
    cache.ended("idle", "xy", SessionHint(), 20, 20, 0)
    assert cache.unsaved_tokens == 0 and evict(cache, 3) == "yxa"


def test_a_key_that_is_being_read_is_passed_over():
    cache = HostCache(DEVICE_TOKENS)
    turn(cache, "abc")
    save_all(cache)
    assert cache.victims(2, lambda key: key != "c") == ["b", "a"]


@pytest.mark.parametrize("seed", range(5))
def test_whatever_happened_every_key_can_be_evicted_and_nothing_is_left(seed, monkeypatch):
    monkeypatch.setattr(host_cache, "MOST_LISTED_KEYS", 40)
    cache, rng, held, running = HostCache(DEVICE_TOKENS), random.Random(seed), set(), {}
    for number in range(500):
        path = "".join(rng.choices("ab", k=rng.randint(0, 6)))
        keys, session = [path[:n] for n in range(1, len(path) + 1)], rng.randrange(4)
        running[str(number)] = keys, SessionHint(session, rng.random())
        cache.began(str(number), keys, session, rng.randrange(60))
        while len(running) > (rng.randrange(4) if number < 499 else 0):
            keys, hint = running.pop(name := rng.choice(list(running)))
            cache.ended(name, keys, hint, 60, rng.randrange(60), number)
        if saving := cache.next_to_save(rng.randrange(300), 0):
            for key in saving[1]:
                held.add(key)
                cache.stored(key)
            cache.saved(saving[0])
        for key in cache.victims(2, lambda _: 1) if len(held) > 20 else ():
            held.remove(key)
            cache.dropped(key)
        assert cache._listed_keys <= 40 + 4 * 6
    assert set(cache.victims(10**6, lambda _: 1)) == held
    assert save_all(cache) == "" and cache.unsaved_tokens == 0
    assert not (cache._users or cache._on_device or cache._latest or cache._listed_keys)


def test_a_key_counts_as_cached_until_it_has_left_both_tiers():
    keys = HeldKeys(has_host_cache=True)
    keys.computed([1, 2])
    keys.stored([2, 3])
    keys.evicted([1, 2])
    assert (keys.cached.held, keys.on_device.held) == ({2, 3}, set())
    keys.computed([3])
    keys.dropped([2, 3])
    assert keys.cached.held == {3}


def test_a_key_is_in_use_until_the_last_prompt_with_it_has_left():
    keys = HeldKeys(has_host_cache=False)
    keys.arrived([1, 2])
    keys.arrived([1, 3])
    keys.left([1, 2])
    assert sorted(keys.in_use.take(whole=False).added) == [1, 3]
