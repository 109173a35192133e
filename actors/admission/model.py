"""One model's part of admission: its policy, and the gateways and workers that have joined it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from actors.common.clock import now_ms
from actors.common.messages import (
    AskSeat,
    Cancel,
    Configured,
    Count,
    Counted,
    CutOff,
    Deferred,
    GatewayJoined,
    Granted,
    Jittered,
    Message,
    ModelTerms,
    Needed,
    Owed,
    Placed,
    Refused,
    Released,
    Reported,
    Roster,
    Seated,
    Seats,
    SpeakerJoined,
    Spent,
    Stopping,
    Submit,
    Unusable,
    Used,
    WorkerJoined,
)
from actors.common.ray_compat import name_of
from actors.links.link import Link
from scheduler.admission import rollout
from scheduler.admission.core import Admission
from scheduler.messages import Refusal, Voicing
from scheduler.targets import Targets

Joined = WorkerJoined | GatewayJoined | SpeakerJoined

MISMATCH = (
    "Its weights, tokenizer or --hf-overrides are not those of any gateway. Give such flags to the "
    "whole model and not to a group, and keep a model's folder the same on every node."
)


class ModelAdmission:
    """It shares nothing with another model's but the keys' quotas, so it can hold up no other."""

    def __init__(self, name: str, core: Admission) -> None:
        self.core = core
        self.terms = ModelTerms(name)
        self.links: dict[str, Link] = {}
        self.workers: dict[str, WorkerJoined] = {}
        self.gateways: dict[str, GatewayJoined] = {}
        self.speakers: dict[str, SpeakerJoined] = {}
        self.unusable: dict[str, str] = {}
        """Each worker that no gateway can use, and why."""
        self.configured: dict[str, Configured] = {}
        """What each gateway has said, with the one that said it last at the end."""
        self.unreleased: set[str] = set()
        """The workers and speakers that Serve is stopping, and that serve on for now."""
        self.idle_since_ms: dict[str, float | None] = {}
        """By each worker's short name. None while its replica is needed."""
        self._stopping: set[str] = set()

    @property
    def latest(self) -> Configured | None:
        return next(reversed(self.configured.values()), None)

    def retarget(self, cluster: Targets) -> None:
        own = (self.latest or Configured([])).own
        gap_ms, ttft_ms = own.gap_ms or cluster.gap_ms, own.ttft_ms or cluster.ttft_ms
        if (targets := replace(cluster, gap_ms=gap_ms, ttft_ms=ttft_ms)) != self.core.targets:
            self.core.retarget(targets)

    def join(self, link: Link, joined: Joined) -> None:
        self.links[joined.address] = link
        if isinstance(joined, WorkerJoined):
            self.workers[joined.address] = joined
        elif isinstance(joined, SpeakerJoined):
            self.speakers[joined.address] = joined
        else:
            self.gateways[joined.address], self.terms = joined, joined.model
        self._find_unusable()

    def leave(self, address: str) -> None:
        del self.links[address]
        self.configured.pop(address, None)
        self.idle_since_ms.pop(name_of(address), None)
        self.unreleased.discard(address)
        self._stopping.discard(address)
        if self.gateways.pop(address, None):
            self.core.drop_gateway(address)
        if self.workers.pop(address, None):
            self.core.remove_replica(address)
        if self.speakers.pop(address, None):
            self.core.speakers.by_id.pop(address, None)
        self._find_unusable()

    def receive(self, address: str, message: Message) -> bool:
        """Says whether the message has changed the roster."""
        match message:
            case Reported(report):
                return self.core.report(address, report, now_ms())
            case Seats(state):
                had_speakers = bool(self.core.speakers.serving())
                self.core.speakers.report(address, state, now_ms())
                self.links[address].send(Needed(self.core.speakers_wanted().get(address, 0.0)))
                return had_speakers != bool(self.core.speakers.serving())
            case AskSeat(speech):
                self.core.speakers.moving[speech.id] = speech
            case Configured():
                self.configured.pop(address, None)
                self.configured[address] = message
                return True
            case Stopping():
                self._stopping.add(address)
                self.unreleased.add(address)
            case Count(serial, quota):
                allowance = self.core.quotas.count_request(quota, now_ms())
                self.links[address].send(Counted(serial, allowance))
            case Submit(ticket):
                if answer := self.core.submit(ticket, now_ms()):
                    reply = Refused(answer) if isinstance(answer, Refusal) else Deferred(ticket.id)
                    self.links[address].send(reply)
            case Cancel(ticket_id):
                self.core.cancel(ticket_id)
            case Used(usages):
                self.core.used(usages, now_ms())
            case Spent(quota, tokens, ticket_id):
                self.core.quotas.spend(quota, tokens, now_ms(), ticket_id)
            case Owed(debts):
                self.core.quotas.recall(debts, now_ms())
            case CutOff(workers):
                self.core.cut_off(address, workers)
            case Jittered(peak_ms):
                self.core.jittered(peak_ms)
        return False

    def announce(self, everyone: list[str], names: Sequence[str] = ()) -> None:
        lengths = self.core.lengths()
        serving = [self.workers[worker] for worker in lengths]
        has_speakers = bool(self.core.speakers.serving())
        roster = Roster(serving, everyone, self.core.targets, names, lengths, has_speakers)
        for gateway in self.gateways:
            self.links[gateway].send(roster)

    def decide(self) -> None:
        for decision in self.core.decide(now_ms()):
            link = self.links[decision.gateway]
            if isinstance(decision, Voicing):
                link.send(Seated(decision))
            else:
                link.send(Refused(decision) if isinstance(decision, Refusal) else Placed(decision))

    def renew_grants(self, giving_way: Collection[str] = ()) -> None:
        for worker, grant, demand in self.core.renew_grants(now_ms()):
            name = name_of(worker)
            self.idle_since_ms[name] = None if demand else self.idle_since_ms.get(name) or now_ms()
            self.links[worker].send(Granted(grant, demand, name in giving_way))

    def release(self, workers: Collection[str], gateways_changing: bool) -> None:
        """Lets those of these workers and speakers go that no gateway still needs."""
        for kind in self.members() if self.unreleased else ():
            for address in self.unreleased.intersection(workers, kind):
                own, gateways = kind[address].weights, self.gateway_weights
                if not rollout.must_stay(own, gateways, kind.values(), gateways_changing):
                    self.unreleased.remove(address)
                    self.links[address].send(Released())

    @property
    def gateway_weights(self) -> set[str]:
        return {gateway.fingerprint for gateway in self.gateways.values()}

    def members(self) -> list[dict[str, rollout.Member]]:
        """Its replicas and its speakers, by address. A rollout orders each kind by itself."""
        replicas = {address: joined.engine.model for address, joined in self.workers.items()}
        speakers = {address: joined.weights for address, joined in self.speakers.items()}
        return [
            {address: rollout.Member(own, address in self._stopping) for address, own in kind}
            for kind in (replicas.items(), speakers.items())
        ]

    def _find_unusable(self) -> None:
        wanted = self.gateway_weights
        others = [a for a, w in self.workers.items() if wanted and w.engine.model not in wanted]
        for address in others:
            if address not in self.unusable:
                self.links[address].send(Unusable(MISMATCH))
        self.unusable = dict.fromkeys(others, MISMATCH)
