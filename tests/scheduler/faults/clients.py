"""The clients of a fault simulation, and the tokens that each of them should get."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from scheduler.gateway.streams import Failure
from scheduler.messages import Refusal
from scheduler.simulation.job import Job


def next_token(job: Job, output: Sequence[int]) -> int:
    """Each token depends on the one before it, so a lost or repeated token changes the rest."""
    return hash((int(job.id), output[-1] if output else 0))


@dataclass(eq=False)
class Client:
    job: Job
    harmful: bool
    """Its request crashes every engine that computes it."""
    tokens: list[int] = field(default_factory=list)
    finished: bool = False
    error: Failure | Refusal | None = None
    disconnected: bool = False
    """Its gateway died, and its connection with it."""
    fruitless_tries: int = 0
    """How many engines have begun its request since its last token."""

    @property
    def waiting(self) -> bool:
        return not (self.finished or self.error or self.disconnected)

    def expected_tokens(self) -> list[int]:
        tokens: list[int] = []
        for _ in range(self.job.request.output_tokens):
            tokens.append(next_token(self.job, tokens))
        return tokens
