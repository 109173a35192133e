"""Ordered, batched, two-way links between actors.

A Serve handle cannot name a replica, and pays a task for each streamed item. A link makes one call
at a time, holding all that was sent while the last was in flight, so order is kept and batches grow
with load. It either delivers everything or closes, and then it closes at both ends.
"""

import asyncio
import contextlib
import itertools
import logging
import uuid
from typing import ClassVar, Protocol

import msgspec
import ray

from actors.links import transports
from actors.messages import Answer, Ask, Message, Topic, decode, encode

logger = logging.getLogger("ray.serve")

HEARTBEAT_S = 0.5
MAX_UNSENT_MESSAGES = 100_000


class Actor(Protocol):
    def receive(self, link: "Link", message: Message) -> None: ...

    def lost(self, link: "Link") -> None: ...

    async def answer(self, topic: Topic) -> bytes: ...


class Endpoint:
    """An actor's end of all its links. There is one in each process."""

    here: ClassVar["Endpoint"]

    def __init__(self, actor: Actor, timeout_s: float, *, remote: bool = False) -> None:
        """With `remote`, it acts as if every peer were on another machine."""
        self.address: str = ray.get_runtime_context().get_actor_name()
        self.actor = actor
        self.timeout_s = timeout_s
        self.loop = asyncio.get_running_loop()
        self.links: dict[str, Link] = {}
        self.closed = False
        Endpoint.here = self
        self.remote = remote
        self._listener = None if remote else transports.listen(self.address, _deliver)

    def connect(self, address: str) -> "Link":
        return Link(self, uuid.uuid4().hex, address)

    async def close(self) -> None:
        """Sends what is unsent, and takes no more."""
        await asyncio.gather(*(link.flush() for link in list(self.links.values())))
        self.closed = True
        for link in list(self.links.values()):
            link.close()


class Link:
    def __init__(
        self, endpoint: Endpoint, link_id: str, peer: str, *, accepted: bool = False
    ) -> None:
        self.peer = peer
        self.established = accepted
        """Whether anything has ever crossed it."""
        self.closed = asyncio.Event()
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
            # Later, so that no caller has to survive `lost` in the middle of its own work.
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
        self._flushed.set()
        self._unsent.clear()
        self._carrier.cancel()
        del self._endpoint.links[self._id]
        for serial in self._questions:
            self._settle(Answer(serial, b""))
        self._endpoint.actor.lost(self)

    def dispatch(self, batch: bytes) -> None:
        try:
            for message in decode(batch):
                if self.closed.is_set():
                    return
                if isinstance(message, Ask):
                    answer = asyncio.create_task(self._answer(message))
                    self._answers.add(answer)
                    answer.add_done_callback(self._answers.discard)
                elif isinstance(message, Answer):
                    self._settle(message)
                else:
                    self._endpoint.actor.receive(self, message)
        except Exception:
            logger.exception("Closing the link to %s, whose messages were not all taken", self.peer)
            self.close()

    async def _answer(self, question: Ask) -> None:
        self.send(Answer(question.serial, await self._endpoint.actor.answer(question.topic)))

    def _settle(self, answer: Answer) -> None:
        future = self._questions.get(answer.serial)
        if future is not None and not future.done():
            future.set_result(answer.body)

    async def _carry(self) -> None:
        endpoint = self._endpoint
        cleanup = contextlib.ExitStack()
        try:
            async with asyncio.timeout(endpoint.timeout_s):
                carry = None if endpoint.remote else await transports.by_socket(self.peer, cleanup)
                carry = carry or await transports.by_ray(self.peer, _deliver)
            while True:
                batch, self._unsent = self._unsent, []
                self._wake.clear()
                opener = None if self.established else endpoint.address
                async with asyncio.timeout(endpoint.timeout_s):
                    if not await carry(msgspec.msgpack.encode((self._id, opener, encode(batch)))):
                        break
                self.established = True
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


def _deliver(parcel: bytes) -> bool:
    """Runs in the receiving actor, perhaps not on its user code's thread. False closes the link."""
    endpoint = Endpoint.here
    link_id, opener, batch = msgspec.msgpack.decode(parcel)
    link = endpoint.links.get(link_id)
    if link is None:
        if opener is None or endpoint.closed:
            return False
        link = Link(endpoint, link_id, opener, accepted=True)
    endpoint.loop.call_soon_threadsafe(link.dispatch, batch)
    return True
