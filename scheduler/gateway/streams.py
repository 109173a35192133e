"""The states that a stream passes through in its gateway, and what the gateway does about them.

    BEHIND
     │ its request's turn
     ▼
    QUEUED ──placed──▶ SENT ──began──▶ BEGUN ──token──▶ STREAMING ──last token──▶ (ended)
     ▲  ▲               │                │                  │
     │  └───────────────┴── its worker is lost ─────────────┘
     └── RESTING ◀── admission refused it for now, or it must wait for a spare replica

Each pass from QUEUED is a try, with a run id of its own, so that nothing left over from an earlier
try is taken for the current one. `failover.py` has the rules for each arrow.
"""

import enum
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from scheduler.messages import Debt, Placement, Refusal, Ticket
from scheduler.tuning import TUNING

T = TypeVar("T")


class State(enum.Enum):
    BEHIND = enum.auto()
    """It waits in the gateway, behind other streams of its request."""
    QUEUED = enum.auto()
    """It waits for admission to place its ticket."""
    SENT = enum.auto()
    """It was sent to a worker, which has not said that its engine has it."""
    BEGUN = enum.auto()
    """An engine has it, and has given no token in this try."""
    STREAMING = enum.auto()
    """It has had a token in this try."""
    RESTING = enum.auto()
    """It lost its worker, and waits in the gateway before it queues again."""


class Loss(enum.Enum):
    """How a worker went."""

    STOPPED = enum.auto()
    """It said that it was stopping on purpose. That says nothing about its requests."""
    SILENT = enum.auto()
    """Its link closed without a word. The cause is usually its node or the network."""
    CRASHED = enum.auto()
    """It said that its engine had died or hung, which a request can cause."""


@dataclass(slots=True, eq=False)
class Siblings:
    """The streams of one request: each choice of each of its prompts."""

    prompt_tokens: int = 0
    """Of all its prompts, each counted once."""
    accepted: bool = False
    """One of them has been placed."""
    ended_by: "Failure | Refusal | None" = None
    """Why one of them ended in an error, which ends the whole request."""
    queued: set["Stream[Any]"] = field(default_factory=set)
    behind: OrderedDict["Stream[Any]", None] = field(default_factory=OrderedDict)


@dataclass(slots=True, eq=False)
class Stream(Generic[T]):
    """One sequence being generated. `delivered` is exactly what its client has been given."""

    ticket: Ticket
    """As first asked for. Its id names the stream through all its tries."""
    request: T
    """Whatever the caller needs to run it. No decision looks inside."""
    waiting_since_ms: float
    """When it arrived or, if it has had a token since, when it lost that worker."""
    siblings: Siblings
    state: State = State.BEHIND
    run_id: str = ""
    worker: str | None = None
    delivered: list[int] = field(default_factory=list)
    moved: bool = False
    deaths: int = 0
    """Workers that died after beginning it, since its last token."""
    crashes: int = 0
    """Those of the `deaths` in which the engine crashed."""
    fleet_size: int = 0
    """How many workers were serving before the first of those deaths."""

    @property
    def length(self) -> int:
        """Its prompt and its output so far, which a worker must hold to carry on."""
        return self.ticket.prompt_tokens + len(self.delivered)

    @property
    def suspect(self) -> bool:
        """So many workers have died under it that it may be the cause."""
        return self.crashes >= TUNING.crashes_to_suspect or self.deaths >= TUNING.deaths_to_suspect


# What `Failover` asks its gateway to do.


class SubmitTicket(NamedTuple):
    ticket: Ticket


class CancelTicket(NamedTuple):
    run_id: str


class ReportCutOff(NamedTuple):
    """Tell admission all the serving workers that this gateway cannot reach."""

    workers: Sequence[str]


class ReportDebts(NamedTuple):
    """Tell admission what the keys have spent through this gateway, which it may not know."""

    debts: Sequence[Debt]


class Pay(NamedTuple, Generic[T]):
    """Tell admission that this stream's request has gone to a worker, so its prompts are spent."""

    run_id: str
    stream: Stream[T]


class StartRun(NamedTuple, Generic[T]):
    worker: str
    run_id: str
    stream: Stream[T]
    delivered: Sequence[int]
    suspect: bool
    placement: Placement | None
    """None when the gateway chose the worker itself, because admission is down."""


class AbortRun(NamedTuple):
    worker: str
    run_id: str


class ClearRun(NamedTuple):
    """Tell a worker that this suspect did no harm, so that it may start the next one."""

    worker: str
    run_id: str


class Failure(enum.Enum):
    """Why a stream was given up. Each value is what its client is told."""

    HARMFUL = "{deaths} workers died while running this request. It was given up."
    NO_WORKER = "The request cannot go on. Its worker was lost, and no other came in time."
    OUTGROWN = "The request cannot go on. With its output, it is longer than any replica holds."
    NO_ADMISSION = "The request cannot go on. The admission actor is down, and no replica had room."


class EndInError(NamedTuple, Generic[T]):
    stream: Stream[T]
    cause: Failure | Refusal


Decision = (
    SubmitTicket
    | CancelTicket
    | ReportCutOff
    | ReportDebts
    | Pay[T]
    | StartRun[T]
    | AbortRun
    | ClearRun
    | EndInError[T]
)
