import pickle
import random

import numpy as np
import pytest

from benchmarks.harness.devices import DENSE_A100, DEVICES
from cluster.planning import estimator
from cluster.planning.estimator import Estimator
from scheduler.step_time import StepShape, attention_pairs
from tests.rays import lacking


@pytest.fixture(autouse=True)
def needs_the_estimator():
    if not estimator.installed():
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
    exact, curve, rng = Estimator(*device), device.profile.step_time, random.Random(0)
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
