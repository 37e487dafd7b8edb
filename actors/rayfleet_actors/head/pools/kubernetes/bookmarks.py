"""What the store keeps of an attempt on Kubernetes, beside what its Job records."""

import logging
from dataclasses import dataclass

from rayfleet.storage.versions import Format
from rayfleet_actors.head.pools.kubernetes.causes import Ending
from rayfleet_actors.head.pools.kubernetes.logs import Cursor
from rayfleet_actors.head.store.database import Shelf
from rayfleet_actors.head.stored import Reader, Unreadable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Bookmark:
    offset: int  # how much of its log is on the head
    cursor: Cursor  # the same place, as the kubelet knows it
    verdict: Ending | None  # why we are ending it


AT_THE_START = Bookmark(0, Cursor(), None)
_FORMAT = Format("bookmark")
_READER = Reader(_FORMAT, Bookmark)


class Bookmarks:
    """The bookmarks of all attempts, by the names of their Jobs."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def jobs(self) -> list[str]:
        return self._shelf.keys()

    def get(self, job: str) -> Bookmark:
        """Give a Job's bookmark. Without a readable one, its log is read again from the start."""
        stored = self._shelf.get(job)
        if stored is None:
            return AT_THE_START
        try:
            return _READER.load(stored, f"of the Job {job}")
        except Unreadable as error:
            logger.error("%s", error)
            return AT_THE_START

    def put(self, job: str, bookmark: Bookmark) -> None:
        self._shelf.put(job, _FORMAT.stamp(vars(bookmark)))

    def delete(self, job: str) -> None:
        self._shelf.delete(job)

    def has(self, job: str) -> bool:
        return self._shelf.get(job) is not None
