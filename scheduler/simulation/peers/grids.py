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


def neighbours(settings: StockSettings) -> Iterator[StockSettings]:
    """The settings that differ from these in one flag."""
    budget, threshold = settings.max_num_batched_tokens, settings.long_prefill_token_threshold
    adaptive = settings.long_prefill_token_threshold_adaptive
    window = settings.cache_aware_admission_window
    for factor in BUDGET_FACTORS:
        yield StockSettings(_rounded(factor * budget), threshold, adaptive, window)
    for factor in THRESHOLD_FACTORS:
        other = _rounded(factor * (threshold or budget / 3))
        yield StockSettings(budget, other, adaptive and other > 0, window)
    yield StockSettings(budget, threshold, not adaptive and threshold > 0, window)
    yield StockSettings(budget, threshold, adaptive, WINDOW - window)


def _chunk_filling(profile: Profile, gap_ms: float) -> int:
    def step_ms(tokens: int) -> float:
        return profile.step_time.step_ms(StepShape(tokens, pairs=attention_pairs(0, tokens)))

    return max(bisect_right(range(1, profile.chunk_size + 1), gap_ms, key=step_ms), 1)


def _rounded(tokens: float) -> int:
    """To a whole block of 16 tokens. Only 0, which turns a flag off, becomes 0."""
    return 16 * max(round(tokens / 16), tokens > 0)
