import dataclasses
import json
import re

import pytest
import typer
from typer.testing import CliRunner

from cluster.planning import checkpoint, output
from cluster.planning.profiles import H100, ProfileError, export_profile, load_profile
from cluster.planning.simulate import simulate
from tests.rays import lacking
from tests.scheduler.support import SLOW, WIDE, conversations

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


@pytest.fixture
def run_slow(run, tmp_path, monkeypatch):
    """On devices so slow that a capacity takes few steps."""
    monkeypatch.chdir(tmp_path)
    slower = dataclasses.replace(SLOW.step_time, prefill_token_ms=1.2)
    for name, step_time in ("slow", SLOW.step_time), ("slower", slower):
        profile = export_profile(REPLICA | {"step_time": dataclasses.asdict(step_time)})
        (tmp_path / name).write_text(json.dumps(profile))
    flags = "--fleet=slow", "--gap-ms=1000", "--ttft-ms=10000"
    return lambda *more: run(*flags, *more)


@pytest.fixture
def run_model(run):
    if not checkpoint.installed():
        lacking("aiconfigurator-core is not installed")
    return lambda model, *flags: run("--model", model, "--policy=paceline", *flags)


def test_by_default_it_compares_paceline_with_each_router(run):
    result = run()
    assert result.exit_code == 0
    for name in "paceline", "lmetric", "token-load", "cache-aware", "two-choices", "60 requests":
        assert name in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert re.search(r"TTFT ms +gap ms", result.stdout)
    assert "generic 8B model" in result.stdout and "not measured" in result.stdout
    assert "may be a burst" in result.stdout


def test_a_short_traces_capacity_is_measured_on_two_minutes_and_is_within_the_limit(run_slow):
    found = json.loads(run_slow("--policy=paceline", "--first=20", "--capacity", "--json").stdout)
    assert 0 < found["capacity_rps"] <= found["limit_rps"]
    assert found["attainment"] >= 0.99 and found["refused"] == 0
    assert "The trace was repeated, with fresh prefixes, to last 120 s." in found["notes"]
    released = {"kind", "fleet", "requests", "policy", "settings", "rate_rps", "preemptions"}
    assert released | {"attainment_by_tenth", "ttft_ms", "results"} <= set(found)
    assert 0 < found["gap_ms"]["p50"] <= found["gap_ms"]["p99"] <= 1000


def test_size_lists_the_kinds_of_device_with_the_fewest_replicas_first(run_slow):
    flags = "--size", "--fleet=slower,slow", "--rate=1", "--json"
    found = json.loads(run_slow(*flags).stdout)
    fast, slow = found["results"]
    assert found["replicas"] == fast["replicas"] < slow["replicas"]
    assert (fast["fleet"], slow["fleet"]) == (
        f"{fast['replicas']}xslow",
        f"{slow['replicas']}xslower",
    )


def test_size_says_when_no_fleet_meets_the_targets(run_slow):
    result = run_slow("--size", "--gap-ms=100", "--first=5", "--rate=0.01", "--policy=lmetric")
    assert result.exit_code == 1
    assert "Relax --gap-ms" in result.stderr


def test_a_model_is_named_with_the_source_of_its_step_times(run_model):
    flags = "--tensor-parallel-size=2", "--fleet=2xH200", "--first=5", "--json"
    found = json.loads(run_model("qwen/qwen3-32b", *flags).stdout)
    assert (found["model"], found["replicas"], found["gpus"]) == ("Qwen/Qwen3-32B", 2, 4)
    assert "aiconfigurator-core" in found["step_times"]["h200"]
    assert (found["max_model_len"], found["not_modelled"]) == ({"h200": 40_960}, [])


