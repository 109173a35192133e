"""Token-major M-RoPE positions against vLLM's own `RopeState`, both as the CPU runner uses them.

vLLM's state gets its positions from Qwen3-VL's own code, as ours does. The wheel has no CPU kernel
for it, so it runs the compiled one that the CPU platform supplies.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import Qwen3VLConfig
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration
from vllm.v1.worker.cpu.rope import RopeState

from actors.engine.cpu.worker import install_kernels
from actors.engine.mrope.cpu import CpuState
from benchmarks.harness.results import Case, Results

AXES = 3
SEQUENCES = 256
MAX_MODEL_LENGTH = 32_768
PROMPT_TOKENS = 2000
STEP_TOKENS = 8192
ROUNDS = 30
STEPS_A_ROUND = 200


def qwen3_vl() -> Any:
    """The model's position code, without its weights."""
    # `_get_mrope_input_positions` is the static method behind the public one.
    positions = Qwen3VLForConditionalGeneration._get_mrope_input_positions
    return SimpleNamespace(get_mrope_input_positions=partial(positions, config=Qwen3VLConfig()))


def media(slot: int) -> list[Any]:
    """Every fourth prompt has an image of 44 × 44 tokens."""
    grid = {"image_grid_thw": SimpleNamespace(data=torch.tensor([1, 88, 88]))}
    image = SimpleNamespace(modality="image", mm_position=SimpleNamespace(offset=20), data=grid)
    return [] if slot % 4 else [image]


def medians_us(contenders: list[Callable[[], None]], repeats: int) -> list[float]:
    """The time of one of the `repeats` operations that each contender does, taken in turn."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for contender, taken in zip(contenders, times, strict=True):
            start = time.perf_counter()
            contender()
            taken.append((time.perf_counter() - start) / repeats * 1e6)
    return [statistics.median(taken) for taken in times]


def add_us(states: list[Any], slots: range) -> list[float]:
    model, tokens = qwen3_vl(), [0] * PROMPT_TOKENS
    requests = [(slot, model, tokens, media(slot)) for slot in slots]

    def add_all(state: Any) -> None:
        for request in requests:
            state.init_prefill_positions(*request)

    return medians_us([partial(add_all, state) for state in states], len(requests))


def prepare_us(states: list[Any], chunk_tokens: int) -> list[float]:
    """A step in which one media prompt and one text prompt get a chunk, and the rest decode."""
    sizes, computed = np.ones(SEQUENCES, np.int32), np.full(SEQUENCES, PROMPT_TOKENS + 9, np.int32)
    if chunk_tokens:
        sizes[:2], computed[:2] = chunk_tokens, PROMPT_TOKENS - chunk_tokens
    slots = np.random.default_rng(0).permutation(SEQUENCES)
    starts = np.cumsum([0, *sizes[slots]], dtype=np.int32)
    lengths = np.full(SEQUENCES, PROMPT_TOKENS, np.int32)
    batch = [torch.from_numpy(array) for array in (slots, starts, lengths, computed)]
    tokens = int(starts[-1])

    def prepare(state: Any) -> None:
        for _ in range(STEPS_A_ROUND):
            state.prepare_positions(*batch)
            state.get_positions(tokens)

    times = medians_us([partial(prepare, state) for state in states], STEPS_A_ROUND)
    if not torch.equal(*(state.get_positions(tokens) for state in states)):
        raise AssertionError("The two states disagree on the positions.")
    return times


def run() -> Results:
    install_kernels()
    cpu = torch.device("cpu")
    ours = CpuState(AXES, SEQUENCES, STEP_TOKENS, cpu)
    theirs = RopeState(AXES, SEQUENCES, STEP_TOKENS, MAX_MODEL_LENGTH, cpu)
    states = [ours, theirs]

    add = add_us(states, range(SEQUENCES))
    tensors = theirs.prefill_positions, theirs.positions, theirs.prefill_delta
    figures = {
        "memory": ([ours.nbytes / 1e6, sum(tensor.nbytes for tensor in tensors) / 1e6], "MB"),
        "add": (add, "µs a request"),
        "prepare": (prepare_us(states, chunk_tokens=1000), "µs a step"),
    }
    parts = {
        "Adding a prompt with media": add_us(states, range(0, SEQUENCES, 4)),
        "Adding a text prompt": add_us(states, range(1, SEQUENCES, 4)),
        "Preparing a step of decodes only": prepare_us(states, chunk_tokens=0),
    }
    return Results(
        {
            name: Case(mine, stock, unit, "measured", higher_is_better=False)
            for name, ((mine, stock), unit) in figures.items()
        },
        [f"{name}: {mine:.1f} µs against {stock:.1f}." for name, (mine, stock) in parts.items()],
    )
