from actors.worker.watchdog import Watchdog


def seconds_until_stalled(watchdog):
    return next(second for second in range(1, 1000) if watchdog.stalled(1))


def step(watchdog, seconds):
    assert not any(watchdog.stalled(1) for _ in range(seconds))
    watchdog.feed()


def test_silence_past_the_limit_is_a_stall():
    assert seconds_until_stalled(Watchdog(stall_s=5)) == 6


def test_an_engine_that_slows_down_is_left_alone_and_its_slowness_is_later_forgotten():
    watchdog = Watchdog(stall_s=5)
    for seconds in (4, 30, 200, 200):
        step(watchdog, seconds)
    for _ in range(100):
        step(watchdog, 0)
    assert seconds_until_stalled(watchdog) == 6
