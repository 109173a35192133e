"""Sends a batch's requests, and tells a request's own failure from the cluster's."""

import asyncio
import itertools
import random
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import aiohttp
import msgspec

from cluster.batch.lines import BatchError
from cluster.batch.requests import Post, TryLaterError

# With no answer for this long, the batch stops. It outlasts a replaced replica's start.
GIVE_UP_S = 900
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30
CONNECT_S = 30
OUTAGE_STATUSES = 408, 502, 503, 504
# A request that gets the cluster's own 500 this many times is taken to be the cause.
TRIES_AT_500 = 3
# After this many 429s, about a minute's worth, a line gives its place to the next.
TRIES_AT_429 = 7


class BusyError(TryLaterError):
    """The cluster works but has no room for this line yet, which is waited out without limit."""


class Reply(NamedTuple):
    status: int
    body: dict[str, Any]


def pauses_s() -> Iterator[float]:
    """Without end, and uneven, so that requests which failed together do not return together."""
    pause_s = FIRST_PAUSE_S
    while True:
        yield pause_s * random.uniform(1, 1.5)
        pause_s = min(2 * pause_s, LONGEST_PAUSE_S)


def _probed_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A gateway whose machine vanishes closes nothing. Probes notice within about two minutes."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
    return connection


class BatchClient:
    """Holds the best-effort classes, with the one that the cluster last took in front."""

    def __init__(
        self, url: str, api_key: str | None, classes: list[str], say: Callable[[str], None]
    ) -> None:
        self._url, self._api_key, self._classes, self._say = url, api_key, classes, say
        self._healthy_at_s = 0.0

    def connected(self) -> aiohttp.ClientSession:
        """`send` works within this context, which belongs to the running event loop."""
        self._health_check = asyncio.Lock()
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._api_key.strip()}"} if self._api_key else {},
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_probed_socket),
            # A best-effort request may wait for hours. Only connecting has a limit.
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_S),
        )
        return self._session

    async def send(self, post: Post) -> Reply:
        """Gives the cluster's last word on the request, or raises `TryLaterError`.

        While the whole cluster is down this waits, and so holds back the lines after it. A line
        that fails on a healthy cluster, as one for a broken model does, holds back none.
        """
        pauses, refused_classes = pauses_s(), set()
        count_of_429s, count_of_500s = itertools.count(1), itertools.count(1)
        while True:
            service_class = next(name for name in self._classes if name not in refused_classes)
            try:
                reply, headers = await self._post(post, service_class)
            except TryLaterError:
                await self._wait_until_healthy()
                raise
            message = _message(reply.body)
            if reply.status == 401:
                raise BatchError(
                    "The cluster no longer takes this key (401). "
                    "Run the command with another --api-key to carry on."
                )
            if reply.status == 403 or (reply.status == 400 and "X-Service-Class" in message):
                refused_classes.add(service_class)
                if refused_classes.issuperset(self._classes):
                    raise BatchError(
                        f"This key may use no best-effort class. The cluster says: {message} Add "
                        f"one of {', '.join(self._classes)} to its `classes`, or give another "
                        "--api-key."
                    )
                self._classes.sort(key=refused_classes.__contains__)
            elif reply.status == 429:
                if next(count_of_429s) >= TRIES_AT_429:
                    raise BusyError(f"The cluster answers 429: {message}")
                asked = headers.get("Retry-After", "")
                asked_s = min(float(asked), LONGEST_PAUSE_S) if asked.isdecimal() else 0
                await asyncio.sleep(asked_s + next(pauses))
            elif (
                reply.status == 500
                # The gateway says so of a request that kills the workers that run it.
                and headers.get("x-should-retry") != "false"
                and next(count_of_500s) < TRIES_AT_500
            ):
                await asyncio.sleep(next(pauses))
                await self._wait_until_healthy()
            else:
                return reply

    async def _post(self, post: Post, service_class: str) -> tuple[Reply, Any]:
        headers = {"Content-Type": post.content_type, "X-Service-Class": service_class}
        try:
            async with self._session.post(
                self._url + post.route, data=post.body, headers=headers, allow_redirects=False
            ) as response:
                status, text = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TryLaterError(f"The connection failed: {_cause(error)}") from None
        try:
            body, is_clusters = msgspec.json.decode(text, type=dict[str, Any]), True
        except (msgspec.DecodeError, UnicodeError):
            # The page of a proxy, or of a server that is stopping. Only these statuses are about
            # the request or its key.
            body = {"error": {"message": " ".join(text[:300].decode(errors="replace").split())}}
            is_clusters = status in (400, 401, 413, 429)
        if status in OUTAGE_STATUSES or not is_clusters:
            raise TryLaterError(f"The cluster answers {status}: {_message(body)}")
        return Reply(status, body), response.headers

    async def _wait_until_healthy(self) -> None:
        """Lines that fail together share one check."""
        began_s, pauses, said = time.monotonic(), pauses_s(), None
        async with self._health_check:
            while self._healthy_at_s < began_s:
                if (fault := await self._health_fault()) is None:
                    self._healthy_at_s = time.monotonic()
                elif time.monotonic() - began_s > GIVE_UP_S:
                    raise BatchError(
                        f"{self._url} has served nothing for {GIVE_UP_S // 60} minutes ({fault}). "
                        "Run the same command again to carry on."
                    )
                else:
                    if fault != said:
                        self._say(f"Waiting for {self._url} ({fault}).")
                    said = fault
                    await asyncio.sleep(next(pauses))

    async def _health_fault(self) -> str | None:
        try:
            async with (
                asyncio.timeout(CONNECT_S),
                self._session.get(f"{self._url}/health", allow_redirects=False) as response,
            ):
                return f"it answers {response.status}" if response.status >= 500 else None
        except (aiohttp.ClientError, TimeoutError) as error:
            return _cause(error)


def _message(body: dict[str, Any]) -> str:
    detail = body.get("error")
    return str((detail.get("message") if isinstance(detail, dict) else detail) or "")


def _cause(error: Exception) -> str:
    """Never the error's `repr`, which may hold the request's headers and so the key."""
    return str(error) or type(error).__name__
