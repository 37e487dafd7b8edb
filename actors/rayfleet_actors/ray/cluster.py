"""Gives the scheduler its claims and its agents. Ray's calls block, so each runs in a thread."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import ray

from rayfleet.errors import Unavailable
from rayfleet_actors.head.claims import Claims, agent_name
from rayfleet_actors.head.scheduler.cluster import AgentWish, ClaimWish, ClusterView
from rayfleet_actors.protocol.calls import Caller
from rayfleet_actors.protocol.checks import Check
from rayfleet_actors.protocol.messages import Agent, Head, RemoteAgent
from rayfleet_actors.protocol.versions import SCHEDULER_GREETING
from rayfleet_actors.ray.calls import RayCalls
from rayfleet_actors.ray.frozen import Frozen, unless_frozen
from rayfleet_actors.ray.line import Line

_GREETING_SECONDS = 30

logger = logging.getLogger(__name__)


class RayCluster:
    def __init__(self, calls: RayCalls, greeting_seconds: float = _GREETING_SECONDS) -> None:
        self._calls = calls
        self._claims = Claims(calls)
        self._greeting_seconds = greeting_seconds

    async def reconcile(self, claims: Mapping[str, ClaimWish]) -> ClusterView:
        return await asyncio.to_thread(self._claims.reconcile, claims)

    async def agent(self, wish: AgentWish, head: Head) -> Agent:
        node = wish.config.node_id
        name = agent_name(node, wish.claim.id)
        actor = await asyncio.to_thread(self._calls.find_or_start_agent, name, wish)
        line = Line(f"The agent of {node}", partial(ray.get_actor, name), actor)
        agent = cast(RemoteAgent, Caller(RemoteAgent, line.send))
        if cause := await self._cause_to_replace(actor, agent, wish):
            logger.warning("Replacing the agent of node %s, as %s", node, cause)
            await line.end_actor()
            raise Unavailable(f"The agent of {node} is being replaced.")
        greeting = await agent.greet(SCHEDULER_GREETING)
        abilities = ", ".join(greeting.abilities)
        logger.info("The agent of node %s speaks protocol %d, with %s", node, greeting.protocol, abilities)
        return agent

    async def _cause_to_replace(self, actor: Any, agent: RemoteAgent, wish: AgentWish) -> str | None:
        try:
            is_outdated = await unless_frozen(
                actor, partial(agent.is_outdated, wish.config.settings), self._greeting_seconds
            )
        except Frozen:
            return f"it has been silent for {self._greeting_seconds:g} s"
        return "its settings or its node's code have changed" if is_outdated else None

    async def check_node(self, agent: Agent) -> list[Check]:
        return await cast(RemoteAgent, agent).check_node()
