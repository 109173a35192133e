"""What gateways, admission and workers tell each other.

Messages cross machines whose clocks differ, so they carry durations and never instants.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.kv_layout import KVLayout
from scheduler.step_time import StepTime
from scheduler.targets import DEFAULT_CLASS, DEFAULT_GAP_MS, Targets
from scheduler.tuning import TUNING


class Quota(NamedTuple):
    """One API key's limit on tokens, or on requests."""

    key: str
    """Names the key without revealing it."""
    per_minute: int


class Allowance(NamedTuple):
    """The answer to a key that wants to send one more request."""

    wait_ms: float
    """0 if it may."""
    left: int


class Debt(NamedTuple):
    """The tokens that a key has spent and not yet made up."""

    quota: Quota
    tokens: int


class Usage(NamedTuple):
    """Output that a gateway has delivered to one tenant since it last told admission."""

    tenant: str
    weight: float
    best_effort: bool
    quota: Quota | None
    tokens: int


@dataclass(frozen=True, slots=True)
class SpeechTicket:
    """A gateway's request for a speaker."""

    id: str
    gateway: str
    model: str
    prompt_tokens: int
    live: bool = True
    """Its audio is streamed, and so has to keep up with its listener."""
    best_effort: bool = False
    lost: str = ""
    """The speaker that it had last."""


class Voicing(NamedTuple):
    """Admission's answer to that. For a new request, it comes just before the placement."""

    speech_id: str
    gateway: str
    speaker_id: str


@dataclass(frozen=True, slots=True)
class SpeakerReport:
    model: str
    seats: int
    """How many streams it can keep in real time."""
    streams: Sequence[str]
    total_tokens: int
    free_tokens: int
    answer_tokens: int
    """What each stream takes of its cache, beside its prompt."""
    draining: bool = False


@dataclass(frozen=True, slots=True)
class Ticket:
    """A gateway's request for a replica. It holds sizes and hashes, never text."""

    id: str
    gateway: str

    # Read by offers: what it needs of a replica.

    prompt_tokens: int
    max_tokens: int
    model: str = ""
    """The model's fingerprint. The ticket goes only to replicas that report the same one."""
    adapter: int = 0
    """The id of its LoRA adapter, or 0 for the base model."""
    encoder_tokens: int = 0
    prefix_keys: Sequence[int] = ()
    """One 64-bit hash per full span of the prompt, each chained to the one before."""
    cached_tokens: int = 0
    """Prompt tokens that no replica has to prefill. The simulator takes them from a usage log."""
    speech: SpeechTicket | None = None
    """Its answer is to be spoken, so it starts only together with a seat on a speaker."""

    # Read by the working set: whether its session has a seat.

    session: int = 0
    """A hash of the name that its client gave the session, or 0."""
    patient: bool = False
    """It is a stream, whose connection can be kept alive for as long as a seat takes."""

    # Read by the order: when its turn comes.

    resumed: bool = False
    """A stream that lost its worker. Its `prompt_tokens` include the output delivered so far."""
    priority: int = 0
    """Lower numbers are more urgent."""
    service_class: str = DEFAULT_CLASS
    best_effort: bool = False
    """Whether its class was best-effort when it arrived. That never changes afterwards."""
    tenant: str = ""
    weight: float = 1.0
    """Its tenant's share of a busy cluster, against the other tenants' weights."""
    waited_ms: float = 0.0

    # Read by quotas and bounds: whether it may be refused.

    quota: Quota | None = None
    quota_tokens: int = 0
    """What it takes from the quota at once: all its request's prompts, if none has been placed."""
    accepted: bool = False
    """Another stream of its request has been placed, so it must not be turned away."""
    fits_fleet: bool = False
    """The configuration has a replica that holds it, so it waits for one if none is running."""


@dataclass(frozen=True, slots=True)
class Grant:
    """How much prefill a replica may put in each step."""

    epoch: int
    sequence: int
    tokens: int
    step_ms: float
    """The longest that a step may take while a stream waits for it."""
    lifetime_ms: float
    targets: Targets
    wants_snapshot: bool = False
    """Admission missed a report, and asks for the replica's prefix keys afresh."""


class SessionHint(NamedTuple):
    """What admission knows of a request's session, for its host cache and the request log."""

    session: int = 0
    pause_ms: float = TUNING.first_pause_ms
    """How soon after this turn the next is expected."""
    shared_tokens: int = 0
    """How much of the prompt equals the session's prompt before."""
    system_tokens: int = 0
    """How much of it another session has too."""


NO_SESSION = SessionHint()


