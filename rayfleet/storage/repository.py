"""Where trees are sent to and fetched from. Every call blocks, and may be made from several threads."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

MOST_IN_CALL = 1000  # objects, in one call of a desk
RENEW_SECONDS = 240.0  # a transfer names its objects this often, so that the head does not collect them
FILES_PATH = "/files/"  # of the file server's URLs
FILES_PROTOCOL = "rayfleet-files"  # the ALPN name by which a connection over TLS asks for the file server


class Source(Protocol):
    """A place from which trees can be fetched."""

    def find(self, tree: str) -> str | None:
        """Name the object that is the tree's manifest, or give None. The tree then stays for a while."""

    def get(self, object: str, offset: int = 0, size: int | None = None) -> bytes:
        """Read an object, or a part of it. Raises NotFound if it is not there."""


@runtime_checkable
class Expecting(Protocol):
    """A source that works better if it is told what is coming."""

    def expect(self, objects: Sequence[str]) -> None:
        """Learn which objects are about to be read, in their order."""


class Repository(Source, Protocol):
    """A place that also takes trees."""

    def missing(self, sizes: Mapping[str, int]) -> set[str]:
        """Announce objects, and learn which of them must be sent. Raises NoRoom if they would not fit."""

    def put(self, object: str, data: bytes) -> None:
        """Send an object that was announced."""

    def commit(self, manifest: str) -> None:
        """Make a tree of this manifest. Raises Conflict if an object that it names is not there."""


class Desk(Protocol):
    """The head's side of a transfer whose bytes travel by signed URLs."""

    def find_tree(self, tree: str) -> str | None:
        """As `Source.find`."""

    def offer_objects(self, sizes: Mapping[str, int]) -> dict[str, str]:
        """As `Repository.missing`, with a URL to PUT each missing object to."""

    def locate_objects(self, objects: Sequence[str]) -> dict[str, str]:
        """Give a URL to GET each object from, whole or by a range. Raises NotFound if one is not there.

        An object that is asked for alone is first looked for, in case something else has deleted it.
        """

    def commit_tree(self, manifest: str) -> None:
        """As `Repository.commit`."""
