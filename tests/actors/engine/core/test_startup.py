from types import SimpleNamespace

import pytest
import torch

from actors.config.settings import EngineSettings, StartupError
from actors.engine import arguments, refusals
from actors.engine.core import calibration, device, startup
from benchmarks.harness.servers import modelled_flags
from cluster.config import DEFAULT_MODEL
from scheduler.targets import Targets
from scheduler.worker.calibration import Round
from scheduler.worker.sizing import chunk_size_for

pytestmark = pytest.mark.engine

MIB = 2**20


@pytest.fixture
def card(monkeypatch):
    """Puts a card in the machine, as far as the probe can tell."""

    def insert(name, total_memory):
        def properties(_index):
            if total_memory is None:
                raise RuntimeError("CUDA driver initialization failed")
            return SimpleNamespace(name=name, total_memory=total_memory)

        monkeypatch.setattr(device, "current_platform", SimpleNamespace(is_cpu=lambda: False))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)

    return insert


def settings(chunk_size=None):
    flags = modelled_flags(instant=True, host_ms=0)
    return EngineSettings(DEFAULT_MODEL, flags, Targets(ttft_ms=5000), 1, 1, chunk_size, True, None)


@pytest.mark.parametrize(
    ("name", "total_memory", "chunk_size"),
    [
        ("NVIDIA H200", 143_771 * MIB, 8192),
        ("NVIDIA H100 80GB HBM3", 81_559 * MIB, 8192),
        ("NVIDIA A100-SXM4-80GB", 81_920 * MIB, 8192),
        ("NVIDIA A100-SXM4-40GB", 40_326 * MIB, 4096),
        ("NVIDIA L40S", 46_068 * MIB, 4096),
        ("NVIDIA A10", 23_028 * MIB, 2048),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 40_192 * MIB, 4096),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9_984 * MIB, 2048),
    ],
)
def test_chunk_size_follows_what_the_card_reports(card, name, total_memory, chunk_size):
    card(name, total_memory)
    found = device.probe(gpus=1, node_share=1)
    assert (found.name, chunk_size_for(found.memory_bytes)) == (name, chunk_size)


def test_an_a100_80_s_engine_schedules_a_chunk_of_8192_beside_its_decodes(card):
    card("NVIDIA A100-SXM4-80GB", 81_920 * MIB)
    engine = startup.start_engine(settings())
    engine.scheduler.pacer.timer.targets = Targets(gap_ms=5000)
    (stream,) = calibration._synthetic_requests(engine.core, Round(1, 8, 8, 100), "stream")
    (long,) = calibration._synthetic_requests(engine.core, Round(1, 20_000, 8192, 1), "long")
    engine.core.add_request(stream)
    engine.core.step_fn()
    engine.core.add_request(long)
    assert engine.scheduler.schedule().num_scheduled_tokens == {"stream-0": 1, "long-0": 8192}


def test_a_failed_probe_warns_and_an_explicit_size_wins(card):
    card("?", None)
    guessed = startup.start_engine(settings())
    assert guessed.scheduler.pacer.chunk_size == 2048
    assert "--chunk-size" in guessed.ready.warnings[0]
    card("NVIDIA H200", 143_771 * MIB)
    assert startup.start_engine(settings(chunk_size=300)).scheduler.pacer.chunk_size == 300


def test_a_worker_that_was_given_a_gpu_does_not_fall_back_to_cpu(monkeypatch):
    monkeypatch.setattr(device, "current_platform", SimpleNamespace(is_cpu=lambda: True))
    with pytest.raises(StartupError, match="CUDA cannot see it"):
        device.probe(gpus=1, node_share=1)


def test_a_cpu_replica_counts_its_share_of_the_memory(monkeypatch):
    monkeypatch.setattr(device.resources, "memory_bytes", lambda: 100 * 10**9)
    assert device.probe(gpus=0, node_share=0.5).memory_bytes == 50 * 10**9


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--max-modl-len", "5"], "--max-modl-len"),
        (["--dtype", "float7"], "--dtype"),
        (["--nnodes", "2", "--node-rank", "1"], "--node-rank cannot be used: .* first node"),
        (["--enable-elastic-ep"], "replaced together"),
        (["--no-enable-chunked-prefill"], "chunked-prefill cannot be used"),
        (["--long-prefill-token-threshold", "512"], "--gap-ms"),
        (["--enable-auto-tool-choice"], "--tool-call-parser"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(flags, named):
    with pytest.raises(StartupError, match=named):
        arguments.parse(DEFAULT_MODEL, flags)


def test_every_refused_flag_is_one_that_vllm_has():
    names = vars(arguments.parse(DEFAULT_MODEL, []))
    for starts in refusals.UNSUPPORTED.values():
        assert all(any(name.startswith(start) for name in names) for start in starts)
