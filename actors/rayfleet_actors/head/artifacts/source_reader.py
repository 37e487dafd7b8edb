"""Reads users' sources with the action's keys or the head's. Calls block, and any thread may make them."""

import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice

from rayfleet.errors import FleetError, InvalidInput, NotFound, Unavailable
from rayfleet.specs.storage import StorageSettings
from rayfleet.storage import sources, web
from rayfleet.storage.bucket_objects import BucketObjects, Forbidden, NoSuchBucket
from rayfleet.storage.connections import Access
from rayfleet.storage.keys import own_variables
from rayfleet.storage.objects import Listed
from rayfleet.storage.opening import access_to, open_bucket
from rayfleet.storage.sources import BucketSource
from rayfleet_actors.protocol.messages import CHUNK_BYTES
from rayfleet_actors.protocol.sources import RemoteFile, SourcePage

PAGE_FILES = 1000
_MOST_LISTINGS = 256  # that nodes have begun and not finished
_PATIENCE = 10
_KEYS = {"s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", "gs": "GOOGLE_SERVICE_ACCOUNT_KEY"}

_Variables = tuple[tuple[str, str], ...]


class SourceReader:
    def __init__(self, storage: StorageSettings | None, cluster: str) -> None:
        self._storage = storage
        self._cluster = cluster
        self._own_folder = _own_folder(storage, cluster) if storage else None
        self._listings: dict[str, Iterator[Listed]] = {}
        self._lock = threading.Lock()
        self._buckets = lru_cache(64)(self._open_bucket)
        self._sources = lru_cache(1024)(self._open_source)

    def measure(self, url: str, keys: Mapping[str, str], count_until: float) -> int:
        """Count a source's bytes, as far as there is time. Raises Unavailable if a later try may tell."""
        if url.lower().startswith("http"):
            return _measure_link(url)
        size = 0
        try:
            for file in self._source(url, keys).files():
                size += file.size
                if time.monotonic() > count_until:
                    break
        except NoSuchBucket as error:
            raise NotFound(str(error)) from None
        return size

    def page(self, url: str, keys: Mapping[str, str], cursor: str | None) -> SourcePage:
        """Give a page. A listing stays open between pages, as services differ in the order of their keys."""
        with self._lock:
            listing = self._listings.pop(cursor, None) if cursor else None
        if cursor and listing is None:
            raise Unavailable(f"The listing of {url} was interrupted.")
        listing = listing or self._source(url, keys).files()
        files = [RemoteFile(*found) for found in islice(listing, PAGE_FILES)]
        if len(files) < PAGE_FILES:
            return SourcePage(files)
        cursor = secrets.token_hex(16)
        with self._lock:
            self._listings[cursor] = listing
            if len(self._listings) > _MOST_LISTINGS:
                del self._listings[next(iter(self._listings))]
        return SourcePage(files, cursor)

    def sign(self, url: str, keys: Mapping[str, str], names: list[str]) -> list[str] | None:
        return self._source(url, keys).sign(names)

    def read(self, url: str, keys: Mapping[str, str], file: RemoteFile, offset: int, size: int) -> bytes:
        return self._source(url, keys).read(file.name, file.version, offset, min(size, CHUNK_BYTES))

    def _source(self, url: str, keys: Mapping[str, str]) -> BucketSource:
        return self._sources(url, tuple(sorted(own_variables(url, keys).items())))

    def _open_source(self, url: str, own: _Variables) -> BucketSource:
        bucket, key = sources.split(url)
        self._keep_out_of_own_folder(url, f"{bucket}/{key.strip('/')}".rstrip("/") + "/")
        return BucketSource(url, *self._buckets(bucket, own))

    def _keep_out_of_own_folder(self, url: str, folder: str) -> None:
        """The head's credentials open everyone's outputs and its own store, which no action may read."""
        own = self._own_folder
        if own and (folder.startswith(own) or own.startswith(folder)):
            raise InvalidInput(
                f"{url} overlaps {own}, where the fleet keeps its own data; name a folder beside it, "
                "or use action:NAME for an action's outputs"
            )

    def _open_bucket(self, bucket: str, own: _Variables) -> tuple[BucketObjects | None, BucketObjects]:
        usual, is_direct = self._usual_access(bucket)
        signed_in, public = sources.ways_in(dict(own), usual)
        is_direct = is_direct or public.endpoint != usual.endpoint
        advice = f"Give the head access to it, or give the action {_KEYS[bucket[:2]]} as secrets."
        return (
            open_bucket(bucket, signed_in, direct=is_direct, advice=advice) if signed_in else None,
            open_bucket(bucket, public, direct=is_direct, advice=advice),
        )

    def _usual_access(self, bucket: str) -> tuple[Access, bool]:
        """Reach a bucket as `fleet.storage` is reached, if it is of that kind. Say whether nodes can too."""
        storage = self._storage
        if storage is None or storage.url[:2] != bucket[:2]:
            return Access(patience=_PATIENCE), True
        access = replace(access_to(storage, self._cluster), patience=_PATIENCE)
        is_elsewhere = not storage.endpoint and sources.split(storage.url)[0] != bucket
        return (replace(access, region=None), True) if is_elsewhere else (access, storage.direct)


def _own_folder(storage: StorageSettings, cluster: str) -> str:
    """Give the whole prefix, which other clusters may share. Without one, the bucket is not the fleet's."""
    has_prefix = sources.split(storage.url)[1]
    return f"{storage.url}/" if has_prefix else f"{storage.url}/{cluster}/"


def _measure_link(url: str) -> int:
    try:
        with web.new_client(_PATIENCE) as client:
            return web.look_up(client, url).size or 0
    except web.Refused as error:
        raise Forbidden(f"{error}; if the link has expired, give a new one") from None
    except web.Unreachable as error:
        raise FleetError(f"{error}; check the address, which the head must be able to reach") from None
