"""This release's agent behind its actor: plain calls in, and a line back to the scheduler."""

import asyncio
import gc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from pydantic import TypeAdapter

from rayfleet.protocol.catalog import SCHEDULER_ACTOR
from rayfleet.storage.files import state_folder
from rayfleet_actors.agent.checks import check_node
from rayfleet_actors.agent.node import NodeAgent
from rayfleet_actors.agent.predecessor import end_predecessor
from rayfleet_actors.protocol.calls import Caller, answer
from rayfleet_actors.protocol.checks import Check
from rayfleet_actors.protocol.messages import AgentConfig, AttemptKey, Head, Orders, RemoteAgent, Report
from rayfleet_actors.protocol.plain import Reply
from rayfleet_actors.protocol.versions import (
    AGENT_GREETING,
    SCHEDULER_ABILITIES,
    Greeting,
    missing_abilities,
)
from rayfleet_actors.ray.line import Line


class AgentService:
    """Implements `messages.RemoteAgent`. What it does not define itself goes straight to the agent."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = TypeAdapter(AgentConfig).validate_python(config)
        head = cast(Head, Caller(Head, Line.to_named(SCHEDULER_ACTOR).send))
        end_predecessor(state_folder())
        self._agent = NodeAgent(self._config, head, state_folder())
        self._scheduler_lacks: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    async def start(self) -> None:
        await self._agent.start()
        gc.freeze()  # what was imported is never garbage, and scanning it delays starts

    async def answer(self, method: str, arguments: Mapping[str, Any]) -> Reply:
        return await answer(RemoteAgent, self, method, arguments)

    async def greet(self, scheduler: Greeting) -> Greeting:
        self._scheduler_lacks = missing_abilities(scheduler.abilities, SCHEDULER_ABILITIES)
        return AGENT_GREETING

    async def attach(self, session: str, log_offsets: dict[AttemptKey, int]) -> Report:
        return self._closed_if_head_is_too_old(await self._agent.attach(session, log_offsets))

    async def poll(self, session: str, wait: float) -> Report:
        return self._closed_if_head_is_too_old(await self._agent.poll(session, wait))

    async def apply(self, session: str, orders: Orders) -> None:
        await self._agent.apply(session, orders)
        await asyncio.sleep(0)  # The starts go first, as Ray's threads would slow them to send the reply.

    async def check_node(self) -> list[Check]:
        return await asyncio.to_thread(check_node, self._config, state_folder())

    def _closed_if_head_is_too_old(self, report: Report) -> Report:
        if not self._scheduler_lacks or report.node is None:
            return report
        lacks = ", ".join(self._scheduler_lacks)
        problem = f"newer than the head, whose rayfleet lacks {lacks}; upgrade the head with `rayfleet up`"
        return replace(report, node=replace(report.node, problem=problem))
