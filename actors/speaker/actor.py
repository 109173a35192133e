"""The speaker actor: takes answers' tokens from gateways, and sends back their audio."""

import asyncio
import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from ray.serve.handle import DeploymentHandle

from actors.common import metrics
from actors.common.background import Background
from actors.common.clock import now_ms
from actors.common.heap import lasting_objects
from actors.common.messages import (
    Abort,
    Began,
    Heard,
    Leaving,
    Message,
    Needed,
    Released,
    Seats,
    Speak,
    SpeakerJoined,
    Topic,
    Unspoken,
    Words,
)
from actors.common.ray_compat import prepare_replica
from actors.common.readiness import open_ready_port
from actors.common.replica import node_address, own_address
from actors.config.settings import SpeakerSettings, Timeouts
from actors.links.admission_link import AdmissionLink
from actors.links.link import Endpoint, Link
from scheduler.messages import SpeakerReport

if TYPE_CHECKING:
    from actors.speaker.startup import StartedSpeaker

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

REPORT_S = 0.25
# An answer that admission seated just before it heard of a drain arrives within this time.
SETTLE_S = 0.5
# A busy machine can leave a speaker with no seat, and so with no task from which to learn better.
RECALIBRATE_MS = 5000


def _start(settings: SpeakerSettings) -> "StartedSpeaker":
    """Here, so that whoever only builds the Serve application need not import torch."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    with lasting_objects():
        from actors.speaker.startup import start_speaker

        return start_speaker(settings)


class SpeakerActor:
    """Holds the studio, whose tasks run on a thread. Messages are applied between two tasks."""

    async def __init__(  # type: ignore[misc]
        self, settings: SpeakerSettings, timeouts: Timeouts, admission: DeploymentHandle, name: str
    ) -> None:
        """`name` is that by which clients ask for its model."""
        prepare_replica()
        self._thread, self._timeouts = ThreadPoolExecutor(1), timeouts
        self._studio, self._model, device = await self._on_thread(lambda: _start(settings), None)
        self._ready_port = await open_ready_port()
        self._links: dict[str, Link] = {}
        # It holds only what gateways hold for their open answers, within their own budgets.
        self._inbox: list[tuple[Link, Message]] = []
        self._has_mail = asyncio.Event()
        self._released = self._draining = self._stopped = False
        self._demand = 0.0
        self._report: SpeakerReport | None = None
        self._joined = SpeakerJoined(
            own_address(), os.getpid(), node_address(), name, device, self._model
        )
        self._background = background = Background()
        self._endpoint = Endpoint(self, own_address(), timeouts.link_s, background)
        self._admission = AdmissionLink(self._endpoint, admission, self._join)
        background.start("link to admission", self._admission.run())
        background.start("speaker", self._speak())

    async def check_health(self) -> None:
        self._background.check()

    async def wake(self) -> None:
        """A call that waits for a replica makes Serve scale a deployment up from zero."""

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"demand": self._demand}

    async def __del__(self) -> None:
        """Serve's graceful stop. Answers that outlast it carry on elsewhere."""
        if not hasattr(self, "_admission") or self._stopped:
            return
        await self._admission.await_release(lambda: self._released or self._stopped)
        self._draining = True
        self._close_ready_port()
        self._has_mail.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeouts.drain_s):
                await asyncio.sleep(SETTLE_S)
                while self._links and not self._stopped:  # noqa: ASYNC110
                    await asyncio.sleep(REPORT_S)
        await self._stop(crashed=False)
        self._background.stop()

    def receive(self, link: Link, message: Message) -> None:
        if isinstance(message, Needed):
            self._demand = message.demand
        elif isinstance(message, Released):
            self._released = True
        else:
            self._inbox.append((link, message))
            self._has_mail.set()

    def lost(self, link: Link) -> None:
        self._inbox = [mail for mail in self._inbox if mail[0] is not link]
        for id in [id for id, own in self._links.items() if own is link]:
            self.receive(link, Abort(id))

    async def answer(self, topic: Topic) -> bytes:
        return metrics.pack([])

    def _close_ready_port(self) -> None:
        if self._ready_port is not None:
            self._ready_port.close()

    def _join(self) -> None:
        self._admission.send(self._joined)
        self._report = None
        self._has_mail.set()

    async def _speak(self) -> None:
        try:
            await self._take_turns()
        except Exception:
            await self._stop(crashed=True)
            raise

    async def _take_turns(self) -> None:
        studio, calibrated_ms, reported_ms = self._studio, now_ms(), -math.inf
        while True:
            self._has_mail.clear()
            inbox, self._inbox = self._inbox, []
            for link, message in inbox:
                self._apply(link, message)
            if (
                report := self._state()
            ) != self._report or now_ms() > reported_ms + 1000 * REPORT_S:
                self._report, reported_ms = report, now_ms()
                self._admission.send(Seats(report))
            if task := studio.pacer.next_task(now_ms()):
                work = functools.partial(studio.perform, task)
                if spoken := await self._on_thread(work, self._timeouts.stall_s):
                    self._links[spoken.id].send(spoken)
                    if spoken.last:
                        del self._links[spoken.id]
            elif not (self._links or report.seats) and now_ms() > calibrated_ms + RECALIBRATE_MS:
                await self._on_thread(studio.calibrate, None)
                calibrated_ms = now_ms()
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_mail.wait(), REPORT_S)

    def _apply(self, link: Link, message: Message) -> None:
        match message:
            case Speak(id) if not self._studio.has_room_for(message):
                link.send(Unspoken(id))
            case Speak(id):
                try:
                    self._studio.open(message)
                except ValueError as error:
                    link.send(Unspoken(id, str(error)))
                else:
                    self._links[id] = link
                    link.send(Began(0, id))
            case Heard() | Words():
                self._studio.add(message)
            case Abort(id):
                self._studio.close(id)
                self._links.pop(id, None)

    def _state(self) -> SpeakerReport:
        studio = self._studio
        tokens = studio.cache.total, studio.cache.free, studio.answer_tokens
        seats = studio.pacer.speed.seats
        return SpeakerReport(self._model, seats, [*self._links], *tokens, self._draining)

    async def _on_thread(self, work: Callable[[], T], timeout_s: float | None) -> T:
        async with asyncio.timeout(timeout_s):
            return await asyncio.wrap_future(self._thread.submit(work))

    async def _stop(self, *, crashed: bool) -> None:
        """Has the gateways move their answers."""
        if not self._stopped:
            self._stopped = True
            self._close_ready_port()
            for link in set(self._links.values()):
                link.send(Leaving(crashed))
            await self._endpoint.close()
