"""All that passes between actors, and between a worker and its engine."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from actors.common.live import LiveModel
from scheduler.messages import (
    Allowance,
    Debt,
    Grant,
    Placement,
    Quota,
    Refusal,
    Report,
    SpeakerReport,
    SpeechTicket,
    Ticket,
    Usage,
    Voicing,
)
from scheduler.targets import DEFAULT_CLASS, ServiceClass, Targets

# A prompt has one prefix key for each span of this many tokens. Finer spans would not change a
# placement, and at this size a replica's whole cache is only a few thousand keys.
SPAN_TOKENS = 128

Topic = Literal["metrics", "status", "groups", "compilers"]


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class EngineReady(_Message):
    pid: int
    model: str
    max_model_len: int
    device: str
    memory_bytes: int | None
    warnings: list[str]
    dtype: str = "bfloat16"
    media_tokens: int = 0
    """The most tokens of one media item that its encoder takes."""
    host_cache_bytes: int = 0


class EngineFailed(_Message):
    reason: str
    had_host_cache: bool = False


class WorkerJoined(_Message):
    address: str
    group: str
    pid: int
    node: str
    engine: EngineReady
    model: str = ""
    """The name by which clients ask for its model."""
    nodes: Sequence[str] = ()
    """Where each of its replica's workers is, itself first."""
    ranks: Sequence[tuple[str, int]] = (("", 0),)
    """The node and the process of each rank's engine."""


class SpeakerJoined(_Message):
    address: str
    pid: int
    node: str
    model: str
    device: str
    weights: str


class ModelTerms(msgspec.Struct, frozen=True):
    name: str = ""
    """The model's name for clients."""
    labelled: bool = False
    """It is one of `models`, so its metrics have the label `model`."""


class GatewayJoined(_Message):
    """A gateway joins once for each model, over a link for each."""

    address: str
    pid: int
    node: str
    model: ModelTerms = ModelTerms()
    fingerprint: str = ""


class Unusable(_Message):
    """Admission to a worker: why no gateway sends it requests."""

    reason: str


class Configured(_Message):
    """Gateway to admission, for one model, whenever any of this changes."""

    names: list[str]
    """Every model, adapter and alias that it knows."""
    own: LiveModel = LiveModel()
    classes: dict[str, ServiceClass] = {}


class Stopping(_Message):
    """Worker or speaker to admission: Serve wants it gone. It serves on until it is `Released`."""


class Released(_Message):
    pass


class Count(_Message):
    """Gateway to admission: may this key send one more request?"""

    serial: int
    quota: Quota


class Counted(_Message):
    serial: int
    allowance: Allowance


class Roster(_Message):
    """Admission to gateways, when an actor joins, starts to drain or goes, and on new targets."""

    workers: list[WorkerJoined]
    """Those that take new requests."""
    everyone: list[str]
    targets: Targets | None = None
    """For the service classes, which can change while the cluster runs."""
    names: Sequence[str] = ()
    """The models and adapters that any gateway knows."""
    lengths: dict[str, int] = {}
    """By address, each of `workers` holds the prompts that are shorter than this."""
    has_speakers: bool = False


class Submit(_Message):
    ticket: Ticket


class Cancel(_Message):
    ticket_id: str


class Used(_Message):
    """Gateway to admission: output that counts against fair shares and quotas."""

    usages: list[Usage]


class Spent(_Message):
    """Gateway to admission: a request's prompts, or the difference that its final bill makes."""

    quota: Quota
    tokens: int
    ticket_id: str = ""
    """The ticket that has taken these tokens already, if admission saw it."""


class Owed(_Message):
    """Gateway to admission, as it joins: what the keys have lately spent through it."""

    debts: Sequence[Debt]


class CutOff(_Message):
    """Gateway to admission: all the serving workers that this gateway cannot reach."""

    workers: Sequence[str]


class Placed(_Message):
    placement: Placement


class Refused(_Message):
    refusal: Refusal


class Deferred(_Message):
    """Admission to gateway: this stream waits for a seat in the working set, maybe minutes."""

    ticket_id: str


class Reported(_Message):
    report: Report


class Granted(_Message):
    grant: Grant
    demand: float
    """This replica's part of the number of replicas that the load needs."""
    gives_way: bool = False
    """Its group is idle, and must go to zero at once because another needs the room."""


