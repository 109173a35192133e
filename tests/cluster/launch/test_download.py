import functools

import pytest
from huggingface_hub import HfApi, constants

from benchmarks.harness.servers import free_port
from cluster.config import Config, ConfigError
from cluster.launch import download

FILES = ["config.json", "model.safetensors", "onnx/config.json", "tokenizer.json", "training.bin"]


def test_a_download_that_is_cut_short_is_finished_by_the_next_start(monkeypatch):
    cache, failing = [], {"tokenizer.json"}

    def fetch(_model, name, **_):
        if name in failing:
            raise OSError("connection reset")
        cache.append(name)

    monkeypatch.setattr(download.HfApi, "list_repo_files", lambda *_, **__: FILES)
    monkeypatch.setattr(download, "hf_hub_download", fetch)
    monkeypatch.setattr(
        download, "try_to_load_from_cache", lambda _, name, **__: name if name in cache else None
    )
    with pytest.raises(ConfigError, match="connection reset"):
        download.fetch_model(Config())
    failing.clear()
    download.fetch_model(Config())
    assert set(cache) == {"config.json", "model.safetensors", "tokenizer.json"}


def test_an_unreachable_hub_is_one_message(monkeypatch):
    closed = functools.partial(HfApi, endpoint=f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(download, "HfApi", closed)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda _: None)  # Between the hub client's retries.
    with pytest.raises(ConfigError, match="cannot be fetched"):
        download.fetch_model(Config(model="nobody/nothing"))
    assert not download.model_exists("nobody/nothing")
