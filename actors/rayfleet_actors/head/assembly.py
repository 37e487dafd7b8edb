"""Puts together all that runs in the scheduler's process."""

from dataclasses import dataclass
from pathlib import Path

from rayfleet_actors.head import publishing, services
from rayfleet_actors.head.api.server import Api, serve
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.pools import kubernetes
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.scheduler.cluster import Cluster
from rayfleet_actors.protocol.gateway import GatewayLink


@dataclass(frozen=True)
class Assembly:
    runtime: Runtime
    api: Api

    async def close(self) -> None:
        await self.api.close()
        await self.runtime.close()


async def assemble(
    config: FleetConfig,
    state: Path,
    cluster: Cluster,
    port: int,
    token: str,
    gateway: GatewayLink,
    tick_seconds: float = 0.5,
) -> Assembly:
    runtime = Runtime(config, state, cluster, tick_seconds)
    try:
        publishing.start(runtime)  # first, so that it misses no event
        api = await serve(runtime, port, token)
        runtime.services = services.start(runtime, gateway, kubernetes.start(runtime))
    except BaseException:
        await runtime.close()
        raise
    runtime.start()
    return Assembly(runtime, api)
