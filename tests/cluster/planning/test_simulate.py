import dataclasses
import json

import pytest
import typer
from typer.testing import CliRunner

from cluster.planning.profiles import A100_40, H100, ProfileError, export_profile, parse_fleet
from cluster.planning.simulate import simulate
from tests.scheduler.support import conversations

REPLICA = {"id": "a", "device": "H100", "memory_bytes": 85 * 10**9} | dataclasses.asdict(H100)


@pytest.fixture
def run(tmp_path):
    requests = conversations(0, 60, rate_rps=40, longest=30_000, output=20).requests
    rows = [f"{r.arrival_ms},{r.prompt_tokens},{r.output_tokens}" for r in requests]
    trace = tmp_path / "trace.csv"
    trace.write_text("\n".join(["time_ms,input,output", *rows]))
    app = typer.Typer()
    app.command()(simulate)
    return lambda *flags: CliRunner().invoke(app, [str(trace), "--fleet=1xh100", *map(str, flags)])


def test_by_default_it_compares_paceline_with_each_router(run):
    result = run()
    assert result.exit_code == 0
    for name in "paceline", "lmetric", "token-load", "cache-aware", "two-choices", "60 requests":
        assert name in result.stdout


def test_the_capacity_that_it_prints_is_a_rate_that_it_sustains(run):
    found = json.loads(run("--policy=paceline", "--capacity", "--json").stdout)
    at, above = (
        json.loads(run("--policy=paceline", "--rate", found["capacity_rps"] * n, "--json").stdout)
        for n in (1, 3)
    )
    assert at["attainment"] >= 0.99 > above["attainment"]
    assert len(at["attainment_by_tenth"]) == 10


def test_it_draws_attainment_against_rate(run, tmp_path):
    assert run("--policy=lmetric", "--plot", tmp_path / "plot.svg").exit_code == 0
    assert "lmetric" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--policy=best"], "no policy 'best'"),
        (["--fleet=8xb200"], "not a built-in profile"),
        (["--fleet=0xh100"], "1 to 1024 replicas"),
        (["--rate=5", "--capacity"], "not both"),
        (["--rate=nan"], "above 0"),
        (["--plot=out.doc"], "ends in .png"),
        (["missing.csv"], "missing.csv: it cannot be read"),
    ],
)
def test_bad_input_gets_one_message_that_names_it(run, flags, cause):
    result = run(*flags)
    assert result.exit_code != 0
    assert cause in result.stderr


def test_an_exported_profile_joins_a_fleet(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(export_profile(REPLICA)))
    mine = dataclasses.replace(H100, name=str(path))
    assert parse_fleet(f"2x{path}, A100-40") == [mine, mine, A100_40]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version"),
        ({"total_blocks": 0}, "total_blocks"),
        ({"step_time": {}}, "base"),
    ],
)
def test_a_bad_profile_is_refused_by_field(tmp_path, change, cause):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(export_profile(REPLICA) | change))
    with pytest.raises(ProfileError, match=cause):
        parse_fleet(str(path))
