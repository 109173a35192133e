"""An engine's metrics, and the split of vLLM's own series between engines and gateways."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats

from actors import metrics
from actors.engine.core.steady import Fallback
from scheduler.worker.chunks import Chunk, ChunkKind

# vLLM fills these from a scheduler's state, and the rest from the outputs that a gateway sees.
ENGINE_FAMILIES = (
    "vllm:num_requests_",
    "vllm:num_preemptions",
    "vllm:kv_",
    "vllm:prefix_cache_",
    "vllm:external_prefix_cache_",
    "vllm:prompt_tokens_cached_by_source",
    "vllm:spec_decode_",
    "vllm:estimated_",
    "vllm:cache_config_info",
    "vllm:engine_sleep_state",
)


def vllm_collectors() -> list[Collector]:
    """Those that are registered now. Relies on the registry's `_collector_to_names`."""
    registered = REGISTRY._collector_to_names.items()
    return [c for c, names in registered if any(name.startswith("vllm:") for name in names)]


def vllm_metrics(collectors: Iterable[Collector], *, engine: bool) -> Iterator[Metric]:
    """The `vllm:*` families that are an engine's, or else those of a gateway."""
    for metric in (metric for collector in collectors for metric in collector.collect()):
        if metric.name.startswith("vllm:") and metric.name.startswith(ENGINE_FAMILIES) == engine:
            yield metric


@dataclass
class Tally:
    """An engine's counters, as plain integers: Prometheus counters would slow each step down."""

    steady_decode_hits: int = 0
    prefill_tokens: int = 0
    granted_tokens: int = 0
    prefix_hit_tokens: int = 0
    encoder_tokens: int = 0
    preemptions: int = 0
    best_effort_preemptions: int = 0
    fallbacks: Counter[Fallback] = field(default_factory=Counter)
    chunks: Counter[ChunkKind] = field(default_factory=Counter)

    def count(self, chunk: Chunk, starts_prompt: bool) -> None:
        self.chunks[chunk.kind] += 1
        self.prefill_tokens += chunk.tokens
        self.encoder_tokens += chunk.encoder_tokens
        if starts_prompt:
            self.prefix_hit_tokens += chunk.start

    def clear(self) -> None:
        for count in fields(self):
            setattr(self, count.name, getattr(Tally(), count.name))

    def collect(self) -> Iterator[Metric]:
        for name, description in {
            "steady_decode_hits": "Steps built by the steady-decode path.",
            "prefill_tokens": "Prompt tokens computed.",
            "granted_tokens": "Prompt tokens that grants allowed, in steps that had a chunk.",
            "prefix_hit_tokens": "Prompt tokens found in the prefix cache.",
            "encoder_tokens": "Media tokens encoded.",
            "preemptions": "Requests that lost their KV blocks to others.",
            "best_effort_preemptions": "Best-effort requests that did. The above leaves them out.",
        }.items():
            yield CounterMetricFamily(f"paceline_{name}", description, getattr(self, name))
        fallbacks = CounterMetricFamily(
            "paceline_steady_decode_fallbacks", "Steps built in full, by reason.", labels=["reason"]
        )
        for reason in Fallback:
            fallbacks.add_metric([reason.value], self.fallbacks[reason])
        chunks = CounterMetricFamily("paceline_chunks", "Prefill chunks, by kind.", labels=["kind"])
        for kind in ChunkKind:
            chunks.add_metric([kind.value], self.chunks[kind])
        yield from (fallbacks, chunks)


class EngineStats:
    def __init__(self, config: VllmConfig, tally: Tally) -> None:
        self._tally = tally
        self._vllm = PrometheusStatLogger(config)
        self._vllm.log_engine_initialized()

    def record(self, stats: SchedulerStats) -> None:
        self._vllm.record(stats, None)

    def pack(self) -> bytes:
        return metrics.pack([*self._tally.collect(), *vllm_metrics([REGISTRY], engine=True)])
