"""The cluster's storage, as a client reaches it: the API gives signed URLs, and the bytes go to those."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from rayfleet.client.http import HttpTransport
from rayfleet.client.session import Session, Transport, Unreachable
from rayfleet.errors import FleetError
from rayfleet.storage.repository import Source
from rayfleet.storage.signed import SignedRepository

_RENEW_EVERY = 120.0  # the head keeps a tree for ten minutes after it was last asked for
_SILENCE_SECONDS = 120.0


@contextmanager
def open_repository(session: Session) -> Iterator[SignedRepository]:
    way = session.transport
    # The head hands a connection to its file server for good, so the API's connections are not lent.
    files = HttpTransport(way.locator) if isinstance(way, HttpTransport) else way
    with (
        httpx.Client(base_url="http://head", transport=_ToTheHead(files), trust_env=False) as head,
        SignedRepository(_Desk(session), head=lambda: head) as repository,
    ):
        yield repository


@contextmanager
def keeping(source: Source) -> Iterator[list[str]]:
    """Keep from collection, until the block ends, the trees that are put in the list."""
    trees: list[str] = []
    done = threading.Event()

    def renew() -> None:
        while not done.wait(_RENEW_EVERY):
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


class _ToTheHead(httpx.BaseTransport):
    """Reaches the file server as the API is reached: by a tunnel, with a pinned certificate, or through Ray."""

    def __init__(self, way: Transport) -> None:
        self._way = way

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        headers = {"range": request.headers["range"]} if "range" in request.headers else {}
        target = request.url.raw_path.decode()
        try:
            reply = self._way.send(request.method, target, headers, request.read(), _SILENCE_SECONDS)
        except Unreachable as failure:
            raise httpx.NetworkError(str(failure).rstrip(".")) from None
        return httpx.Response(reply.status, content=reply.body)

    def close(self) -> None:
        self._way.close()
