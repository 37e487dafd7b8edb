"""Puts together all that runs in the scheduler's process."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from rayfleet_actors.head import publishing, services
from rayfleet_actors.head.api.server import Api
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.pools.kubernetes import assembly as kubernetes
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.scheduler.cluster import Cluster
from rayfleet_actors.protocol.gateway import GatewayLink


@dataclass(frozen=True)
class Assembly:
    runtime: Runtime
    services: services.Services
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
    """Start every part. If one fails, all that was opened is closed, and its error is raised."""
    async with AsyncExitStack() as on_failure:
        runtime = Runtime(config, state, cluster, token)
        on_failure.push_async_callback(runtime.close)
        publishing.start(runtime)  # first, so that it misses no event
        all_services = services.start(runtime, gateway, kubernetes.start(runtime))
        api = Api(runtime, all_services, token)
        on_failure.push_async_callback(api.close)
        # Nothing above waits, so no part has acted and no request is answered until all are in place.
        await api.listen(port)
        runtime.start(tick_seconds)
        on_failure.pop_all()
    return Assembly(runtime, all_services, api)
