"""`paceline simulate` plans the model, the flags and the groups that it is given."""

import dataclasses
import json

import pytest
import typer
from typer.testing import CliRunner

from cluster.planning import checkpoint, estimator, question
from cluster.planning.flags import EngineFlags
from cluster.planning.pool import SimulationPool
from cluster.planning.profiles import H100, H100_STEP_TIME, export_profile
from cluster.planning.simulate import simulate
from scheduler.simulation.judging.capacity import one_by_one
from tests.rays import lacking

SMALL = "model: Qwen/Qwen3-8B\n"
GROUPS = f"""{SMALL}vllm_args: [--kv-cache-dtype, fp8]
groups:
  big: {{accelerator_type: H200, replicas: 1, vllm_args: [-tp, "2"]}}
  small: {{accelerator_type: H100, autoscaling: {{max_replicas: 2}}}}
"""
MODELS = """models:
  chat: {model: Qwen/Qwen3-8B, gap_ms: 70}
  code: {model: Qwen/Qwen3-32B, vllm_args: [--enable-lora], adapters: {sql: owner/sql}}
"""


class InProcess(SimulationPool):
    run = staticmethod(one_by_one)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Caches are the estimator's. Step times are a formula, since a table takes seconds to make."""
    if not checkpoint.installed():
        lacking("aiconfigurator-core is not installed")
    monkeypatch.setattr(estimator.Estimator, "curve", lambda _: H100_STEP_TIME)
    monkeypatch.setattr(question, "SimulationPool", InProcess)
    monkeypatch.chdir(tmp_path)
    estimator.estimated_profile.cache_clear()
    app = typer.Typer()
    app.command()(simulate)

    def run(config, *flags, trace="time_s,input,output\n0,500,5\n1,900,5\n"):
        (tmp_path / "trace.csv").write_text(trace)
        (tmp_path / "plan.yaml").write_text(f"version: 1\n{config}")
        words = ["trace.csv", "--config=plan.yaml", "--policy=paceline", *flags]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    yield run
    estimator.estimated_profile.cache_clear()


@pytest.fixture
def plan(run):
    def plan(*words, **trace):
        result = run(*words, "--json", **trace)
        assert result.exit_code == 0, result.stderr
        found = json.loads(result.stdout)
        return found | {"said": "\n".join(found["notes"])}

    return plan


def kv_tokens(model, gpu, **flags):
    return estimator.Estimator(model, gpu, EngineFlags(**flags)).kv_tokens() // 16 * 16


def test_it_plans_the_configs_model_with_its_flags(plan):
    model = "Qwen/Qwen3-32B-FP8"
    found = plan(f"model: {model}\nreplicas: 3\nvllm_args: [-tp, '2', --gpu_memory_util=0.8]")
    assert (found["model"], found["fleet"], found["gpus"]) == (model, "3xh100", 6)
    assert "taken to be 3xh100" in found["said"]
    tokens = kv_tokens(model, "h100", tensor_parallel_size=2, gpu_memory_utilization=0.8)
    assert (found["kv_tokens"], found["not_modelled"]) == ({"h100": tokens}, [])


def test_each_group_has_its_own_gpu_count_and_flags(plan):
    found = plan(GROUPS)
    assert (found["fleet"], found["gpus"]) == ("1xbig,2xsmall", 4)
    assert found["tensor_parallel_size"] is None and "taken to be" not in found["said"]
    big = kv_tokens("Qwen/Qwen3-8B", "h200", kv_cache_dtype="fp8", tensor_parallel_size=2)
    small = kv_tokens("Qwen/Qwen3-8B", "h100", kv_cache_dtype="fp8")
    assert found["kv_tokens"] == {"big": big, "small": small}
    assert found["not_modelled"] == ["autoscaling (max_replicas run throughout)"]
    found = plan(GROUPS, "--fleet=3xh200,1xsmall,1xb200")
    assert (found["kv_tokens"]["h200"], found["gpus"]) == (big, 8)
    assert "replaces the config's replicas" in found["said"]
    assert "No group of the config runs on b200" in found["said"]


def test_one_of_several_models_gets_its_targets_and_its_own_requests(plan):
    trace = "time_s,model,input,output\n0,chat,9,5\n1,code,9,5\n2,sql,9,5\n3,chat,9,5\n"
    found = plan(MODELS, "--model=chat", trace=trace)
    assert (found["model"], found["gap_target_ms"], found["requests"]) == ("Qwen/Qwen3-8B", 70, 2)
    assert "left out 2 requests for the config's other models" in found["said"]
    found = plan(MODELS, "--model=qwen/qwen3-32b", trace=trace)
    assert (found["requests"], found["not_modelled"]) == (2, ["adapters", "--enable-lora"])


