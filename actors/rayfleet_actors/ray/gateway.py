"""The gateway as a Ray actor on the head, which outlives the scheduler and is restarted if it dies."""

import asyncio
import contextlib
import resource
from pathlib import Path
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayfleet.errors import Unavailable
from rayfleet_actors.gateway.server import Gateway
from rayfleet_actors.protocol.calls import Caller, answer
from rayfleet_actors.protocol.gateway import GatewayLink, Routes, Traffic
from rayfleet_actors.protocol.plain import Reply
from rayfleet_actors.ray.frozen import Frozen, unless_frozen
from rayfleet_actors.ray.installed import installed_code
from rayfleet_actors.ray.line import Line, end_named_actor, is_of_first_release

ACTOR_NAME = "gateway"
_ANSWER_SECONDS = 30
_PROBE_SECONDS = 20


class GatewayActor:
    async def __init__(self, port: int, state: str) -> None:  # type: ignore[misc]
        with contextlib.suppress(ValueError):  # each request takes two descriptors
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._code = installed_code()
        self._gateway = Gateway(port, Path(state))
        await self._gateway.start()

    async def code(self) -> str:
        return self._code

    async def request(self, method: str, arguments: dict[str, Any]) -> Reply:
        return await answer(GatewayLink, self._gateway, method, arguments)


class RayGateway:
    """The controller's link to the actor. Its first call starts it, on the caller's node."""

    def __init__(self, port: int, state: Path) -> None:
        self.port = port
        self._state = state
        self._line = Line("The gateway", self._find_or_start)
        self._gateway = cast(GatewayLink, Caller(GatewayLink, self._send))

    async def sync(self, routes: Routes, load_after: float) -> dict[str, Traffic]:
        return await self._gateway.sync(routes, load_after)

    async def news(self, wait: float) -> bool:
        return await self._gateway.news(wait)

    async def _send(self, method: str, arguments: dict[str, Any]) -> Reply:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self._line.send(method, arguments)
        except ray.exceptions.RayTaskError as error:
            raise Unavailable(str(error.cause)) from error
        except TimeoutError as error:
            self._line.hang_up()  # finding it again tells whether it is frozen
            raise Unavailable("The gateway is restarting.") from error

    def _find_or_start(self) -> Any:
        """Return a gateway that runs the installed code. An older one, or a frozen one, is replaced."""
        actor = self._named_actor()
        if is_of_first_release(actor) or _code_of(actor) != installed_code():
            end_named_actor(ACTOR_NAME)
            return self._named_actor()
        return actor

    def _named_actor(self) -> Any:
        options = {
            "name": ACTOR_NAME,
            "get_if_exists": True,
            "lifetime": "detached",
            "max_restarts": -1,
            "num_cpus": 0,
            "enable_task_events": False,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=False
            ),
        }
        return ray.remote(GatewayActor).options(**options).remote(self.port, str(self._state))


def _code_of(actor: Any) -> str | None:
    """Give None for one that is frozen. Blocks."""

    async def ask() -> str:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return str(await actor.code.remote())
        except ray.exceptions.ActorUnavailableError as error:
            raise Unavailable("The gateway is not answering.") from error

    try:
        return asyncio.run(unless_frozen(actor, ask, _PROBE_SECONDS))
    except Frozen:
        return None