def test_a_local_folder_is_planned_from_its_config(run_model, tmp_path):
    def ttft_ms(layers):
        config = {
            "architectures": ["LlamaForCausalLM"],
            "num_hidden_layers": layers,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "vocab_size": 32000,
            "max_position_embeddings": 30_720,
        }
        (folder := tmp_path / f"llama {layers}").mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        found = json.loads(run_model(folder, "--rate=5", "--first=5", "--json").stdout)
        assert any("context is 30,720" in note for note in found["notes"])
        return found["ttft_ms"]["p50"]

    assert ttft_ms(32) > 2 * ttft_ms(8)


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", [], "nearest are meta-llama/Meta-Llama-3.1-8B,"),
        ("Qwen3-32", [], "nearest are Qwen/Qwen3-32B,"),
        ("Qwen/Qwen3-8B", ["--fleet=2xh-200"], "nearest is h200"),
        ("meta-llama/Meta-Llama-3.1-70B", [], "does not fit on 1 h100"),
        ("Qwen/Qwen3-8B", ["--tensor-parallel-size=3"], "on 3 h100: num_heads 32 should be div"),
        ("nvidia/Qwen3.6-27B-NVFP4", [], "no timings of this model's GEMM kernels"),
        (".", [], "no config.json"),
    ],
)
def test_a_model_that_cannot_be_planned_gets_its_cause(run_model, model, flags, cause):
    result = run_model(model, *flags)
    assert result.exit_code == 1
    assert cause in result.stderr


@pytest.mark.parametrize(("config", "cause"), [("{", "is not JSON"), ("{}", "no 'architectures'")])
def test_a_broken_config_gets_its_cause(run_model, tmp_path, config, cause):
    (tmp_path / "config.json").write_text(config)
    assert cause in run_model(tmp_path).stderr


def test_size_goes_on_without_a_gpu_that_is_too_small(run_model):
    flags = "--size", "--fleet=l40s,h200", "--rate=0.05", "--first=6", "--json"
    found = json.loads(run_model("Qwen/Qwen3-32B", *flags).stdout)
    assert [result["fleet"].partition("x")[2] for result in found["results"]] == ["h200"]
    assert any("does not fit on 1 l40s" in note for note in found["notes"])


def test_without_the_estimator_a_model_says_what_to_install(run, monkeypatch):
    monkeypatch.setattr(checkpoint, "installed", lambda: False)
    assert "pip install 'aiconfigurator-core" in run("--model=Qwen/Qwen3-8B").stderr


def test_it_draws_attainment_against_rate(run_slow, tmp_path):
    assert run_slow("--policy=lmetric", "--plot", tmp_path / "plot.svg").exit_code == 0
    assert "lmetric" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--policy=best"], "no policy 'best'"),
        (["--fleet=8xb200"], "not a built-in profile"),
        (["--fleet=0xslow"], "1 to 1024 replicas"),
        (["--rate=5", "--capacity"], "not both"),
        (["--size", "--capacity"], "not both"),
        (["--policy=split"], "two replicas or more"),
        (["--policy=split", "--size"], "tuned for one fleet"),
        (["--gpus=8"], "needs --model"),
        (["--gpus=8", "--rate=3"], "leave --rate out"),
        (["--tensor-parallel-size=2"], "needs --model"),
        (["--rate=nan"], "above 0"),
        (["--plot=out.doc"], "ends in .png"),
        (["missing.csv"], "missing.csv: it cannot be read"),
    ],
)
def test_bad_input_gets_one_message_that_names_it(run, flags, cause):
    result = run(*flags)
    assert result.exit_code != 0
    assert cause in result.stderr


def test_an_exported_profile_joins_a_fleet(run, tmp_path):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(export_profile(REPLICA)))
    # A replica with no host cache does not say what a token takes in one.
    mine = dataclasses.replace(H100, name=str(path), token_bytes=None)
    assert load_profile(str(path)) == mine
    found = json.loads(run(f"--fleet=2x{path}, A100-40", "--policy=paceline", "--json").stdout)
    assert found["fleet"] == f"2x{path},1xa100-40"
    assert "live replica" in found["step_times"][str(path)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 4}, "version"),
        ({"step_time": REPLICA["step_time"] | {"decode_bends_ms": [-99]}}, "take no time"),
        ({"total_blocks": 0}, "total_blocks"),
        ({"step_time": {}}, "base"),
    ],
)
def test_a_bad_profile_is_refused_by_field(tmp_path, change, cause):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(export_profile(REPLICA) | change))
    with pytest.raises(ProfileError, match=cause):
        load_profile(str(path))


