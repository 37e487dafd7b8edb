"""The origin of an input that is given by URL. It loads an HTTP client, so it is imported late."""

import threading
from collections.abc import Callable
from functools import partial

from rayfleet_actors.agent.inputs import trees
from rayfleet_actors.agent.inputs.entries import Entry
from rayfleet_actors.agent.inputs.origins import Cached, Plan
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.urls.filling import Source, fetch_source, list_source
from rayfleet_actors.agent.workspace.disks import Disk
from rayfleet_actors.protocol.messages import Head


class UrlOrigin:
    def __init__(self, url: str, env: dict[str, str], head: Head) -> None:
        self._url = url
        self._source = Source(url, env, head)

    async def entry_on(self, disk: Disk) -> Entry:
        # Listed for every attempt, which also proves that this action may read what is cached.
        self._listing = await on_own_thread(partial(list_source, self._source))
        return Entry.of(disk, self._url, self._listing.version)

    async def plan(self, entry: Entry, others: Cached) -> Plan:
        versions = [
            (other, facts) for other, facts in others if facts.key == self._url and other.is_beside(entry)
        ]
        return await on_own_thread(partial(self._plan, entry, versions[:1]))

    def _plan(self, entry: Entry, earlier: Cached, _: threading.Event) -> Plan:
        listing = self._listing
        missing = max(0, listing.size - trees.bytes_on_disk(entry.data))
        donors = [other for other, facts in earlier if other.is_intact(facts)]
        return Plan(listing.size, len(listing.files), missing, donors)

    async def fill(self, entry: Entry, donors: list[Entry], progress: Callable[[int], None]) -> None:
        earlier = donors[0].data if donors else None
        fetch = partial(fetch_source, earlier=earlier, progress=progress)
        await on_own_thread(partial(fetch, self._source, self._listing, entry.data))
