import contextlib
import os
import uuid

import pytest
import uvloop

from actors.links import transports


def with_a_listener(scenario):
    received = []

    def deliver(parcel):
        received.append(parcel)
        return parcel != b"closed"

    async def run():
        address = uuid.uuid4().hex * 9
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(transports.listen(address, deliver).cancel)
            await scenario(lambda: transports.by_socket(address, cleanup))

    uvloop.run(run())
    return received


def test_parcels_arrive_whole_and_in_order_and_the_answer_comes_back():
    parcels = [b"", os.urandom(3 << 20), b"closed"]

    async def scenario(connect):
        carry = await connect()
        assert [await carry(parcel) for parcel in parcels] == [True, True, False]

    assert with_a_listener(scenario) == parcels


def test_neither_end_deals_with_another_user(monkeypatch):
    async def scenario(connect):
        monkeypatch.setattr(os, "geteuid", lambda: -7)
        assert await connect() is None

        # Now the sender believes in the listener, and only the listener checks.
        checked = transports._same_user
        monkeypatch.setattr(
            transports, "_same_user", lambda w: not w.get_extra_info("sockname") or checked(w)
        )
        carry = await connect()
        with pytest.raises((EOFError, ConnectionError)):
            await carry(b"secret")

    assert with_a_listener(scenario) == []
