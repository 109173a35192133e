"""The split of vLLM's own series between engines and gateways, so that each appears once."""

from collections.abc import Iterable, Iterator

from prometheus_client import REGISTRY
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from vllm.parser import metrics as parser_metrics
from vllm.renderers import metrics as renderer_metrics

# vLLM fills these from the requests and outputs that a gateway sees. All others are an engine's,
# including whatever its KV connector registers.
GATEWAY_FAMILIES = (
    "vllm:admission_rejections",
    "vllm:corrupted_requests",
    "vllm:e2e_request_",
    "vllm:generation_tokens",
    "vllm:inter_token_",
    "vllm:iteration_tokens",
    "vllm:mm_cache_",
    "vllm:prompt_tokens",
    "vllm:request_",
    "vllm:time_to_first_token",
    "vllm:tool_call_parser_",
    "vllm:watermark_requests",
)
# Its name begins like a gateway's, but only a scheduler knows where a cached prefix came from.
CACHED_BY_SOURCE = "vllm:prompt_tokens_cached_by_source"
# prometheus_client registers these in every process.
PROCESS_FAMILIES = "process_", "python_"


def vllm_collectors() -> list[Collector]:
    """Those that are registered now. Relies on the registry's `_collector_to_names`."""
    registered = REGISTRY._collector_to_names.items()
    return [c for c, names in registered if any(name.startswith("vllm:") for name in names)]


def engine_metrics() -> Iterator[Metric]:
    for metric in REGISTRY.collect():
        if not _is_for_gateways(metric) and not metric.name.startswith(PROCESS_FAMILIES):
            yield metric


def gateway_metrics(collectors: Iterable[Collector], model_name: str) -> Iterator[Metric]:
    """`collectors` are those of one model's stat logger.

    The renderer and the tool parser each keep one more for all the models of a process, which they
    register later. Relies on the private names under which they keep them.
    """
    shared = [
        renderer_metrics._request_render_duration(),
        parser_metrics._tool_call_parser_invocations,
    ]
    for collector in filter(None, [*collectors, *shared]):
        for metric in filter(_is_for_gateways, collector.collect()):
            metric.samples = [
                s for s in metric.samples if s.labels.get("model_name", model_name) == model_name
            ]
            yield metric


def _is_for_gateways(metric: Metric) -> bool:
    return metric.name.startswith(GATEWAY_FAMILIES) and metric.name != CACHED_BY_SOURCE
