"""Times the CUDA M-RoPE state with only torch and triton: `python -m benchmarks.mrope_kernel`.

The workload is that of `python -m benchmarks mrope`. Without a GPU it runs under Triton's
interpreter, which checks the result and says nothing about speed.
"""

import os
import time
from collections.abc import Callable
from typing import Any

import torch

AXES = 3
SEQUENCES = 256
PROMPT_TOKENS = 2000
CHUNK_TOKENS = 1000


class Model:
    """Gives every prompt with media the same positions."""

    positions = torch.arange(AXES * PROMPT_TOKENS).view(AXES, -1)
    delta = -1900

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[Any]
    ) -> tuple[torch.Tensor, int]:
        return self.positions, self.delta


def mean_us(work: Callable[[], None], repeats: int) -> float:
    """Host and device time together, after one run that may compile."""
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e6


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    from actors.engine.mrope.cuda import CudaState  # Triton reads that setting at this import.

    state, model, tokens = CudaState(AXES, SEQUENCES, 8192, device), Model(), [0] * PROMPT_TOKENS
    has_media = [slot % 4 == 0 for slot in range(SEQUENCES)]
    # A media prompt and a text prompt get their last chunk, and the rest decode.
    chunk, decode = torch.arange(-CHUNK_TOKENS, 0) + PROMPT_TOKENS, torch.tensor([PROMPT_TOKENS])
    spans = [chunk, chunk, *[decode] * (SEQUENCES - 2)]
    starts = torch.tensor([0, *map(len, spans)]).cumsum(0).int()
    lengths = torch.full((SEQUENCES,), PROMPT_TOKENS)
    batch = [x.to(device) for x in (torch.arange(SEQUENCES), starts, lengths, torch.cat(spans))]

    def add_all() -> None:
        for slot in range(SEQUENCES):
            state.init_prefill_positions(slot, model, tokens, ["image"] * has_media[slot])
            state.apply_staged_writes()

    def prepare() -> None:
        state.prepare_positions(*batch)

    add_all()
    prepare()
    expected = [
        (span + model.delta * media).expand(AXES, -1)
        for span, media in zip(spans, has_media, strict=True)
    ]
    expected[0] = model.positions[:, chunk]
    if not torch.equal(state.get_positions(int(starts[-1])).cpu(), torch.cat(expected, dim=1)):
        raise AssertionError("The kernel wrote wrong positions.")
    print(f"The positions are right, and the state holds {state.nbytes / 1e6:.2f} MB.")
    if device.type == "cuda":
        print(f"On {torch.cuda.get_device_name()}:")
        print(f"  add      {mean_us(add_all, 20) / SEQUENCES:.1f} µs a request")
        print(f"  prepare  {mean_us(prepare, 2000):.1f} µs a step")


if __name__ == "__main__":
    main()
