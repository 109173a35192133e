"""Reads a request's body within the limits, and judges its cost without building its values."""

import asyncio
import codecs
import itertools
import math
import re
import time
from array import array
from typing import Any, NamedTuple

import msgspec
from starlette.datastructures import Headers
from starlette.types import Receive

from actors.gateway.errors import ApiError
from actors.gateway.memory import MemoryAccount
from actors.settings import Limits
from scheduler.targets import FLEX_CLASS

# A piece of this size takes at most about 3 ms to scan.
PIECE_BYTES = 1 << 16
# After `upload_s`, a body must have come at this average speed.
SLOWEST_BYTES_PER_S = 10_000

# What vLLM holds for a body: its bytes, the parsed JSON, the checked request and the prompt.
COPIES_OF_BODY, ITEM_BYTES, NUMBER_BYTES = 4, 200, 50
# How long vLLM keeps the event loop for each part of a request, on one core of a 2023 server.
BYTE_S, ITEM_S, NUMBER_S, STREAM_S, LOGPROB_S = 6e-9, 2e-6, 3e-7, 2e-4, 4e-6
# A request that would keep the loop for longer than this goes to the helper process.
HEAVY_S = 0.06
# So does this much text: it is tokenized on a thread, but other prompts wait for that thread.
HEAVY_TEXT_BYTES = 1 << 20
BYTES_PER_TOKEN, USUAL_ANSWER_TOKENS = 3, 1000

# Compressed audio grows about tenfold as it is decoded.
COPIES_OF_AUDIO, FORM_BYTE_S = 12, 2e-8

_MODEL_FIELD = re.compile(rb'; name="?model"?\r\n(?:[^\r]{1,200}\r\n){0,4}\r\n([^\r]{0,256})\r\n')
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class Body:
    """The bytes so far, and counts of what parsing them would build.

    `items` are arrays, objects and strings. `numbers` counts commas, so it bounds the rest.
    """

    def __init__(self, limits: Limits) -> None:
        self.size = 0
        self._pieces: list[bytes] = []
        self.items = self.numbers = self.text_bytes = 0
        self.limits = limits
        self._quotes = self._containers = self._depth = 0
        self._backslash = b""
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    @property
    def data(self) -> bytes:
        self._pieces = [b"".join(self._pieces)]
        return self._pieces[0]

    @property
    def memory_bytes(self) -> int:
        values_bytes = ITEM_BYTES * self.items + NUMBER_BYTES * self.numbers
        return COPIES_OF_BODY * self.size + values_bytes

    def add(self, piece: bytes) -> None:
        limits = self.limits
        if self.size + len(piece) > limits.body_bytes:
            raise too_large(limits)
        self._pieces.append(piece)
        self.size += len(piece)
        try:
            self._utf8.decode(piece)
        except UnicodeDecodeError:
            raise ApiError(400, "The body is not valid JSON: it is not UTF-8.") from None
        if b"\\" in (plain := self._backslash + piece):
            # With these two escapes gone, every quote begins or ends a string.
            plain = plain.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if plain.endswith(b"\\") else b""
        parts, in_string = plain.split(b'"'), self._quotes % 2
        self._quotes += len(parts) - 1
        self.text_bytes += sum([len(s) for s in parts[1 - in_string :: 2] if not _is_base64(s)])

        structure = b"".join(parts[in_string::2])
        steps = array("b", structure.translate(_DEPTH_STEPS, _NOT_BRACKETS))
        if max(itertools.accumulate(steps, initial=self._depth)) > limits.json_depth:
            raise ApiError(400, f"The body nests over {limits.json_depth} levels (json_depth).")
        self._depth += sum(steps)
        self._containers += steps.count(1)
        self.items = self._containers + self._quotes // 2
        self.numbers += structure.count(b",")
        if self.items > limits.json_items:
            raise ApiError(
                400,
                f"The body has over {limits.json_items} arrays, objects and strings (json_items).",
            )

    def check(self) -> "Asked":
        return check_body(self, self.limits)


