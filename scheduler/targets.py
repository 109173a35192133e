"""The latency targets, and the one definition of a stream that met them.

The gateway's metrics, the simulator and the benchmarks all judge streams by this module.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, Protocol

# These two service classes always exist. `flex`, a name from OpenAI's API, is best-effort.
DEFAULT_CLASS, FLEX_CLASS = "default", "flex"

DEFAULT_GAP_MS = 50.0
# On a device too slow for 50 ms, the default gap is this many of its one-stream decode steps.
QUIET_STEPS_PER_GAP = 3
# A prompt's first token gets this many times its prefill time on an idle device, on top of TTFT.
PREFILL_TIMES_PER_DEADLINE = 5
# In a good stream, at most this share of the gaps exceed the target.
SLOW_GAP_SHARE = 0.01
# A single gap of this many targets is a stall (1 s by default), and spoils its stream.
STALL_GAPS = 20
# Devices are ranked on a prompt this long, so that their attention cost counts too.
YARDSTICK_TOKENS = 8192

Verdict = Literal["good", "late", "uneven"]


class DeviceSpeed(Protocol):
    """What the targets need to know of a device: a learned model of it, or its true curve."""

    @property
    def quiet_ms(self) -> float:
        """The time of a step that decodes one short stream and does nothing else."""

    def unloaded_prefill_ms(self, tokens: int, cached: int = 0) -> float:
        """The time to prefill a prompt on an idle device that has its first `cached` tokens."""


def yardstick_ms(device: DeviceSpeed) -> float:
    """Ranks devices by speed. The one with the least is the fastest, and sets the deadlines."""
    return device.unloaded_prefill_ms(YARDSTICK_TOKENS)


@dataclass(frozen=True, slots=True)
class ServiceClass:
    """A kind of traffic. A target that it leaves unset is the default class's."""

    gap_ms: float | None = None
    ttft_ms: float | None = None
    best_effort: bool = False


@dataclass(frozen=True, slots=True)
class Targets:
    """The latency that the operator asks for: for the default class, and for any others."""

    gap_ms: float | None = None
    """The longest wait between two tokens of a stream (ITL). None suits it to each device."""
    ttft_ms: float = 500.0
    """The time to first token (TTFT) of a short prompt. A long prompt gets extra time."""
    classes: dict[str, ServiceClass] = field(default_factory=dict, hash=False)

    @property
    def class_names(self) -> list[str]:
        return list(dict.fromkeys((DEFAULT_CLASS, *self.classes, FLEX_CLASS)))

    @property
    def tightest_ttft_ms(self) -> float:
        return min([self.ttft_ms, *[c.ttft_ms for c in self.classes.values() if c.ttft_ms]])

    def of(self, service_class: str) -> "Targets":
        """One class's targets. A request whose class has since been removed gets the default's."""
        if (own := self.classes.get(service_class)) is None:
            return self
        return Targets(own.gap_ms or self.gap_ms, own.ttft_ms or self.ttft_ms)

    def is_best_effort(self, service_class: str) -> bool:
        own = self.classes.get(service_class)
        return own.best_effort if own else service_class == FLEX_CLASS

    def tightest_gap(self, service_classes: Collection[str], device: DeviceSpeed) -> float:
        """The gap target of a replica that holds requests of these classes."""
        if not self.classes or not service_classes:
            return self.gap_for(device)
        return min([self.of(name).gap_for(device) for name in service_classes])

    def gap_for(self, device: DeviceSpeed) -> float:
        if self.gap_ms is not None:
            return self.gap_ms
        return max(DEFAULT_GAP_MS, QUIET_STEPS_PER_GAP * device.quiet_ms)

    def first_token_ms(self, device: DeviceSpeed, prompt_tokens: int, cached: int = 0) -> float:
        """How long after its arrival a prompt's first token is due."""
        prefill_ms = device.unloaded_prefill_ms(prompt_tokens, cached)
        return self.ttft_ms + PREFILL_TIMES_PER_DEADLINE * prefill_ms


def is_stall(gap_ms: float, target_ms: float) -> bool:
    return gap_ms > STALL_GAPS * target_ms


def verdict(*, late: bool, gaps: int, slow_gaps: int, stalls: int) -> Verdict:
    """Judges a stream from its counts. A slow gap is one that exceeds the target."""
    if late:
        return "late"
    return "uneven" if stalls or slow_gaps > SLOW_GAP_SHARE * gaps else "good"


@dataclass(slots=True)
class Pace:
    """Counts one stream's gaps as its tokens come, for `verdict`."""

    arrived_ms: float
    due_ms: float | None = None
    """When its first token is due. None until admission has said."""
    gap_ms: float = DEFAULT_GAP_MS
    first_ms: float | None = None
    last_ms: float = 0.0
    gaps: int = 0
    slow_gaps: int = 0
    stalls: int = 0
    worst_gap_ms: float = 0.0

    def token(self, now_ms: float) -> float | None:
        """Counts a delivery of tokens, and returns the gap before it, or None for the first."""
        gap_ms, self.last_ms = now_ms - self.last_ms, now_ms
        if self.first_ms is None:
            self.first_ms = now_ms
            return None
        self.gaps += 1
        if gap_ms > self.worst_gap_ms:
            self.worst_gap_ms = gap_ms
        if gap_ms > self.gap_ms:
            self.slow_gaps += 1
            self.stalls += is_stall(gap_ms, self.gap_ms)
        return gap_ms

    @property
    def verdict(self) -> Verdict:
        late = self.first_ms is not None and self.due_ms is not None and self.first_ms > self.due_ms
        return verdict(late=late, gaps=self.gaps, slow_gaps=self.slow_gaps, stalls=self.stalls)
