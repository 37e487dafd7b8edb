"""Reads a file that a user named by a link. Each call is one try, and blocks."""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from os import environ
from typing import NamedTuple

import httpx

from rayfleet.errors import FleetError, InvalidInput, NotFound, Unavailable

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class Refused(FleetError):
    """The server refused the link, as it does an expired one: S3 with 403, and GCS with 400."""


class Unreachable(Unavailable):
    """No connection could be made: the host is unknown, takes none, or has a bad certificate."""


class WebFile(NamedTuple):
    size: int | None
    version: str  # empty if the server gives none
    modified_at: float
    offset: int | None  # where the answer's bytes begin; None if the server sent the whole file


def shown(url: str) -> str:
    """Return a URL for a message, without its password or signature."""
    without_query = re.split(r"[?#]", url)[0] if url.lower().startswith("http") else url
    return re.sub(r"//[^/]*@", "//", without_query)[:300]


@cache
def certificates() -> ssl.SSLContext:
    context = httpx.create_ssl_context()
    context.load_default_certs()
    if bundle := environ.get("AWS_CA_BUNDLE"):
        context.load_verify_locations(bundle)
    return context


def new_client(timeout: float = 60) -> httpx.Client:
    return httpx.Client(
        verify=certificates(),
        follow_redirects=True,
        timeout=timeout,
        headers={"Accept-Encoding": "identity"},
    )


@contextmanager
def opened(
    client: httpx.Client, url: str, headers: dict[str, str], name: str = ""
) -> Iterator[httpx.Response]:
    """Send a GET, and translate what goes wrong with it or with reading its body."""
    name = name or shown(url)
    try:
        with client.stream("GET", url, headers=headers) as answer:
            if not answer.is_success:
                raise _error_for(answer, name)
            yield answer
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError):
        raise InvalidInput(f"{name} is not a valid URL") from None
    except httpx.TooManyRedirects:
        raise FleetError(f"{name} redirects without end") from None
    except httpx.HTTPError as error:
        kind = Unreachable if isinstance(error, httpx.ConnectError) else Unavailable
        raise kind(f"cannot fetch {name}: {str(error) or type(error).__name__}") from None


class PastTheEnd(FleetError):
    """The range starts at or after the file's end."""


def _error_for(answer: httpx.Response, name: str) -> FleetError:
    problem = f"{name} answered {answer.status_code} {answer.reason_phrase}"
    if answer.status_code in (400, 401, 403, 410):
        return Refused(problem)
    if answer.is_server_error or answer.status_code in (408, 429):
        return Unavailable(problem)
    return {404: NotFound, 416: PastTheEnd}.get(answer.status_code, FleetError)(problem)


def is_encoded(answer: httpx.Response) -> bool:
    return bool(answer.headers.get("Content-Encoding", "identity") != "identity")


def describe(answer: httpx.Response) -> WebFile:
    headers = answer.headers
    version = (headers.get("ETag") or headers.get("Last-Modified") or "").strip('"')
    modified_at = 0.0
    with suppress(ValueError, OverflowError):
        modified_at = parsedate_to_datetime(headers.get("Last-Modified", "")).timestamp()
    span = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
    if answer.status_code == 206 and span:
        return WebFile(int(span[2]), version, modified_at, int(span[1]))
    length = headers.get("Content-Length", "")
    is_whole = answer.status_code != 206 and length.isdecimal()
    return WebFile(int(length) if is_whole else None, version, modified_at, None)


def look_up(client: httpx.Client, url: str) -> WebFile:
    """Ask for a file's first byte, since a link that is signed for GET refuses HEAD."""
    try:
        with opened(client, url, {"Range": "bytes=0-0"}) as answer:
            found = describe(answer)
            return found._replace(offset=None) if is_encoded(answer) else found
    except PastTheEnd:
        return WebFile(0, "empty", 0.0, None)
