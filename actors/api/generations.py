"""What vLLM's API server asks of a gateway's streams, and tells them of a worker's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from actors.api.errors import ApiError


class SpeechInput(NamedTuple):
    prompt: Sequence[int]
    seed: int | None
    """With none, the talker takes its likeliest codes."""
    held_bytes: int
    """For the prompt, and for the thinker's states at its media."""


@dataclass(frozen=True, slots=True)
class Generation:
    """One sequence to generate: the encoded request for a worker, and its sizes for admission."""

    id: str
    request: bytes
    prompt_tokens: int
    max_tokens: int
    encoder_tokens: int
    priority: int
    prefix_keys: Sequence[int]
    prompt_id: str
    """The same for all choices of one prompt, as are `request` and `prefix_keys`."""
    seed: int | None = None
    adapter: int = 0
    billed_tokens: int = 0
    """Its prompt's tokens, unless an earlier choice or beam of that prompt has them."""
    request_tokens: int = 0
    """The tokens of all its request's prompts, started or not."""
    speech: SpeechInput | None = None


class StreamOwner(Protocol):
    def start(self, job: Generation) -> None: ...

    def stop(self, job_id: str, *, cancelled: bool) -> None: ...


class OutputReader(Protocol):
    def prefill_began(self, run_id: str, at_ms: float | None, cached_tokens: int) -> float | None:
        """Takes note of what an engine says of a run's start. Returns when its job arrived."""

    def advance(
        self, run_id: str, tokens: list[int], finished: bool, error: ApiError | None, now_ms: float
    ) -> str | None:
        """Takes note of a worker's output. Returns its job's id, or None to drop it."""

    def outgrow(self, run_id: str, tokens: list[int], now_ms: float) -> str | None:
        """As `advance`, if the run has only met its worker's context length, and will move on."""