def test_a_profile_keeps_its_curve_and_one_of_version_1_still_loads(tmp_path):
    path, bends = (
        tmp_path / "mine.json",
        {"prefill_bends_ms": (3.0, 1.0), "decode_bends_ms": (2.0,)},
    )
    path.write_text(
        json.dumps(export_profile(REPLICA | {"step_time": REPLICA["step_time"] | bends}))
    )
    assert load_profile(str(path)).step_time == dataclasses.replace(H100.step_time, **bends)
    path.write_text(
        '{"version": 1, "device": "NVIDIA H100", "memory_bytes": 85520809984, "chunk_size": 8192,'
        ' "block_size": 16, "total_blocks": 26250, "max_sequences": 1024, "step_time":'
        ' {"base_ms": 6.9, "prefill_token_ms": 0.02, "decode_ms": 0.025, "context_token_ms": 5e-05,'
        ' "pair_ms": 1.2e-06, "encoder_token_ms": 0.0}}'
    )
    assert load_profile(str(path)) == dataclasses.replace(H100, name=str(path), token_bytes=None)


def test_a_profile_of_several_ranks_has_the_figures_of_one(tmp_path):
    rank = {"total_blocks": 500, "max_sequences": 64, "host_cache_tokens": 1000}
    sums = {"total_blocks": 2000, "host_cache_bytes": 4 * 10**6, "ranks": [rank] * 4}
    replica = REPLICA | sums | {"step_time": dataclasses.asdict(WIDE.step_time)}
    (path := tmp_path / "wide.json").write_text(json.dumps(export_profile(replica)))
    profile = load_profile(str(path))
    assert (profile.ranks, profile.total_blocks, profile.token_bytes) == (4, 500, 1000)
    assert profile.step_time == WIDE.step_time
    assert export_profile(REPLICA | {"ranks": [rank]})["version"] == 2


def test_a_split_is_one_of_the_policies(run):
    found = json.loads(run("--fleet=4xh100", "--policy=split", "--rate=2", "--json").stdout)
    assert found["attainment"] == 1 and "for prefill" in found["settings"]


def test_data_parallelism_is_ranks_for_experts_and_replicas_for_a_dense_model(run_model):
    flags = "--fleet=h200", "--data-parallel-size=2", "--first=5", "--json"
    experts, dense = (
        json.loads(run_model(f"Qwen/Qwen3-{n}", *flags).stdout) for n in ("30B-A3B", "8B")
    )
    assert (experts["replicas"], experts["gpus"], dense["replicas"], dense["gpus"]) == (1, 2, 2, 2)


@pytest.mark.parametrize(
    ("flags", "bound"),
    [
        (["--rate=0.2"], None),
        (["--rate=20"], "compute"),
        (["--rate=0.2", "--fleet=small"], "cache"),
        (["--rate=0.2", "--gap-ms=120"], "gap"),
    ],
)
def test_it_says_what_binds(run_slow, tmp_path, flags, bound):
    small = json.loads((tmp_path / "slow").read_text()) | {"total_blocks": 600}
    (tmp_path / "small").write_text(json.dumps(small))
    assert json.loads(run_slow("--policy=paceline", "--json", *flags).stdout)["bound_by"] == bound


def test_a_long_search_shows_its_progress_where_there_is_no_terminal(run, monkeypatch):
    monkeypatch.setattr(output, "PROGRESS_S", 0)
    assert "Simulating: step 1, 3 requests/s" in run("--policy=paceline", "--rate=3").stderr
