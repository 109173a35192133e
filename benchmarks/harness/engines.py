"""vLLM's real engine core in this process, over a modelled GPU that takes no real time."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.request import Request

from actors.engine import arguments
from actors.engine.core import startup
from actors.engine.core.scheduler import AsyncPacedScheduler, PacedScheduler
from benchmarks.harness.servers import modelled_flags
from cluster.config import DEFAULT_MODEL
from cluster.planning.profiles import H100
from scheduler.targets import Targets


@functools.cache
def _config(flags: tuple[str, ...], chunk_size: int) -> VllmConfig:
    return startup.configure(arguments.parse(DEFAULT_MODEL, flags), chunk_size)


class ModelledEngine:
    """With Paceline's scheduler, whose clock is then the device's, or with vLLM's own."""

    def __init__(
        self,
        *flags: str,
        paced: bool = True,
        steady: bool = True,
        asynchronous: bool = True,
        kv_tokens: int = H100.kv_tokens,
        chunk_size: int = H100.chunk_size,
        gap_ms: float | None = None,
    ) -> None:
        profile = replace(H100, total_blocks=kv_tokens // H100.block_size)
        longest = min(kv_tokens, 131_072)
        modelled = modelled_flags(profile, max_model_len=longest, instant=True, host_ms=0)
        mode = "--async-scheduling" if asynchronous else "--no-async-scheduling"
        config = _config((*modelled[:-1], mode, *flags), chunk_size)
        ours = AsyncPacedScheduler if asynchronous else PacedScheduler
        config.scheduler_config.scheduler_cls = ours if paced else None

        self.core = EngineCore(config, Executor.get_class(config), collect_stats=True)
        self.scheduler = self.core.scheduler
        self.device = self.core.model_executor.driver_worker.worker
        if paced:
            self.scheduler.pace(Targets(gap_ms), chunk_size, "modelled", steady)
            self.scheduler.now_ms = lambda: self.device.elapsed_ms
            startup.calibrate(self.core)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.has_requests() or self.core.batch_queue)

    def request(
        self, name: str, prompt: Sequence[int], params: SamplingParams, **options: Any
    ) -> Request:
        hasher = self.core.request_block_hasher
        request = Request(name, list(prompt), params, None, block_hasher=hasher, **options)
        if request.use_structured_output:
            self.core.structured_output_manager.grammar_init(request)
        return request

    def add(self, name: str, prompt: Sequence[int], max_tokens: int, **options: Any) -> None:
        params = SamplingParams(max_tokens=max_tokens, temperature=0)
        self.core.add_request(self.request(name, prompt, params, **options))

    def step(self) -> list[EngineCoreOutput]:
        by_client, executed = self.core.step_fn()
        self.core.post_step(executed)
        return [output for step in (by_client or {}).values() for output in step.outputs]

    def record_steps(self) -> list[SchedulerOutput]:
        """A list that each step from now on is appended to."""
        steps, schedule = [], self.scheduler.schedule

        def recording(*args: Any) -> SchedulerOutput:
            steps.append(schedule(*args))
            return steps[-1]

        self.scheduler.schedule = recording
        return steps