class Form(Body):
    """A multipart body with an audio file."""

    @property
    def memory_bytes(self) -> int:
        return COPIES_OF_AUDIO * self.size

    def add(self, piece: bytes) -> None:
        if self.size + len(piece) > self.limits.body_bytes:
            raise too_large(self.limits)
        self._pieces.append(piece)
        self.size += len(piece)

    def check(self) -> "Asked":
        """vLLM parses the form, and checks the name again. This one only chooses where."""
        named = _MODEL_FIELD.search(self.data)
        loop_s = FORM_BYTE_S * self.size
        return Asked(
            1, False, loop_s, loop_s > HEAVY_S, named and named[1].decode(errors="replace")
        )


def _is_base64(string: bytes) -> bool:
    """Only a guess, which decides nothing but where the request is handled."""
    return len(string) > 1024 and string.isascii() and b" " not in string and b"\\" not in string


def too_large(limits: Limits) -> ApiError:
    return ApiError(413, f"The body is over the limit of {limits.body_bytes} bytes (body_bytes).")


async def read_body(
    body: Body, headers: Headers, receive: Receive, memory: MemoryAccount, turns: asyncio.Lock
) -> "Asked | None":
    """Fills and checks `body`, and charges `memory` as it goes. None if the client went away.

    Large bodies take `turns`, so that the loop scans one piece at a time however many are coming.
    """
    declared, limits = headers.get("content-length", ""), body.limits
    if declared.isdecimal() and int(declared[:20]) > limits.body_bytes:
        raise too_large(limits)
    now_s = asyncio.get_running_loop().time
    began_s = now_s()
    while True:
        behind_s = began_s + body.size / SLOWEST_BYTES_PER_S
        try:
            async with asyncio.timeout_at(min(now_s(), behind_s) + limits.upload_s):
                message = await receive()
        except TimeoutError:
            raise ApiError(
                408,
                f"The body stalled or fell behind for {limits.upload_s:g} s (upload_s).",
                headers={"Connection": "close"},
            ) from None
        if message["type"] != "http.request":
            return None
        data = message.get("body", b"")
        for start in range(0, len(data), PIECE_BYTES):
            charged = body.memory_bytes
            if body.size + len(data) > PIECE_BYTES:
                async with turns:
                    await asyncio.sleep(0)
            body.add(data[start : start + PIECE_BYTES])
            memory.charge(body.memory_bytes - charged, "its body")
        if not message.get("more_body"):
            break
    if body.size <= PIECE_BYTES:
        return body.check()
    async with turns:
        # A token takes several turns of the loop to deliver, so a long one is followed by a rest.
        began_s = time.perf_counter()
        asked = body.check()
        await asyncio.sleep(time.perf_counter() - began_s)
    return asked


class Asked(NamedTuple):
    """What the gateway itself needs from a body."""

    streams: int
    flex: bool
    loop_s: float
    """About how long vLLM would keep the event loop, to read the request and write its response."""
    heavy: bool
    model: str | None


class _Fields(msgspec.Struct):
    """Decoding this checks the whole body's syntax, and skips every other value."""

    prompt: msgspec.Raw = msgspec.Raw(b"null")
    model: msgspec.Raw = msgspec.Raw(b"null")
    input: msgspec.Raw = msgspec.Raw(b"null")
    documents: msgspec.Raw = msgspec.Raw(b"null")
    items: msgspec.Raw = msgspec.Raw(b"null")
    text_2: msgspec.Raw = msgspec.Raw(b"null")
    data_2: msgspec.Raw = msgspec.Raw(b"null")
    n: msgspec.Raw = msgspec.Raw(b"null")
    modalities: msgspec.Raw = msgspec.Raw(b"null")
    service_tier: msgspec.Raw = msgspec.Raw(b"null")
    stream: msgspec.Raw = msgspec.Raw(b"null")
    echo: msgspec.Raw = msgspec.Raw(b"null")
    logprobs: msgspec.Raw = msgspec.Raw(b"null")
    top_logprobs: msgspec.Raw = msgspec.Raw(b"null")
    prompt_logprobs: msgspec.Raw = msgspec.Raw(b"null")
    max_tokens: msgspec.Raw = msgspec.Raw(b"null")
    max_completion_tokens: msgspec.Raw = msgspec.Raw(b"null")
    max_output_tokens: msgspec.Raw = msgspec.Raw(b"null")


