"""The scheduler as a detached Ray actor, which Ray restarts whenever it dies.

To call a named actor, Ray loads its class in the caller's process, where another release may be installed.
So this class is sent whole rather than by name, and imports the scheduler only once it runs on the head.
"""

from typing import Any


class SchedulerActor:
    async def __init__(self, raw_config: dict[str, Any], port: int, token: str) -> None:  # type: ignore[misc]
        from rayfleet_actors.ray.scheduler import SchedulerService

        self._service = SchedulerService(raw_config, port, token)

    async def problem(self) -> str | None:
        """Return why the scheduler could not start, if it could not."""
        return await self._service.startup.problem()

    async def notes(self) -> list[str]:
        """Return what whoever has brought the head up should know, such as the age of a restored copy."""
        return (await self._service.startup.assembly()).notes()

    async def http(self, *request: Any) -> Any:
        """Serve the API to callers on other nodes, which cannot reach the head's loopback."""
        return await self._service.startup.http(*request)

    async def request(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Answer what an agent asks of the head."""
        return await self._service.answer(method, arguments)
