"""The sessions and the fleet of the `agents` benchmarks."""

from dataclasses import replace

from benchmarks.harness.devices import Device
from benchmarks.harness.workloads import trace_path
from cluster.planning.traces.collector import Served
from cluster.planning.traces.sessions import load_sessions
from scheduler.simulation.judging.carrying import SessionScenario
from scheduler.targets import Targets

SESSIONS = "agent_sessions.csv.gz"
DEVICE = Device("Qwen/Qwen3-30B-A3B", "h100", 2)
REPLICAS, HOST_BYTES, LOAD_BYTES_PER_MS = 4, 1e12, 50e6
LONGEST_TOKENS, LONGEST_PAUSE_MS = 131_072, 300_000
TARGETS = Targets(gap_ms=50, ttft_ms=2000)


def scenario() -> SessionScenario:
    traces = load_sessions([trace_path(SESSIONS)], Served(LONGEST_TOKENS), LONGEST_PAUSE_MS)
    profile = DEVICE.profile
    assert profile.token_bytes
    profile = replace(
        profile,
        host_tokens=int(HOST_BYTES / REPLICAS / profile.token_bytes),
        load_token_ms=profile.token_bytes / LOAD_BYTES_PER_MS,
    )
    return SessionScenario(traces.workload, [profile] * REPLICAS, TARGETS)
