"""Sends a batch's requests, and tries again after any failure that is not the request's own."""

import asyncio
import random
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import aiohttp
import msgspec

from cluster.batch.lines import BatchError, BatchRequest

# With no answer of any kind for this long, the batch stops. It outlasts a replaced replica's start.
GIVE_UP_S = 900
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30
OUTAGE_STATUSES = 502, 503, 504


class Reply(NamedTuple):
    status: int
    body: dict[str, Any]


class BatchClient:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url
        self._service_class = ""
        self._failing_since_s: float | None = None

    async def choose_class(self, best_effort_classes: Sequence[str]) -> None:
        """Takes the first of these that the key may use."""
        for name in best_effort_classes:
            self._service_class = name
            if (await self._persist("/tokenize", b'{"prompt": "."}')).status != 403:
                return
        raise BatchError(
            f"This key may use no best-effort class. Add one of {', '.join(best_effort_classes)} "
            "to its `classes`, or give another --api-key."
        )

    async def send(self, request: BatchRequest) -> Reply:
        reply = await self._persist(request.route, request.body)
        if reply.status in (401, 403):
            raise BatchError(f"The cluster no longer takes this key ({reply.status}).")
        return reply

    async def _persist(self, route: str, body: bytes) -> Reply:
        headers = {"Content-Type": "application/json", "X-Service-Class": self._service_class}
        pause_s = FIRST_PAUSE_S
        while True:
            asked_s = 0.0
            try:
                async with self._session.post(
                    self._url + route, data=body, headers=headers, allow_redirects=False
                ) as response:
                    status, text = response.status, await response.read()
                    if (retry_after := response.headers.get("Retry-After", "")).isdecimal():
                        asked_s = float(retry_after)
            except (aiohttp.ClientError, TimeoutError) as error:
                self._note_outage(str(error) or type(error).__name__)
            else:
                if status in OUTAGE_STATUSES:
                    self._note_outage(f"it answers {status}")
                else:
                    self._failing_since_s = None
                    if status != 429:
                        return Reply(status, _as_object(text))
            await asyncio.sleep(max(asked_s, pause_s) * random.uniform(1, 1.5))
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

    def _note_outage(self, cause: str) -> None:
        self._failing_since_s = self._failing_since_s or time.monotonic()
        if time.monotonic() - self._failing_since_s > GIVE_UP_S:
            raise BatchError(
                f"{self._url} has served nothing for {GIVE_UP_S // 60} minutes ({cause}). "
                "Run the same command again to carry on."
            )


def _as_object(text: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        # A proxy's own error page.
        return {"error": {"message": text[:1000].decode(errors="replace")}}
