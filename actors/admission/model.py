"""One model's part of admission: its policy, and the gateways and workers that have joined it."""

from collections.abc import Sequence
from dataclasses import replace

from actors.common.clock import now_ms
from actors.common.messages import (
    AskSeat,
    Cancel,
    CutOff,
    Deferred,
    GatewayJoined,
    Granted,
    Jittered,
    Message,
    ModelTerms,
    Named,
    Needed,
    Owed,
    Placed,
    Refused,
    Reported,
    Roster,
    Seated,
    Seats,
    SpeakerJoined,
    Spent,
    Submit,
    Unusable,
    Used,
    WorkerJoined,
)
from actors.links.link import Link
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
        self.names: dict[str, list[str]] = {}
        """The models and adapters that each gateway knows."""

    def retarget(self, cluster: Targets) -> None:
        gap_ms, ttft_ms = self.terms.gap_ms or cluster.gap_ms, self.terms.ttft_ms or cluster.ttft_ms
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
        self.names.pop(address, None)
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
            case Named(names):
                self.names[address] = names
                return True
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

    def renew_grants(self) -> None:
        for worker, grant, demand in self.core.renew_grants(now_ms()):
            self.links[worker].send(Granted(grant, demand))

    def _find_unusable(self) -> None:
        wanted = {gateway.fingerprint for gateway in self.gateways.values()}
        others = [a for a, w in self.workers.items() if wanted and w.engine.model not in wanted]
        for address in others:
            if address not in self.unusable:
                self.links[address].send(Unusable(MISMATCH))
        self.unusable = dict.fromkeys(others, MISMATCH)
