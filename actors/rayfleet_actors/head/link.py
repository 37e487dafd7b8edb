"""The conversation with one agent: attach, then poll and send, and begin again after any error."""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from rayfleet.errors import Unavailable
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.protocol.messages import Agent, AttemptKey, Orders
from rayfleet_actors.waiting import first_of

_POLL_SECONDS = 10
_ANSWER_SECONDS = 60
_PAUSE_SECONDS = 0.5
# Orders to forget are in no hurry, so they are gathered for this long.
_FORGET_SECONDS = 1

logger = logging.getLogger(__name__)


class Link:
    def __init__(
        self,
        scheduler: Scheduler,
        node: str,
        connect: Callable[[], Awaitable[Agent]],
        copied: Callable[[], Awaitable[None]],
    ) -> None:
        self._scheduler = scheduler
        self._node = node
        self._connect = connect
        self._copied = copied
        self._to_forget: list[AttemptKey] = []
        self.agent: Agent | None = None  # while attached
        self.has_orders = asyncio.Event()

    async def run(self) -> None:
        last_complaint = None
        while True:
            try:
                await self._converse()
            except Exception as error:
                if repr(error) != last_complaint:
                    logger.warning("Attaching to node %s again", self._node, exc_info=error)
                last_complaint = repr(error)
            finally:
                self.agent = None
                self._scheduler.detach(self._node)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _converse(self) -> None:
        session = uuid.uuid4().hex
        async with asyncio.timeout(_ANSWER_SECONDS):
            agent = await self._connect()
            report = await agent.attach(session, self._scheduler.log_offsets(self._node))
        self._scheduler.hear(self._node, report, attaching=True)
        self.agent = agent
        self._to_forget.clear()  # the report has named them again
        await first_of(
            self._listen(agent, session), self._send(agent, session), self._let_forget(agent, session)
        )

    async def _listen(self, agent: Agent, session: str) -> None:
        while True:
            async with asyncio.timeout(_ANSWER_SECONDS):
                report = await agent.poll(session, _POLL_SECONDS)
            self._scheduler.hear(self._node, report)

    async def _send(self, agent: Agent, session: str) -> None:
        while True:
            self.has_orders.clear()
            orders = self._scheduler.take_orders(self._node) or Orders()
            self._to_forget += orders.forget
            urgent = replace(orders, forget=[])
            if urgent != Orders():
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await agent.apply(session, urgent)
            timer = asyncio.get_running_loop().call_later(_FORGET_SECONDS, self.has_orders.set)
            await self.has_orders.wait()
            timer.cancel()

    async def _let_forget(self, agent: Agent, session: str) -> None:
        """Let the agent forget endings once the copy has them. Until then, a new head needs the agent's."""
        while True:
            await asyncio.sleep(_FORGET_SECONDS)
            keys = self._to_forget.copy()
            if keys and await self._is_copied():
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await agent.apply(session, Orders(forget=keys))
                del self._to_forget[: len(keys)]

    async def _is_copied(self) -> bool:
        with suppress(Unavailable):
            await self._copied()
            return True
        return False
