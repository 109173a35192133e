"""Chooses a speaker's next task, so that no listener runs out of audio.

Streams talk together, a frame at a time, and each one's frames are rendered in chunks. The stream
with the least audio buffered is rendered first, and at once if the next task would leave it dry.
Otherwise a chunk is twice as long as the one before. A stream's first chunk is short, unless the
speaker is too busy to keep up such short ones. A new prompt is read only in time that is to spare.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.audio import FRAME_MS, Playback
from scheduler.speaker.speed import Speed, Work
from scheduler.tuning import TUNING


@dataclass(slots=True, eq=False)
class Speaking:
    """How far one stream has got."""

    id: str
    live: bool
    """Someone listens as it comes. Otherwise it has no deadline, and only long chunks."""
    frames: int = 0
    rendered_frames: int = 0
    unread_tokens: int | None = None
    """None until its answer has begun."""
    words: float = 0
    """Each frame takes one token of the answer. Infinite once that has ended."""
    ended: bool = False
    chunk_frames: int = 0
    playback: Playback = field(default_factory=Playback)

    @property
    def unrendered(self) -> int:
        return self.frames - self.rendered_frames

    @property
    def can_talk(self) -> bool:
        return self.unread_tokens == 0 and not self.ended and self.frames < self.words


class Task(NamedTuple):
    work: Work
    streams: list[Speaking]
    size: int


class SpeechPacer:
    """Holds the streams, in the order that they came."""

    def __init__(self, speed: Speed) -> None:
        self.speed = speed
        self.streams: dict[str, Speaking] = {}

    def next_task(self, now_ms: float) -> Task | None:
        by_buffer = sorted(self.streams.values(), key=lambda stream: stream.playback.dry_at_ms)
        playing = [stream for stream in by_buffer if stream.playback.first_ms is not None]
        talking = [stream for stream in self.streams.values() if stream.can_talk]
        talk = Task(Work.TALK, talking, len(talking)) if talking else None
        chunk = next((_render(s) for s in by_buffer if self._has_a_chunk(s, playing)), None)
        # One that is dry already is helped only by a whole chunk, and must not dry the others.
        in_time = [stream for stream in playing if stream.playback.dry_at_ms >= now_ms]
        spare_ms = self._spare_ms(in_time, now_ms) - (self._ms(talk) if talk else 0)

        wanted = [task for task in (chunk, self._read()) if task]
        if wanted and self._ms(wanted[0]) <= spare_ms:
            return wanted[0]
        if in_time and in_time[0].unrendered and (spare_ms <= 0 or wanted):
            first = in_time[0]
            if spare_ms <= 0 or first.unrendered >= first.chunk_frames or not first.can_talk:
                return _render(first)
        return talk or next(iter(wanted), None)

    def rendered(self, stream: Speaking, audio_ms: float, now_ms: float) -> None:
        stream.chunk_frames, stream.rendered_frames = stream.unrendered, stream.frames
        if stream.live:
            stream.playback.add(audio_ms, now_ms)

    def _read(self) -> Task | None:
        """A stream that has lost its speaker has frames, and a listener who is waiting."""
        unread = [stream for stream in self.streams.values() if stream.unread_tokens]
        if stream := min(unread, key=lambda stream: not stream.frames, default=None):
            return Task(Work.READ, [stream], min(stream.unread_tokens or 0, TUNING.read_tokens))
        return None

    def _ms(self, task: Task) -> float:
        return self.speed.ms(task.work, task.size)

    def _spare_ms(self, playing: list[Speaking], now_ms: float) -> float:
        """How long the next chunks can all be put off, and still come in time."""
        spare_ms, ready_ms = math.inf, now_ms + TUNING.audio_margin_ms
        for stream in playing:
            ready_ms += self.speed.ms(Work.RENDER, stream.unrendered + 1)
            spare_ms = min(spare_ms, stream.playback.dry_at_ms - ready_ms)
        return spare_ms

    def _has_a_chunk(self, stream: Speaking, playing: list[Speaking]) -> bool:
        frames = stream.unrendered
        if stream.ended or frames >= TUNING.longest_chunk_frames:
            return True
        if not stream.live or frames < max(2 * stream.chunk_frames, TUNING.first_chunk_frames):
            return False
        if stream.chunk_frames:
            return True
        share = self.speed.talk_share(len(self.streams)) + self.speed.render_share(frames)
        share += sum([self.speed.render_share(other.chunk_frames) for other in playing])
        # Its next chunk must be due no later than this one ends, less the margin.
        return share <= 1 - TUNING.audio_margin_ms / (frames * FRAME_MS)


def _render(stream: Speaking) -> Task:
    return Task(Work.RENDER, [stream], stream.unrendered)
