"""The agent as a Ray actor, and the two proxies through which it and the scheduler call each other."""

import asyncio
from typing import Any

import ray

from rayfleet.errors import FleetError, Unavailable
from rayfleet.protocol.catalog import NAMESPACE, SCHEDULER_ACTOR
from rayfleet.storage.files import state_folder
from rayfleet_actors.agent.checks import check_node
from rayfleet_actors.agent.node import NodeAgent
from rayfleet_actors.protocol.messages import AgentConfig


class Proxy:
    """Turns `await proxy.method(...)` into a call of an actor's `call`, and Ray's errors into ours."""

    def __init__(self, name: str, handle: Any = None) -> None:
        self._name = name
        self._handle = handle

    def kill(self) -> None:
        ray.kill(self._handle)

    def __getattr__(self, method: str) -> Any:
        async def call(*arguments: object, **keywords: object) -> Any:
            try:
                if self._handle is None:
                    self._handle = await asyncio.to_thread(ray.get_actor, self._name, NAMESPACE)
                return await self._handle.call.remote(method, arguments, keywords)
            except ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, FleetError) else error from None
            except (ray.exceptions.RayError, ValueError) as error:
                self._handle = None  # `ray up` replaces the scheduler by a namesake
                raise Unavailable(
                    f"The actor {self._name} is not answering; it may be restarting."
                ) from error

        return call


class AgentActor:
    async def __init__(self, config: AgentConfig) -> None:  # type: ignore[misc]
        self._config = config
        self._agent = NodeAgent(config, Proxy(SCHEDULER_ACTOR), state_folder())
        await self._agent.start()

    async def call(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if method == "config":
            return self._config
        if method == "check_node":
            return await asyncio.to_thread(check_node, self._config, state_folder())
        return await getattr(self._agent, method)(*arguments, **keywords)
