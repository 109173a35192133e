"""vLLM's real engine core in this process, over a modelled GPU that takes no real time."""

import functools
from collections.abc import Sequence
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
from actors.engine.core.calibration import calibrate
from actors.engine.core.scheduler import AsyncPacedScheduler, PacedScheduler
from benchmarks.harness.modelled_gpu.worker import DeviceStep, ModelledWorker
from benchmarks.harness.servers import modelled_flags
from cluster.config import DEFAULT_MODEL
from cluster.planning.profiles import H100
from scheduler.simulation.workload import Profile
from scheduler.targets import Targets


@functools.cache
def _config(flags: tuple[str, ...], chunk_size: int, host_bytes: int) -> VllmConfig:
    return startup.configure(arguments.parse(DEFAULT_MODEL, flags), chunk_size, None, host_bytes)


class ModelledEngine:
    """An engine that its caller steps, with Paceline's scheduler (`paced`) or vLLM's own.

    Paceline's is calibrated as at any start, and its clock is the device's. `flags` are vLLM's, and
    `options` are fields of `ModelledOptions`. `kv_tokens` and `chunk_size` override the profile's.
    """

    def __init__(
        self,
        *flags: str,
        paced: bool = True,
        steady: bool = True,
        asynchronous: bool = True,
        profile: Profile = H100,
        kv_tokens: int | None = None,
        chunk_size: int | None = None,
        gap_ms: float | None = None,
        host_cache_bytes: int = 0,
        rank: int = 0,
        **options: Any,
    ) -> None:
        kv_tokens, chunk_size = kv_tokens or profile.kv_tokens, chunk_size or profile.chunk_size
        longest = min(kv_tokens, 131_072)
        modelled = modelled_flags(
            profile, max_model_len=longest, kv_tokens=kv_tokens, instant=True, host_ms=0, **options
        )
        if not asynchronous:
            modelled[modelled.index("--async-scheduling")] = "--no-async-scheduling"
        if options.get("layout", "full") != "full":
            # The other groups take blocks too, so the pool may not hold a request of `longest`.
            modelled += ["--max-model-len", "auto"]
        config = _config((*modelled, *flags), chunk_size, host_cache_bytes)
        ours = AsyncPacedScheduler if asynchronous else PacedScheduler
        config.scheduler_config.scheduler_cls = ours if paced else None

        self.core = EngineCore(config, Executor.get_class(config), collect_stats=True)
        self.scheduler = self.core.scheduler
        self.device: ModelledWorker = self.core.model_executor.driver_worker.worker
        self.executed = False
        """Whether the last call of `step` gave the device any work."""
        if paced:
            terms = Targets(gap_ms), chunk_size, "modelled", steady
            self.scheduler.pace(*terms, None, rank, profile.ranks)
            self.scheduler.now_ms = lambda: self.device.elapsed_ms
            if profile.ranks == 1:
                calibrate(self.core)

    @property
    def requests(self) -> dict[str, Request]:
        return self.scheduler.requests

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
        by_client, self.executed = self.core.step_fn()
        self.core.post_step(self.executed)
        return [output for step in (by_client or {}).values() for output in step.outputs]

    def record_steps(self) -> list[SchedulerOutput]:
        """Returns a list to which each step is appended from now on, as it is scheduled."""
        steps, schedule = [], self.scheduler.schedule

        def recording(*args: Any) -> SchedulerOutput:
            steps.append(schedule(*args))
            return steps[-1]

        self.scheduler.schedule = recording
        return steps

    def record_device_steps(self) -> list[DeviceStep]:
        """Returns a list to which each step is appended from now on, with the time that it took."""
        self.device.log = []
        return self.device.log
