"""Judges a request for a spoken answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from actors.api.audio import Audio
from actors.api.errors import ApiError

SPEECH_ROUTE = "/v1/chat/completions"
FORMATS = "pcm16", "wav"


class AudioAsked(NamedTuple):
    options: Any
    """Its `audio`, as it was sent."""
    unspeakable: Sequence[str]
    """Its fields that would take back tokens after they had been spoken."""


def audio_for(
    asked: AudioAsked, path: str, streams: int, streamed: bool, voices: Sequence[str]
) -> Audio:
    if not voices:
        message = (
            'This model offers only `modalities: ["text"]`. Audio needs one with a talker, such as '
            "Qwen3-Omni, served with --speech."
        )
        raise ApiError(400, message, param="modalities")
    if path != SPEECH_ROUTE:
        raise ApiError(400, f"Only {SPEECH_ROUTE} answers with audio.", param="modalities")
    if streams > 1:
        raise ApiError(400, "With audio, `n` can only be 1.", param="n")
    for field in asked.unspeakable:
        message = f"`{field}` cannot be used with audio, which is spoken as the text is written."
        raise ApiError(400, message, param=field)
    options = asked.options if isinstance(asked.options, dict) else {}
    voice, formats = str(options.get("voice")).lower(), FORMATS[:1] if streamed else FORMATS
    if voice not in voices:
        raise ApiError(400, f"The voices are: {', '.join(voices)}.", param="audio.voice")
    if options.get("format") not in formats:
        message = "The formats are pcm16 and, if the answer is not streamed, wav."
        raise ApiError(400, message, param="audio.format")
    return Audio(voice, options["format"], live=streamed)
