"""Replicas of several devices on two Ray nodes, with real weights on the CPU.

The tests share the cluster, and run in order: the last two each end a replica.
"""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from types import SimpleNamespace

import openai
import psutil
import pytest
import tokenizers
import torch
import transformers as hf

from benchmarks.harness.servers import BIN, spawn, wait_for
from tests import rays, seeded
from tests.rays import HEAD, OTHER

pytestmark = pytest.mark.engine

PORT = 8000
# The tests' other nodes are tied to loopback. These must find their cable by themselves.
UNTIED = ["env", "--unset=GLOO_SOCKET_IFNAME", "--unset=VLLM_HOST_IP"]
SMALL = ["--dtype", "float32", "--max-num-seqs", "8", "--kv-cache-memory-bytes", f"{2**21}"]
RANKS = ["--data-parallel-size", "2", "--enable-expert-parallel"]


def save_with_tokenizer(name, folder):
    words = {f"w{number}": number for number in range(seeded.SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return seeded.save(name, folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, one_thread, warm):
    root = tmp_path_factory.mktemp("ranks")
    models = {name: save_with_tokenizer(name, root / name) for name in seeded.CONFIGS}
    groups = {
        "apart": {"vllm_args": ["--nnodes", "2"], "host_cache": "64MiB"},
        "together": {},
    }
    served = {
        "biases": {"vllm_args": ["--tensor-parallel-size", "2", "--nnodes", "2"]},
        "experts": {"vllm_args": RANKS, "groups": groups},
    }
    settings = {
        "device": "cpu",
        "vllm_args": SMALL,
        "chunk_size": 128,
        "timeouts": {"stall_s": 8},
        "models": {name: own | {"model": str(root / name)} for name, own in served.items()},
    }
    (config := root / "config.yaml").write_text(json.dumps(settings))
    with contextlib.ExitStack() as stack:
        _, far = stack.enter_context(rays.two_machines())
        node = partial(rays.node, "--num-cpus=1", variables=warm.variables)
        head = stack.enter_context(node(ip=HEAD, prefix=UNTIED))
        stack.enter_context(node(head=head, ip=OTHER, prefix=far.command(*UNTIED)))
        command = [BIN / "paceline", "serve", "--ray-address", head.address, "--config", config]
        server = stack.enter_context(spawn([*command, "--verbose"], PORT, **head.environment))
        server.await_ready("Paceline is serving")
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        yield SimpleNamespace(server=server, client=client, models=models)


def replicas(cluster, model):
    return {r["group"]: r for r in cluster.server.cluster()["replicas"] if r["model"] == model}


def check_an_answer(cluster, model, seed, prompt_tokens=300, length=24):
    """Every token must be transformers' choice, with its logprob."""
    prompt = random.Random(seed).choices(range(1000), k=prompt_tokens)
    options = {"max_tokens": length, "temperature": 0, "logprobs": 0, "stream": True}
    stream = cluster.client.completions.create(
        model=model, prompt=prompt, extra_body={"return_token_ids": True}, **options
    )
    choices = [chunk.choices[0] for chunk in stream]
    tokens = [token for choice in choices for token in choice.token_ids]
    logprobs = [each for choice in choices for each in choice.logprobs.token_logprobs]
    with torch.inference_mode():
        output = cluster.models[model](torch.tensor([prompt + tokens[:-1]]), logits_to_keep=length)
    expected = output.logits[0].log_softmax(-1)
    assert len(tokens) == length
    assert logprobs == pytest.approx(expected[range(length), tokens].tolist(), abs=1e-4)
    assert logprobs == pytest.approx(expected.max(-1).values.tolist(), abs=1e-4)


@contextlib.contextmanager
def answers(cluster, model, seeds, **sizes):
    with ThreadPoolExecutor(len(seeds)) as pool:
        checks = [pool.submit(check_an_answer, cluster, model, seed, **sizes) for seed in seeds]
        yield
        for check in checks:
            check.result()


def test_each_replica_says_where_its_workers_and_ranks_are(cluster):
    tensor, experts = replicas(cluster, "biases")["default"], replicas(cluster, "experts")
    assert sorted(tensor["nodes"]) == sorted(experts["apart"]["nodes"]) == [HEAD, OTHER]
    assert len(tensor["ranks"]) == len(experts["together"]["nodes"]) == 1
    assert [rank["node"] for rank in experts["apart"]["ranks"]] == experts["apart"]["nodes"]
    assert len({rank["engine_pid"] for rank in experts["together"]["ranks"]}) == 2
    assert experts["apart"]["host_cache_bytes"] == pytest.approx(2**26, rel=0.01)
    assert all(rank["host_cache_tokens"] for rank in experts["apart"]["ranks"])


def test_tensor_parallelism_over_two_nodes_gives_the_logprobs_of_transformers(cluster):
    with answers(cluster, "biases", range(3)):
        pass


def test_a_lone_request_wakes_the_ranks_which_then_sleep_again(cluster):
    check_an_answer(cluster, "experts", seed=0)
    ranks = [rank for each in replicas(cluster, "experts").values() for rank in each["ranks"]]
    engines = [psutil.Process(rank["engine_pid"]) for rank in ranks]
    # Ranks that went on exchanging turns would each use all the processor that they could get.
    wait_for(lambda: all(engine.status() == psutil.STATUS_SLEEPING for engine in engines))


def test_every_expert_parallel_rank_gives_the_logprobs_of_transformers(cluster):
    def unused_ranks():
        ranks = product([each["id"] for each in replicas(cluster, "experts").values()], "01")
        chunks = partial(cluster.server.metric, "paceline_chunks_total")
        return [(id, rank) for id, rank in ranks if not chunks(replica=id, rank=rank)]

    # One replica has slots for 16, and gets them all if the other has measured itself as slower.
    for seeds in range(1, 17), range(100, 132):
        if unused_ranks():
            with answers(cluster, "experts", seeds, length=150):
                pass
    assert not unused_ranks(), cluster.server.cluster()["replicas"]
    assert cluster.server.metric("paceline_steady_decode_hits_total", model="experts")


@pytest.mark.parametrize(("group", "fault"), [("apart", "kill"), ("together", "suspend")])
def test_losing_one_rank_loses_its_replica_and_no_stream(cluster, group, fault):
    server = cluster.server
    wait_for(lambda: len(replicas(cluster, "experts")) == 2, timeout_s=300)
    before, lost = server.metric("paceline_failovers_total"), replicas(cluster, "experts")[group]
    engines = [psutil.Process(rank["engine_pid"]) for rank in lost["ranks"]]

    def first_rank_is_streaming():
        rank = replicas(cluster, "experts")[group]["ranks"][0]
        return rank["running"] and not rank["backlog_tokens"]

    with contextlib.ExitStack() as streams:
        # A replica whose steps the machine has made unsteady is given fewer. 32 fill every rank.
        for first in range(20, 52, 8):
            seeds = range(first, first + 8)
            streams.enter_context(answers(cluster, "experts", seeds, prompt_tokens=20, length=500))
            with contextlib.suppress(TimeoutError):
                if wait_for(first_rank_is_streaming, timeout_s=2):
                    break
        wait_for(first_rank_is_streaming)
        getattr(engines[1], fault)()
    assert server.metric("paceline_failovers_total") > before
    assert lost["id"] not in [replica["id"] for replica in server.cluster()["replicas"]]
    assert not psutil.wait_procs(engines, timeout=60)[1]
