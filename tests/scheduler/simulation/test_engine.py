from dataclasses import replace

import numpy as np
import pytest

from cluster.planning.profiles import H100
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.judging.scoring import Score
from scheduler.simulation.paced import PacedEngine
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.stock import StockEngine, StockSettings
from scheduler.simulation.replica import SimulatedReplica
from scheduler.simulation.workload import Request, Workload
from scheduler.targets import Targets
from tests.scheduler.support import conversations


@pytest.mark.parametrize("gap_ms", [50, 7.3])
def test_skipping_decode_steps_changes_nothing(monkeypatch, gap_ms):
    fleet = [replace(H100, total_blocks=300)] * 2
    scenario = Scenario(conversations(0, 150, output=600), fleet, Targets(gap_ms))

    def outcome():
        score = scenario.run(Routed("token-load", {"h100": StockSettings(512)}), 4)
        assert score.preemptions
        jobs = [(j.first_token_ms, j.last_token_ms, j.slow_gaps, j.generated) for j in score.jobs]
        return jobs, score.gaps, score.preemptions

    skipping = outcome()
    monkeypatch.setattr(StockEngine, "skip_decode_steps", lambda *_: None)
    assert skipping == outcome()
    assert sum(skipping[1].values()) == sum(r.output_tokens - 1 for r in scenario.workload.requests)


def test_the_pacer_is_told_noisy_step_times_two_steps_late():
    score = Score(Workload([Request(0, 100, 500)]), [H100], Targets())
    engine, told, took_ms = PacedEngine(H100, 128, score, 0, Targets()), [], []
    # Calibration ends on decodes, so that no chunk goes untimed.
    assert [timing.args[0].prefill_tokens for timing in engine._untimed] == [0, 0]
    engine.pacer.observe = lambda *timing: told.append(timing)
    engine.add(score.jobs[0])
    while score.open:
        took_ms.append(SimulatedReplica([engine]).begin_step(0))
        engine.end_step()
    assert [ms for _, ms in told] == took_ms[:-2]
    noise = [ms / H100.step_time.step_ms(shape) for shape, ms in told]
    assert np.std(noise) == pytest.approx(0.03, rel=0.15)
