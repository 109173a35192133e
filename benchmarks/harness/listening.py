"""Listens to a running cluster's spoken answers, as a player would."""

import asyncio
import base64
import statistics

import aiohttp
import msgspec

from actors.common.clock import now_ms
from benchmarks.harness.client import connect
from scheduler.audio import Playback, duration_ms

QUESTION = "Tell story number {} in about sixty words."


def listen(url: str, listeners: int, voice: str = "ethan") -> str:
    """Starts this many answers at once, and describes how their audio came."""

    async def all_at_once() -> list[tuple[Playback, float]]:
        async with connect(url) as session:
            return await asyncio.gather(*(_hear(session, n, voice) for n in range(listeners)))

    began_ms = now_ms()
    played, audio_ms = zip(*asyncio.run(all_at_once()), strict=True)
    first_ms = statistics.median(own.first_ms - began_ms for own in played)
    return (
        f"{listeners} at once: first audio after {first_ms:.0f} ms, "
        f"{sum(audio_ms) / (now_ms() - began_ms):.1f} s of audio a second, "
        f"{sum(own.underruns for own in played)} underruns"
    )


async def _hear(session: aiohttp.ClientSession, number: int, voice: str) -> tuple[Playback, float]:
    body = {"messages": [{"role": "user", "content": QUESTION.format(number)}], "max_tokens": 100}
    body |= {"modalities": ["text", "audio"], "audio": {"voice": voice, "format": "pcm16"}}
    played, audio_ms, unread = Playback(), 0.0, b""
    async with session.post("/v1/chat/completions", json=body | {"stream": True}) as response:
        response.raise_for_status()
        async for data in response.content.iter_any():
            *events, unread = (unread + data).split(b"\n\n")
            for event in [event for event in events if event.startswith(b"data: {")]:
                delta = msgspec.json.decode(event[6:])["choices"][0]["delta"]
                if pcm := base64.b64decode(delta.get("audio", {}).get("data", "")):
                    played.add(duration_ms(len(pcm)), now_ms())
                    audio_ms += duration_ms(len(pcm))
    return played, audio_ms
