"""`fleet.storage`: the bucket that keeps a cluster's data."""

import re
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from rayfleet.errors import InvalidInput
from rayfleet.specs.fields import Spec, Text
from rayfleet.specs.stored import ReadBack

_BUCKET_URL = re.compile(r"(s3|gs)://[\w.-]+(?P<prefix>/[^\x00-\x1f\x7f]+)?", re.ASCII)


def _bucket(url: str) -> str:
    url = url.rstrip("/")
    found = _BUCKET_URL.fullmatch(url)
    if not found:
        raise InvalidInput("must be like s3://bucket/prefix or gs://bucket/prefix")
    if {"", ".", ".."} & set((found["prefix"] or "").split("/")[1:]):
        raise InvalidInput("must not have an empty part, '.' or '..' in its prefix")
    return url


def _endpoint(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise InvalidInput("must be like https://s3.example.com")
    if parts.username or parts.password:
        raise InvalidInput("must not hold keys; put them in a file, and name that in credentials")
    return url.rstrip("/")


def _keys_file(path: str) -> str:
    """Never quote the value, which may be the keys themselves."""
    if not path.startswith(("/", "~/")) or "\n" in path:
        raise InvalidInput("must be the path of a file of keys, starting with / or ~/")
    return path


class StorageSettings(Spec):
    """A bucket and how to reach it. Text alone stands for `url`."""

    url: Annotated[Text, AfterValidator(_bucket)]
    endpoint: Annotated[Text, AfterValidator(_endpoint)] | None = None
    region: Text | None = None
    # A file on the user's computer, which `up` sends to the head.
    credentials: Annotated[Text, AfterValidator(_keys_file)] | None = None
    direct: bool = True  # whether nodes and clients can reach the bucket themselves

    @model_validator(mode="before")
    @classmethod
    def _bare_url(cls, value: object) -> object:
        if isinstance(value, Mapping | cls):
            return value
        return {"url": _bucket(str(value))}

    @model_serializer(mode="wrap")
    def _as_written(self, as_mapping: SerializerFunctionWrapHandler) -> Any:
        """Keep text as text, which is the only form that the first release reads."""
        is_bare = self.direct and not (self.endpoint or self.region or self.credentials)
        return self.url if is_bare else as_mapping(self)

    def __str__(self) -> str:
        return self.url


def _stored(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


Storage = Annotated[StorageSettings | None, ReadBack(_stored)]
