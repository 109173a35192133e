from types import SimpleNamespace

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request

from actors.engine.core.block_hashes import BlockHashes
from tests.actors.engine.harness import prompt

FIRST = prompt(1, 5000)


def request(tokens, cache_salt=None, lora_request=None):
    return EngineCoreRequest(
        request_id="r",
        prompt_token_ids=np.array(tokens, np.int32),
        mm_features=None,
        sampling_params=SamplingParams(),
        pooling_params=None,
        arrival_time=0,
        lora_request=lora_request,
        cache_salt=cache_salt,
        data_parallel_rank=None,
    )


@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize(
    ("second", "most_hashed"),
    [
        (request(FIRST + prompt(2, 160)), 11),
        (request([*FIRST[:4800], 7, *FIRST[4801:]]), 13),
        (request(FIRST[:4500]), 0),
        (request(FIRST, cache_salt="other"), 312),
        (request(FIRST, lora_request=LoRARequest("adapter", 1, "path")), 312),
    ],
    ids=["longer", "edited", "shorter", "salt", "adapter"],
)
def test_a_turn_has_vllm_s_hashes_and_computes_only_the_new_ones(second, most_hashed, lookahead):
    calls = []
    init_none_hash(sha256)
    hasher = get_request_block_hasher(16, lambda v: calls.append(v) or sha256(v), lookahead)
    config = SimpleNamespace(hash_block_size=16, num_lookahead_tokens=lookahead)
    hashes = BlockHashes(SimpleNamespace(request_block_hasher=hasher, prefix_hash_config=config))
    hashes.add_to(request(FIRST), session=1)
    calls.clear()
    hashes.add_to(second, session=1)
    assert len(calls) <= most_hashed
    assert second.block_hashes == Request.from_engine_core_request(second, hasher).block_hashes
