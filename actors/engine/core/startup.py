"""Builds a worker's vLLM engine: probe the device, configure, load, calibrate."""

import copy
import os
from argparse import Namespace
from dataclasses import dataclass

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from actors.common.messages import EngineReady
from actors.config.settings import EngineSettings, HostCacheError, Place, StartupError
from actors.engine import arguments as vllm_arguments
from actors.engine import mrope
from actors.engine.core import connectors, device, fatal, grammar_caches, numa
from actors.engine.core.adapters import Adapters
from actors.engine.core.calibration import calibrate
from actors.engine.core.heard.listener import Listener, tapped
from actors.engine.core.host_cache import setup as host_cache
from actors.engine.core.lockstep import Lockstep
from actors.engine.core.meeting import Meeting, place_arguments, place_config
from actors.engine.core.scheduler import AsyncPacedScheduler, PacedScheduler
from actors.engine.fingerprint import fingerprint
from actors.engine.refusals import scheduler_faults
from actors.engine.tasks import require_tasks, tasks_of
from scheduler.worker.sizing import chunk_size_for


@dataclass(frozen=True)
class StartedEngine:
    core: EngineCore
    scheduler: PacedScheduler
    ready: EngineReady
    lockstep: Lockstep | None = None


def _prepare(
    settings: EngineSettings, meeting: Meeting | None
) -> tuple[Namespace, device.ProbedDevice, int]:
    """vLLM's flags, the device, and the chunk size."""
    arguments, layout = vllm_arguments.parse(settings.model, settings.vllm_args), settings.layout
    vllm_arguments.check_layout(arguments, layout)
    probed = device.probe(settings.gpus, settings.node_share)
    first_gpu = settings.gpus * layout.ranks_on(settings.place.node).index(settings.place.rank)
    device.require_stated_share(arguments, range(first_gpu, first_gpu + settings.gpus))
    chunk_size = settings.chunk_size or chunk_size_for(probed.memory_bytes)
    # vLLM sizes its buffers by the chunk, and those of one replica must all hold any step.
    return arguments, probed, meeting.least("chunk", chunk_size) if meeting else chunk_size


def start_devices(
    settings: EngineSettings, meeting: Meeting
) -> tuple[MultiprocExecutor, EngineReady]:
    """This node's part of a rank that is scheduled on another."""
    arguments, probed, chunk_size = _prepare(settings, meeting)
    config = configure(arguments, chunk_size, place=settings.place)
    mrope.configure(config, settings.token_major_mrope)
    numa.bind(config)
    executor = MultiprocExecutor(config, monitor_workers=False)
    longest, model = config.model_config.max_model_len, fingerprint(arguments)
    return executor, EngineReady(os.getpid(), model, longest, probed.name, probed.memory_bytes, [])


def start_engine(settings: EngineSettings, meeting: Meeting | None = None) -> StartedEngine:
    arguments, probed, chunk_size = _prepare(settings, meeting)
    layout, place = settings.layout, settings.place
    config = configure(arguments, chunk_size, place=place)
    host = host_cache.size_for(settings, config)
    try:
        if host.bytes:
            config = configure(arguments, chunk_size, host_cache_bytes=host.bytes, place=place)
        core = _build(config, settings)
    except Exception as error:
        if host.bytes and not isinstance(error, StartupError):
            raise HostCacheError(str(error) or type(error).__name__) from error
        raise

    require_tasks(config.model_config, core.get_supported_tasks())
    grammar_caches.keep_apart(core.structured_output_manager)

    model = fingerprint(arguments)
    chunk_size = min(chunk_size, config.scheduler_config.max_num_batched_tokens)
    warnings = [probed.warning] if probed.warning and not settings.chunk_size else []
    if chunk_size < (settings.chunk_size or 0):
        warnings.append(f"--max-num-batched-tokens lowers the chunk size to {chunk_size}.")
    if host.why_not:
        warnings.append(f"It has no host cache: {host.why_not}.")
    if layout.copies > 1 and config.model_config.is_moe:
        warnings.append("It holds all the experts. --enable-expert-parallel would share them out.")
    if current_platform.is_cuda():
        warnings += device.missing_kernels()
    steady_decode = settings.steady_decode and config.model_config.runner_type == "generate"
    adapters = Adapters(core) if config.lora_config else None
    core.scheduler.pace(
        settings.targets, chunk_size, model, steady_decode, adapters, place.rank, layout.ranks
    )
    lockstep = None
    if meeting and layout.ranks > 1:
        lockstep = Lockstep(core, meeting.exchange(layout.ranks))
    if settings.speech:
        core.scheduler.listener = Listener(core.model_executor)
    calibrate(core, lockstep)
    ready = EngineReady(
        pid=os.getpid(),
        model=model,
        max_model_len=config.model_config.max_model_len,
        device=probed.name,
        memory_bytes=probed.memory_bytes,
        warnings=warnings,
        dtype=str(config.model_config.dtype).removeprefix("torch."),
        media_tokens=min(
            core.scheduler.max_num_encoder_input_tokens,
            core.scheduler.encoder_cache_manager.cache_size,
        ),
        host_cache_bytes=core.scheduler.host_cache.bytes if host.bytes else 0,
    )
    return StartedEngine(core, core.scheduler, ready, lockstep)


