"""Follows the objects of one kind: list, watch from there, and list again when the watch has expired."""

import asyncio
import json
from collections.abc import Callable
from contextlib import aclosing

from rayfleet.errors import FleetError
from rayfleet_actors.head.pools.kubernetes.api import Api, Kind, Object, Refused, failure

WATCH_SECONDS = 60
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 8


class Mirror:
    def __init__(
        self,
        api: Api,
        kind: Kind,
        selector: str,
        on_object: Callable[[Object, bool], None],  # the flag says that it is gone
        on_health: Callable[[], None],
    ) -> None:
        self._api, self._kind, self._selector = api, kind, selector
        self._on_object, self._on_health = on_object, on_health
        self._known: dict[str, Object] = {}
        self._listing = self.has_listed = False
        self.problem: str | None = None

    async def run(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            try:
                version = await self._list()
                while True:
                    version, pause = await self._watch(version), _FIRST_PAUSE
                    await asyncio.sleep(pause)  # a proxy may end every watch at once
            except FleetError as error:
                # A watch that broke or expired is no problem until listing fails too.
                if self._listing or (isinstance(error, Refused) and error.status != 410):
                    self._report(str(error))
                pause = min(2 * pause, _LONGEST_PAUSE) if self.problem else _FIRST_PAUSE
            await asyncio.sleep(pause)

    async def _list(self) -> str:
        self._listing = True
        objects, version = await self._api.snapshot(self._kind, labelSelector=self._selector)
        self._listing = False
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
                for event in map(json.loads, lines):
                    found = event["object"]
                    if event["type"] == "ERROR":
                        raise failure(found["code"], found["message"])
                    version = found["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._note(found, gone=event["type"] == "DELETED")
        return version

    def _note(self, found: Object, gone: bool) -> None:
        found["metadata"].pop("managedFields", None)  # the larger half of it, and of no use here
        self._known[found["metadata"]["uid"]] = found
        if gone:
            del self._known[found["metadata"]["uid"]]
        self._on_object(found, gone)

    def _report(self, problem: str | None) -> None:
        self.problem = problem
        self._on_health()
