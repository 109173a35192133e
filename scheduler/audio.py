"""How much audio a listener has left to play."""

import math
from dataclasses import dataclass

# A frame is the audio of one step of the talker: 16-bit samples, in one channel.
SAMPLES_PER_S, FRAME_SAMPLES, SAMPLE_BYTES = 24_000, 1920, 2
FRAME_MS = 1000 * FRAME_SAMPLES / SAMPLES_PER_S
# The longest answer, which is about five and a half minutes.
MOST_FRAMES = 4095


def duration_ms(pcm_bytes: int) -> float:
    return 1000 * pcm_bytes / (SAMPLE_BYTES * SAMPLES_PER_S)


@dataclass(slots=True)
class Playback:
    """A listener who plays each chunk as soon as it has come, and the one before has ended."""

    first_ms: float | None = None
    dry_at_ms: float = math.inf
    underruns: int = 0

    def add(self, audio_ms: float, now_ms: float) -> bool:
        """Says whether the listener had run out."""
        if ran_dry := now_ms > self.dry_at_ms:
            self.underruns += 1
        if self.first_ms is None:
            self.first_ms = self.dry_at_ms = now_ms
        self.dry_at_ms = max(self.dry_at_ms, now_ms) + audio_ms
        return ran_dry
