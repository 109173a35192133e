"""A gateway's config, its worker's and `vllm serve`'s, all under vLLM's real `CudaPlatform`."""

import fnmatch
import json
import subprocess
import sys

import pytest

from actors.engine import arguments
from actors.engine.frontend.config import gateway_config
from benchmarks.harness.servers import ROOT
from tests.actors.engine.cuda.describe import flatten
from tests.actors.engine.cuda.models import DEPLOYMENTS, SPREADS, write_all

pytestmark = pytest.mark.engine

EVERYWHERE = {
    "instance_id": "It is the time at which the config was made.",
    "*.seed": "Each replica draws its own.",
}
WORKER_DIFFERENCES = EVERYWHERE | {
    "scheduler_config.scheduler_cls": "Paceline plans each step.",
    "scheduler_config.max_num_*_tokens": "A step holds a chunk beside every decode.",
    "scheduler_config.encoder_cache_size": "vLLM derives it from that token budget.",
    "compilation_config.compile_ranges_endpoints": "vLLM derives it from that token budget.",
    "observability_config.enable_logging_iteration_details": "It makes a GPU time its steps.",
    "*.multimodal_config.mm_processor_cache_gb": "Each request brings its media in full.",
    "kv_transfer_config.engine_id": "It is random.",
    "*.is_diffusion": "It is a cached property, which only Paceline has read yet.",
}
FOR_THE_ENGINE = "Only an engine reads it."
GATEWAY_DIFFERENCES = EVERYWHERE | {
    "compilation_config.*": FOR_THE_ENGINE,
    "cache_config.*": FOR_THE_ENGINE,
    "scheduler_config.*": FOR_THE_ENGINE,
    "parallel_config.*": FOR_THE_ENGINE,
    "offload_config.*": FOR_THE_ENGINE,
    "kv_transfer_config*": FOR_THE_ENGINE,
    "num_hash_lookahead_tokens": FOR_THE_ENGINE,
    "performance_mode": FOR_THE_ENGINE,
    "model_config.quantization": "vLLM would check it against the gateway's own device.",
    "quant_config": "As for the quantization.",
    "speculative_config*": "Building it needs a device. So vLLM's checks of a request against it "
    "are not made in a gateway.",
}
# A T4 has no bfloat16. A gateway learns that from its workers, in `ApiServer.follow`.
OLD_CARD = {"qwen3-vl-t4": {"model_config.dtype"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_all(root := tmp_path_factory.mktemp("models"))
    command = [sys.executable, "-m", "tests.actors.engine.cuda.describe", root]
    subprocess.run(command, cwd=ROOT, check=True)
    return root


@pytest.fixture(scope="module")
def configs(folder):
    described = json.loads((folder / "configs.json").read_text())
    assert {name: one["error"] for name, one in described.items() if "error" in one} == {}
    return described


def differences(ours, stock):
    return {key for key in ours.keys() | stock.keys() if ours.get(key) != stock.get(key)}


@pytest.mark.parametrize(
    ("process", "listed"), [("worker", WORKER_DIFFERENCES), ("gateway", GATEWAY_DIFFERENCES)]
)
def test_every_difference_from_vllm_serve_is_a_listed_one(configs, process, listed):
    seen = set()
    for name, config in configs.items():
        found = differences(config[process], config["stock"])
        explained = {key for pattern in listed for key in fnmatch.filter(found, pattern)}
        assert found - explained <= OLD_CARD.get(name, set()), name
        seen |= found
    assert [pattern for pattern in listed if not fnmatch.filter(seen, pattern)] == []


def test_a_host_cache_turns_nothing_else_off(configs):
    """vLLM gives up hybrid caches, async scheduling or whole-step graphs for some connectors."""
    found = {
        key
        for config in configs.values()
        if "with_host_cache" in config
        for key in differences(config["with_host_cache"], config["worker"])
    }
    # vLLM would let a connector's API server take embeddings. A gateway has no connector.
    embeddings = "*.enable_mm_embeds", "*.allow_missing_mm_embeddings"
    patterns = [*EVERYWHERE, "kv_transfer_config*", *embeddings]
    assert "kv_transfer_config.kv_connector" in found
    assert {key for key in found if not any(fnmatch.fnmatch(key, p) for p in patterns)} == set()


@pytest.mark.parametrize("name", ["qwen3", "qwen3-vl", "qwen3-omni", "gemma4"])
def test_a_gateway_with_no_gpu_prepares_requests_as_one_with_a_gpu(folder, configs, name):
    here = flatten(gateway_config(arguments.parse(str(folder / name), DEPLOYMENTS[name].flags)))
    assert here["model_config.dtype"] == configs[name]["worker"]["model_config.dtype"]
    for key, value in configs[name]["stock"].items():
        if key.startswith(("reasoning_config", "structured_outputs_config")):
            assert here[key] == value


def test_a_gateway_refuses_no_media_that_vllm_serve_takes(configs):
    chunks, room = "scheduler_config.enable_chunked_prefill", "scheduler_config.encoder_cache_size"
    for name in "qwen3-vl", "qwen3-vl-t4", "qwen3-omni", "gemma3", "gemma4", "gemma4-l4":
        for process in "gateway", "worker":
            ours, stock = configs[name][process], configs[name]["stock"]
            assert ours[chunks] == stock[chunks] and int(ours[room]) >= int(stock[room])


def test_a_gateway_has_the_settings_for_media_that_its_flags_give(folder):
    def config(*flags):
        return gateway_config(arguments.parse(str(folder / "qwen3-vl"), flags))

    assert config().scheduler_config.encoder_cache_size == 8192
    given = config(
        *("--encoder-cache-size", "30000", "--enable-lora", "--enable-tower-connector-lora"),
        *("--max-loras", "3", "--lora-target-modules", "o_proj"),
    )
    assert given.scheduler_config.encoder_cache_size == 30000
    lora = given.lora_config
    assert lora.enable_tower_connector_lora
    assert (lora.max_loras, lora.target_modules) == (3, ["o_proj"])


def test_a_step_has_room_for_gemma_4_s_largest_media_item_on_a_small_card(configs):
    budgets = [
        int(configs["gemma4-l4"][process]["scheduler_config.max_num_batched_tokens"])
        for process in ("worker", "stock")
    ]
    assert budgets[0] > budgets[1] > 2048 + 256


def test_an_abbreviated_flag_means_as_many_gpus_to_vllm_as_ray_reserves(configs):
    assert configs["qwen3-tp2"]["worker"]["parallel_config.world_size"] == "2"


@pytest.mark.parametrize(("flags", "expected"), SPREADS.items())
def test_each_engine_of_a_replica_is_told_its_place_and_is_otherwise_as_in_vllm_serve(
    folder, flags, expected
):
    spread = json.loads((folder / "spreads.json").read_text())[flags]
    names = "node_rank", "data_parallel_rank", "data_parallel_rank_local", "local_world_size"
    places, gpus = [], sum(place[3] for place in expected)
    for engine in spread["engines"]:
        own = {k.partition(".")[2]: v for k, v in (engine["config"] | engine["derived"]).items()}
        places.append(
            tuple(int(own[name].replace("None", "0")) for name in (*names, "node_rank_within_dp"))
        )
        assert (own["master_addr"], own["master_port"]) == ("'127.0.0.2'", "1234")
        assert own["world_size_across_dp"] == str(gpus)
    assert places == expected

    found = differences(spread["engines"][0]["config"], spread["stock"])
    by_ray = "*.master_*", "*master_ip", "*_port", "*_port_list", "*.data_parallel_rank_local"
    # vLLM gives a rank of one GPU a further process, but only if its replica spans nodes.
    patterns = [*WORKER_DIFFERENCES, *by_ray, "*.distributed_executor_backend"]
    assert {key for key in found if not any(fnmatch.fnmatch(key, p) for p in patterns)} == set()
