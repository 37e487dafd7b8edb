"""The gateway as a Ray actor on the head, which outlives the scheduler and is restarted if it dies."""

import asyncio
import contextlib
import resource
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayfleet.errors import Unavailable
from rayfleet_actors.gateway.server import Gateway
from rayfleet_actors.protocol.gateway import Routes, Traffic

ACTOR_NAME = "gateway"
_ANSWER_SECONDS = 30


class GatewayActor:
    async def __init__(self, port: int, state: Path) -> None:  # type: ignore[misc]
        with contextlib.suppress(ValueError):  # each request takes two descriptors
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._gateway = Gateway(port, state)
        await self._gateway.start()

    async def sync(self, routes: Routes, load_after: float) -> dict[str, Traffic]:
        return await self._gateway.sync(routes, load_after)

    async def news(self, wait: float) -> bool:
        return await self._gateway.news(wait)


class RayGateway:
    """The controller's link to the actor. Its first call starts it, on the caller's node."""

    def __init__(self, port: int, state: Path) -> None:
        self.port = port
        self._state = state
        self._actor: Any = None
        self._finding = asyncio.Lock()

    async def sync(self, routes: Routes, load_after: float) -> dict[str, Traffic]:
        traffic: dict[str, Traffic] = await self._call("sync", routes, load_after)
        return traffic

    async def news(self, wait: float) -> bool:
        return bool(await self._call("news", wait))

    async def _call(self, method: str, *arguments: object) -> Any:
        try:
            async with self._finding:
                self._actor = actor = self._actor or await asyncio.to_thread(self._find_or_start)
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await getattr(actor, method).remote(*arguments)
        except ray.exceptions.RayTaskError as error:
            raise Unavailable(str(error.cause)) from error
        except (ray.exceptions.RayError, TimeoutError) as error:
            self._actor = None
            raise Unavailable("The gateway is restarting.") from error

    def _find_or_start(self) -> Any:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        return (
            ray.remote(GatewayActor)
            .options(
                name=ACTOR_NAME,
                get_if_exists=True,
                lifetime="detached",
                max_restarts=-1,
                num_cpus=0,
                scheduling_strategy=here,
                enable_task_events=False,
            )
            .remote(self.port, self._state)
        )
