"""What `paceline serve --ray-address` passes on from its shell, which the actors do not inherit."""

from actors.config.settings import ApiKey
from cluster.config import Config
from cluster.launch import driver


def test_keys_and_vllm_s_variables_come_from_the_shell(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    monkeypatch.setenv("VLLM_MAX_STOP_STRINGS", "2")
    assert driver._with_keys_from_here(Config()).api_keys == [
        ApiKey(key="s3cret", name="VLLM_API_KEY")
    ]
    elsewhere = Config(api_keys=[ApiKey(env="SET_ON_THE_NODE")])
    assert driver._with_keys_from_here(elsewhere).api_keys == elsewhere.api_keys
    variables = driver._vllm_variables()
    assert variables["VLLM_MAX_STOP_STRINGS"] == "2" and "VLLM_API_KEY" not in variables
