"""Ordered, batched, two-way links between actors.

A Serve handle cannot choose its replica, and costs a Ray task for each streamed item. A link makes
one call at a time in each direction. Whatever is sent while a call is in flight goes in the next,
so order is kept and batches grow with load. A link delivers everything in order until it closes,
and when one end closes it, the other finds out at its next heartbeat.
"""

import asyncio
import contextlib
import itertools
import logging
import uuid
from collections.abc import Callable
from typing import ClassVar, Protocol

import msgspec

from actors.common.background import Background
from actors.common.messages import Answer, Ask, Message, Run, Topic, decode, encode
from actors.links import transports

logger = logging.getLogger("ray.serve")

HEARTBEAT_S = 0.5
MAX_UNSENT_MESSAGES = 100_000
# An unsent request is only a reference to bytes in its gateway's memory budget, which a prompt's
# choices share. A batch copies them, so it ends once it has this many.
BATCH_BYTES = 4 << 20


class Actor(Protocol):
    """What links ask of the actor that owns them."""

    def receive(self, link: "Link", message: Message) -> None: ...

    def lost(self, link: "Link") -> None: ...

    async def answer(self, topic: Topic) -> bytes: ...


class Endpoint:
    """An actor's end of all its links."""

    in_this_process: ClassVar["Endpoint"]
    """Where a batch goes that comes by a Ray call."""

    def __init__(
        self,
        actor: Actor,
        address: str,
        timeout_s: float,
        background: Background,
        *,
        remote: bool = False,
    ) -> None:
        """With `remote`, it acts as if every peer were on another machine."""
        self.address = address
        self.actor = actor
        self.timeout_s = timeout_s
        self.remote = remote
        self.loop = asyncio.get_running_loop()
        self.links: dict[str, Link] = {}
        self.closed = False
        Endpoint.in_this_process = self
        if not remote:
            background.start("socket for links", transports.listen(address, self.deliver))

    def connect(self, address: str, answered: Callable[["Link"], None] | None = None) -> "Link":
        """`answered` is called once the link is known to work in both directions."""
        return Link(self, uuid.uuid4().hex, address, answered=answered)

    def deliver(self, parcel: bytes) -> bool:
        """Takes a peer's batch, perhaps on another thread. False tells the peer to close."""
        link_id, opener, batch = msgspec.msgpack.decode(parcel)
        link = self.links.get(link_id)
        if link is None:
            if opener is None or self.closed:
                return False
            link = Link(self, link_id, opener, accepted=True)
        self.loop.call_soon_threadsafe(link.dispatch, batch)
        return True

    async def close(self) -> None:
        """Sends what is unsent, and then closes every link for good."""
        await asyncio.gather(*(link.flush() for link in list(self.links.values())))
        self.closed = True
        for link in list(self.links.values()):
            link.close()


class Link:
    """One end of a link. It holds the messages that await the next call."""

    def __init__(
        self,
        endpoint: Endpoint,
        link_id: str,
        peer: str,
        *,
        accepted: bool = False,
        answered: Callable[["Link"], None] | None = None,
    ) -> None:
        self.peer = peer
        self.closed = asyncio.Event()
        self.settled = asyncio.Event()
        """Set once the peer has been heard from, or the link has closed."""
        self._known_to_peer = accepted
        self._answered = answered
        self._endpoint = endpoint
        self._id = link_id
        self._unsent: list[Message] = []
        self._wake = asyncio.Event()
        self._flushed = asyncio.Event()
        self._serials = itertools.count()
        self._questions: dict[int, asyncio.Future[bytes]] = {}
        self._answers: set[asyncio.Task[None]] = set()
        endpoint.links[link_id] = self
        self._carrier = asyncio.run_coroutine_threadsafe(self._carry(), endpoint.loop)

    def send(self, message: Message) -> None:
        """Never waits. On a closed link the message is dropped."""
        if self.closed.is_set():
            return
        if len(self._unsent) == MAX_UNSENT_MESSAGES:
            # Not at once, because closing calls the actor's `lost` in the middle of its own work.
            self._endpoint.loop.call_soon(self.close)
        self._unsent.append(message)
        self._flushed.clear()
        self._wake.set()

    async def ask(self, topic: Topic, timeout_s: float = 5.0) -> bytes | None:
        """The peer's answer, or None if it gives none in time."""
        if self.closed.is_set():
            return None
        serial = next(self._serials)
        self._questions[serial] = self._endpoint.loop.create_future()
        self.send(Ask(serial, topic))
        try:
            return await asyncio.wait_for(self._questions[serial], timeout_s) or None
        except TimeoutError:
            return None
        finally:
            del self._questions[serial]

    async def flush(self) -> None:
        await self._flushed.wait()

    def close(self) -> None:
        if self.closed.is_set():
            return
        self.closed.set()
        self.settled.set()
        self._flushed.set()
        self._unsent.clear()
        self._carrier.cancel()
        del self._endpoint.links[self._id]
        for serial in self._questions:
            self._resolve(Answer(serial, b""))
        self._endpoint.actor.lost(self)

    def dispatch(self, batch: bytes) -> None:
        try:
            if not self.settled.is_set():
                self.settled.set()
                if self._answered is not None:
                    self._answered(self)
            for message in decode(batch):
                if self.closed.is_set():
                    return
                if isinstance(message, Ask):
                    answer = asyncio.create_task(self._answer(message))
                    self._answers.add(answer)
                    answer.add_done_callback(self._answers.discard)
                elif isinstance(message, Answer):
                    self._resolve(message)
                else:
                    self._endpoint.actor.receive(self, message)
        except Exception:
            logger.exception("Closing the link to %s, after a message from it failed", self.peer)
            self.close()

    async def _answer(self, question: Ask) -> None:
        self.send(Answer(question.serial, await self._endpoint.actor.answer(question.topic)))

    def _resolve(self, answer: Answer) -> None:
        future = self._questions.get(answer.serial)
        if future is not None and not future.done():
            future.set_result(answer.body)

    def _take_batch(self) -> list[Message]:
        unsent, size = self._unsent, 0
        for count, message in enumerate(unsent, 1):
            if type(message) is Run and (size := size + len(message.request)) >= BATCH_BYTES:
                self._unsent = unsent[count:]
                return unsent[:count]
        self._unsent = []
        return unsent

    async def _carry(self) -> None:
        endpoint = self._endpoint
        cleanup = contextlib.ExitStack()
        try:
            async with asyncio.timeout(endpoint.timeout_s):
                carry = None if endpoint.remote else await transports.by_socket(self.peer, cleanup)
                carry = carry or await transports.by_ray(self.peer, _deliver_in_this_process)
            while True:
                batch = self._take_batch()
                self._wake.clear()
                opener = None if self._known_to_peer else endpoint.address
                async with asyncio.timeout(endpoint.timeout_s):
                    if not await carry(msgspec.msgpack.encode((self._id, opener, encode(batch)))):
                        break
                self._known_to_peer = True
                if not self._unsent:
                    self._flushed.set()
                    heartbeat = endpoint.loop.call_later(HEARTBEAT_S, self._wake.set)
                    await self._wake.wait()
                    heartbeat.cancel()
        except Exception as error:
            logger.warning("Lost the link to %s (%s)", self.peer, type(error).__name__)
        finally:
            cleanup.close()
        self.close()


def _deliver_in_this_process(_actor: object, parcel: bytes) -> bool:
    return Endpoint.in_this_process.deliver(parcel)
