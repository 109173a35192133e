from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.model_states import default as gpu_model_states

from actors.engine.mrope import WORKERS, configure
from actors.engine.mrope.cuda import CudaState
from actors.engine.mrope.install import replacing_rope_state
from tests.actors.engine.mrope.batches import Model

CPU = torch.device("cpu")


def make_config(device="cpu", uses_mrope=True, **options):
    config = VllmConfig(**options)
    config.model_config = SimpleNamespace(
        uses_mrope=uses_mrope, multimodal_config=None, compile_factors=dict
    )
    config.device_config.device_type = device
    config.parallel_config.worker_cls = WORKERS.get(device, ["other.Worker"])[0]
    return config


@pytest.mark.parametrize(
    ("device", "switch", "token_major"),
    [("cpu", None, True), ("cpu", False, False), ("cuda", None, False), ("cuda", True, True)],
)
def test_token_major_is_the_default_on_cpu_only(device, switch, token_major):
    config = make_config(device)
    configure(config, switch)
    worker = resolve_obj_by_qualname(config.parallel_config.worker_cls)
    assert worker.__name__.startswith("TokenMajor") == token_major


@pytest.mark.parametrize("device", WORKERS)
def test_each_layout_has_its_own_compile_cache_key(device):
    users = {"mine": 1}
    keys = []
    for switch in True, False:
        config = make_config(device)
        config.additional_config = users
        keys.append(config.compile_factors())
        configure(config, switch)
        keys.append(config.compile_factors())
        assert config.additional_config["mine"] == 1
    unconfigured, token_major, _, axis_major = keys
    assert unconfigured != token_major != axis_major != unconfigured
    assert users == {"mine": 1}


def test_a_model_without_mrope_is_left_alone():
    config = make_config(uses_mrope=False)
    configure(config, True)
    assert (config.parallel_config.worker_cls, config.additional_config) == (WORKERS["cpu"][0], {})


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        ("device_config", "device_type", "xpu", "xpu devices"),
        ("parallel_config", "worker_cls", "own.Worker", "own.Worker"),
        (None, "speculative_config", object(), "speculative decoding"),
        (None, "additional_config", object(), "not a dictionary"),
    ],
)
def test_an_unsupported_config_is_refused_unchanged(owner, name, value, reason):
    config = make_config()
    setattr(getattr(config, owner) if owner else config, name, value)
    worker, additional = config.parallel_config.worker_cls, config.additional_config

    with pytest.raises(ValueError, match=reason):
        configure(config, True)
    assert config.additional_config is additional
    assert config.parallel_config.worker_cls == worker

    configure(config, None)
    assert config.parallel_config.worker_cls == worker


def make_gpu_model_state(monkeypatch, model):
    """vLLM's GPU model state, less the base class, which needs a whole model."""

    def init_base(self, *_):
        self.model_config = SimpleNamespace(
            mrope_num_dims=model.axes,
            max_model_len=8,
            enable_prompt_embeds=False,
            multimodal_config=None,
            supports_multimodal_inputs=False,
        )
        self.max_num_reqs, self.max_num_tokens, self.device = 2, 8, CPU

    monkeypatch.setattr(gpu_model_states.ModelState, "__init__", init_base)
    runner = SimpleNamespace(req_states=SimpleNamespace(remove_request={"a": 1}.get))
    with replacing_rope_state(runner, gpu_model_states, CudaState):
        return runner, gpu_model_states.DefaultModelState(None, model, None, CPU)


def test_vllms_gpu_model_state_takes_our_rope_state(monkeypatch):
    runner, model_state = make_gpu_model_state(monkeypatch, Model(axes=4))
    model_state.model, state = Model(axes=4), model_state.rope_state
    empty = state.nbytes
    image = SimpleNamespace(modality="image")
    model_state.model.get_mrope_input_positions = lambda *_: (torch.ones(4, 5).long(), -3)
    model_state.add_request(1, SimpleNamespace(mm_features=[image], prefill_token_ids=[0] * 5))
    model_state.apply_staged_writes()
    assert (state.nbytes - empty, state.get_prefill_delta(1)) == (5 * 4 * 4, -3)

    assert runner.req_states.remove_request("unknown") is None
    assert runner.req_states.remove_request("a") == 1
    assert state.nbytes == empty


def test_a_model_with_unusual_text_positions_is_refused(monkeypatch):
    model = Model(axes=3)
    model.get_mrope_input_positions = lambda tokens, _: (torch.zeros(3, len(tokens)), 0)
    with pytest.raises(ValueError, match="text positions"):
        make_gpu_model_state(monkeypatch, model)
