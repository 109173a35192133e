"""The cluster of docs/models.md on the CPU: a chat model with adapters, an embedder, a reranker."""

import json
import re

import openai
import pytest
import yaml
from safetensors.torch import load, save

from benchmarks.harness.servers import BIN, ROOT, free_port, spawn
from tests.cluster.models.collector import collecting
from tests.lora import Peft

MANUAL = (ROOT / "docs/models.md").read_text()


@pytest.fixture(scope="package")
def reference():
    return Peft()


@pytest.fixture(scope="package")
def collector():
    with collecting() as running:
        yield running


@pytest.fixture(scope="package")
def server(tmp_path_factory, reference, collector, warm):
    folder = tmp_path_factory.mktemp("models")
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1])
    chat, rerank = config["models"]["chat"], config["models"]["rerank"]
    seeds = {"support": 1, "two": 2, "three": 3, "corrupt": 4, "unused": 4}
    chat["adapters"] = {name: reference.save(seed, folder / name) for name, seed in seeds.items()}
    chat["adapters"]["missing"] = str(folder / "missing")
    (folder / "corrupt/adapter_model.safetensors").write_bytes(b"not weights")
    # A gateway passes over a drafter's layers, so only an engine can tell that there are none.
    weights = load((file := folder / "unused/adapter_model.safetensors").read_bytes())
    file.write_bytes(save({k.replace("layers.3.", "mtp.0."): v for k, v in weights.items()}))
    chat["vllm_args"] += ["--max-model-len", "1024", "--kv-cache-memory-bytes", "256M"]
    # The small group has a shorter context, which must not limit the model.
    chat["groups"] = {"large": {}, "small": {"vllm_args": ["--max-model-len", "256"]}}
    rerank["autoscaling"]["downscale_delay_s"] = 15
    config |= {
        "gateways": 2,
        "vllm_args": ["--dtype", "float32", "--otlp-traces-endpoint", collector.url],
        "request_log": str(folder / "log"),
    }
    (file := folder / "config.yaml").write_text(json.dumps(config))
    port = free_port()
    command = [BIN / "paceline", "serve", "--port", str(port), "--config", file]
    with spawn(command, port, **warm.variables) as started:
        started.folder, started.config, started.file = folder, config, file
        yield started.await_ready("Ctrl-C")


@pytest.fixture
def client(server):
    # Each request has a connection of its own, so that they spread over the gateways.
    options = {"api_key": "none", "max_retries": 0, "default_headers": {"Connection": "close"}}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as opened:
        yield opened
