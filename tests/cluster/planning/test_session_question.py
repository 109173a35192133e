import dataclasses
import json

import pytest
import typer
from typer.testing import CliRunner

from cluster.planning.profiles import export_profile
from cluster.planning.simulate import simulate
from tests.cluster.planning.test_simulate import REPLICA
from tests.scheduler.support import SLOW

CONTEXT_TOKENS, TOKEN_BYTES = 10_000, 10_000


@pytest.fixture
def run(tmp_path, monkeypatch):
    """One slow replica, whose device holds three contexts, and whose host cache holds one."""
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{session},{9000 + 700 * session},{CONTEXT_TOKENS + 50 * (turn + 1)},2,"
        f"{turn and CONTEXT_TOKENS + 50 * turn}"
        for session in range(4)
        for turn in range(40)
    ]
    heading = "session,pause_ms,input_tokens,output_tokens,shared_tokens"
    (tmp_path / "turns.csv").write_text("\n".join([heading, *rows]))
    caches = {"total_blocks": 40_000 // 16, "host_cache_tokens": 12_000}
    caches["host_cache_bytes"] = 12_000 * TOKEN_BYTES
    profile = export_profile(REPLICA | caches | {"step_time": dataclasses.asdict(SLOW.step_time)})
    (tmp_path / "slow").write_text(json.dumps(profile))
    app = typer.Typer()
    app.command()(simulate)
    common = ["turns.csv", "--fleet=slow", "--gap-ms=1000", "--ttft-ms=4000", "--minutes=5"]
    return lambda *flags: CliRunner().invoke(app, [*common, *flags])


def answer(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_a_larger_host_cache_carries_more_sessions_and_the_planner_foresees_it(run):
    small = answer(run("--capacity", "--json", "--host-cache=240MB"))
    large = answer(run("--capacity", "--json", "--host-cache=480MB"))
    assert 0 < small["sessions"] < large["sessions"]
    assert small["bound_by"] == "cache"
    assert small["with_more_host_cache"]["sessions"] == large["sessions"]


def test_more_memory_does_not_help_sessions_that_already_fit(run):
    found = answer(run("--sessions=2", "--json"))
    assert (found["sessions"], found["bound_by"], found["attainment"]) == (2, "compute", 1)
    assert found["hit_rate"] > 0.9
    assert found["turns_per_s"] == pytest.approx(2 / 11, rel=0.25)


def test_the_table_has_a_row_for_each_policy_and_says_when_they_are_overloaded(run):
    printed = run("--sessions=12", "--policy=paceline", "--policy=sticky").output
    rows = [line.split()[:2] for line in printed.splitlines()]
    assert ["paceline", "12"] in rows and ["sticky", "12"] in rows
    assert "Under sticky, fewer than 95% of turns are good" in printed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "either --sessions or --capacity"),
        (["--sessions=2", "--rate=3"], "Sessions have no rate"),
        (["--sessions=2", "--host-cache=200"], "a size with its unit"),
        (["--sessions=2", "--max-model-len=4096"], "No session has a first turn within"),
    ],
)
def test_a_question_that_cannot_be_answered_gets_its_cause(run, flags, cause):
    result = run(*flags)
    assert result.exit_code == 1
    assert cause in " ".join(result.output.split())
