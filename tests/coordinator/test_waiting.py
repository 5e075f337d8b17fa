"""A wait that is cancelled ends, even if what it waited for arrives at that moment."""

import asyncio
from types import SimpleNamespace

import pytest

from preflight.agent.records.node import ReadClock
from preflight.coordinator.session import Session, Traffic
from preflight.facts import NodeFacts
from preflight.transport.waiting import within


@pytest.mark.parametrize("turns", range(5))
def test_a_request_that_is_cancelled_as_its_answer_comes_is_not_followed_by_another(turns):
    """Or a burn-in would ask after a load that it has ended, and lose a healthy node."""
    sent = []

    async def race():
        channel = SimpleNamespace(output=asyncio.StreamReader(), send=sent.append)
        session = Session(channel, NodeFacts(), Traffic())

        async def keep_asking():
            while True:
                await session.ask(ReadClock(), float)

        asking = asyncio.ensure_future(keep_asking())
        await asyncio.sleep(0.01)
        channel.output.feed_data(b'{"id":0,"result":1.5}\n')
        for _ in range(turns):
            await asyncio.sleep(0)
        asking.cancel()
        sent.clear()
        await asyncio.sleep(0.01)
        return asking.cancelled()

    assert (asyncio.run(race()), [line for line in sent if b"request" in line]) == (True, [])


def test_work_that_is_late_has_been_wound_up_when_the_wait_ends():
    events = []

    async def late():
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.01)
            events.append("wound up")

    async def wait():
        assert await within(asyncio.sleep(0, "in time"), 60) == "in time"
        with pytest.raises(asyncio.TimeoutError):
            await within(late(), 0.01)
        events.append("timed out")

    asyncio.run(wait())
    assert events == ["wound up", "timed out"]
