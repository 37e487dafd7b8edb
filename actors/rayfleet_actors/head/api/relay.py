"""Answers what actions ask of the API through their nodes' agents."""

import asyncio
from contextlib import suppress

from rayfleet.errors import FleetError, NotFound, Unauthorized
from rayfleet.protocol.relay import OWN_TOKEN_HEADER
from rayfleet_actors.head.api.context import refusal
from rayfleet_actors.head.api.server import Answer, Api, RequestBody
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.protocol.messages import AttemptKey

_HOLD_SECONDS = 5


class Relay:
    """The agent vouches for the attempt. Whether that may still ask, and as whom, is decided each time."""

    def __init__(self, runtime: Runtime, api: Api) -> None:
        self._runtime = runtime
        self._api = api

    async def answer(
        self, key: AttemptKey, method: str, target: str, headers: dict[str, str], body: bytes
    ) -> Answer:
        try:
            user = self._user_of(key)
            if token := headers.get(OWN_TOKEN_HEADER):
                return await self._ask(token, method, target, headers, body)
            with self._runtime.tokens.lent(user) as token:
                return await self._ask(token, method, target, headers, body)
        except FleetError as error:
            response = refusal(error)
            return response.status_code, {"content-type": "application/json"}, bytes(response.body)

    def _user_of(self, key: AttemptKey) -> str | None:
        with suppress(NotFound):
            view = self._runtime.scheduler.action(key.action)
            if (view["id"], view["attempt"]) == key and view["state"] in ("starting", "running"):
                return view["user"]
        raise Unauthorized(f"Attempt {key.number} of {key.action} is over, and may no longer connect.")

    async def _ask(
        self, token: str, method: str, target: str, headers: dict[str, str], body: bytes
    ) -> Answer:
        sent: RequestBody = body
        if target.partition("?")[0].endswith("/hold"):
            # Nothing would tell that a lease's owner has hung up, so it has to ask again and again.
            sent = [asyncio.ensure_future(asyncio.sleep(_HOLD_SECONDS))]
        return await self._api.handle(method, target, headers | {"authorization": f"Bearer {token}"}, sent)
