"""The head behind the scheduler's actor, joined to Ray's claims, agents and gateway."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import ray

from rayfleet.errors import FleetError
from rayfleet.protocol.catalog import NODE_ID_LABEL
from rayfleet.storage.files import state_folder
from rayfleet_actors.head.assembly import Assembly, assemble
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.log_file import keep_log
from rayfleet_actors.head.short_collections import keep_collections_short
from rayfleet_actors.head.startup import Startup
from rayfleet_actors.protocol.calls import answer
from rayfleet_actors.protocol.messages import Head
from rayfleet_actors.protocol.plain import Reply, reply_with_error
from rayfleet_actors.ray.calls import RayCalls
from rayfleet_actors.ray.cluster import RayCluster
from rayfleet_actors.ray.gateway import RayGateway


class SchedulerService:
    """Ray never restarts an actor whose constructor fails, so all that can fail is left to `Startup`."""

    def __init__(self, raw_config: dict[str, Any], port: int, token: str) -> None:
        keep_log(state_folder())
        self.startup = Startup(partial(_assemble, raw_config, port, token), port)

    async def answer(self, method: str, arguments: Mapping[str, Any]) -> Reply:
        try:
            assembly = await self.startup.assembly()
        except FleetError as error:
            return reply_with_error(error)
        return await answer(Head, assembly.runtime.head, method, arguments)


async def _assemble(raw_config: dict[str, Any], port: int, token: str) -> Assembly:
    config = FleetConfig.of(raw_config)
    state = state_folder()
    gateway = RayGateway(int(os.environ["RAYFLEET_GATEWAY_PORT"]), state)
    assembly = await assemble(
        config,
        state,
        RayCluster(RayCalls(config)),
        port,
        token,
        gateway,
        node_address=ray.util.get_node_ip_address(),
        machine=ray.get_runtime_context().get_node_labels().get(NODE_ID_LABEL),
    )
    keep_collections_short()
    return assembly
