"""Replicas sample differently, unless the operator or the request gives a seed."""

import pytest
import transformers as hf
from vllm import SamplingParams
from vllm.v1.request import Request

from actors.config.settings import EngineSettings
from actors.engine import arguments
from actors.engine.core import startup
from cluster.config import DEFAULT_MODEL
from scheduler.messages import Targets

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def new_replica(tmp_path_factory):
    """Starts a real CPU engine, and returns its first answers to three kinds of request."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    hf.LlamaConfig(
        architectures=["LlamaForCausalLM"], vocab_size=1000, num_hidden_layers=1, **sizes
    ).save_pretrained(folder)
    small = ["--load-format", "dummy", "--skip-tokenizer-init", "--max-model-len", "64"]
    small += ["--dtype", "float32", "--kv-cache-memory-bytes", "1M", "--max-num-seqs", "4"]
    kinds = {"unseeded": {}, "seeded": {"seed": 7}, "greedy": {"temperature": 0}}

    def answers(*flags):
        settings = EngineSettings(str(folder), [*small, *flags], Targets(), 0, 1, 32, True, None)
        core, tokens = startup.start_engine(settings).core, {}
        for kind, options in kinds.items():
            params = SamplingParams(max_tokens=12, **options)
            request = Request(kind, [5, 6, 7], params, None, block_hasher=core.request_block_hasher)
            core.add_request(request)
            while core.scheduler.has_requests():
                core.post_step(core.step_fn()[1])
            tokens[kind] = list(request.output_token_ids)
        core.shutdown()
        return tokens

    return answers


def test_two_replicas_differ_only_in_their_unseeded_samples(new_replica):
    first, second = new_replica(), new_replica()
    assert [kind for kind in first if first[kind] != second[kind]] == ["unseeded"]


def test_the_seed_flag_makes_replicas_alike_even_when_it_is_0(new_replica):
    assert new_replica("--seed", "0") == new_replica("--seed=0")


def test_replicas_with_different_seeds_share_a_compile_cache():
    first, second = (startup.configure(arguments.parse(DEFAULT_MODEL, []), 2048) for _ in range(2))
    assert first.model_config.seed != second.model_config.seed
    assert first.compile_factors() == second.compile_factors()
