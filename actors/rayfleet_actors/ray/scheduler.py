"""The scheduler as a detached Ray actor, which Ray restarts whenever it dies."""

import gc
import os
from functools import partial
from typing import TYPE_CHECKING, Any

from rayfleet.errors import FleetError
from rayfleet.storage.files import state_folder
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.log_file import keep_log
from rayfleet_actors.protocol.calls import answer
from rayfleet_actors.protocol.messages import Head
from rayfleet_actors.protocol.plain import Reply, reply_with_error
from rayfleet_actors.ray.cluster import RayCluster
from rayfleet_actors.ray.gateway import RayGateway

if TYPE_CHECKING:
    from rayfleet_actors.head.assembly import Assembly


class SchedulerActor:
    """Ray never restarts an actor whose constructor fails, so all that can fail is left to `Startup`."""

    async def __init__(self, raw_config: dict[str, Any], port: int, token: str) -> None:  # type: ignore[misc]
        # The whole head is slow to import, and of no use to the process that only starts this actor.
        from rayfleet_actors.head.startup import Startup

        keep_log(state_folder())
        self._startup = Startup(partial(_assemble, raw_config, port, token), port)

    async def problem(self) -> str | None:
        """Return why the scheduler could not start, if it could not."""
        return await self._startup.problem()

    async def http(self, *request: Any) -> Any:
        """Serve the API to callers on other nodes, which cannot reach the head's loopback."""
        return await self._startup.http(*request)

    async def request(self, method: str, arguments: dict[str, Any]) -> Reply:
        """Answer what an agent asks of the head."""
        try:
            assembly = await self._startup.assembly()
        except FleetError as error:
            return reply_with_error(error)
        return await answer(Head, assembly.runtime.blobs, method, arguments)


async def _assemble(raw_config: dict[str, Any], port: int, token: str) -> "Assembly":
    from rayfleet_actors.head.assembly import assemble

    config = FleetConfig.of(raw_config)
    state = state_folder()
    gateway = RayGateway(int(os.environ["RAYFLEET_GATEWAY_PORT"]), state)
    assembly = await assemble(config, state, RayCluster(config), port, token, gateway)
    gc.freeze()  # what was imported is never garbage, and scanning it delays requests
    return assembly