def test_an_option_replaces_the_configs_setting_and_says_so(plan):
    config = f"{SMALL}gap_ms: 40\nvllm_args: [--kv-cache-dtype, fp8, -tp, '2']"
    options = "--kv-cache-dtype=auto", "--tensor-parallel-size=1", "--gap-ms=60"
    found = plan(config, "--model=Qwen/Qwen3-0.6B", *options)
    assert found["kv_tokens"] == {"h100": kv_tokens("Qwen/Qwen3-0.6B", "h100")}
    assert (found["gpus"], found["gap_target_ms"]) == (8, 60)
    for replaced in "Qwen/Qwen3-8B", "fp8", "2", "40":
        assert f"replaces the config's {replaced}" in found["said"]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (
            SMALL + "vllm_args: [--speculative-config.method=ngram, --seed=1]",
            "--speculative-config",
        ),
        (SMALL + "vllm_args: [-pp, '2', --hf-token, secret]", "the overlap of a pipeline's"),
        (SMALL + "vllm_args: [--kv-cache-dtype, nvfp4]", "--kv-cache-dtype nvfp4"),
        (SMALL + "vllm_args: [-q, bitsandbytes]", "--quantization bitsandbytes"),
        (SMALL + "limits: {queued_requests: 5, n: 2}", "limits.queued_requests"),
        (SMALL + "device: cpu", "device: cpu"),
        (SMALL + "api_keys: [{key: secret, weight: 2}]", "api_keys"),
        ("model: openai/gpt-oss-20b", "the cache of sliding-window layers"),
        ("model: Qwen/Qwen3.5-27B", "each stream's Mamba state"),
        ("vllm_args: [--max-num-seqs, '4']", "--max-num-seqs"),
    ],
)
def test_what_is_not_modelled_is_named_in_json_and_in_text(run, plan, config, named):
    (only,) = plan(config, "--fleet=h100")["not_modelled"]
    assert only.startswith(named)
    text = " ".join(run(config, "--fleet=h100").stdout.split())
    assert f"may change the answer: {only}" in text and "secret" not in text


def test_the_models_context_or_the_flag_decides_which_requests_are_left_out(plan):
    trace = "time_s,input,output\n0,9,5\n60,9,5\n120,200000,5\n180,300000,5\n"
    config = "model: Qwen/Qwen3-VL-8B-Instruct\nreplicas: 1\n"
    found = plan(config, trace=trace)
    assert (found["requests"], found["refused"]) == (3, 0)
    assert "1 request (25.0%) longer than the model's context of 262,144" in found["said"]
    assert plan(config + "vllm_args: [--max-model-len, 8K]", trace=trace)["requests"] == 2
    assert plan(config, "--max-model-len=400k", trace=trace)["requests"] == 4


def test_a_cache_below_the_context_is_reported_unless_the_context_follows_it(plan):
    config = f"{SMALL}vllm_args: [--num-gpu-blocks-override, '100', --block-size, '32']"
    assert "vLLM does not start on h100" in plan(config)["said"]
    found = plan(config, "--max-model-len=auto")
    assert found["max_model_len"] == found["kv_tokens"] == {"h100": 3200}
    assert "does not start" not in found["said"]


@pytest.mark.parametrize(
    "setting",
    [
        "vllm_args: [--no-enable-prefix-caching]",
        "vllm_args: [--max-num-seqs, '1']",
        "vllm_args: [--max-num-batched-tokens, '64']",
        "chunk_size: 64",
    ],
)
def test_a_setting_that_holds_requests_back_delays_their_first_tokens(plan, setting):
    rows = "".join(f"{n},9000,50,8000\n" for n in range(4))
    usual, slowed = (
        plan(config, "--fleet=h100", trace=f"time_ms,input,output,cached_tokens\n{rows}")
        for config in (SMALL, SMALL + setting)
    )
    assert slowed["ttft_ms"]["p99"] > 2 * usual["ttft_ms"]["p99"]


def test_a_profile_stands_for_the_configs_model_and_brings_its_context(plan, tmp_path):
    replica = dataclasses.asdict(H100) | {"device": "H100", "max_model_len": 8192}
    (tmp_path / "mine.json").write_text(json.dumps(export_profile(replica)))
    found = plan("model: private/model", "--fleet=2xmine.json")
    assert found["max_model_len"] == {"mine.json": 8192}
    assert "mine.json stands for private/model" in found["said"]


def test_a_chat_tuning_is_planned_as_the_model_that_it_tunes(plan):
    found = plan("model: meta-llama/Llama-3.1-8B-Instruct")
    assert "so meta-llama/Meta-Llama-3.1-8B stands for it" in found["said"]


def test_a_model_that_was_downloaded_before_is_found_by_its_name(plan, tmp_path, monkeypatch):
    folder = tmp_path / "models--team--ours"
    (folder / "snapshots/abc").mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("abc")
    config = checkpoint.Checkpoint("Qwen/Qwen3-8B")._config | {"max_position_embeddings": 1000}
    config["rope_scaling"] = {"rope_type": "linear", "factor": 4}
    (folder / "snapshots/abc/config.json").write_text(json.dumps(config))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    found = plan("model: team/ours")
    assert (found["model"], found["max_model_len"]) == ("team/ours", {"h100": 4000})


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (MODELS, [], "Give --model one of the config's: chat, code."),
        (MODELS, ["--model=Qwen/Qwen3-0.6B"], "Give --model one of"),
        (GROUPS.replace("H200", "H100"), ["--fleet=4xh100"], "big and small have different flags"),
        ("model: private/model", [], "neither a folder nor a model that the estimator knows"),
        (SMALL, ["--fleet=a100-40"], "no GPU 'a100-40'"),
        (SMALL, ["--gpu-memory-utilization=80"], "not a share above 0 and at most 1"),
        (SMALL, ["--gpu-memory-utilization=0.1"], "or --gpu-memory-utilization"),
        (SMALL, ["--max-model-len=10"], "2 requests (100.0%) longer than the model's context"),
        (SMALL + "vllm_args: [--max-num-seqs, many]", [], "--max-num-seqs: 'many' is not a whole"),
        (SMALL + "vllm_args: [--kv-cache-memory-bytes, 90G]", [], "does not fit on 1 h100"),
        ("", ["--kv-cache-dtype=fp8"], "--kv-cache-dtype needs --model"),
    ],
)
def test_a_question_that_cannot_be_answered_gets_its_cause(run, config, flags, cause):
    result = run(config, *flags)
    assert result.exit_code == 1
    assert cause in result.stderr
