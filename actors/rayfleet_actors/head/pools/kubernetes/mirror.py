"""Follows the objects of one kind: list, watch from there, and list again when the watch has expired."""

import asyncio
import json
from collections.abc import Callable
from contextlib import aclosing

from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from rayfleet.errors import FleetError
from rayfleet_actors.head.pools.kubernetes.api import Api, Kind, Object, Refused, failure

WATCH_SECONDS = 60
_BETWEEN_WATCHES = 0.25  # a proxy may end every watch at once
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 8
_EXPIRED = 410


class Mirror:
    def __init__(
        self,
        api: Api,
        kind: Kind,
        selector: str,
        on_object: Callable[[Object, bool], None],  # the flag says that it is gone
        on_health: Callable[[], None],
    ) -> None:
        self.has_listed = False
        self.problem: str | None = None
        self._api = api
        self._kind = kind
        self._selector = selector
        self._on_object = on_object
        self._on_health = on_health
        self._known: dict[str, Object] = {}

    async def run(self) -> None:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(FleetError), wait=wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE)
        )
        while True:
            await retrying(self._list_and_watch)
            await asyncio.sleep(_BETWEEN_WATCHES)

    async def _list_and_watch(self) -> None:
        try:
            await self._watch_until_broken(await self._list())
        except FleetError as error:
            self._report(str(error))
            raise

    async def _watch_until_broken(self, version: str) -> None:
        """Watch on, and raise only a refusal. A broken or expired watch is no problem if listing works."""
        try:
            while True:
                version = await self._watch(version)
                await asyncio.sleep(_BETWEEN_WATCHES)
        except FleetError as error:
            if isinstance(error, Refused) and error.status != _EXPIRED:
                raise

    async def _list(self) -> str:
        objects, version = await self._api.snapshot(self._kind, labelSelector=self._selector)
        for uid in self._known.keys() - {each["metadata"]["uid"] for each in objects}:
            self._note(self._known[uid], gone=True)
        for each in objects:
            self._note(each, gone=False)
        self.has_listed = True
        self._report(None)
        return version

    async def _watch(self, version: str) -> str:
        query = {
            "watch": "true",
            "labelSelector": self._selector,
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_SECONDS),
        }
        rest = b""
        async with aclosing(self._api.stream(self._kind, "", query, WATCH_SECONDS + 15)) as stream:
            async for data in stream:
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    version = self._take(json.loads(line))
        return version

    def _take(self, event: Object) -> str:
        """Take in one event of a watch, and give the version from which to go on."""
        found = event["object"]
        if event["type"] == "ERROR":
            raise failure(found["code"], found["message"])
        if event["type"] != "BOOKMARK":
            self._note(found, gone=event["type"] == "DELETED")
        return str(found["metadata"]["resourceVersion"])

    def _note(self, found: Object, gone: bool) -> None:
        found["metadata"].pop("managedFields", None)  # the larger half of it, and of no use here
        self._known[found["metadata"]["uid"]] = found
        if gone:
            del self._known[found["metadata"]["uid"]]
        self._on_object(found, gone)

    def _report(self, problem: str | None) -> None:
        self.problem = problem
        self._on_health()
