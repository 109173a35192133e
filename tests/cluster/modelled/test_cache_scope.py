import json

import httpx
import pytest

from benchmarks.harness.servers import wait_for
from tests.cluster.modelled.setup import KEYS
from tests.streams import fresh

pytestmark = pytest.mark.engine


def test_a_heavy_request_has_its_tenant_s_cache_and_no_other(server):
    prompt = fresh(8000, 1).prompt

    def cached_tokens(name, **fields):
        body = {"prompt": prompt, "max_tokens": 1} | fields
        url, headers = f"{server.url}/v1/completions", {"x-api-key": KEYS[name]}
        answer = httpx.post(url, json=body, headers=headers, timeout=120).json()

        def logged():
            lines = server.request_log.read_text().split("\n")[:-1]
            return [json.loads(line) for line in lines if answer["id"] in line]

        return wait_for(logged)[0]["cached_tokens"]

    padding = "a b" * 400_000  # This much text sends a request to the helper process.
    assert cached_tokens("alice") == 0
    assert cached_tokens("alice", padding=padding) > 7000
    assert cached_tokens("bob", padding=padding) == 0
