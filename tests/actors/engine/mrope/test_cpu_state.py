import pytest
import torch
from vllm.v1.worker.cpu.rope import RopeState

from actors.engine.cpu.worker import install_kernels
from actors.engine.mrope.cpu import CpuState
from tests.actors.engine.mrope.batches import MAX_LENGTH, MAX_TOKENS, SLOTS, Model, random_steps

CPU = torch.device("cpu")


@pytest.mark.parametrize("axes", [2, 3, 4])
@pytest.mark.parametrize("seed", range(5))
def test_positions_equal_those_of_vllms_state(seed, axes):
    install_kernels()
    ours = CpuState(axes, SLOTS, MAX_TOKENS, CPU)
    theirs = RopeState(axes, SLOTS, MAX_TOKENS, MAX_LENGTH, CPU)
    for step in random_steps(seed, axes, [ours, theirs], count=60):
        for state in ours, theirs:
            batch = step.slots, step.query_starts, step.prefill_lengths, step.computed
            state.prepare_positions(*batch)
            assert torch.equal(state.get_positions(len(step.token_indices)), step.expected)


def test_memory_follows_the_live_media_prompts():
    state = CpuState(3, SLOTS, MAX_TOKENS, CPU)
    empty = state.nbytes
    state.init_prefill_positions(0, Model(3), [0] * 500, [])
    assert state.nbytes == empty
    state.init_prefill_positions(1, Model(3), [0] * 500, [1])
    assert state.nbytes == empty + 500 * 3 * 4
    state.release(1)
    assert state.nbytes == empty


def test_the_model_sees_an_axis_first_view_of_one_token_major_buffer():
    state = CpuState(3, SLOTS, MAX_TOKENS, CPU)
    short, long = state.get_positions(2), state.get_positions(50)
    assert long.shape == (3, 50)
    assert short.stride() == long.stride() == (1, 3)
    assert short.data_ptr() == long.data_ptr()
