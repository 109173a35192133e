"""The Triton kernel: on a GPU if there is one, and otherwise under Triton's interpreter.

With only torch, triton and pytest, run this file with `--noconftest`. The comparison with vLLM's
kernel is then skipped.
"""

import importlib.util
from types import ModuleType

import pytest
import torch
import triton
import triton.language

from tests.actors.engine.mrope.batches import MAX_LENGTH, MAX_TOKENS, SLOTS, Model, random_steps

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fresh_copy(name: str) -> ModuleType:
    """Triton chooses the interpreter when a kernel is defined, so define the module's anew."""
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def make_ours(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    state = fresh_copy("actors.engine.mrope.cuda").CudaState
    return lambda axes: state(axes, SLOTS, MAX_TOKENS, DEVICE)


@pytest.fixture
def make_theirs(make_ours, monkeypatch):
    pytest.importorskip("vllm")
    # Imported as they are first, so that other tests never find them with what is patched below.
    from vllm import triton_utils
    from vllm.v1.worker.gpu.mm import rope

    if DEVICE.type == "cpu":
        # Without a GPU, vLLM puts placeholders in Triton's place.
        monkeypatch.setattr(triton_utils, "triton", triton)
        monkeypatch.setattr(triton_utils, "tl", triton.language)
        buffers = fresh_copy("vllm.v1.worker.gpu.buffer_utils")
        buffers.is_uva_available = lambda: False
        rope = fresh_copy(rope.__name__)
        rope.StagedWriteTensor = buffers.StagedWriteTensor
        rope.UvaBackedTensor = buffers.UvaBackedTensor
    return lambda axes: rope.RopeState(axes, SLOTS, MAX_TOKENS, MAX_LENGTH, DEVICE)


def prepare(state, slots, query_starts, prefill_lengths, token_indices):
    state.apply_staged_writes()
    batch = slots, query_starts, prefill_lengths, token_indices
    state.prepare_positions(*(torch.as_tensor(tensor).to(DEVICE) for tensor in batch))
    return state.get_positions(len(token_indices)).cpu()


def prepare_step(state, step):
    return prepare(state, step.slots, step.query_starts, step.prefill_lengths, step.token_indices)


@pytest.mark.parametrize("axes", [2, 3, 4])
def test_the_kernel_writes_the_models_positions(make_ours, axes):
    ours = make_ours(axes)
    for step in random_steps(axes, axes, [ours], count=12):
        assert torch.equal(prepare_step(ours, step), step.expected)


@pytest.mark.parametrize("axes", [3, 4])
def test_the_kernel_agrees_with_vllms(make_ours, make_theirs, axes):
    ours, theirs = make_ours(axes), make_theirs(axes)
    for step in random_steps(10 + axes, axes, [ours, theirs], count=12):
        assert torch.equal(prepare_step(ours, step), prepare_step(theirs, step))


def test_transferred_and_recomputed_positions_agree_with_vllms(make_ours, make_theirs):
    results = []
    for state in make_ours(3), make_theirs(3):
        state.init_prefill_positions(0, Model(3), [0] * 9, [], position_delta=-4)
        state.init_prefill_positions(1, Model(3), [0] * 9, [1])
        state.apply_staged_writes()
        pruned = state.read_prefill_positions(1, 9).long() // 2
        state.update_prefill_positions(1, pruned, -3)
        chunks = prepare(state, [0, 1], [0, 9, 18], [9, 9], [*range(9), *range(9)]).tolist()
        decodes = prepare(state, [1, 0], [0, 1, 2], [9, 9], [9, 9]).tolist()
        results.append((chunks, decodes, state.get_prefill_delta(0)))
    assert results[0] == results[1]


def test_a_released_slot_no_longer_points_at_its_run(make_ours):
    state = make_ours(3)
    state.init_prefill_positions(0, Model(3), [0] * 9, [1])
    state.apply_staged_writes()
    state.release(0)
    state.prepare_positions(*(torch.tensor(x, device=DEVICE) for x in ([0], [0, 2], [9], [0, 1])))
    assert state.get_positions(2).tolist() == [[0, 1]] * 3
