"""How long a speaker's tasks take, and so how many streams it can keep in real time."""

import enum
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from scheduler.audio import FRAME_MS
from scheduler.tuning import TUNING

CALIBRATED_STREAMS, CALIBRATION_ROUNDS = 16, 3


class Work(enum.Enum):
    READ = "Computes some tokens of one stream's prompt."
    TALK = "Makes the codes of one frame, for each of some streams."
    RENDER = "Turns some frames of one stream's codes into samples."


class Line(NamedTuple):
    base_ms: float
    each_ms: float


class Speed:
    """Holds a line for each kind of work, and by how much recent tasks have overrun theirs."""

    def __init__(self, lines: dict[Work, Line]) -> None:
        self._lines = lines
        self._slowness = dict.fromkeys(Work, 1.0)

    @classmethod
    def calibrated(cls, measure_ms: Callable[[Work, int], float]) -> "Speed":
        sizes = TUNING.read_tokens, CALIBRATED_STREAMS, TUNING.longest_chunk_frames
        lines = {}
        for work, size in zip(Work, sizes, strict=True):
            one_ms, many_ms = (
                min(measure_ms(work, n) for _ in range(CALIBRATION_ROUNDS)) for n in (1, size)
            )
            each_ms = max(many_ms - one_ms, 0) / (size - 1)
            lines[work] = Line(max(one_ms - each_ms, 0), each_ms)
        return cls(lines)

    def ms(self, work: Work, size: int) -> float:
        base_ms, each_ms = self._lines[work]
        return self._slowness[work] * (base_ms + each_ms * size)

    def observe(self, work: Work, size: int, took_ms: float) -> None:
        """One stall moves the estimate no more than a task of twice the time would."""
        self._slowness[work] *= min(took_ms / self.ms(work, size), 2) ** TUNING.speed_weight

    def render_share(self, chunk_frames: int) -> float:
        """The share of all time that one stream takes to render, in chunks of this length."""
        return self.ms(Work.RENDER, chunk_frames) / (chunk_frames * FRAME_MS)

    def talk_share(self, streams: int) -> float:
        return self.ms(Work.TALK, streams) / FRAME_MS

    @property
    def seats(self) -> int:
        each = self.render_share(TUNING.longest_chunk_frames)
        counts = range(1, TUNING.most_seats + 1)
        return bisect_right(counts, TUNING.speaker_use, key=lambda n: self.talk_share(n) + n * each)
