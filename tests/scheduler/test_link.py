"""The conversation with one agent."""

import asyncio
from unittest import mock

from rayfleet.errors import Unavailable
from rayfleet_actors.head.link import Link
from rayfleet_actors.protocol.messages import Report


def test_a_link_ends_when_it_is_cancelled_just_as_its_agent_dies():
    """Each tick waits for the links that it has cancelled, so one that went on would halt the scheduler."""

    async def converse():
        class DyingAgent:
            async def attach(self, session, log_offsets):
                return Report()

            async def poll(self, session, wait):
                running.cancel()
                died.set()
                raise Unavailable("The agent is not answering.")

        died = asyncio.Event()
        scheduler = mock.Mock(**{"take_orders.return_value": None})
        link = Link(scheduler, "node", mock.AsyncMock(return_value=DyingAgent()), mock.AsyncMock())
        running = asyncio.create_task(link.run())
        await died.wait()
        for _ in range(20):  # turns of the loop; a link that goes on is by then in its pause
            await asyncio.sleep(0)
        return running.cancelled()

    assert asyncio.run(converse())
