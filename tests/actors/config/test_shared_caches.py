import importlib.metadata
import json
import re

import pytest

from actors.config.shared_caches import UNSALTED_CONNECTORS, mixing_fault

SAFE_CONNECTORS = {
    "They go by vLLM's block hashes, which cover the salt, or by the salt itself.": {
        *("OffloadingConnector", "SimpleCPUOffloadConnector", "LMCacheMPConnector"),
        *("MooncakeStoreConnector", "UMBPStoreConnector"),
    },
    "They find no prefix of their own.": {
        *("NixlConnector", "NixlPullConnector", "NixlPushConnector", "MooncakeConnector"),
        *("MoRIIOConnector", "HiSparseConnector", "DecodeBenchConnector"),
        *("ExampleHiddenStatesConnector", "MultiConnector"),
    },
}


def test_each_of_vllm_s_connectors_has_been_reviewed():
    factory = "vllm/distributed/kv_transfer/kv_connector/factory.py"
    source = importlib.metadata.distribution("vllm").locate_file(factory).read_text()
    registered = set(re.findall(r'\.register_connector\(\s*"(\w+)"', source))
    assert registered == {*UNSALTED_CONNECTORS}.union(*SAFE_CONNECTORS.values())


def connector(**config):
    return ["--kv-transfer-config", json.dumps(config)]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (connector(kv_connector="LMCacheConnectorV1"), "LMCacheConnectorV1"),
        (connector(kv_connector="Mine", kv_connector_module_path="a.b"), "module_path"),
        (["--kv-transfer-config.kv_connector=HF3FSKVConnector"], "HF3FSKVConnector"),
        (["--speculative-config", '{"method":"suffix"}'], "suffix decoding"),
        (["--spec-method", "suffix"], "suffix decoding"),
        (["-sc", '{"method": "suffix", "suffix_decoding_corpus_tokens": 0}'], None),
        (["--speculative-config", '{"model": "suffix-labs/drafter"}'], None),
        (connector(kv_connector="LMCacheMPConnector"), None),
        (["--kv-offloading-size", "4"], None),
    ],
)
def test_a_cache_that_would_mix_tenants_is_named(words, named):
    fault = mixing_fault(words)
    assert fault is None if named is None else named in fault and "cache_scope" in fault