@dataclass(frozen=True, slots=True)
class Placement:
    ticket_id: str
    gateway: str
    replica_id: str
    grant: Grant
    due_in_ms: float
    """Until the first token is due. Negative once it is late."""
    charged_tokens: int
    """The prompt tokens that the replica is not expected to have cached."""
    margin_ms: float = 0.0
    """How far inside the client's own deadline `due_in_ms` is."""
    gap_ms: float = DEFAULT_GAP_MS
    """Its class's gap target on this replica, by which the gateway judges the stream."""
    quota_left: int | None = None
    """The tokens that its key has left, if the key has a quota."""
    hint: SessionHint = NO_SESSION
    rank: int = 0


class Deferral(NamedTuple):
    """A stream waits for a seat in the working set, so its gateway must keep its client waiting."""

    ticket_id: str
    gateway: str


class Reason(enum.Enum):
    TOO_LARGE = "too_large"
    QUEUE_FULL = "queue_full"
    TOO_MANY_TENANTS = "too_many_tenants"
    WAITED_TOO_LONG = "waited_too_long"
    NO_REPLICA = "no_replica"
    RATE_LIMITED = "rate_limited"


@dataclass(frozen=True, slots=True)
class Refusal:
    ticket_id: str
    gateway: str
    reason: Reason
    message: str
    retry_after_s: int | None = None
    """None when trying again cannot help."""
    quota_left: int | None = None


class BestEffortLoad(NamedTuple):
    """The best-effort requests on a replica."""

    running: int
    context_tokens: int
    held_blocks: int
    """The blocks that preempting them all would free. One that they share counts for each."""
    claimed_blocks: int
    """The free blocks that they have yet to take or reserve."""
    backlog_ms: float


class PromptTokens(NamedTuple):
    """Where a replica has found its prompts' tokens since it started."""

    computed: int = 0
    on_device: int = 0
    loaded: int = 0


NO_PROMPT_TOKENS = PromptTokens()


class AdapterLoad(NamedTuple):
    """The LoRA adapters on a replica."""

    slots: int
    """How many different adapters its running requests can have."""
    in_use: Sequence[int]
    """Those of its requests that have a latency target, started or not, the busiest first."""
    loaded: Sequence[int]
    load_ms: float
    """How long a load holds up a step."""


@dataclass(frozen=True, slots=True)
class Shape:
    """What stays the same for as long as a rank lives."""

    chunk_size: int
    block_size: int
    total_blocks: int
    max_sequences: int
    kv_layout: KVLayout | None = None
    caches_prefixes: bool = True
    context_length: int | None = None
    """The most tokens that the engine allows a request, whatever its cache could hold."""
    host_tokens: int = 0
    """What its host cache can hold."""
    load_token_ms: float = 0.0
    """The time to load a token from there."""


class PrefixChanges(NamedTuple):
    """What the prefix index must learn of a replica's cache since the last report."""

    added: Sequence[int] = ()
    evicted: Sequence[int] = ()
    whole: bool = False
    """`added` is all that the replica holds, not a change."""


NO_CHANGES = PrefixChanges()


@dataclass(frozen=True, slots=True)
class Report:
    """A rank's state. Totals are absolute, so the next report makes up for a lost one.

    Best-effort requests give way to all others, so only `free_blocks` and `best_effort` count them.
    """

    sequence: int
    model: str
    shape: Shape

    # Read by forecasts: how fast it is, and what it has to do.

    step_time: StepTime
    step_error: float
    """The root mean square of the step-time model's recent relative errors."""
    free_blocks: int
    reserved_blocks: int = 0
    """Free blocks set aside for the decodes' future tokens."""
    running: int = 0
    """Every request that the replica holds, started or not."""
    decodes: int = 0
    context_tokens: int = 0
    backlog_tokens: int = 0
    backlog_blocks: int = 0
    """The blocks that the unfinished prompts have yet to take or reserve."""
    backlog: Sequence[tuple[float, float]] = ()
    """For each unfinished prompt, (ms until it is due, ms of prefill left)."""
    best_effort: BestEffortLoad | None = None

    # Read by the ledger: which placements have arrived, and what the next would take.

    received: Sequence[str] = ()
    """Tickets whose requests have arrived since the last report."""
    reserve_ratio: float = TUNING.cautious_reserve_ratio
    classes: dict[str, int] = field(default_factory=dict)
    """How many of the `running` requests are in each service class."""
    adapters: AdapterLoad | None = None

    # Read by the fleet and the autoscaler.

    prefixes: PrefixChanges = NO_CHANGES
    """The keys that are on the device, or in the host cache."""
    on_device: PrefixChanges = NO_CHANGES
    """Those on the device. Only a replica with a host cache reports them apart."""
    in_use: PrefixChanges = NO_CHANGES
    """Those of the prompts that it holds. Sharing one of these takes no free blocks."""
    draining: bool = False
    missing_gap: bool = False
    prompt_tokens: PromptTokens = NO_PROMPT_TOKENS
    rank: int = 0

    @property
    def all_running(self) -> int:
        return self.running + (self.best_effort.running if self.best_effort else 0)
