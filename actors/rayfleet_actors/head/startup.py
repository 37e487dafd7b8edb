"""Keeps trying to start the scheduler, and meanwhile tells every caller why it cannot."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

from tenacity import AsyncRetrying, wait_fixed

from rayfleet.errors import FleetError, Unavailable
from rayfleet_actors.head.api.context import refusal
from rayfleet_actors.head.api.server import Answer, RequestBody
from rayfleet_actors.head.assembly import Assembly, explaining

_RETRY_SECONDS = 5

logger = logging.getLogger(__name__)


class Startup:
    """Calls `assemble` in the background until it succeeds. Make it on the loop that is to run the scheduler.

    It never gives up, as most causes pass or can be mended on the head: a disk can be emptied.
    """

    def __init__(self, assemble: Callable[[], Awaitable[Assembly]], port: int) -> None:
        self._assemble = assemble
        self._port = port
        self._assembly: Assembly | None = None
        self._cause = "The scheduler is starting."
        self._tried = asyncio.Event()
        self._trying = asyncio.create_task(self._keep_trying())

    async def problem(self) -> str | None:
        """Say why the scheduler cannot start, or None if it runs. Waits for the first try."""
        await self._tried.wait()
        return self._assembly.refusal if self._assembly else self._cause

    async def assembly(self) -> Assembly:
        """Give the running scheduler, or raise Unavailable with the cause. Waits for the first try."""
        if problem := await self.problem():
            raise Unavailable(problem)
        assert self._assembly
        return self._assembly

    async def http(self, method: str, target: str, headers: Mapping[str, str], body: RequestBody) -> Answer:
        """Answer a request of the API for a caller that cannot reach the head's loopback."""
        try:
            assembly = await self.assembly()
        except Unavailable as error:
            response = refusal(error)
            return response.status_code, {"content-type": "application/json"}, bytes(response.body)
        return await assembly.api.handle(method, target, headers, body)

    async def close(self) -> None:
        """Stop trying, and close the scheduler if it runs."""
        self._trying.cancel()
        await asyncio.wait([self._trying])
        if self._assembly:
            await self._assembly.close()

    async def _keep_trying(self) -> None:
        await AsyncRetrying(wait=wait_fixed(_RETRY_SECONDS), sleep=self._explain_for)(self._try_once)

    async def _try_once(self) -> None:
        try:
            self._assembly = await self._assemble()
        except Exception as error:
            is_worded = isinstance(error, FleetError)
            cause = str(error) if is_worded else f"The scheduler cannot start: {error!r}"
            if cause != self._cause:
                logger.exception("The scheduler cannot start")
            self._cause = cause
            raise
        finally:
            self._tried.set()

    async def _explain_for(self, seconds: float) -> None:
        """Answer every request on the API's port with the cause, and free the port for the next try."""
        listeners = explaining(self._cause, self._port)
        try:
            await listeners.serve()
            await asyncio.sleep(seconds)
        finally:
            await listeners.close()
