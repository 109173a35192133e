"""Turns a line in OpenAI's batch format into an HTTP request."""

import asyncio
import http.client
import urllib.error
import urllib.request
from typing import Any, NamedTuple

import aiohttp
import msgspec

from actors.gateway.catalog import BATCH_ROUTES, FORM_ROUTES

ROUTES = [*BATCH_ROUTES, *FORM_ROUTES]
# `vllm run-batch` takes any `url` with one of these endings.
ROUTES_BY_ENDING = {"/score": "/v1/score", "/rerank": "/v1/rerank"}
# As large as the gateway's default limit on a body. It bounds a line's characters too.
MAX_BYTES = 64 * 2**20
DOWNLOAD_SILENCE_S = 30


class BadLineError(Exception):
    """One line cannot be sent. It gets this error in the output, and the batch goes on."""

    def __init__(self, message: str, custom_id: str | None = None) -> None:
        super().__init__(message)
        self.custom_id = custom_id


class TryLaterError(Exception):
    """One line failed through no fault of its own. It stays unanswered, and the batch goes on."""


class BatchRequest(NamedTuple):
    custom_id: str
    route: str
    fields: dict[str, Any]


class Post(NamedTuple):
    route: str
    content_type: str
    body: bytes


def parse(text: str) -> BatchRequest:
    if len(text) > MAX_BYTES:
        raise BadLineError(f"It has over {MAX_BYTES:,} characters.")
    try:
        line: Any = msgspec.json.decode(text.encode())
    except UnicodeError:
        raise BadLineError("It has bytes that are not UTF-8.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadLineError(f"It is not one JSON object: {error}") from None
    if not isinstance(line, dict):
        raise BadLineError("It is not one JSON object. Put each request on a line of its own.")
    if not isinstance(custom_id := line.get("custom_id"), str):
        raise BadLineError("It needs a `custom_id` that is a string.")
    if line.get("method", "POST") not in ("POST", "post"):
        raise BadLineError("Its `method` must be POST.", custom_id)
    if (route := _route(line.get("url"))) is None:
        raise BadLineError(f"Its `url` must be one of {', '.join(ROUTES)}.", custom_id)
    if not isinstance(body := line.get("body"), dict):
        raise BadLineError("It needs a `body` that is an object.", custom_id)
    has_audio = str(body.get("file_url")).startswith(("data:", "http://", "https://"))
    if route in FORM_ROUTES and ("file" in body or not has_audio):
        raise BadLineError("Give its audio as `file_url`: a data, http or https URL.", custom_id)
    # The output holds whole answers, and has no place for a stream's events.
    body.pop("stream", None)
    body.pop("stream_options", None)
    return BatchRequest(custom_id, route, body)


def _route(url: object) -> str | None:
    if not isinstance(url, str):
        return None
    return url if url in ROUTES else ROUTES_BY_ENDING.get(url[url.rfind("/") :])


async def encode(request: BatchRequest) -> Post:
    if request.route not in FORM_ROUTES:
        return Post(request.route, "application/json", msgspec.json.encode(request.fields))
    fields, form = dict(request.fields), aiohttp.FormData(quote_fields=False)
    audio = await asyncio.to_thread(_download, fields.pop("file_url"))
    try:
        for name, value in fields.items():
            # OpenAI's forms have this one list under a name with brackets.
            name += "[]" * (name == "timestamp_granularities")
            for item in value if isinstance(value, list) else [value]:
                if item is not None:
                    text = item if isinstance(item, str) else msgspec.json.encode(item).decode()
                    form.add_field(name, text)
        form.add_field("file", audio, filename="audio")
        payload = form()
        return Post(request.route, payload.content_type, await payload.as_bytes())
    except ValueError as error:
        raise BadLineError(f"Its `body` cannot be sent as a form: {error}") from None


def _download(url: str) -> bytes:
    """As under `vllm run-batch`, the machine that runs the batch fetches the audio."""
    try:
        with urllib.request.urlopen(url, timeout=DOWNLOAD_SILENCE_S) as response:
            audio: bytes = response.read(MAX_BYTES + 1)
            if len(audio) > MAX_BYTES:
                raise BadLineError(f"Its `file_url` holds over {MAX_BYTES:,} bytes.")
            response.read()  # It raises if the server sent less than it announced.
            return audio
    except (ValueError, http.client.InvalidURL) as error:
        raise BadLineError(f"Its `file_url` is not valid: {error}") from None
    except (OSError, http.client.HTTPException) as error:
        status = error.code if isinstance(error, urllib.error.HTTPError) else None
        is_final = status is not None and status < 500 and status not in (408, 429)
        kind = BadLineError if is_final else TryLaterError
        raise kind(f"Its `file_url` cannot be fetched: {error}") from None
