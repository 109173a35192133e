"""Holds the planner's reading of vLLM's flags, and the figures that it repeats, to vLLM's own."""

import dataclasses

import pytest
from vllm.config import CacheConfig
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker import extensible_kv_cache

from cluster.planning import estimator
from cluster.planning.flags import NO_EFFECT, EngineFlags, parse_flags


@pytest.fixture(scope="module")
def parser():
    return make_arg_parser(FlexibleArgumentParser(allow_abbrev=True))


@pytest.mark.parametrize(
    "text",
    [
        "-tp 2 -ep -q fp8 --dtype half --block-size 32 --num-gpu-blocks-override 99",
        "--tensor_parallel_size=2 --tensor-p 4 --gpu-mem .5 --kv_cache_dtype=fp8_e4m3",
        "--device-memory-utilization 1 --max-model-len 32K --kv-cache-memory-bytes 1.5g",
        "--max-model-len auto --max-num-seqs 8 --max-num-batched-tokens 2k",
        "--max-model-len -1 --enable-prefix-caching --no-enable-prefix-caching",
        "--no-enable-extensible-kv-cache",
    ],
)
def test_flags_have_the_values_that_vllm_reads(parser, text):
    theirs, usual = vars(parser.parse_args(text.split())), vars(parser.parse_args([]))
    changed = {name: value for name, value in theirs.items() if value != usual[name]}
    assert parse_flags(text.split()) == (changed, [])


def test_every_other_flag_of_vllm_is_named_or_known_to_have_no_effect(parser):
    fields = {field.name for field in dataclasses.fields(EngineFlags)}
    actions = parser._option_string_actions
    assert fields <= {action.dest for action in actions.values()}
    assert all(any(name.startswith(start) for name in actions) for start in NO_EFFECT)
    for name, action in actions.items():
        if action.dest not in fields:
            silent = name.replace("--no-", "--").startswith(NO_EFFECT)
            assert parse_flags([name, "secret"]) == ({}, [] if silent else [name])


def test_the_memory_that_is_kept_back_is_what_vllm_keeps():
    assert estimator.LEAST_MARGIN_BYTES == extensible_kv_cache.KV_CACHE_MARGIN_FLOOR_BYTES
    assert estimator.MARGIN_OF_ACTIVATIONS == extensible_kv_cache.KV_CACHE_MARGIN_FRACTION
    shares = [
        CacheConfig(enable_extensible_kv_cache=extensible).resolved_gpu_memory_utilization
        for extensible in (True, False)
    ]
    assert shares == [1, estimator.FIXED_CACHE_UTILIZATION]
