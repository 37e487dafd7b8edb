"""Turns the copy into an archive, so that a cluster whose head could not be saved still has a history."""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rayfleet.protocol import copies
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.recovery import fetching
from rayfleet_actors.head.store import backup, shutdown
from rayfleet_actors.head.store.catalog import Catalog
from rayfleet_actors.head.store.database import STORE_FILE, Store


class Fetched(NamedTuple):
    at: float  # when the copy was last written
    placed: int | None  # attempts that it has on nodes
    lacks_objects: bool  # some that it names had yet to leave the head's disk


def archive_copy(objects: Objects, archive: Path) -> Fetched | None:
    """Save the copy's store and logs as a final archive. Gives None if there is no copy, or a final one."""
    chain = copies.find_chain(objects)
    if chain is None or chain.final:
        return None
    with tempfile.TemporaryDirectory(dir=archive.parent, prefix=".") as scratch:
        head = Path(scratch)
        fetching.fetch_chain(objects, chain, head)
        fetching.fetch_logs(objects, Logs(head / "logs", sys.maxsize), head / STORE_FILE)
        with closing(Store(head, scratch_of=archive)) as store:
            lacks_objects = bool(Catalog(store).elsewhere(after="", limit=1))
        placed = shutdown.count_placed(head)
        backup.save(head, archive, final=True)
    return Fetched(min(chain.written_at, time.time()), placed, lacks_objects)
