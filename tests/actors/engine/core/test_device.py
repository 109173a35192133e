"""A worker uses only a device that is its own, and says what it lacks."""

from types import SimpleNamespace

import pytest
import torch

from actors.config.settings import EngineSettings, StartupError
from actors.engine import arguments
from actors.engine.core import device, startup
from cluster.config import DEFAULT_MODEL
from scheduler.targets import Targets


@pytest.fixture
def cards(monkeypatch):
    """Puts cards in the machine, with these parts of their memory taken."""

    def insert(*taken, name="NVIDIA H100"):
        card = SimpleNamespace(name=name, total_memory=80 * 2**30)
        monkeypatch.setattr(device, "current_platform", SimpleNamespace(is_cpu=lambda: False))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(
            torch.cuda, "device_memory_used", lambda index: taken[index] * card.total_memory
        )

    return insert


def test_a_replica_does_not_take_the_rest_of_a_gpu_that_another_program_uses(cards):
    cards(0.01, 0.25)
    settings = EngineSettings(DEFAULT_MODEL, ["-tp", "2"], Targets(), 2, 1, None, True, None)
    with pytest.raises(StartupError, match=r"holds 25% .* --gpu-memory-utilization, below 0\.75"):
        startup.start_engine(settings)


def test_a_stated_share_an_idle_card_and_a_mig_slice_are_let_through(cards):
    def faults(*flags):
        try:
            return device.require_stated_share(arguments.parse(DEFAULT_MODEL, flags), range(1))
        except StartupError as error:
            return error

    cards(0.5)
    assert faults()
    assert not faults("--gpu-memory-utilization", "0.4")
    assert not faults("--kv-cache-memory-bytes", "4G")
    cards(0.02)
    assert not faults()
    cards(0.5, name="NVIDIA H100 80GB HBM3 MIG 1g.10gb")
    assert not faults()


def test_a_worker_with_no_gpu_from_ray_never_runs_on_one(cards):
    cards(0)
    with pytest.raises(StartupError, match="no GPU from Ray"):
        device.probe(gpus=0, node_share=1)


@pytest.mark.parametrize("found", [True, False])
def test_the_operator_is_told_when_flashinfer_is_off(monkeypatch, found):
    monkeypatch.setattr(device, "has_flashinfer", lambda: found)
    assert ("FlashInfer" in "".join(device.missing_kernels())) is not found
