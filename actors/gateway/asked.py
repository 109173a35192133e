"""Judges what a request asks for and what it will cost, without building its body's values."""

import math
import re
from typing import Any, NamedTuple

import msgspec

from actors.api.errors import ApiError
from actors.gateway.audio_request import AudioAsked
from actors.gateway.bodies import Body, Form
from scheduler.targets import FLEX_CLASS

# How long vLLM keeps the event loop for each part of a request, on one core of a 2023 server.
BYTE_S, ITEM_S, NUMBER_S, STREAM_S, LOGPROB_S = 6e-9, 2e-6, 3e-7, 2e-4, 4e-6
# A request that would keep the loop for longer than this goes to the helper process.
HEAVY_S = 0.06
# So does this much text: it is tokenized on a thread, but other prompts wait for that thread.
HEAVY_TEXT_BYTES = 1 << 20
BYTES_PER_TOKEN, USUAL_ANSWER_TOKENS = 3, 1000
FORM_BYTE_S = 2e-8

_MODEL_FIELD = re.compile(rb'; name="?model"?\r\n(?:[^\r]{1,200}\r\n){0,4}\r\n([^\r]{0,256})\r\n')
_FIRST_ITEM = re.compile(rb"\s*\[\s*(\S)")


class Asked(NamedTuple):
    """What the gateway itself needs from a body."""

    streams: int
    flex: bool
    loop_s: float
    """About how long vLLM would keep the event loop, to read the request and write its response."""
    heavy: bool
    model: str | None
    cache_salt: str | None = None
    needs_store: str | None = None
    """The field by which it asks for a response to be stored, or for a stored one."""
    streamed: bool = False
    audio: AudioAsked | None = None


class _Fields(msgspec.Struct):
    """Decoding this checks the whole body's syntax, and skips every other value."""

    prompt: msgspec.Raw = msgspec.Raw(b"null")
    model: msgspec.Raw = msgspec.Raw(b"null")
    input: msgspec.Raw = msgspec.Raw(b"null")
    documents: msgspec.Raw = msgspec.Raw(b"null")
    items: msgspec.Raw = msgspec.Raw(b"null")
    text_2: msgspec.Raw = msgspec.Raw(b"null")
    data_2: msgspec.Raw = msgspec.Raw(b"null")
    messages: msgspec.Raw = msgspec.Raw(b"null")
    texts: msgspec.Raw = msgspec.Raw(b"null")
    images: msgspec.Raw = msgspec.Raw(b"null")
    inputs: msgspec.Raw = msgspec.Raw(b"null")
    questions: msgspec.Raw = msgspec.Raw(b"null")
    cache_salt: msgspec.Raw = msgspec.Raw(b"null")
    background: msgspec.Raw = msgspec.Raw(b"null")
    previous_response_id: msgspec.Raw = msgspec.Raw(b"null")
    n: msgspec.Raw = msgspec.Raw(b"null")
    modalities: msgspec.Raw = msgspec.Raw(b"null")
    audio: msgspec.Raw = msgspec.Raw(b"null")
    stop: msgspec.Raw = msgspec.Raw(b"null")
    stop_token_ids: msgspec.Raw = msgspec.Raw(b"null")
    use_beam_search: msgspec.Raw = msgspec.Raw(b"null")
    service_tier: msgspec.Raw = msgspec.Raw(b"null")
    stream: msgspec.Raw = msgspec.Raw(b"null")
    echo: msgspec.Raw = msgspec.Raw(b"null")
    logprobs: msgspec.Raw = msgspec.Raw(b"null")
    top_logprobs: msgspec.Raw = msgspec.Raw(b"null")
    prompt_logprobs: msgspec.Raw = msgspec.Raw(b"null")
    max_tokens: msgspec.Raw = msgspec.Raw(b"null")
    max_completion_tokens: msgspec.Raw = msgspec.Raw(b"null")
    max_output_tokens: msgspec.Raw = msgspec.Raw(b"null")


