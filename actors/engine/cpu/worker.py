"""The vLLM worker for the CPU: vLLM's own Triton-free runner, with the missing kernels supplied."""

# This comes first: it replaces torch's streams and events before other modules bind them.
import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip

import gc
import os
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu import sampler
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from actors.engine.cpu import collectives, experts, inputs, layers, limits, sampling, threads

# Relies on the runner looking each of these up in its module at every call, so that rebinding the
# name is enough.
REPLACEMENTS = {
    _cpu_ops: (
        inputs.gather_block_table_cpu,
        inputs.compute_slot_mapping_cpu,
        inputs.prepare_prefill_inputs_cpu,
        inputs.prepare_pos_seq_lens_cpu,
        inputs.prepare_mrope_positions_cpu,
        inputs.combine_sampled_and_draft_tokens_cpu,
        inputs.post_update_cpu,
        inputs.get_prompt_logprobs_token_ids_cpu,
        sampling.gumbel_sample_cpu,
        sampling.apply_logit_bias_cpu,
    ),
    sampler: (sampling.apply_top_k_top_p,),
    layer_utils: (layers.check_cpu_sgl_kernel,),
    cpu_moe: (experts.cpu_prepack_moe_weight, experts.cpu_fused_moe),
    CpuCommunicator: (collectives.all_gatherv, collectives.reduce_scatterv),
}
APPLY_EXPERTS = experts.with_own_experts(cpu_moe.CPUUnquantizedExperts.apply)


def install_kernels() -> None:
    for module, functions in REPLACEMENTS.items():
        for function in functions:
            setattr(module, function.__name__, function)
    cpu_moe.CPUUnquantizedExperts.apply = APPLY_EXPERTS


class CpuWorker(Worker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        limits.refuse_unsupported(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        # vLLM collects garbage several times as it starts, and each time would walk all that has
        # been imported. It freezes the heap itself once it has started.
        gc.freeze()
        install_kernels()
        # The config may have been made in another process.
        current_platform.pre_register_and_update()
        torch.set_num_threads(threads.thread_count(self.parallel_config.local_world_size))
        if threads.should_sleep(self.model_config.runner_type, torch.get_num_threads()):
            threads.sleep_between_operations()
        # Parts of the sampler are wrapped in torch.compile, and would stall the first request.
        torch.compiler.set_stance("force_eager")
        # gloo listens even in a group of one, by default on the address of the host's name.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = StandaloneCPUModelRunner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        free = limits.free_bytes(self.parallel_config.local_world_size)
        limits.check_room_for_weights(self.vllm_config, free)
        # The base class's method would also limit torch to one thread, which suits only a GPU.
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model(load_dummy_weights=load_dummy_weights)
        layers.accelerate(self.model_runner.model)

    def determine_available_memory(self) -> int:
        caches = self.model_runner.get_kv_cache_layer_configs().values()
        # The pool keeps one block back, as the null block.
        longest_request = sum(
            cache.max_memory_usage_bytes(self.vllm_config) + cache.spec.page_size_bytes
            for cache in caches
        )
        requested = self.cache_config.kv_cache_memory_bytes
        ranks = self.parallel_config.local_world_size
        return limits.kv_cache_bytes(requested, longest_request, limits.free_bytes(ranks) // ranks)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Runs one token, so that no request waits for numba to compile or load the kernels."""
        # Relies on `_dummy_run` going through every layer, and writing to no KV block.
        self.model_runner._dummy_run(1)
        return CompilationTimes(language_model=0.0, encoder=0.0)
