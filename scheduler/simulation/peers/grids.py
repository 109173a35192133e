"""The settings that a peer is tuned over."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import Profile
from scheduler.step_time import StepShape, attention_pairs

BUDGETS = 768, 1280, 512, 1024, 1536, 384, 256, 2048, 4096, 8192
THRESHOLDS = 256, 0, 512, 128
WINDOW = 32
PREFILL_INTERVALS = 1, 2, 4
QUEUE_THRESHOLDS = 2048, 16384

# (budget, threshold) in eighths of the chunk that fills the gap, so that they suit any device.
# They span the settings that win on the public traces.
SHORT_GRID_EIGHTHS = (5, 0), (3, 1), (6, 0), (2, 0.5), (5, 1), (8, 0), (1, 0.5)
# How far a search around a winner moves its budget, and its threshold.
BUDGET_FACTORS = 1.06, 1 / 1.06, 1.12, 1 / 1.12, 1.25, 1 / 1.25, 1.5, 1 / 1.5
THRESHOLD_FACTORS = 1.25, 1 / 1.25, 1.5, 1 / 1.5, 2, 1 / 2, 0

FULL_GRID = tuple(
    StockSettings(budget, threshold, adaptive, window)
    for window in (WINDOW, 0)
    for threshold in THRESHOLDS
    for budget in BUDGETS
    for adaptive in ((False, True) if threshold else (False,))
    if threshold < budget
)


def router_grid(routers: Iterable[str], mixed_fleet: bool = False) -> list[Routed]:
    """Each way to set up these routers, with no settings for vLLM yet."""
    peers = [
        Routed(router, queue_above_tokens=limit)
        for router in routers
        for limit in (None, *(QUEUE_THRESHOLDS if router == "token-load" else ()))
    ]
    if mixed_fleet:
        weighted = [replace(peer, weighted=True) for peer in peers]
        return weighted + [replace(peer, fastest_only=True) for peer in peers] + peers
    return peers


def short_grid(fleet: Sequence[Profile], gap_ms: float) -> list[dict[str, StockSettings]]:
    """A few likely settings, each for all the fleet's kinds of device."""
    eighths = {p.name: _chunk_filling(p, gap_ms) / 8 for p in dict.fromkeys(fleet)}
    return [
        {
            name: StockSettings(
                _rounded(budget * eighth), _rounded(threshold * eighth), threshold > 0, WINDOW
            )
            for name, eighth in eighths.items()
        }
        for budget, threshold in SHORT_GRID_EIGHTHS
    ]


def neighbours(settings: StockSettings, ranks: int = 1) -> Iterator[StockSettings]:
    """The settings that differ from these in one flag."""
    budget, threshold = settings.max_num_batched_tokens, settings.long_prefill_token_threshold
    adaptive = settings.long_prefill_token_threshold_adaptive

    def with_threshold(tokens: int, adapts: bool) -> StockSettings:
        return replace(
            settings,
            long_prefill_token_threshold=tokens,
            long_prefill_token_threshold_adaptive=adapts and tokens > 0,
        )

    for factor in BUDGET_FACTORS:
        yield replace(settings, max_num_batched_tokens=_rounded(factor * budget))
    for factor in THRESHOLD_FACTORS:
        yield with_threshold(_rounded(factor * (threshold or budget / 3)), adaptive)
    yield with_threshold(threshold, not adaptive)
    window = WINDOW - settings.cache_aware_admission_window
    yield replace(settings, cache_aware_admission_window=window)
    for interval in PREFILL_INTERVALS if ranks > 1 else ():
        # Fewer steps have prefill, so they may need more of it.
        for factor in 1, 1.5:
            larger = replace(settings, max_num_batched_tokens=_rounded(factor * budget))
            yield replace(larger, prefill_schedule_interval=interval)


def _chunk_filling(profile: Profile, gap_ms: float) -> int:
    """On half of the ranks, where there are several."""

    def step_ms(tokens: int) -> float:
        shape = StepShape(tokens, pairs=attention_pairs(0, tokens))
        return profile.step_ms([shape] * -(-profile.ranks // 2))

    return max(bisect_right(range(1, profile.chunk_size + 1), gap_ms, key=step_ms), 1)


def _rounded(tokens: float) -> int:
    """To a whole block of 16 tokens. Only 0, which turns a flag off, becomes 0."""
    return 16 * max(round(tokens / 16), tokens > 0)
