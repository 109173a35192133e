"""When the platform applies, its defaults, and what it refuses."""

import subprocess

import pytest
import torch
import vllm.platforms
from vllm.config import CompilationMode, ParallelConfig, SchedulerConfig, VllmConfig
from vllm.model_executor.models import registry
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from actors.engine.cpu import NO_GPUS, WORKER, detect, limits, worker
from actors.engine.cpu.limits import GIB
from actors.engine.cpu.platform import PortableCpuPlatform


class OwnExecutor(UniProcExecutor):
    pass


def test_the_platform_yields_to_any_of_vllms_own(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    probes = {"tpu": lambda: 1 / 0, "cuda": lambda: None}
    monkeypatch.setattr(vllm.platforms, "builtin_platform_plugins", probes)
    assert detect().endswith(".PortableCpuPlatform")
    probes["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    assert detect() is None


@pytest.mark.parametrize("hidden", [NO_GPUS, ""])
def test_the_platform_applies_beside_a_gpu_that_is_hidden(monkeypatch, hidden):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    probes = vllm.platforms.builtin_platform_plugins
    monkeypatch.setitem(probes, "cuda", lambda: "vllm.platforms.cuda.CudaPlatform")
    chosen = vllm.platforms.resolve_current_platform_cls_qualname()
    assert chosen.endswith(".PortableCpuPlatform")
    monkeypatch.setitem(probes, "cpu", lambda: "vllm.platforms.cpu.CpuPlatform")
    assert detect() is None


@pytest.mark.parametrize(
    ("capabilities", "dtype"),
    [
        ({"avx2": True, "avx512_bf16": False}, torch.float32),
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"bf16": True}, torch.bfloat16),
    ],
)
def test_bfloat16_is_the_default_only_where_it_is_native(monkeypatch, capabilities, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert PortableCpuPlatform().supported_dtypes[0] == dtype


def test_the_defaults_are_eager_and_in_one_process():
    config = VllmConfig()
    assert config.compilation_config.mode == CompilationMode.NONE
    assert config.parallel_config.distributed_executor_backend == "uni"
    assert config.parallel_config.worker_cls == WORKER
    assert not config.scheduler_config.async_scheduling
    assert config.cache_config.block_size == 16


def test_a_callers_own_classes_are_left_alone():
    config = VllmConfig(
        parallel_config=ParallelConfig(
            worker_cls="own.Worker", distributed_executor_backend=OwnExecutor
        ),
        scheduler_config=SchedulerConfig.default_factory(
            scheduler_cls="own.Scheduler", async_scheduling=True
        ),
    )
    assert config.parallel_config.worker_cls == "own.Worker"
    assert config.parallel_config.distributed_executor_backend is OwnExecutor
    assert config.scheduler_config.scheduler_cls == "own.Scheduler"
    assert config.scheduler_config.async_scheduling


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"head_size": 72}, "head_size"),
        ({"block_size": 8}, "block_size"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"has_sink": True}, "sinks"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
    ],
)
def test_attention_that_the_kernels_lack_is_refused_by_name(change, reason):
    usual = AttentionSelectorConfig(64, torch.float32, "auto", 16)
    assert PortableCpuPlatform.get_attn_backend_cls(None, usual).endswith("PagedAttentionBackend")
    with pytest.raises(ValueError, match=f"cannot run on the CPU: .*{reason}"):
        PortableCpuPlatform.get_attn_backend_cls(None, usual._replace(**change))


def test_a_new_architecture_is_inspected_with_no_second_import_of_vllm(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    PortableCpuPlatform.pre_register_and_update()
    llama = registry.ModelRegistry.models["LlamaForCausalLM"]
    llama.load_model_cls()
    monkeypatch.delattr(subprocess, "Popen")
    assert llama.inspect_model_cls().is_text_generation_model
    assert list(tmp_path.glob("modelinfos/*"))


def test_every_replaced_function_still_exists_in_vllm():
    for module, functions in worker.REPLACEMENTS.items():
        for function in functions:
            assert hasattr(module, function.__name__)


def test_the_default_kv_cache_is_modest_but_holds_the_longest_request():
    assert limits.kv_cache_bytes(None, longest_request=GIB // 4, free=64 * GIB) == GIB
    assert limits.kv_cache_bytes(None, longest_request=3 * GIB, free=64 * GIB) == 3 * GIB
    assert limits.kv_cache_bytes(None, longest_request=GIB // 4, free=GIB) == GIB // 2


def test_a_kv_cache_that_cannot_fit_is_refused():
    assert limits.kv_cache_bytes(4 * GIB, longest_request=GIB, free=4 * GIB) == 4 * GIB
    with pytest.raises(ValueError, match=r"asks for 5\.0 GiB, and 4\.0 GiB is free"):
        limits.kv_cache_bytes(5 * GIB, longest_request=GIB, free=4 * GIB)
