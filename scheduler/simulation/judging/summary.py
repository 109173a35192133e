"""The figures of one run, small enough to keep and to send between processes."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scheduler.simulation.judging.scoring import GAP_BINS_PER_MS, Judge, Score, good_share


class Percentiles(NamedTuple):
    """In milliseconds, or None if there was nothing to measure."""

    p50: float | None = None
    p99: float | None = None


@dataclass(frozen=True)
class RunSummary:
    rate_rps: float
    requests: int
    sustained: bool
    attainment: float
    """The share of good requests. In a run that was given up, it tells how far the run came."""
    attainment_longest: float
    """Among the longest hundredth of the prompts."""
    attainment_by_tenth: list[float]
    """From the shortest prompts to the longest."""
    ttft_ms: Percentiles
    gap_ms: Percentiles
    """Over the gaps of all streams together."""
    refused: int
    preemptions: int
    attainment_by_class: dict[str, float] = field(default_factory=dict)
    endless_rates: tuple[float, float] = 0.0, 0.0
    """The prompt and output tokens a second of an endless job."""

    @classmethod
    def of(cls, score: Score, rate_rps: float) -> "RunSummary":
        jobs = sorted(score.judged, key=lambda job: job.request.prompt_tokens)
        tenths = (jobs[len(jobs) * n // 10 : len(jobs) * (n + 1) // 10] for n in range(10))
        waits_ms = [job.first_token_ms - job.request.arrival_ms for job in jobs if job.generated]
        by_class = defaultdict(list)
        for job in jobs:
            by_class[job.service_class].append(job)
        return cls(
            rate_rps=rate_rps,
            requests=len(score.jobs),
            sustained=score.sustained,
            attainment=score.attainment,
            attainment_longest=good_share(score.longest),
            attainment_by_tenth=[good_share(tenth) for tenth in tenths if tenth],
            ttft_ms=percentiles(waits_ms),
            gap_ms=gap_percentiles(score),
            refused=score.refused,
            preemptions=score.preemptions,
            attainment_by_class={name: good_share(own) for name, own in sorted(by_class.items())},
            endless_rates=score.endless.rates if score.endless else (0.0, 0.0),
        )


def gap_percentiles(judge: Judge) -> Percentiles:
    gaps = {gap / GAP_BINS_PER_MS: count for gap, count in judge.gaps.items() if count}
    return percentiles(list(gaps), list(gaps.values()))


def percentiles(values: list[float], counts: list[int] | None = None) -> Percentiles:
    if not values:
        return Percentiles()
    found = np.percentile(values, [50, 99], method="inverted_cdf", weights=counts)
    return Percentiles(*found.tolist())
