"""A seeded fleet of speakers, under the real admission, gateway rules and pacer.

A frame's codes are a hash of its word and of the frame before, so a listener can tell if one was
lost, repeated or misplaced. Each link takes 2 ms, and keeps its order.
"""

import itertools
import math
import random
from dataclasses import dataclass, field

from scheduler.audio import FRAME_MS, Playback
from scheduler.gateway.failover import Failover
from scheduler.gateway.groups import Worker
from scheduler.gateway.speech import Speeches
from scheduler.gateway.streams import (
    AbortRun,
    CancelTicket,
    EndInError,
    Loss,
    StartRun,
    SubmitTicket,
)
from scheduler.messages import Refusal, SpeakerReport, SpeechTicket, Ticket, Voicing
from scheduler.simulation.events import Events
from scheduler.speaker.pacer import Speaking, SpeechPacer
from scheduler.speaker.speed import Line, Speed, Work
from tests.scheduler.support import admission_over, report

# Assumed for transformers on a GPU, where launching kernels takes most of each task's time.
LINES = {Work.READ: Line(12, 0.01), Work.TALK: Line(35, 0.2), Work.RENDER: Line(9, 0.5)}
LINK_MS, NOISE, TOKEN_MS, FRAMES_PER_WORD, RESTART_MS = 2, 0.05, 45, 4, 8000


def next_codes(words, codes):
    frame = len(codes)
    return (hash((words[frame] if frame < len(words) else -1, codes[-1] if codes else ())),)


@dataclass(eq=False)
class Listener:
    prompt_tokens: int
    words: list
    codes: list = field(default_factory=list)
    chunks: list = field(default_factory=list)
    playback: Playback = field(default_factory=Playback)
    outcome: str = "open"

    @property
    def expected(self):
        codes = []
        while len(codes) < FRAMES_PER_WORD * len(self.words):
            codes.append(next_codes(self.words, codes))
        return codes


class Speaker:
    def __init__(self, world, name):
        self.world, self.name, self.alive, self.busy = world, name, True, False
        self.pacer = SpeechPacer(Speed.calibrated(self.takes_ms))
        self.held = {}
        self.report_often()

    def takes_ms(self, work, size):
        return (LINES[work].base_ms + LINES[work].each_ms * size) * self.world.rng.gauss(1, NOISE)

    def report_often(self):
        if self.alive:
            state = SpeakerReport("", self.pacer.speed.seats, [*self.held], 10**7, 10**7, 0)
            self.world.admission.speakers.report(self.name, state, self.world.now_ms)
            self.world.events.after(100, self.report_often)

    def speak(self, id, prompt_tokens, codes):
        self.held[id] = prompt_tokens, [], codes
        self.pacer.streams[id] = Speaking(id, True, len(codes), len(codes))
        self.send(self.world.speeches.began, id)

    def words(self, id, tokens, last):
        if stream := self.pacer.streams.get(id):
            prompt_tokens, words, _ = self.held[id]
            words += tokens
            stream.words = math.inf if last else len(words)
            if stream.unread_tokens is None:
                stream.unread_tokens = prompt_tokens + stream.frames
            self.work()

    def close(self, id):
        self.held.pop(id, None)
        self.pacer.streams.pop(id, None)

    def send(self, handler, *arguments):
        if self.alive:
            self.world.events.after(LINK_MS, handler, *arguments)

    def work(self):
        if self.alive and not self.busy and (task := self.pacer.next_task(self.world.now_ms)):
            self.busy, took_ms = True, self.takes_ms(task.work, task.size)
            self.world.events.after(took_ms, self.finish, task, took_ms)

    def finish(self, task, took_ms):
        self.pacer.speed.observe(task.work, task.size, took_ms)
        for stream in [stream for stream in task.streams if stream.id in self.held]:
            _, words, codes = self.held[stream.id]
            if task.work is Work.READ:
                stream.unread_tokens -= task.size
            elif task.work is Work.TALK:
                stream.ended = len(codes) >= FRAMES_PER_WORD * len(words)
                codes += [] if stream.ended else [next_codes(words, codes)]
                stream.frames = len(codes)
            else:
                self.send(
                    self.world.spoken, stream.id, codes[stream.rendered_frames :], stream.ended
                )
                self.pacer.rendered(stream, task.size * FRAME_MS, self.world.now_ms)
                if stream.ended:
                    self.close(stream.id)
        self.busy = False
        self.work()


