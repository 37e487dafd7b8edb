"""The scheduler as a detached Ray actor, which Ray restarts whenever it dies."""

import asyncio
import gc
import json
import logging
import os
from typing import TYPE_CHECKING, Any

from rayfleet.errors import FleetError, Unavailable
from rayfleet.protocol.wire import describe_error
from rayfleet.storage.files import state_folder
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.ray.cluster import RayCluster
from rayfleet_actors.ray.gateway import RayGateway

if TYPE_CHECKING:
    from rayfleet_actors.head.assembly import Assembly

_RETRY_SECONDS = 5

logger = logging.getLogger(__name__)


class SchedulerActor:
    async def __init__(self, raw_config: dict[str, Any], port: int, token: str) -> None:  # type: ignore[misc]
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        self._assembly: Assembly | None = None
        self._problem: FleetError = Unavailable("The scheduler is starting.")
        self._tried = asyncio.Event()
        self._opening = asyncio.create_task(self._open(FleetConfig.of(raw_config), port, token))

    async def _open(self, config: FleetConfig, port: int, token: str) -> None:
        """Keeps trying: Ray never restarts an actor whose constructor fails, and a disk can be emptied."""
        from rayfleet_actors.head.assembly import assemble  # slow, and of no use to whoever starts us

        while True:
            try:
                state = state_folder()
                gateway = RayGateway(int(os.environ["RAYFLEET_GATEWAY_PORT"]), state)
                self._assembly = await assemble(config, state, RayCluster(config), port, token, gateway)
                gc.freeze()  # what was imported is never garbage, and scanning it delays requests
                return
            except Exception as error:
                logger.exception("The scheduler cannot start")
                known = isinstance(error, FleetError)
                self._problem = Unavailable(str(error) if known else f"The scheduler cannot start: {error!r}")
            finally:
                self._tried.set()
            await self._explain_for_a_while(port)

    async def _explain_for_a_while(self, port: int) -> None:
        status, view = describe_error(self._problem)
        body = json.dumps(view).encode()
        head = f"HTTP/1.1 {status} Unavailable\r\ncontent-type: application/json\r\nconnection: close\r\n"

        async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            await reader.read(2**16)
            writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
            writer.close()

        try:
            server = await asyncio.start_server(answer, "127.0.0.1", port)
        except OSError:
            server = None
        await asyncio.sleep(_RETRY_SECONDS)
        if server:
            server.close()

    async def _opened(self) -> "Assembly":
        await self._tried.wait()
        if self._assembly is None:
            raise self._problem
        return self._assembly

    async def problem(self) -> str | None:
        """Why it could not start, if so."""
        await self._tried.wait()
        return None if self._assembly else str(self._problem)

    async def http(self, *request: Any) -> Any:
        """The API, for callers on other nodes, which cannot reach the head's loopback."""
        await self._tried.wait()
        if self._assembly is None:
            status, view = describe_error(self._problem)
            return status, {"content-type": "application/json"}, json.dumps(view).encode()
        return await self._assembly.api.handle(*request)

    async def call(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """What agents ask of the head."""
        return await getattr((await self._opened()).runtime.blobs, method)(*arguments, **keywords)
