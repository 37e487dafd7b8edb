"""What connecting to S3 and to GCS share.

Left to find credentials, obstore asks the cloud's metadata address, and no variable stops it. So the clouds'
own libraries find them, and obstore is always either handed some or told to use none.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from obstore.store import GCSStore, S3Store

from rayfleet.errors import FleetError, InvalidInput, Unavailable, require_extra

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

_ONE_WORD = re.compile(r"[!-~]+")
_FORMS = {
    "endpoint": re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./%~-]*)?", re.ASCII),
    "region": re.compile(r"[\w.-]+", re.ASCII),
}


_Store = S3Store | GCSStore


class NoCredentials(FleetError):
    """This machine has no credentials for the bucket's cloud."""


@dataclass(frozen=True)
class Access:
    """How to reach a bucket. What is left out comes from `env`, and then from the cloud's usual places."""

    endpoint: str | None = None
    region: str | None = None
    keys_file: Callable[[], Path] | None = None  # asked late, as `up` may be about to send it
    env: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)
    anonymous: bool = False
    patience: float = 20  # seconds for which a failing request is tried again


class Connection(NamedTuple):
    store: _Store
    uploader: _Store  # for large writes, whose sending obstore would count as silence
    signer: Literal["key", "service"] | None = "key"  # a service takes a request for each link
    public_url: str | None = None  # of the bucket, if it is used without credentials


def clients(make: Callable[..., _Store], access: Access) -> tuple[_Store, _Store]:
    """Make a connection's `store` and its `uploader`."""
    retries: RetryConfig = {"max_retries": 3, "retry_timeout": timedelta(seconds=access.patience)}
    options: ClientConfig = {"allow_http": True, "timeout": timedelta(seconds=30 * access.patience)}
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        options["root_certificate"] = Path(bundle).read_bytes()
    watchful = options | {"read_timeout": timedelta(seconds=3 * access.patience)}
    return make(client_options=watchful, retry_config=retries), make(
        client_options=options, retry_config=retries
    )


def check_text(**values: str | None) -> None:
    """Refuse what cannot stand in a URL or a header, as obstore would panic. No value is quoted."""
    for name, value in values.items():
        if value and not _FORMS.get(name, _ONE_WORD).fullmatch(value):
            raise InvalidInput(
                f"The bucket's {name} is not valid; look for a stray space or character in it."
            )


def library(module: str, extra: str) -> Any:
    try:
        return require_extra(module, extra)
    except InvalidInput as error:
        raise NoCredentials(f"No keys were given, and no others can be looked for. {error}") from None


@contextmanager
def asking(cloud: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries' errors share no base
        raise Unavailable(f"Cannot get {cloud} credentials: {error}") from None
