"""Adds a speaker's audio to vLLM's answer in text, in the form of OpenAI's chat API."""

import asyncio
import io
import time
import uuid
import wave
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from actors.api.audio import Audio
from actors.api.caller import Caller
from scheduler.audio import SAMPLE_BYTES, SAMPLES_PER_S

Json = dict[str, Any]
DATA, DONE = b"data: ", b"data: [DONE]"


class SpokenResponse:
    """Holds the end of vLLM's response until the audio has ended too."""

    def __init__(self, caller: Caller, audio: Audio, send: Send) -> None:
        self._caller, self._audio, self._send = caller, audio, send
        self._id = f"audio_{uuid.uuid4().hex}"
        self._start: Message = {}
        self._unread = b""
        self._endings: list[Json] = []
        """A stream's `finish_reason` and its usage."""
        self._heading: Json | None = None
        self._has_begun = asyncio.Event()
        self._is_text_whole = False

    async def run(self, vllm: ASGIApp, scope: Scope, receive: Receive) -> None:
        audio = asyncio.ensure_future(self._stream_audio() if self._audio.live else self._collect())
        try:
            await vllm(scope, receive, self._take)
            if self._is_text_whole and not self._caller.error:
                leaving = asyncio.ensure_future(receive())
                await asyncio.wait([audio, leaving], return_when=asyncio.FIRST_COMPLETED)
                leaving.cancel()
                if audio.done() and not self._caller.error:
                    await self._end(audio.result(), scope, receive)
        finally:
            audio.cancel()
            if self._audio.stop:
                self._audio.stop()

    async def _take(self, message: Message) -> None:
        self._start = self._start or message
        if self._start["status"] != 200 or (self._audio.live and message is self._start):
            return await self._send(message)
        self._unread += message.get("body", b"")
        if not self._audio.live:
            self._is_text_whole = message is not self._start and not message.get("more_body")
            return None
        *events, self._unread = self._unread.split(b"\n\n")
        for event in events:
            if event == DONE:
                self._is_text_whole = True
            elif event.startswith(DATA) and not self._caller.error:
                await self._take_chunk(msgspec.json.decode(event[len(DATA) :]))
            elif not event.startswith(DATA):
                await self._send_body(event + b"\n\n")
        return None

    async def _take_chunk(self, chunk: Json) -> None:
        if "error" in chunk:
            self._audio.end()
            return await self._send_chunk(chunk)
        if not chunk["choices"]:
            return self._endings.append(chunk)
        (choice,), is_first = chunk["choices"], self._heading is None
        self._heading = {key: chunk[key] for key in ("id", "object", "created", "model")}
        if reason := choice.get("finish_reason"):
            self._endings.append(self._with_delta({}, reason))
            choice["finish_reason"] = None
        # Clients join the strings of all deltas, so only the first has the id.
        audio = {"id": self._id} if is_first else {}
        choice["delta"]["audio"] = audio | {"transcript": choice["delta"].pop("content", "") or ""}
        await self._send_chunk(chunk)
        return self._has_begun.set()

    async def _stream_audio(self) -> bytes:
        async for pcm in self._audio.chunks():
            await self._has_begun.wait()
            await self._send_chunk(self._with_delta({"audio": {"data": pcm}}))
        return b""

    async def _collect(self) -> bytes:
        pcm = b"".join([pcm async for pcm in self._audio.chunks()])
        if self._audio.format != "wav":
            return pcm
        with wave.open(file := io.BytesIO(), "wb") as writer:
            writer.setparams((1, SAMPLE_BYTES, SAMPLES_PER_S, 0, "NONE", ""))
            writer.writeframes(pcm)
        return file.getvalue()

    async def _end(self, data: bytes, scope: Scope, receive: Receive) -> None:
        # Nothing is stored, so it has expired already. Clients take the field for the audio's end.
        last = {"expires_at": int(time.time())}
        if self._audio.live:
            if self._heading:
                await self._send_chunk(self._with_delta({"audio": last}))
            for chunk in self._endings:
                await self._send_chunk(self._counted(chunk))
            return await self._send({"type": "http.response.body", "body": DONE + b"\n\n"})
        answer = self._counted(msgspec.json.decode(self._unread))
        message = answer["choices"][0]["message"]
        message["audio"] = {"id": self._id, "data": data, "transcript": message["content"] or ""}
        message["audio"] |= last
        message["content"] = None
        response = Response(msgspec.json.encode(answer), media_type="application/json")
        return await response(scope, receive, self._send)

    def _counted(self, answer: Json) -> Json:
        if usage := answer.get("usage"):
            frames, details = self._audio.frames, usage.get("completion_tokens_details") or {}
            details |= {"text_tokens": usage["completion_tokens"], "audio_tokens": frames}
            usage["completion_tokens_details"] = details
            usage["completion_tokens"] += frames
            usage["total_tokens"] += frames
        for choice in answer["choices"] if self._audio.is_cut else ():
            choice["finish_reason"] = "length"
        return answer

    def _with_delta(self, delta: Json, reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return (self._heading or {}) | {"choices": [choice]}

    async def _send_chunk(self, chunk: Json) -> None:
        """msgspec writes bytes in base64."""
        await self._send_body(DATA + msgspec.json.encode(chunk) + b"\n\n")

    async def _send_body(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
