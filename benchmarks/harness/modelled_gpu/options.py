"""What can be chosen about a modelled GPU. It travels as JSON, in vLLM's `--additional-config`."""

from dataclasses import dataclass

from pydantic import BaseModel, Field, field_validator

from scheduler.simulation.curve import LockstepCurve, TabulatedCurve
from scheduler.step_time import StepTime


@dataclass(frozen=True)
class Layout:
    """A model's KV cache groups: one of full attention, and any others that share its pool."""

    sliding_groups: int = 0
    window_tokens: int = 0
    mamba_groups: int = 0
    least_block_size: int = 0
    """vLLM widens a hybrid model's blocks until one of them can hold a Mamba layer's state."""
    checkpoints_within_chunk: bool = False
    """The kernel can save a state in the middle of a prompt's last chunk, which is then not cut."""


LAYOUTS = {
    "full": Layout(),
    "gpt-oss": Layout(sliding_groups=1, window_tokens=128),
    "gemma": Layout(sliding_groups=5, window_tokens=1024),
    "mamba": Layout(mamba_groups=3, least_block_size=784),
    "mamba-fp8": Layout(mamba_groups=3, least_block_size=1568),
    # Qwen's CUDA kernels save states at multiples of 64 tokens, so vLLM rounds 784 up for them.
    "mamba-checkpoints": Layout(
        mamba_groups=3, least_block_size=832, checkpoints_within_chunk=True
    ),
}


class Speculation(BaseModel, frozen=True, extra="forbid"):
    """A drafter like EAGLE or MTP. The defaults are assumptions, and were not measured."""

    draft_tokens: int = Field(default=3, gt=0)
    """vLLM's `num_speculative_tokens`. The scheduler may ask for fewer in any step."""
    acceptance: float = Field(default=0.7, ge=0, le=1)
    """The chance that a draft token is accepted, given that those before it were."""
    pass_cost: float = Field(default=0.05, ge=0)
    """The time of one pass of the drafter, as a share of the model's over the same tokens."""


class ModelledOptions(BaseModel, frozen=True, extra="forbid"):
    """The `modelled_gpu` entry of `--additional-config`."""

    curve: StepTime | TabulatedCurve | LockstepCurve
    """The true step times. Only the device reads them."""
    kv_tokens: int
    """The pool's blocks times their size. A hybrid layout's groups all draw on this one pool."""
    layout: str = "full"
    speculation: Speculation | None = None
    host_ms: float = 0.5
    """CPU time that each step burns before it reaches the device."""
    noise: float = 0.0
    """The standard deviation of a step's time, as a share of it."""
    seed: int = 0
    """Seeds the noise. Tokens do not depend on it."""
    instant: bool = False
    """Counts the device's time without waiting for it."""
    fatal_token: int | None = None
    """A prompt that begins with this token kills the process."""
    hanging_token: int | None = None
    """A prompt that begins with this token never finishes its step."""

    @field_validator("layout")
    @classmethod
    def _is_known(cls, layout: str) -> str:
        if layout not in LAYOUTS:
            raise ValueError(f"{layout!r} is not a KV layout; choose from {', '.join(LAYOUTS)}")
        return layout
