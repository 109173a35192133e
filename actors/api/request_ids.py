"""Gives each response an `x-request-id`, by which its line in the request log is found."""

import re
import uuid
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# A client may name its own request, in a form that is safe in a header and a log.
PLAIN = re.compile(r"[!-~]{1,128}")


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """`app` finds the id in its scope, as `request_id`."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        def sending(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                own = b"x-request-id", scope["request_id"].encode()
                message = {**message, "headers": [*message.get("headers", ()), own]}
            return send(message)

        if scope["type"] == "http":
            given = PLAIN.fullmatch(Headers(scope=scope).get("x-request-id", ""))
            scope["request_id"] = given[0] if given else uuid.uuid4().hex
        await app(scope, receive, sending)

    return wrapped
