"""Each of vLLM's series is published by the actor that fills it, and by no other."""

from copy import copy

import pytest
from prometheus_client import REGISTRY, Counter
from vllm.config import KVTransferConfig
from vllm.parser.metrics import init_parser_metrics, record_tool_parser_invocation
from vllm.renderers.metrics import observe_request_render_duration
from vllm.v1.engine import FinishReason
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import FinishedRequestStats, IterationStats, MultiModalCacheStats

from actors.engine import arguments
from actors.engine.frontend.config import gateway_config
from actors.engine.stats import engine_metrics, gateway_metrics, vllm_collectors
from cluster.config import DEFAULT_MODEL

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def config():
    return gateway_config(arguments.parse(DEFAULT_MODEL, ["--served-model-name", "chat"]))


def names(families):
    return {family.name for family in families}


def test_whatever_outputs_fill_is_a_gateway_s_and_the_rest_an_engine_s(config):
    logger, step = PrometheusStatLogger(config), IterationStats()
    step.num_generation_tokens = step.prompt_token_stats.computed = 1
    step.time_to_first_tokens_iter = step.inter_token_latencies_iter = step.n_params_iter = [1]
    step.finished_requests = [FinishedRequestStats(FinishReason.STOP, max_tokens_param=1)]
    before = list(REGISTRY.collect())
    logger.record(None, step, MultiModalCacheStats(queries=1, hits=1))
    everything = [family for family in REGISTRY.collect() if family.name.startswith("vllm:")]
    filled = names(family for family in everything if family not in before)
    gateway, engine = names(gateway_metrics(vllm_collectors(), "chat")), names(engine_metrics())
    assert len(filled) > 15 and filled <= gateway and not gateway & engine
    assert names(everything) <= gateway | engine
    assert {"vllm:num_requests_running", "vllm:prompt_tokens_cached_by_source"} <= engine


def test_an_engine_publishes_a_connector_s_series_under_any_name(config):
    config = copy(config)
    config.kv_transfer_config = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    PrometheusStatLogger(config)
    outside = Counter("lmcache:hits", "As a connector from another package registers.")
    published = names(engine_metrics())
    REGISTRY.unregister(outside)
    assert {"vllm:nixl_bytes_transferred", "lmcache:hits"} <= published
    assert "process_cpu_seconds" not in published


def test_a_gateway_publishes_its_renderer_s_and_tool_parser_s_series_for_their_model():
    init_parser_metrics(model_name="tools")
    record_tool_parser_invocation(is_tool_called=True, is_streaming=False, request=None)
    observe_request_render_duration("tools", "chat", 0.5)
    totals = {s.name: s.value for m in gateway_metrics([], "tools") for s in m.samples if s.value}
    assert totals["vllm:tool_call_parser_invocations_total"] == 1
    assert totals["vllm:request_render_duration_seconds_sum"] == 0.5
    assert not [sample for family in gateway_metrics([], "other") for sample in family.samples]