def check_body(body: Body, limits: Limits) -> Asked:
    """Refuses a body that is not a JSON object, or that asks for too many streams."""
    try:
        fields = msgspec.json.decode(body.data, type=_Fields)
    except msgspec.ValidationError:
        raise ApiError(400, "The body must be a JSON object.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None

    # The Responses API's `input` may be a list of objects too, and is then one conversation.
    documents = fields.documents, fields.items, fields.text_2, fields.data_2
    prompts = max(
        _prompts(fields.prompt), _prompts(fields.input), *(_prompts(d, b'"[{') for d in documents)
    )
    if prompts > limits.prompts:
        message = f"{prompts} prompts are over the limit of {limits.prompts} (prompts)."
        raise ApiError(400, message, param="prompt")
    n = max(_number(fields.n) or 1, 1)
    if n > limits.n:
        raise ApiError(400, f"n is over the limit of {limits.n} (n).", param="n")
    if isinstance(modalities := _value(fields.modalities), list) and "audio" in modalities:
        raise ApiError(400, "Speech output is not supported; ask for text.", param="modalities")

    streams = prompts * int(n)
    loop_s = BYTE_S * body.size + ITEM_S * body.items + NUMBER_S * body.numbers
    loop_s += STREAM_S * streams + LOGPROB_S * n * _logprobs(fields, body, prompts)
    heavy = loop_s > HEAVY_S or body.text_bytes > HEAVY_TEXT_BYTES
    flex, model = _value(fields.service_tier) == FLEX_CLASS, _value(fields.model)
    return Asked(streams, flex, loop_s, heavy, model if isinstance(model, str) else None)


def _prompts(prompt: msgspec.Raw, openings: bytes = b'"[') -> int:
    """A list of strings or of lists is several prompts. A list of token ids is one."""
    text = bytes(prompt).lstrip()
    if not text.startswith(b"[") or text[1:].lstrip()[:1] not in openings:
        return 1
    return len(msgspec.json.decode(text, type=list[msgspec.Raw]))


def _logprobs(fields: _Fields, body: Body, prompts: int) -> float:
    """About how many logprobs each choice's response has in one piece, over all the prompts."""

    def per_token(*asked: msgspec.Raw) -> float:
        counts = [count for raw in asked if (count := _number(raw)) is not None]
        return 1 + max(c if c >= 0 else 1e5 for c in counts) if counts else 0  # -1 asks for all.

    in_answer = per_token(fields.logprobs, fields.top_logprobs)
    in_prompt = per_token(fields.prompt_logprobs) or (in_answer if _value(fields.echo) else 0)
    lengths = fields.max_completion_tokens, fields.max_output_tokens, fields.max_tokens
    answer_tokens = next(filter(None, map(_number, lengths)), USUAL_ANSWER_TOKENS)
    prompt_tokens = body.numbers + body.text_bytes / BYTES_PER_TOKEN
    streamed = _value(fields.stream) is True
    return in_prompt * prompt_tokens + (0 if streamed else in_answer * answer_tokens * prompts)


def _value(raw: msgspec.Raw) -> Any:
    """None for a value that is too long to be a setting, or unreadable. vLLM judges those."""
    try:
        return msgspec.json.decode(raw) if len(raw) <= 1 << 12 else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _number(raw: msgspec.Raw) -> float | None:
    """Reads a number as leniently as vLLM will: quoted, padded, or as `true`."""
    text = bytes(raw)
    try:
        number = float(msgspec.json.decode(text) if text[:1] in b'"t' else text)
    except (ValueError, msgspec.DecodeError):
        return None
    return None if math.isnan(number) else number
