"""A speaker against transformers' own `generate`, on a seeded checkpoint."""

import statistics
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import torch

from actors.common.clock import now_ms
from actors.common.messages import Speak, Words
from actors.speaker import weights
from actors.speaker.studio import Studio
from benchmarks.harness.results import Case, Results
from scheduler.audio import FRAME_MS, duration_ms
from tests import omni

STREAMS, ANSWER_S, ROUNDS = 8, 20, 3
FRAMES = round(1000 * ANSWER_S / FRAME_MS)
WORDS = 60


def run() -> Results:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = omni.build(Path(folder), FRAMES)
        reference = omni.Reference(checkpoint)
        given = Namespace(model=folder, revision=None, download_dir=None, hf_token=None)
        studio = Studio(weights.load(given, torch.device("cpu")), 64 << 20)
    answers, theirs_s = [], []
    for number in range(STREAMS):
        prompt, words, *_ = reference.say([{"role": "user", "content": f"Story {number}?"}], WORDS)
        answers.append((prompt, words))
        theirs_s.append(reference.speaking_s)
    _, batch_s = _speak(studio, answers)
    alone = [_speak(studio, answers[:1]) for _ in range(ROUNDS)]
    first_s, whole_s = map(statistics.median, zip(*alone, strict=True))
    audio_s = STREAMS * ANSWER_S
    cases = {
        "batched": Case(audio_s / batch_s, audio_s / sum(theirs_s), "audio s/s", "measured", True),
        "first-audio": Case(1000 * first_s, 1000 * whole_s, "ms", "measured", False),
    }
    return Results(cases, [f"`generate` takes {statistics.median(theirs_s):.1f} s for one answer."])


def _speak(studio: Studio, answers: list[tuple[list[int], list[int]]]) -> tuple[float, float]:
    """The seconds to the first chunk, and to the last."""
    began_s, times_s, audio_ms = time.perf_counter(), [], 0.0
    for number, (prompt, words) in enumerate(answers):
        studio.open(Speak(str(number), prompt, "ethan", None, True))
        studio.add(Words(str(number), words, True))
    while task := studio.pacer.next_task(now_ms()):
        if spoken := studio.perform(task):
            times_s.append(time.perf_counter() - began_s)
            audio_ms += duration_ms(len(spoken.pcm))
    if audio_ms < len(answers) * (FRAMES - 1) * FRAME_MS:
        raise RuntimeError("An answer ended early.")
    return times_s[0], times_s[-1]
