"""Each service class's recent traffic, from the change in `/metrics` between scrapes."""

import math
from collections import Counter, deque
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from rich.table import Table
from rich.text import Text

WINDOW_S = 30
REQUESTS = "paceline_requests_total"
HISTOGRAMS = "paceline_first_token_seconds_bucket", "paceline_gap_seconds_bucket"


class _Series(NamedTuple):
    name: str
    service_class: str
    part: str
    """An outcome, or a bucket's upper bound."""
    gateway: str = ""


class Traffic:
    """Holds the scrapes of the last `WINDOW_S` seconds."""

    def __init__(self) -> None:
        self._scrapes: deque[tuple[float, dict[_Series, float]]] = deque()

    def observe(self, page: str, now_s: float) -> None:
        # Parsing is slow, and most of a page is vLLM's.
        lines = [line for line in page.split("\n") if line.startswith((REQUESTS, *HISTOGRAMS))]
        scrape = {}
        for family in text_string_to_metric_families("\n".join(lines)):
            for name, labels, value, *_ in family.samples:
                part = labels.get("outcome") or labels["le"]
                scrape[_Series(name, labels["class"], part, labels["gateway"])] = value
        self._scrapes.append((now_s, scrape))
        while len(self._scrapes) > 2 and self._scrapes[0][0] < now_s - WINDOW_S:
            self._scrapes.popleft()

    def table(self) -> Table:
        (start_s, _), (end_s, latest) = self._scrapes[0], self._scrapes[-1]
        earliest: dict[_Series, float] = {}
        for _, scrape in reversed(self._scrapes):
            earliest |= scrape
        rises: Counter[_Series] = Counter()
        for series, value in latest.items():
            rises[series._replace(gateway="")] += round(value - earliest[series])

        table = Table(f"class, last {end_s - start_s:.0f} s", box=None, pad_edge=False)
        table.header_style = "dim"
        for heading in ("req/s", "good/s", "TTFT p50", "p99", "gap p50", "p99"):
            table.add_column(heading, justify="right", no_wrap=True)
        for name in sorted({series.service_class for series in rises}):
            own = {series: rise for series, rise in rises.items() if series.service_class == name}
            ended = {series.part: rise for series, rise in own.items() if series.name == REQUESTS}
            rates = [sum(ended.values()), ended.get("good")]
            cells = ["-" if n is None else f"{n / max(end_s - start_s, 1):,.1f}" for n in rates]
            for histogram in HISTOGRAMS:
                buckets = sorted((float(s.part), n) for s, n in own.items() if s.name == histogram)
                cells += [_percentile(buckets, share) for share in (0.5, 0.99)]
            table.add_row(Text(name), *cells)
        return table


def _percentile(buckets: list[tuple[float, int]], share: float) -> str:
    """Interpolates within a bucket, as Prometheus does. The buckets are cumulative."""
    if not buckets or not (rank := share * buckets[-1][1]):
        return "-"
    index = next(n for n, (_, count) in enumerate(buckets) if count >= rank)
    (lower_s, below), (upper_s, count) = [(0.0, 0), *buckets][index : index + 2]
    if math.isinf(upper_s):
        return f"> {lower_s:.0f} s"
    return f"{1000 * (lower_s + (upper_s - lower_s) * (rank - below) / (count - below)):,.0f} ms"
