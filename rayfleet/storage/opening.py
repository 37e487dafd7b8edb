"""Opens buckets. Nothing is asked of one until it is first used."""

from dataclasses import replace
from functools import partial
from typing import Protocol

from rayfleet.storage import gcs, s3
from rayfleet.storage.bucket_objects import BucketObjects
from rayfleet.storage.connections import Access
from rayfleet.storage.keys import keys_file

_ADVICE = "Check fleet.storage and the permissions of its credentials."


class StorageSettings(Protocol):
    """`fleet.storage`, as rayfleet.specs.storage parses it."""

    @property
    def url(self) -> str: ...
    @property
    def endpoint(self) -> str | None: ...
    @property
    def region(self) -> str | None: ...
    @property
    def credentials(self) -> str | None: ...
    @property
    def direct(self) -> bool: ...


def open_storage(
    storage: StorageSettings, cluster: str, *, patience: float = Access.patience
) -> BucketObjects:
    """Open the part of `fleet.storage` that is one cluster's, on its head or on the user's computer."""
    access = replace(access_to(storage, cluster), patience=patience)
    return open_bucket(f"{storage.url}/{cluster}", access, direct=storage.direct, advice=_ADVICE)


def open_bucket(
    url: str, access: Access | None = None, *, direct: bool = True, advice: str = ""
) -> BucketObjects:
    """Open s3://bucket/prefix or gs://bucket/prefix. Names are relative to the prefix."""
    scheme, _, rest = url.partition("://")
    connect = s3.connect if scheme == "s3" else gcs.connect
    connecting = partial(connect, rest.partition("/")[0], access or Access())
    return BucketObjects(url, connecting, direct=direct, advice=advice)


def access_to(storage: StorageSettings | None, cluster: str) -> Access:
    if storage is None:
        return Access()
    keys = partial(keys_file, storage.credentials, cluster) if storage.credentials else None
    return Access(storage.endpoint, storage.region, keys)
