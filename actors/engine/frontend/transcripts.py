"""Lets a conversation have earlier spoken answers. Their transcripts become their content."""

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from actors.api.errors import ApiError
from actors.api.responses import error_response

Fields = dict[str, msgspec.Raw]


class _Audio(msgspec.Struct):
    transcript: str | None = None


def with_transcripts(vllm: ASGIApp) -> ASGIApp:
    """vLLM would drop a message's `audio` in silence, and so forget what the model had said."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if not scope["path"].endswith("/chat/completions"):
            return await vllm(scope, receive, send)
        try:
            unread = [_rewritten(await Request(scope, receive).body())]
        except ClientDisconnect:
            return None
        except ApiError as error:
            return await error_response(error)(scope, receive, send)

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        return await vllm(scope, replay, send)

    return app


def _rewritten(body: bytes) -> bytes:
    if b'"audio"' not in body:
        return body
    try:
        request = msgspec.json.decode(body, type=Fields)
        messages = msgspec.json.decode(request.get("messages", b"[]"), type=list[Fields])
        answers = [
            (number, msgspec.json.decode(message.pop("audio"), type=_Audio | None))
            for number, message in enumerate(messages)
            if "audio" in message
        ]
    except msgspec.ValidationError:
        return body  # vLLM says what is wrong with it.
    for number, audio in answers:
        if audio and bytes(messages[number].get("content", b"null")) in (b"null", b'""'):
            if audio.transcript is None:
                message = "Audio is not stored, so send an earlier answer with its `transcript`."
                raise ApiError(400, message, param=f"messages[{number}].audio")
            messages[number]["content"] = msgspec.Raw(msgspec.json.encode(audio.transcript))
    return msgspec.json.encode(request | {"messages": messages}) if answers else body
