import asyncio
import uuid

import ray

from actors.common.background import Background
from actors.common.messages import Abort
from actors.links import link as links
from actors.links.link import Endpoint
from tests.actors.in_process import in_a_loop, until


class Recorder:
    def __init__(self, timeout_s=30):
        self.received, self.closed = [], []
        self.background = Background()  # It holds the task that listens.
        self.endpoint = Endpoint(self, uuid.uuid4().hex, timeout_s, self.background)

    def receive(self, link, message):
        if message.id == "bad":
            raise ValueError
        self.received.append(message.id)
        self.link = link

    def lost(self, link):
        self.closed.append(link.peer)

    async def answer(self, topic):
        return topic.encode()


def linked(timeout_s=30, **options):
    near, far = Recorder(timeout_s), Recorder(timeout_s)
    return near, far, near.endpoint.connect(far.endpoint.address, **options)


@in_a_loop
async def test_messages_arrive_in_order_both_ways_and_questions_get_answers():
    answered = []
    near, far, link = linked(answered=answered.append)
    names = [str(number) for number in range(3000)]
    for number, name in enumerate(names):
        link.send(Abort(name))
        if number % 7 == 0:
            await asyncio.sleep(0)
    assert await link.ask("status") == b"status"
    far.link.send(Abort("back"))
    await until(lambda: near.received)
    assert (far.received, near.received, answered) == (names, ["back"], [link])


@in_a_loop
async def test_closing_an_endpoint_delivers_what_was_sent_and_closes_the_other_end():
    near, far, link = linked()
    link.send(Abort("last"))
    await near.endpoint.close()
    await until(lambda: far.closed)
    assert (far.received, far.closed) == (["last"], [near.endpoint.address])
    assert await link.ask("status") is None


@in_a_loop
async def test_after_a_message_that_fails_no_later_one_is_taken():
    near, far, link = linked()
    for name in "good", "bad", "after":
        link.send(Abort(name))
    await until(lambda: near.closed and far.closed)
    assert far.received == ["good"]


@in_a_loop
async def test_a_link_to_a_silent_peer_closes_and_was_never_answered(monkeypatch):
    async def silent(*_):
        return lambda parcel: asyncio.Event().wait()

    monkeypatch.setattr(links.transports, "by_socket", silent)
    answered = []
    near, _, link = linked(0.1, answered=answered.append)
    await link.settled.wait()
    assert (len(near.closed), answered) == (1, [])


@in_a_loop
async def test_a_link_closes_rather_than_hold_more_than_its_bound(monkeypatch):
    monkeypatch.setattr(links, "MAX_UNSENT_MESSAGES", 10)
    near, _, link = linked()
    for _ in range(11):
        link.send(Abort("flood"))
    await until(link.closed.is_set)
    assert len(near.closed) == 1


@in_a_loop
async def test_a_link_to_nobody_closes_and_starts_no_ray():
    near = Recorder()
    await near.endpoint.connect("nobody").closed.wait()
    assert near.closed == ["nobody"] and not ray.is_initialized()