def _build(config: VllmConfig, settings: EngineSettings) -> EngineCore:
    mrope.configure(config, settings.token_major_mrope)
    numa.bind(config)
    executor = tapped(config) if settings.speech else Executor.get_class(config)
    with connectors.starting_apart(config):
        return EngineCore(
            config,
            executor,
            collect_stats=True,
            executor_fail_callback=fatal.exit_on_rank_death,
        )


class _PacedEngineArgs(AsyncEngineArgs):
    """Sizes a step's token budget to hold a chunk beside every stream's decode and drafts.

    Relies on `create_engine_config` calling these two methods, in this order.
    """

    chunk_size = 0
    repository = ""
    """The model as it was named. Offline, `model` becomes a folder in the cache."""
    stock_step_tokens = 0
    _drafts = 0

    def create_speculative_config(self, **targets: object) -> SpeculativeConfig | None:
        self._pin_drafter()
        config = super().create_speculative_config(**targets)
        self._drafts = config.num_speculative_tokens if config else 0
        return config

    def _pin_drafter(self) -> None:
        """vLLM would load a drafter that is part of the model, such as MTP's, from `main`."""
        given = self.speculative_config or {}  # type: ignore[has-type]
        drafter = self.spec_model or given.get("model")
        if (given or self.spec_method) and drafter in (None, self.repository):
            revisions = {"revision": self.revision, "code_revision": self.code_revision}
            self.speculative_config = revisions | given

    def _set_default_max_num_seqs_and_batched_tokens_args(
        self, usage: UsageContext, model: ModelConfig, parallel: ParallelConfig
    ) -> None:
        given: int | None = self.max_num_batched_tokens  # type: ignore[has-type]
        super()._set_default_max_num_seqs_and_batched_tokens_args(usage, model, parallel)
        self.stock_step_tokens = self.max_num_batched_tokens  # type: ignore[has-type]
        if given is not None:
            return
        prefill = self.chunk_size
        if model.is_multimodal_model and (model.is_mm_prefix_lm or self.disable_chunked_mm_input):
            # A media item must fit in one step, and vLLM's own default is large enough for that.
            prefill = max(prefill, self.stock_step_tokens)
        if not self.enable_chunked_prefill:
            prefill = max(prefill, model.max_model_len)
        self.max_num_batched_tokens = prefill + self.max_num_seqs * (1 + self._drafts)


def configure(
    arguments: Namespace,
    chunk_size: int,
    chunked: bool | None = None,
    host_cache_bytes: int = 0,
    place: Place = Place(),  # noqa: B008
) -> VllmConfig:
    """With `chunked` unset, vLLM chunks all prompts but those of encoders, and mean pooling."""
    engine_args = _PacedEngineArgs.from_cli_args(copy.deepcopy(arguments))
    engine_args.chunk_size, engine_args.repository = chunk_size, arguments.model
    engine_args.enable_chunked_prefill = chunked
    if host_cache_bytes:
        engine_args.kv_transfer_config = host_cache.connector_for(host_cache_bytes)
    # Paceline orders the queue itself, by priority among other things.
    engine_args.scheduling_policy = "fcfs"
    # Each request carries its processed media in full, so the engine needs no cache of them.
    engine_args.mm_processor_cache_gb = 0
    # vLLM's GPU worker times its steps with CUDA events only when this is set.
    engine_args.enable_logging_iteration_details = current_platform.is_cuda_alike()
    layout = vllm_arguments.layout_of(arguments)
    place_arguments(engine_args, layout, place)
    if engine_args.distributed_executor_backend is None and layout.devices > 1:
        engine_args.distributed_executor_backend = "mp" if layout.rank_devices > 1 else "uni"

    config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    place_config(config.parallel_config, layout, place)
    tasks_of(config.model_config)
    scheduler = config.scheduler_config
    if faults := scheduler_faults(config):
        raise StartupError(*faults)
    if engine_args.enable_chunked_prefill and not scheduler.enable_chunked_prefill:
        # The model turned chunking off after the step was sized, and a whole prompt must fit in it.
        return configure(arguments, chunk_size, False, host_cache_bytes, place)
    if config.model_config.is_multimodal_model:
        # vLLM derives these from the step's budget, and a small chunk must not refuse large media.
        encoder_tokens = max(scheduler.max_num_batched_tokens, engine_args.stock_step_tokens)
        scheduler.max_num_encoder_input_tokens = encoder_tokens
        scheduler.encoder_cache_size = engine_args.encoder_cache_size or encoder_tokens
    scheduler.scheduler_cls = AsyncPacedScheduler if scheduler.async_scheduling else PacedScheduler
    return config
