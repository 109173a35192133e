"""What a simulation is given: requests, and the devices that serve them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from scheduler.simulation.curve import CurveOfRanks, StepCurve
from scheduler.step_time import StepShape
from scheduler.targets import yardstick_ms

# What every policy is told. None of them sees a request's true output length.
MAX_TOKENS = 4096
# How old a replica's report is when a router or admission reads it.
REPORT_DELAY_MS = 20.0
# vLLM's default KV block. Shorter spans would add keys, but no sharing that a cache can use.
MIN_SPAN_TOKENS = 16
# The largest fleet that is simulated.
MAX_REPLICAS = 1024


class Request(NamedTuple):
    arrival_ms: float
    prompt_tokens: int
    output_tokens: int
    prefix_keys: Sequence[int] = ()
    """One per full span of the prompt. Equal keys mean equal prompts up to there.

    Consecutive spans that are only ever shared together may repeat one key. The cache tracks them
    as one run of blocks, so short spans cost little more to simulate than long ones.
    """
    priority: int = 0
    tenant: str = ""
    service_class: str = ""
    cached_tokens: int = 0
    """Prompt tokens that a log recorded as cached, fewer than `prompt_tokens`. No replica prefills
    them. The log does not say who shares them, so they take KV blocks of their own."""
    adapter: int = 0
    session: int = 0
    """The name that its client gives the session, if any."""


class EndlessJob(NamedTuple):
    """Best-effort work that never runs out: as one of its requests ends, another is sent."""

    prompt_tokens: int
    output_tokens: int
    concurrency: int
    """Its open requests, for each replica."""


@dataclass(frozen=True)
class Workload:
    requests: Sequence[Request]
    """In order of arrival."""
    span_tokens: int = 512

    @property
    def duration_ms(self) -> float:
        return self.requests[-1].arrival_ms - self.requests[0].arrival_ms

    @property
    def rate_rps(self) -> float:
        return 1000 * len(self.requests) / self.duration_ms

    def at_rate(self, rate_rps: float) -> "Workload":
        """The same requests on a faster or slower clock that starts at zero."""
        if self.duration_ms <= 0:
            raise ValueError("All requests arrive at one instant, so their rate cannot be changed.")
        start_ms, scale = self.requests[0].arrival_ms, self.rate_rps / rate_rps
        moved = [Request((r.arrival_ms - start_ms) * scale, *r[1:]) for r in self.requests]
        return Workload(moved, self.span_tokens)

    def repeated(self, copies: int) -> "Workload":
        """That many copies, one after the other. No copy shares a prefix with another."""
        requests = list(self.requests)
        for copy in range(1, copies):
            shift_ms = copy * self.duration_ms
            for r in self.requests:
                fresh_keys = tuple([hash((copy, key)) for key in r.prefix_keys])
                requests.append(Request(r.arrival_ms + shift_ms, r[1], r[2], fresh_keys, *r[4:]))
        return Workload(requests, self.span_tokens)

    def blended(self, *others: "Workload") -> "Workload":
        """These and the others' requests together, each stretched to this one's span."""
        parts = [w.at_rate(1000 * len(w.requests) / self.duration_ms) for w in (self, *others)]
        sizes = [w.span_tokens for w in parts if any(r.prefix_keys for r in w.requests)]
        span_tokens = math.gcd(*sizes) or self.span_tokens
        if len(set(sizes)) > 1:
            span_tokens = max(span_tokens, MIN_SPAN_TOKENS)
        requests = [r for part in parts for r in part.with_spans_of(span_tokens).requests]
        return Workload(sorted(requests, key=lambda r: r.arrival_ms), span_tokens)

    def with_spans_of(self, span_tokens: int) -> "Workload":
        """The same sharing in spans of another size. Each takes the key of its last token."""
        if span_tokens == self.span_tokens:
            return self

        def resampled(keys: Sequence[int]) -> tuple[int, ...]:
            last_tokens = range(span_tokens - 1, len(keys) * self.span_tokens, span_tokens)
            return tuple([keys[token // self.span_tokens] for token in last_tokens])

        requests = [r._replace(prefix_keys=resampled(r.prefix_keys)) for r in self.requests]
        return Workload(requests, span_tokens)


@dataclass(frozen=True)
class Profile:
    """One model on one kind of device."""

    name: str
    step_time: StepCurve
    """The true step times, which no policy is shown."""
    total_blocks: int
    chunk_size: int
    block_size: int = 16
    max_sequences: int = 1024
    source: str = field(default="", compare=False)
    """Where the step times come from, as a phrase for the planner's output."""
    only_class: str = ""
    """A peer's router sends only this service class here, as in a fleet that is split in two."""
    adapter_slots: int = 0
    adapter_read_ms: float = 0.0
    """Reading an adapter, which goes on beside the steps."""
    adapter_load_ms: float = 0.0
    """Copying it to the device, which holds a step up."""
    max_model_len: int | None = None
    """The model's context, if it is known. The planner leaves longer requests out of a trace."""
    step_noise: float = 0.03
    """The standard deviation of a step's time, as a share of what the curve gives."""
    token_bytes: float | None = None
    """What a token takes in the KV cache, on all the replica's GPUs, if that is known."""
    host_tokens: int = 0
    """What its host cache holds."""
    load_token_ms: float = 0.0
    ranks: int = 1
    """How many step together. The caches and slots above are each one's."""
    transfer_token_ms: float = 0.0
    """The time to send a token's cache to another replica."""

    def __post_init__(self) -> None:
        assert self.ranks == 1 or isinstance(self.step_time, CurveOfRanks)

    def step_ms(self, shapes: Sequence[StepShape]) -> float:
        """The true time of a step, from what each rank with a request has in it."""
        if len(shapes) == 1:
            return self.step_time.step_ms(shapes[0])
        return cast(CurveOfRanks, self.step_time).together_ms(shapes)

    @property
    def kv_tokens(self) -> int:
        return self.total_blocks * self.block_size


def fastest(fleet: Sequence[Profile]) -> Profile:
    return min(fleet, key=lambda profile: yardstick_ms(profile.step_time))
