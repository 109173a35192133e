import pytest

from scheduler.gateway.jitter import JitterMeter
from scheduler.tuning import TUNING
from tests.scheduler.support import admission_over, report

BACKLOG = {"decodes": 50, "running": 50, "backlog_tokens": 50_000, "backlog": [(9000, 2500)]}


def test_the_meter_sees_a_delay_on_the_way_and_not_a_long_step_or_another_clock():
    meter = JitterMeter()
    for sent_ms, now_ms in (9000, 0), (9020, 20), (9100, 100), (9120, 127), (9140, 140):
        meter.observe("a", sent_ms, now_ms)
        meter.observe("b", now_ms - 500, now_ms)
    assert meter.take_peak_ms(140) == 7
    assert meter.take_peak_ms(1e9) is None


def test_the_meter_does_not_compare_across_a_long_silence():
    meter = JitterMeter()
    meter.observe("a", 0, 0)
    meter.observe("a", 3_600_000, 3_600_040)
    assert meter.take_peak_ms(1e9) is None


@pytest.mark.parametrize(
    ("peaks_ms", "step_ms"),
    [
        pytest.param([], 50, id="none"),
        pytest.param([1, 4], 44, id="rises at once"),
        pytest.param([4] + [0] * TUNING.jitter_half_life_peaks, 47, id="falls slowly"),
        pytest.param([30], 35, id="is bounded"),
        pytest.param([4, 2000], 44, id="ignores a stall"),
    ],
)
def test_jitter_is_kept_back_from_a_grant(peaks_ms, step_ms):
    admission = admission_over(a=report(**BACKLOG))
    for peak_ms in peaks_ms:
        admission.jittered(peak_ms)
    admission.report("a", report(sequence=2, **BACKLOG), 20)
    assert admission.grant("a", 20).step_ms == pytest.approx(step_ms)
    assert admission.ranks()[0].gap_ms == 50
