"""The simulated stock scheduler against vLLM's real one, step by step."""

import copy
import random
from dataclasses import replace

import pytest

from cluster.planning.profiles import H100
from scheduler.simulation.judging.scoring import Score
from scheduler.simulation.peers.stock import StockEngine, StockSettings
from scheduler.targets import Targets
from tests.scheduler.support import conversations

pytestmark = pytest.mark.engine

BLOCK = 16
KV_TOKENS = 4096
MAX_SEQUENCES = 24


def real_engine(settings, by_priority):
    # Imported here, so that collecting the tests that start no engine does not load vLLM.
    from benchmarks.harness.engines import ModelledEngine

    flags = f"--max-num-seqs={MAX_SEQUENCES}"
    engine = ModelledEngine(flags, paced=False, asynchronous=False, kv_tokens=KV_TOKENS)
    scheduler = engine.scheduler
    scheduler.max_num_scheduled_tokens = settings.max_num_batched_tokens
    scheduler.scheduler_config = config = copy.copy(scheduler.scheduler_config)
    config.max_num_batched_tokens = settings.max_num_batched_tokens
    config.long_prefill_token_threshold = settings.long_prefill_token_threshold
    scheduler.adaptive_long_prefill_threshold = settings.long_prefill_token_threshold_adaptive
    scheduler.cache_aware_window = settings.cache_aware_admission_window
    if by_priority:
        from vllm.v1.core.sched.request_queue import SchedulingPolicy, create_request_queue

        scheduler.policy = SchedulingPolicy.PRIORITY
        scheduler.waiting = create_request_queue(scheduler.policy)
    return engine


def token_ids(job):
    """A prompt that shares blocks with others exactly where its keys say so."""
    seeds = [*job.request.prefix_keys, job.id]
    blocks = (random.Random(seed).choices(range(1000, 40_000), k=BLOCK) for seed in seeds)
    return [token for block in blocks for token in block][: job.request.prompt_tokens]


@pytest.mark.parametrize(
    "settings",
    [
        StockSettings(2048),
        StockSettings(64),
        StockSettings(256, 64),
        StockSettings(512, 32, long_prefill_token_threshold_adaptive=True),
        StockSettings(256, 64, True, cache_aware_admission_window=8),
    ],
    ids=str,
)
def test_the_simulated_scheduler_makes_the_same_steps_as_vllm(settings):
    compare(settings, conversations(str(settings), 150, longest=1500, output=120, span=BLOCK))


@pytest.mark.parametrize("settings", [StockSettings(2048), StockSettings(256, 64)], ids=str)
def test_it_treats_best_effort_requests_as_vllm_s_priority_policy_does(settings):
    workload, rng = conversations(0, 150, longest=1500, output=120, span=BLOCK), random.Random(0)
    requests = [r._replace(service_class=rng.choice(["", "flex"])) for r in workload.requests]
    compare(settings, replace(workload, requests=requests), by_priority=True)


def compare(settings, workload, by_priority=False):
    real = real_engine(settings, by_priority)
    steps, pool = real.record_steps(), real.scheduler.kv_cache_manager.block_pool
    profile = replace(H100, total_blocks=pool.get_num_free_blocks(), max_sequences=MAX_SEQUENCES)
    score = Score(workload, [profile], Targets())
    simulated = StockEngine(profile, BLOCK, score, 0, settings)

    arrivals, rng = score.jobs[::-1], random.Random(0)
    while score.open:
        if arrivals and (not simulated.requests or rng.random() < 0.05):
            for _ in range(min(rng.randint(1, 8), len(arrivals))):
                job = arrivals.pop()
                simulated.add(job)
                real.add(
                    job.id, token_ids(job), job.request.output_tokens, priority=job.best_effort
                )
        simulated.fill_step(0)
        simulated.run_for(1)
        expected = {job.id: 1 for job in simulated.decoding}
        expected |= {job.id: tokens for job, tokens in simulated.chunks}
        simulated.end_step()
        real.step()
        assert steps[-1].num_scheduled_tokens == expected, f"step {len(steps)}"
        assert pool.get_num_free_blocks() == simulated.cache.free_blocks, f"step {len(steps)}"
    assert score.preemptions > 0
