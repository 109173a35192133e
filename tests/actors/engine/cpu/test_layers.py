"""The faster layers against vLLM's own."""

import copy

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from actors.engine.cpu.layers import accelerate

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}


@pytest.fixture(scope="module", autouse=True)
def _config():
    with set_current_vllm_config(VllmConfig()):
        yield


def assert_same(layer, dtype, *inputs):
    with torch.inference_mode():
        expected = layer.forward_native(*copy.deepcopy(inputs))
        accelerate(layer)
        torch.testing.assert_close(
            layer(*inputs), expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype]
        )


def noise(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_silu_and_mul_holds_for_gates_of_any_size(dtype):
    sizes = torch.tensor([[0.01], [1], [10], [100]])
    assert_same(SiluAndMul(), dtype, (noise(dtype, 4, 96) * sizes).clamp(-200, 200).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [48, 50], ids=["kernel", "odd width"])
def test_rms_norm_with_and_without_a_residual(dtype, width):
    layer = RMSNorm(width, dtype=dtype)
    layer.weight.data = noise(dtype, width)
    assert_same(layer, dtype, noise(dtype, 5, width), noise(dtype, 6, width)[1:])
    assert_same(layer, dtype, noise(dtype, 5, 3, width)[:, :2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rotary_size", "neox"), [(64, True), (32, True), (16, True), (64, False)])
def test_rotation_of_a_fused_projection(dtype, rotary_size, neox):
    layer = RotaryEmbedding(64, rotary_size, 100, 10_000, neox, dtype)
    query, key, _ = noise(dtype, 4, 320).split([192, 64, 64], dim=1)
    assert_same(layer, dtype, torch.tensor([0, 99, 7, 8]), query, key)


def test_a_position_beyond_the_rotary_table_is_an_error():
    layer = RotaryEmbedding(64, 64, 100, 10_000, True, torch.float32)
    accelerate(layer)
    with pytest.raises(IndexError, match="rotary table"):
        layer(torch.tensor([100]), torch.zeros(1, 64), torch.zeros(1, 64))