class World:
    """One gateway, and thinkers that always have room."""

    def __init__(self, seed, speakers=2):
        self.rng, self.events, self.names = random.Random(seed), Events(0), itertools.count()
        self.failover, self.speeches = Failover("g", 300_000), Speeches("g", 300_000)
        self.listeners, self.speakers, self.thinking, self.thinkers = [], {}, {}, {}
        self.restart_admission()
        for _ in range(speakers):
            self.start_speaker()
            self.start_thinker()
        self.tick()

    @property
    def now_ms(self):
        return self.events.now_ms

    @property
    def capacity_per_s(self):
        """Of answers of 60 words, if each kept its seat only as long as the speaker needs."""
        speeds = [speaker.pacer.speed for speaker in self.speakers.values()]
        return sum(speed.seats for speed in speeds) / (0.7 * 60 * FRAMES_PER_WORD * FRAME_MS / 1000)

    def run(self, rate_per_s, seconds, faults=()):
        at_ms = 0
        while (at_ms := at_ms + self.rng.expovariate(rate_per_s / 1000)) < 1000 * seconds:
            self.events.at(at_ms, self.arrive)
        for fault in faults:
            self.events.at(self.rng.uniform(0, 1000 * seconds), fault)
        while self.now_ms < 1000 * seconds or (any(self.speeches) and self.now_ms < 10**6):
            self.events.step()
        self.events.at(settled_ms := self.now_ms + 25_000, lambda: None)
        while self.now_ms < settled_ms:
            self.events.step()
        return self.listeners

    def arrive(self):
        words = [self.rng.randrange(10**5) for _ in range(self.rng.randint(5, 115))]
        self.listeners.append(listener := Listener(int(30 * 200 ** self.rng.random()), words))
        speech = self.speeches.open(SpeechTicket("", "g", "", listener.prompt_tokens), listener)
        ticket = Ticket(str(next(self.names)), "g", 100, len(words), speech=speech.ticket)
        listener.stream_id = ticket.id
        self.failover.open(ticket, speech, self.now_ms)
        self.act()

    def tick(self):
        for name in self.thinkers:
            self.admission.report(
                name, report(sequence=next(self.names), snapshot=True), self.now_ms
            )
        self.failover.tick(self.now_ms)
        self.give_up(self.speeches.overdue(self.now_ms))
        for ticket in self.speeches.take_tickets():
            self.admission.speakers.moving[ticket.id] = ticket
        for decision in self.admission.decide(self.now_ms):
            if isinstance(decision, Voicing):
                self.seated(decision)
            elif isinstance(decision, Refusal):
                self.failover.refused(decision)
            else:
                self.admission.cancel(decision.ticket_id)  # These thinkers report no load.
                self.failover.placed(decision, self.now_ms)
        self.act()
        self.events.after(50, self.tick)

    def act(self):
        for decision in self.failover.take_decisions():
            match decision:
                case SubmitTicket(ticket):
                    assert self.admission.submit(ticket, self.now_ms) is None
                case CancelTicket(run_id):
                    self.admission.cancel(run_id)
                case StartRun(worker, run_id, stream, delivered):
                    self.speeches.thinker_started(stream.request, self.now_ms)
                    self.thinking[run_id] = worker, stream.request.request.words[len(delivered) :]
                    self.events.after(200, self.think, run_id)
                case AbortRun(_, run_id):
                    self.thinking.pop(run_id, None)
                case EndInError(stream):
                    self.end(stream.request, "refused")

    def think(self, run_id):
        worker, words = self.thinking.get(run_id, (None, None))
        if worker in self.thinkers and words and self.failover.running(run_id):
            word = words.pop(0)
            speech = self.failover.output(run_id, [word], not words).request
            if (new := self.speeches.add_words(speech, [word], not words)) is not None:
                self.tell(speech, Speaker.words, new, speech.has_all_words)
            self.events.after(TOKEN_MS, self.think, run_id)

    def tell(self, speech, method, *arguments):
        if speaker := self.speakers.get(speech.speaker):
            self.events.after(LINK_MS, method, speaker, speech.ticket.id, *arguments)

    def seated(self, voicing):
        if speech := self.speeches.voiced(voicing):
            if speech.speaker not in self.speakers:
                self.events.after(LINK_MS, self.notice_loss, speech.speaker)
            self.tell(speech, Speaker.speak, speech.request.prompt_tokens, [*speech.codes])
            if speech.words:
                self.tell(speech, Speaker.words, [*speech.words], speech.has_all_words)

    def spoken(self, id, codes, last):
        if speech := self.speeches.spoken(id, codes):
            listener = speech.request
            if codes:
                listener.codes += codes
                listener.chunks.append(len(codes))
                listener.playback.add(len(codes) * FRAME_MS, self.now_ms)
            if last:
                self.end(speech, "whole")

    def give_up(self, given_up):
        for each in given_up:
            self.end(each.speech, "failed")

    def end(self, speech, outcome):
        speech.request.outcome = outcome
        self.failover.close(speech.request.stream_id)
        if self.speeches.close(speech):
            self.tell(speech, Speaker.close)
            self.admission.cancel(speech.ticket.id)

    def start_speaker(self):
        name = f"speaker-{next(self.names)}"
        self.speakers[name] = Speaker(self, name)

    def start_thinker(self):
        self.thinkers[name := f"thinker-{next(self.names)}"] = Worker("default", 10**5, 10**5)
        self.failover.roster(dict(self.thinkers))
        self.failover.worker_answered(name)

    def notice_loss(self, speaker):
        self.give_up(self.speeches.speaker_lost(speaker, True, self.now_ms))

    # Faults

    def kill_speaker(self):
        """The gateway and admission each notice it in their own time."""
        if self.speakers:
            speaker = self.speakers.pop(self.rng.choice([*self.speakers]))
            speaker.alive = False
            self.events.after(self.rng.uniform(5, 600), self.notice_loss, speaker.name)
            forget = self.admission.speakers.by_id.pop
            self.events.after(self.rng.uniform(5, 600), forget, speaker.name, None)
            self.events.after(RESTART_MS, self.start_speaker)

    def kill_thinker(self):
        if self.thinkers:
            del self.thinkers[name := self.rng.choice([*self.thinkers])]
            self.admission.remove_replica(name)
            self.failover.worker_lost(name, Loss.SILENT, self.now_ms)
            self.events.after(RESTART_MS, self.start_thinker)

    def restart_admission(self):
        self.admission = admission_over()
        self.failover.admission_joined(self.now_ms)
        self.speeches.admission_joined()

    def lose_a_listener(self):
        if speeches := [*self.speeches]:
            self.end(self.rng.choice(speeches), "left")
