"""The cluster's storage, as a client reaches it: the API gives signed URLs, and the bytes go to those."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from rayfleet.client.http import HttpTransport
from rayfleet.client.session import Reply, Session, Unreachable
from rayfleet.errors import FleetError, Unavailable
from rayfleet.storage.repository import RENEW_SECONDS, Source
from rayfleet.storage.signed import SignedRepository


@contextmanager
def open_repository(session: Session) -> Iterator[SignedRepository]:
    way = session.transport
    # Through Ray, URLs come with their host. Otherwise the file server is reached as the API is.
    files = HttpTransport(way.locator, for_files=True) if isinstance(way, HttpTransport) else None
    head = partial(_send, files) if files else None
    try:
        with SignedRepository(_Desk(session), head=head) as repository:
            yield repository
    finally:
        if files:
            files.close()


def _send(
    files: HttpTransport, method: str, target: str, headers: dict[str, str], body: bytes, timeout: float
) -> Reply:
    try:
        return files.send(method, target, headers, body, timeout)
    except Unreachable as failure:
        raise Unavailable(str(failure)) from None


@contextmanager
def keeping(source: Source) -> Iterator[list[str]]:
    """Keep from collection, until the block ends, the trees that are put in the list."""
    trees: list[str] = []
    done = threading.Event()

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            for tree in list(trees):
                with suppress(FleetError):  # the transfer itself reports an outage
                    source.find(tree)

    threading.Thread(target=renew, name="keeping", daemon=True).start()
    try:
        yield trees
    finally:
        done.set()


class _Desk:
    def __init__(self, session: Session) -> None:
        self._session = session

    def find_tree(self, tree: str) -> str | None:
        manifest: str | None = self._ask("GET", f"/v1/trees/{tree}")["manifest"]
        return manifest

    def offer_objects(self, sizes: Mapping[str, int]) -> dict[str, str]:
        return dict(self._ask("POST", "/v1/objects/offer", {"sizes": sizes})["urls"])

    def locate_objects(self, objects: Sequence[str]) -> dict[str, str]:
        return dict(self._ask("POST", "/v1/objects/locate", {"objects": objects})["urls"])

    def commit_tree(self, manifest: str) -> None:
        self._ask("POST", "/v1/trees", {"manifest": manifest})

    def _ask(self, method: str, path: str, body: object = None) -> Any:
        return self._session.json(method, path, body, patience=0)  # the repository rides out outages
