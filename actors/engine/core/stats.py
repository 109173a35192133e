"""An engine's metrics: Paceline's counters, and those of vLLM and its KV connector."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

from prometheus_client.core import CounterMetricFamily
from prometheus_client.metrics_core import Metric
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.request import Request, RequestStatus

from actors.common import metrics
from actors.engine.core.steady import Fallback
from actors.engine.stats import engine_metrics
from scheduler.messages import PromptTokens
from scheduler.worker.chunks import Chunk, ChunkKind


@dataclass
class Tally:
    """An engine's counters, as plain integers: Prometheus counters would slow each step down."""

    steady_decode_hits: int = 0
    prefill_tokens: int = 0
    granted_tokens: int = 0
    prefix_hit_tokens: int = 0
    host_hit_tokens: int = 0
    encoder_tokens: int = 0
    preemptions: int = 0
    best_effort_preemptions: int = 0
    fallbacks: Counter[Fallback] = field(default_factory=Counter)
    chunks: Counter[ChunkKind] = field(default_factory=Counter)

    @property
    def prompt_tokens(self) -> PromptTokens:
        on_device = self.prefix_hit_tokens - self.host_hit_tokens
        return PromptTokens(self.prefill_tokens, on_device, self.host_hit_tokens)

    def count(self, chunk: Chunk, starting: Request | None) -> None:
        """`starting` is the chunk's request, if this is its first."""
        self.chunks[chunk.kind] += 1
        self.prefill_tokens += chunk.tokens
        self.encoder_tokens += chunk.encoder_tokens
        if starting:
            self.prefix_hit_tokens += chunk.start
            if stats := starting.prefill_stats:
                self.host_hit_tokens += min(stats.num_external_cached_tokens, chunk.start)

    def clear(self) -> None:
        for count in fields(self):
            setattr(self, count.name, getattr(Tally(), count.name))

    def collect(self) -> Iterator[Metric]:
        for name, description in {
            "steady_decode_hits": "Steps built by the steady-decode path.",
            "prefill_tokens": "Prompt tokens computed.",
            "granted_tokens": "Prompt tokens that grants allowed, in steps that had a chunk.",
            "prefix_hit_tokens": "Prompt tokens found cached, in either tier.",
            "host_hit_tokens": "Those of them that were loaded from a host cache.",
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
    def __init__(self, scheduler: Scheduler, tally: Tally) -> None:
        self._scheduler, self._tally = scheduler, tally
        self._vllm = PrometheusStatLogger(scheduler.vllm_config)
        self._vllm.log_engine_initialized()
        # vLLM would fill this gauge from what only its API server counts, and keep a series for
        # every set of adapters that it has ever run. Relies on it skipping a gauge that is None.
        self._adapters, self._vllm.gauge_lora_info = self._vllm.gauge_lora_info, None

    def record(self, stats: SchedulerStats) -> None:
        self._vllm.record(stats, None)

    def pack(self) -> bytes:
        """It may be called during a step, from another thread."""
        if self._adapters is not None:
            self._name_adapters()
        return metrics.pack([*self._tally.collect(), *engine_metrics()])

    def _name_adapters(self) -> None:
        running, waiting = set[str](), set[str]()
        for request in self._scheduler.requests.copy().values():
            if request.lora_request and not request.is_finished():
                names = running if request.status == RequestStatus.RUNNING else waiting
                names.add(request.lora_request.lora_name)
        self._adapters.clear()
        self._adapters.labels(
            max_lora=self._vllm.max_lora,
            running_lora_adapters=",".join(sorted(running)),
            waiting_lora_adapters=",".join(sorted(waiting)),
        ).set_to_current_time()
