"""What each key may see of `/metrics` and `/cluster`."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from actors.common import metrics
from actors.common.messages import ModelTerms
from actors.config.settings import ApiKey
from actors.gateway.access import Keyring
from actors.gateway.outcomes import Outcomes
from actors.gateway.pages import Pages


def usage():
    family = CounterMetricFamily("paceline_tenant_tokens", "", labels=["tenant"])
    for tenant in ("ads", "search"):
        family.add_metric([tenant], 1)
    return [family]


def page(path, key):
    async def ask(topic):
        return b"{}" if topic == "status" else metrics.pack(usage(), gateway="another")

    own = SimpleNamespace(terms=ModelTerms("chat"))
    streams = SimpleNamespace(
        admission=SimpleNamespace(link=SimpleNamespace(ask=ask)),
        peers=SimpleNamespace(everyone=[], link=None),
    )
    api = SimpleNamespace(hidden_metrics=())
    model = SimpleNamespace(settings=own, streams=streams, api=api, collect=usage, can_serve=True)
    keys = [ApiKey(key="ads", tenant="ads"), ApiKey(key="ops", admin=True)]
    keyring = Keyring([*keys, ApiKey(file="/no/such/folder/search")])
    pages = Pages(SimpleNamespace(served=[model], configured=[own]), keyring, Outcomes(), "here")
    return asyncio.run(pages.by_path()[path]({"x-api-key": key})).body.decode()


@pytest.mark.parametrize(
    ("key", "tenants"), [("", []), ("wrong", []), ("ads", ["ads"]), ("ops", ["ads", "search"])]
)
def test_a_tenant_s_series_from_any_gateway_reach_only_it_and_admins(key, tenants):
    samples = [s for f in text_string_to_metric_families(page("/metrics", key)) for s in f.samples]
    assert [s.labels["tenant"] for s in samples if "tenant" in s.labels] == tenants * 2
    assert [s.value for s in samples if s.name == "paceline_refused_keys"] == [1]


@pytest.mark.parametrize("key", ["ads", "ops"])
def test_every_key_sees_that_one_is_refused_and_only_an_admin_sees_whose(key):
    (fault,) = json.loads(page("/cluster", key))["refused_keys"]
    assert "API key 3" in fault and ("search" in fault) == (key == "ops")
