"""Objects in S3 or GCS, by URL, with the head's own credentials. Every call blocks."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from rayfleet.errors import FleetError, NotFound, Unavailable, require_extra

ADVICE = " Check fleet.storage and the head's permissions."
_TIMEOUT = 60
_RETRIES = 3
_GCS_PART_BYTES = 16 * 2**20  # a multiple of 256 KiB, as resumable uploads require
_GCS_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"


def upload(url: str, file: Path) -> None:
    bucket, name = _split(url)
    with _explained("write", url):
        if url.startswith("s3://"):
            _s3().upload_file(str(file), bucket, name)
            return
        transfer = require_extra("googleapiclient.http", "gcp")
        with _gcs() as objects, file.open("rb") as content:
            media = transfer.MediaIoBaseUpload(content, "application/x-tar", _GCS_PART_BYTES, resumable=True)
            request = objects.insert(bucket=bucket, name=name, media_body=media)
            while request.next_chunk(num_retries=_RETRIES)[1] is None:
                pass


def read(url: str, offset: int, length: int) -> bytes:
    bucket, name = _split(url)
    span = f"bytes={offset}-{offset + length - 1}"
    with _explained("read", url):
        if url.startswith("s3://"):
            return bytes(_s3().get_object(Bucket=bucket, Key=name, Range=span)["Body"].read())
        with _gcs() as objects:
            request = objects.get_media(bucket=bucket, object=name)
            request.headers["range"] = span
            return bytes(request.execute(num_retries=_RETRIES))


def delete(url: str) -> None:
    bucket, name = _split(url)
    with _explained("delete", url):
        if url.startswith("s3://"):
            _s3().delete_object(Bucket=bucket, Key=name)
            return
        with _gcs() as objects:
            objects.delete(bucket=bucket, object=name).execute(num_retries=_RETRIES)


def _split(url: str) -> tuple[str, str]:
    bucket, _, name = url.partition("://")[2].partition("/")
    return bucket, name


@contextmanager
def _explained(verb: str, url: str) -> Iterator[None]:
    try:
        yield
    except FleetError:
        raise
    except Exception as error:  # the clients' errors share no base
        raise _kind_of(error)(f"Cannot {verb} {url}: {error}.{ADVICE}") from None


def _kind_of(error: Exception) -> type[FleetError]:
    """Classify a client's error by its HTTP status. Only Unavailable is worth another try."""
    s3_answer = getattr(error, "response", None) or {}
    s3_status = s3_answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(error, "status_code", None) or s3_status
    if status == 404:
        return NotFound
    return FleetError if status in (401, 403) else Unavailable


def _s3() -> Any:
    return _s3_client(os.environ.get("AWS_ENDPOINT_URL"))


@cache
def _s3_client(endpoint: str | None) -> Any:
    """Make one client for all threads, as that is slow. The endpoint only keys the cache."""
    settings = require_extra("botocore.config", "aws").Config(
        read_timeout=_TIMEOUT, retries={"mode": "standard", "max_attempts": _RETRIES}
    )
    return require_extra("boto3", "aws").Session().client("s3", config=settings)


@contextmanager
def _gcs() -> Iterator[Any]:
    """Make a client for one call, as httplib2 is not thread-safe."""
    discovery = require_extra("googleapiclient.discovery", "gcp")
    documents = require_extra("googleapiclient.discovery_cache", "gcp")
    document = json.loads(documents.get_static_doc("storage", "v1"))
    http = require_extra("googleapiclient.http", "gcp").build_http()
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):  # as in Google's own storage library
        document["rootUrl"] = document["mtlsRootUrl"] = f"{emulator.rstrip('/')}/"
    else:
        http = require_extra("google_auth_httplib2", "gcp").AuthorizedHttp(_google_credentials(), http)
    with discovery.build_from_document(document, http=http) as service:
        yield service.objects()


@cache
def _google_credentials() -> Any:
    return require_extra("google.auth", "gcp").default(scopes=[_GCS_SCOPE])[0]