class Run(_Message):
    """Gateway to engine: start a request, or carry on after the tokens already `delivered`."""

    id: str
    request: bytes
    priority: int = 0
    prefix_keys: Sequence[int] = ()
    delivered: Sequence[int] = ()
    placement: Placement | None = None
    suspect: bool = False
    """Workers have died under it, so it waits its turn in the worker's quarantine."""
    client: int = 0
    """Which of the worker's links the output goes to. The worker fills it in."""
    service_class: str = DEFAULT_CLASS
    best_effort: bool = False
    seed: int | None = None
    """Replaces the seed in `request`, which all the choices of a prompt share."""
    listen: bool = False
    """Its answer is to be spoken, and its gateway does not have what is `Heard` yet."""


class Began(_Message):
    """Engine to gateway, before it reads a request: from here on, the request could crash it."""

    client: int
    id: str


class Cleared(_Message):
    """Gateway to worker: this suspect has given output, so the next one may start."""

    id: str


class Abort(_Message):
    id: str


class Output(_Message):
    """One step's tokens for all the streams of one gateway."""

    client: int
    payload: bytes
    sent_ms: float
    """When it was sent, on the engine's clock. Only the difference between two means anything."""
    rank: int = 0


class Jittered(_Message):
    """Gateway to admission, each second while it streams: the worst delivery jitter that it saw."""

    peak_ms: float


class Disconnect(_Message):
    """Worker to engine: this client is gone, so its requests are wanted no more."""

    client: int


class Resync(_Message):
    """Worker to engine: admission is new, and needs a full report."""


class Drain(_Message):
    """Worker to engine: report that this replica takes no new requests."""


class Wake(_Message):
    """An engine to the other ranks of its replica: it has a request, so they must step too."""

    step: int


class Following(_Message):
    """A worker to the first of its gang, which starts all of a replica's engines."""

    node: int
    address: str


class StartEngine(_Message):
    id: int
    settings: bytes


class StopEngine(_Message):
    id: int


class Relayed(_Message):
    """Messages to or from an engine on another node of the gang."""

    id: int
    batch: bytes


class EngineExited(_Message):
    id: int
    status: int


class Launched(_Message):
    """The first worker to the rest of its gang: the replica is up, or has failed to start."""

    failure: str | None


class Leaving(_Message):
    """Worker to gateways: its streams must move now."""

    crashed: bool
    """Its engine died or hung. Otherwise it stops on purpose, and no request is to blame."""


class Heard(_Message):
    """Engine to gateway, before a first token, and on to a speaker: the thinker's view of media."""

    id: str
    start: int
    """The first of the media's tokens in the prompt."""
    dtype: str
    states: bytes
    positions: bytes
    client: int = 0


class AskSeat(_Message):
    """Gateway to admission, for an answer that is under way and has no speaker."""

    ticket: SpeechTicket


class Seated(_Message):
    voicing: Voicing


class Seats(_Message):
    report: SpeakerReport


class Needed(_Message):
    """Admission to a speaker: its part of the number of speakers that the load needs."""

    demand: float


class Speak(_Message):
    """Gateway to speaker: start an answer, or carry on after the frames in `codes`."""

    id: str
    prompt: Sequence[int]
    voice: str
    seed: int | None
    live: bool
    codes: Sequence[Sequence[int]] = ()


class Words(_Message):
    id: str
    tokens: Sequence[int]
    last: bool


class Spoken(_Message):
    """Speaker to gateway: a chunk of audio, with the codes of its frames."""

    id: str
    codes: Sequence[Sequence[int]]
    pcm: bytes
    last: bool
    is_cut: bool = False
    """It has reached the longest that an answer may be."""


class Unspoken(_Message):
    """Speaker to gateway: it does not take this answer. With no `fault`, another may."""

    id: str
    fault: str | None = None


class Ask(_Message):
    serial: int
    topic: Topic


class Answer(_Message):
    serial: int
    body: bytes


Message = (
    EngineReady
    | EngineFailed
    | WorkerJoined
    | GatewayJoined
    | Unusable
    | Configured
    | Stopping
    | Released
    | Count
    | Counted
    | Roster
    | Submit
    | Cancel
    | Used
    | Spent
    | Owed
    | CutOff
    | Placed
    | Refused
    | Deferred
    | Reported
    | Granted
    | Run
    | Began
    | Cleared
    | Abort
    | Output
    | Jittered
    | Disconnect
    | Resync
    | Drain
    | Wake
    | Following
    | StartEngine
    | StopEngine
    | Relayed
    | EngineExited
    | Launched
    | Leaving
    | SpeakerJoined
    | Heard
    | AskSeat
    | Seated
    | Seats
    | Needed
    | Speak
    | Words
    | Spoken
    | Unspoken
    | Ask
    | Answer
)

_decoder = msgspec.msgpack.Decoder(list[Message])


def encode(messages: Sequence[Message]) -> bytes:
    return msgspec.msgpack.encode(messages)


def decode(batch: bytes) -> list[Message]:
    return _decoder.decode(batch)
