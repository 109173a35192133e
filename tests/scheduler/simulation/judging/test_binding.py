from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.binding import bound_by
from scheduler.simulation.judging.capacity import Scenario, Trial
from scheduler.simulation.workload import Request, Workload
from scheduler.targets import Targets
from tests.scheduler.support import H100


def test_bursts_that_a_fleet_has_time_for_are_bound_by_the_first_token_target():
    bursts = Workload([Request(20_000 * (n // 40), 1000, 5) for n in range(120)])
    scenario = Scenario(bursts, [H100], Targets(ttft_ms=400))
    assert bound_by(scenario, Trial(Paceline(), bursts.rate_rps, repeat=False)) == "first_token"
