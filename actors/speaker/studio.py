"""A speaker's streams: it carries out the tasks that `SpeechPacer` chooses. It has no I/O."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from actors.common.clock import now_ms
from actors.common.messages import Heard, Speak, Spoken, Words
from actors.speaker.script import HEAD_TOKENS, OPENING_ROWS, Script
from actors.speaker.talker import Talk, Talker
from actors.speaker.vocoder import Vocoder, context_frames, pcm16
from actors.speaker.weights import Weights
from scheduler.audio import duration_ms
from scheduler.speaker.pacer import Speaking, SpeechPacer, Task
from scheduler.speaker.speed import Speed, Work


@dataclass(slots=True)
class _Stream:
    progress: Speaking
    talk: Talk
    vocoder: Vocoder


class Studio:
    """Holds each open stream. Only one of its methods may run at a time."""

    def __init__(self, weights: Weights, cache_bytes: int) -> None:
        self._config = weights.config
        self._talker = Talker(weights, cache_bytes)
        self._context_frames = context_frames(weights.code2wav)
        self._vocoder = functools.partial(Vocoder, weights.code2wav, self._context_frames)
        self._streams: dict[str, _Stream] = {}
        self.cache = self._talker.cache
        self.answer_tokens = OPENING_ROWS + self._talker.most_frames
        self.pacer = SpeechPacer(Speed.calibrated(self._measure_ms))

    def calibrate(self) -> None:
        self.pacer.speed = Speed.calibrated(self._measure_ms)

    def has_room_for(self, speak: Speak) -> bool:
        return len(speak.prompt) + self.answer_tokens <= self.cache.free

    def open(self, speak: Speak) -> None:
        """Raises `ValueError` for a prompt that cannot be answered aloud."""
        script, frames = Script(self._config, speak.prompt, speak.voice), len(speak.codes)
        rows = self.cache.take(script.rows + self._talker.most_frames)
        self.pacer.streams[speak.id] = progress = Speaking(speak.id, speak.live, frames, frames)
        talk = Talk(script, speak.seed, [*speak.codes], rows)
        self._streams[speak.id] = _Stream(progress, talk, self._vocoder())

    def add(self, message: Heard | Words) -> None:
        """All that was heard comes before the first words."""
        if (stream := self._streams.get(message.id)) is None:
            return
        script, progress = stream.talk.script, stream.progress
        if isinstance(message, Heard):
            script.heard.append(message)
            return
        script.words += message.tokens
        progress.words = math.inf if message.last else len(script.words)
        if progress.unread_tokens is None and progress.words >= progress.frames:
            progress.ended = not script.words
            progress.unread_tokens = script.rows + progress.frames

    def close(self, id: str) -> None:
        if stream := self._streams.pop(id, None):
            del self.pacer.streams[id]
            self.cache.give_back(stream.talk.rows)

    @torch.inference_mode()
    def perform(self, task: Task) -> Spoken | None:
        streams, spoken = [self._streams[own.id] for own in task.streams], None
        progress, talk, began_ms = streams[0].progress, streams[0].talk, now_ms()
        most_frames = self._talker.most_frames
        if task.work is Work.READ:
            self._talker.read(talk, task.size)
            self._finish_work()
            progress.unread_tokens = (progress.unread_tokens or 0) - task.size
        elif task.work is Work.TALK:
            goes_on = self._talker.talk([stream.talk for stream in streams])
            for own, spoke in zip(task.streams, goes_on, strict=True):
                own.frames += spoke
                own.ended = not spoke or own.frames == most_frames
        else:
            given = progress.rendered_frames
            pcm = pcm16(streams[0].vocoder.render(talk.codes, given)) if task.size else b""
            is_cut = progress.frames == most_frames
            spoken = Spoken(progress.id, talk.codes[given:], pcm, progress.ended, is_cut)
            self.pacer.rendered(progress, duration_ms(len(pcm)), now_ms())
            if progress.ended:
                self.close(progress.id)
        if task.size:
            self.pacer.speed.observe(task.work, task.size, now_ms() - began_ms)
        return spoken

    @torch.inference_mode()
    def _measure_ms(self, work: Work, size: int) -> float:
        config, talker = self._config, self._talker
        start, voice = config.im_start_token_id, next(iter(config.talker_config.speaker_id))
        words = [config.user_token_id] * (size if work is Work.READ else 1)
        prompt = [start, *words, start, *[config.assistant_token_id] * HEAD_TOKENS]
        scripts = [Script(config, prompt, voice) for _ in range(size if work is Work.TALK else 1)]
        talks = [Talk(script, 0, [], self.cache.take(script.rows + 1)) for script in scripts]
        try:
            if work is Work.READ:
                return self._time_ms(lambda: talker.read(talks[0], size))
            if work is Work.TALK:
                return self._time_ms(lambda: talker.talk(talks))
            vocoder, frame = self._vocoder(), [0] * config.talker_config.num_code_groups
            given = self._context_frames
            vocoder.render([frame] * given, given - 1)
            return self._time_ms(lambda: vocoder.render([frame] * (given + size), given))
        finally:
            for talk in talks:
                self.cache.give_back(talk.rows)

    def _time_ms(self, work: Callable[[], object]) -> float:
        self._finish_work()
        began_ms = now_ms()
        work()
        self._finish_work()
        return now_ms() - began_ms

    def _finish_work(self) -> None:
        if self._talker.device.type == "cuda":
            torch.cuda.synchronize()