def check_body(body: Body) -> Asked:
    """Refuses a body that is not a form or a JSON object, or that asks for too many streams."""
    if isinstance(body, Form):
        return _check_form(body)
    try:
        fields = msgspec.json.decode(body.data, type=_Fields)
    except msgspec.ValidationError:
        raise ApiError(400, "The body must be a JSON object.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None

    limits, prompts = body.limits, _prompts(fields)
    if prompts > limits.prompts:
        message = f"{prompts} prompts are over the limit of {limits.prompts} (prompts)."
        raise ApiError(400, message, param="prompt")
    n = max(_number(fields.n) or 1, 1)
    if n > limits.n:
        raise ApiError(400, f"n is over the limit of {limits.n} (n).", param="n")

    streams = prompts * int(n)
    loop_s = BYTE_S * body.size + ITEM_S * body.items + NUMBER_S * body.numbers
    loop_s += STREAM_S * streams + LOGPROB_S * n * _logprobs(fields, body, prompts)
    heavy = loop_s > HEAVY_S or body.text_bytes > HEAVY_TEXT_BYTES
    flex = _value(fields.service_tier) == FLEX_CLASS
    model, salt = _text(fields.model), _text(fields.cache_salt)
    streamed = _value(fields.stream) is True
    return Asked(
        streams, flex, loop_s, heavy, model, salt, _needs_store(fields), streamed, _audio(fields)
    )


def with_model(body: Body, name: str) -> bytes:
    """The body of a request that has passed `check_body` with a model, now for another."""
    if isinstance(body, Form):
        named = _MODEL_FIELD.search(data := body.data)
        assert named is not None
        return data[: named.start(1)] + name.encode() + data[named.end(1) :]
    fields = msgspec.json.decode(body.data, type=dict[str, msgspec.Raw])
    return msgspec.json.encode({**fields, "model": name})


def _audio(fields: _Fields) -> AudioAsked | None:
    if not isinstance(modalities := _value(fields.modalities), list) or "audio" not in modalities:
        return None
    given = {name: getattr(fields, name) for name in ("stop", "stop_token_ids", "use_beam_search")}
    unspeakable = [name for name, raw in given.items() if len(raw) > 1 << 12 or _value(raw)]
    return AudioAsked(_value(fields.audio), unspeakable)


def _check_form(form: Form) -> Asked:
    """vLLM parses the form, and checks the name again. This one only chooses where."""
    named = _MODEL_FIELD.search(form.data)
    loop_s = FORM_BYTE_S * form.size
    return Asked(1, False, loop_s, loop_s > HEAVY_S, named and named[1].decode(errors="replace"))


def _prompts(fields: _Fields) -> int:
    """A list of token ids is one prompt, and so is a conversation: a list of messages."""
    documents = fields.documents, fields.items, fields.text_2, fields.data_2
    documents_too = fields.texts, fields.images, fields.inputs, fields.questions
    # /v1/systemone has its questions by name.
    named = bytes(fields.questions).startswith(b"{")
    return max(
        _length(fields.prompt, b'"['),
        _length(fields.input, b'"['),
        _length(fields.messages, b"["),
        len(msgspec.json.decode(fields.questions, type=dict[str, msgspec.Raw])) if named else 1,
        *(_length(raw, b'"[{') for raw in (*documents, *documents_too)),
    )


def _length(raw: msgspec.Raw, openings: bytes) -> int:
    """Of a list whose first item begins with one of `openings`. Any other value counts as one."""
    first = _FIRST_ITEM.match(memoryview(raw))
    if not first or first[1] not in openings:
        return 1
    return len(msgspec.json.decode(raw, type=list[msgspec.Raw]))


def _needs_store(fields: _Fields) -> str | None:
    if _value(fields.background):
        return "background"
    return "previous_response_id" if _value(fields.previous_response_id) is not None else None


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


def _text(raw: msgspec.Raw) -> str | None:
    return value if isinstance(value := _value(raw), str) else None


def _number(raw: msgspec.Raw) -> float | None:
    """Reads a number as leniently as vLLM will: quoted, padded, or as `true`."""
    text = bytes(raw)
    try:
        number = float(msgspec.json.decode(text) if text[:1] in b'"t' else text)
    except (ValueError, msgspec.DecodeError):
        return None
    return None if math.isnan(number) else number
