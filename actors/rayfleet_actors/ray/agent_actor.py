"""The agent as a Ray actor.

A worker may have an older rayfleet installed than the head. So this class is sent to it whole rather than
by name, and wraps whichever agent it finds there. It may import only what travels with it.
"""

import asyncio
import importlib
import importlib.util
from typing import Any

from rayfleet_actors.protocol.plain import Reply
from rayfleet_actors.ray.first_release import FirstReleaseService
from rayfleet_actors.ray.installed import installed_code


class AgentActor:
    async def __init__(self, config: dict[str, Any]) -> None:  # type: ignore[misc]
        self._settings = config["settings"]
        self._code = installed_code()
        self._service = _installed_service()(config)
        await self._service.start()

    async def request(self, method: str, arguments: dict[str, Any]) -> Reply:
        if method == "is_outdated":
            changed = await asyncio.to_thread(installed_code) != self._code
            return {"value": changed or arguments["settings"] != self._settings}
        reply: Reply = await self._service.answer(method, arguments)
        return reply


def _installed_service() -> Any:
    if importlib.util.find_spec("rayfleet_actors.remote"):  # only the first release has this module
        return FirstReleaseService
    # Later heads look for this name on nodes of this release, so it stays.
    return importlib.import_module("rayfleet_actors.ray.agent").AgentService
