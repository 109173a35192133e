"""Runs the pacer's synthetic requests, so that the first real ones are planned from timed steps."""

import random

from vllm import PoolingParams, SamplingParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from actors.engine.core.lockstep import Lockstep
from actors.engine.core.scheduler import PacedScheduler
from actors.engine.tasks import tasks_of
from scheduler.worker.calibration import Round


def calibrate(core: EngineCore, lockstep: Lockstep | None = None) -> None:
    scheduler: PacedScheduler = core.scheduler
    pacer, longest = scheduler.pacer, scheduler.max_model_len - 8
    rounds = pacer.calibration(longest, scheduler.max_num_running_reqs)
    for number, round_ in enumerate(lockstep.calibration(rounds) if lockstep else rounds):
        if pacer.rank < round_.ranks:
            for request in _synthetic_requests(core, round_, f"calibration-{number}-{pacer.rank}"):
                core.add_request(request)
        while scheduler.has_requests() or core.batch_queue or (lockstep and lockstep.is_awake):
            if lockstep:
                lockstep.begin()
            core.post_step(executed := core.step_fn()[1])
            if lockstep:
                lockstep.end(executed)
    scheduler.reset_prefix_cache()
    scheduler.make_stats()  # Reading vLLM's counts clears them, so metrics omit the calibration.
    scheduler.tally.clear()


def _synthetic_requests(core: EngineCore, round_: Round, name: str) -> list[Request]:
    # Ids in the hundreds are ordinary text in common tokenizers, and never stand for media.
    token_ids = range(min(core.vllm_config.model_config.get_vocab_size(), 1000))[-700:]
    rng = random.Random(name)
    model, sampling, pooling = core.vllm_config.model_config, None, None
    if model.runner_type == "pooling":
        pooling = PoolingParams(task=tasks_of(model)[0])
        pooling.verify(model)
    else:
        sampling = SamplingParams(max_tokens=round_.output_tokens, temperature=0)
    return [
        Request(
            f"{name}-{index}",
            rng.choices(token_ids, k=round_.prompt_tokens),
            sampling,
            pooling_params=pooling,
            block_hasher=core.request_block_hasher,
        )
        for index in range(round_.prompts)
    ]
