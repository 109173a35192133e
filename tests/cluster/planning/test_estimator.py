import pickle
import random

import numpy as np
import pytest

from benchmarks.harness.devices import DENSE_A100, DEVICES
from cluster.planning import checkpoint
from cluster.planning.estimator import Estimator
from cluster.planning.flags import EngineFlags
from scheduler.step_time import StepShape, attention_pairs
from tests.rays import lacking


@pytest.fixture(autouse=True)
def needs_the_estimator():
    if not checkpoint.installed():
        lacking("aiconfigurator-core is not installed")


@pytest.mark.parametrize(
    ("device", "decodes_ms", "chunks_ms"),
    [
        (DEVICES["dense"], (6.4, 8.7, 21), (9.1, 14, 46)),
        (DEVICES["moe"]._replace(gpu="h100"), (4.7, 21, 34), (25, 30, 47)),
        (DEVICES["sliding"], (3.1, 6.9, 14), (7.6, 14, 30)),
        (DEVICES["mamba"], (11, 15, 32), (14, 27, 92)),
    ],
    ids=DEVICES,
)
def test_devices_have_the_documented_step_times(device, decodes_ms, chunks_ms):
    step_ms = device.profile.step_time.step_ms
    decodes = [StepShape(0, n, 1024 * n) for n in (1, 32, 256)]
    chunks = [StepShape(n, 8, 8192, attention_pairs(0, n)) for n in (64, 512, 2048)]
    assert list(map(step_ms, decodes)) == pytest.approx(decodes_ms, rel=0.035)
    assert list(map(step_ms, chunks)) == pytest.approx(chunks_ms, rel=0.035)


@pytest.mark.parametrize("device", [*DEVICES.values(), DENSE_A100], ids=[*DEVICES, "a100"])
def test_the_tables_follow_the_estimator(device):
    exact = Estimator(device.model, device.gpu, device.flags)
    curve, rng = device.profile.step_time, random.Random(0)
    errors = []
    for _ in range(2000):
        chunks = rng.choice([0, 1, 1, 2, 4])
        each, start = int(2 ** rng.uniform(2, 11)), rng.choice([0, int(2 ** rng.uniform(6, 16))])
        decodes, context = int(2 ** rng.uniform(0, 9)), int(2 ** rng.uniform(6, 14))
        decodes *= not chunks or rng.random() < 0.8
        pairs = chunks * attention_pairs(start, each)
        shape = StepShape(chunks * each, decodes, decodes * context, pairs)
        exact_ms = exact.step_ms(chunks * each, start, decodes, context, chunks)
        errors.append(curve.step_ms(shape) / exact_ms - 1)
    assert abs(np.mean(errors)) < 0.005
    assert np.mean(np.abs(errors)) < 0.015
    assert np.quantile(np.abs(errors), 0.99) < 0.08


def test_a_profile_survives_pickling():
    profile = DEVICES["dense"].profile
    assert pickle.loads(pickle.dumps(profile)) == profile


def test_the_benchmarks_devices_keep_the_caches_that_their_peers_were_tuned_on():
    blocks = [device.profile.total_blocks for device in (*DEVICES.values(), DENSE_A100)]
    assert blocks == [24608, 46682, 156690, 90142, 24637]


def kv_tokens(model, gpu="h100", **flags):
    return Estimator(model, gpu, EngineFlags(**flags)).kv_tokens()


def test_fp8_weights_have_a_16_bit_cache_unless_a_flag_or_the_checkpoint_says_otherwise():
    model, declared = "Qwen/Qwen3-32B-FP8", "Qwen/Qwen3-32B-FP8-Static-PerTensor"
    share = {"gpu_memory_utilization": 0.92}
    assert kv_tokens(model, **share) == kv_tokens(declared, kv_cache_dtype="float16", **share)
    assert kv_tokens(model, **share) == 149_883
    assert (
        kv_tokens(model, kv_cache_dtype="fp8", **share) == kv_tokens(declared, **share) == 299_767
    )


def test_the_cache_type_changes_the_time_of_a_step_too():
    wide, narrow = (
        Estimator("Qwen/Qwen3-32B-FP8", "h100", EngineFlags(kv_cache_dtype=dtype))
        for dtype in ("auto", "fp8")
    )
    assert wide.step_ms(0, 0, 64, 8192) > 1.2 * narrow.step_ms(0, 0, 64, 8192)


def test_by_default_the_cache_takes_all_memory_but_a_margin():
    model, token_bytes = "Qwen/Qwen3-0.6B", 28 * 2 * 8 * 128 * 2
    fixed = kv_tokens(model, enable_extensible_kv_cache=False)
    assert fixed == kv_tokens(model, gpu_memory_utilization=0.92)
    assert kv_tokens(model) == kv_tokens(model, gpu_memory_utilization=1)
    assert kv_tokens(model) - fixed == pytest.approx((0.08 * 80 - 1) * 2**30 / token_bytes, abs=1)


def test_weights_that_are_quantized_as_they_load_leave_their_room_to_the_cache():
    assert kv_tokens("Qwen/Qwen3-32B", quantization="fp8") == kv_tokens("Qwen/Qwen3-32B-FP8")


@pytest.mark.parametrize(
    ("model", "gpus", "token_bytes"),
    [
        # Latent attention keeps one vector of 576 in each of 61 layers, whole on every GPU.
        ("deepseek-ai/DeepSeek-V3", 8, 61 * 576 * 2),
        # Only 6 of its 52 layers attend, each with 2 heads of 128.
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 1, 6 * 2 * 2 * 128 * 2),
    ],
)
def test_a_token_takes_the_bytes_that_the_architecture_gives_it(model, gpus, token_bytes):
    tokens = kv_tokens(model, "h200", tensor_parallel_size=gpus, kv_cache_memory_bytes=10**10)
    assert tokens == 10**10 // token_bytes
