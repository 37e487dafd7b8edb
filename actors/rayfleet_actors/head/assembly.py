"""Puts together all that runs in the scheduler's process."""

import asyncio
import logging
import socket
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from rayfleet.errors import FleetError, Unavailable
from rayfleet_actors.head import publishing, services
from rayfleet_actors.head.api.context import refusal
from rayfleet_actors.head.api.listeners import LOOPBACK, Listeners
from rayfleet_actors.head.api.relay import Relay
from rayfleet_actors.head.api.server import Api
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.pools.kubernetes import assembly as kubernetes
from rayfleet_actors.head.recovery.keeper import Keeper, take_charge
from rayfleet_actors.head.recovery.shipping import Superseded
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.scheduler.cluster import Cluster
from rayfleet_actors.protocol.gateway import GatewayLink, Routes

logger = logging.getLogger(__name__)


class Assembly:
    def __init__(self, runtime: Runtime, all_services: services.Services, api: Api) -> None:
        self.runtime = runtime
        self.services = all_services
        self.api = api
        self.refusal: str | None = None  # once another head has taken over, the answer to everything
        self._keeper: Keeper | None = None
        self._stepping_down: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    def notes(self) -> list[str]:
        """List what whoever has brought this head up should know."""
        return self._keeper.notes() if self._keeper else []

    def follow(self, keeper: Keeper, gateway: GatewayLink, port: int) -> None:
        """Step down as soon as the keeper learns of a successor."""
        self._keeper = keeper
        self._stepping_down = asyncio.create_task(self._step_down(keeper, gateway, port))

    async def _step_down(self, keeper: Keeper, gateway: GatewayLink, port: int) -> None:
        self.refusal = await keeper.superseded()
        await self._close_parts()
        listeners = explaining(self.refusal, port)
        public = self.runtime.config.settings.listen
        try:
            if public and self.runtime.certificate:
                with suppress(FleetError):
                    listeners.bind(public.host, public.port, self.runtime.certificate.server_context())
            await listeners.serve()
            await _withdraw_services(gateway)
            await asyncio.Future()
        finally:
            await listeners.close()

    async def close(self) -> None:
        if self._stepping_down:
            self._stepping_down.cancel()
            await asyncio.wait([self._stepping_down])
        await self._close_parts()

    async def _close_parts(self) -> None:
        async def close() -> None:
            await self.api.close()
            await self.runtime.close()

        self._closing = self._closing or asyncio.create_task(close())
        await asyncio.shield(self._closing)


def explaining(cause: str, port: int) -> Listeners:
    """Take the API's port on loopback, to answer every request there with this cause."""
    response = refusal(Unavailable(cause))
    response.headers["connection"] = "close"
    listeners = Listeners(response)
    with suppress(Unavailable):  # the port itself may be the cause
        listeners.bind(LOOPBACK, port)
    return listeners


async def _withdraw_services(gateway: GatewayLink) -> None:
    """Empty the gateway, which outlives the scheduler and would go on admitting tokens since revoked."""
    try:
        await gateway.sync(Routes(), 0)
    except FleetError as error:
        logger.warning("The gateway may still pass requests on: %s", error)


async def assemble(
    config: FleetConfig,
    state: Path,
    cluster: Cluster,
    port: int,
    token: str,
    gateway: GatewayLink,
    tick_seconds: float = 0.5,
    node_address: str = LOOPBACK,
    machine: str | None = None,
) -> Assembly:
    """Start every part. If one fails, all that was opened is closed, and its error is raised.

    `node_address` is the head's own within the cluster, and `machine` is the cloud's id for it.
    """
    name = f"{machine or socket.gethostname()} at {node_address}"
    try:
        charge = await asyncio.to_thread(take_charge, config, state, name, token)
    except Superseded:
        await _withdraw_services(gateway)
        raise
    async with AsyncExitStack() as on_failure:
        runtime = Runtime(config, state, cluster, token)
        on_failure.push_async_callback(runtime.close)
        keeper = Keeper(runtime, charge) if charge else None
        publishing.start(runtime)  # before any event, so that it misses none
        if keeper:
            keeper.start()
        all_services = services.start(runtime, gateway, kubernetes.start(runtime))
        api = Api(runtime, all_services, token)
        on_failure.push_async_callback(api.close)
        runtime.head.api = Relay(runtime, api).answer
        # Nothing above waits, so no part has acted and no request is answered until all are in place.
        await api.listen(port, node_address)
        runtime.start(tick_seconds)
        on_failure.pop_all()
    assembly = Assembly(runtime, all_services, api)
    if keeper:
        assembly.follow(keeper, gateway, port)
    return assembly
