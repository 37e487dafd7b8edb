"""Calls to Google's APIs, with their errors translated."""

import http.client
import json
import os
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import google.auth
import google.auth.exceptions
import google_auth_httplib2
import httplib2
from google.oauth2 import credentials as token_credentials
from google.oauth2 import service_account
from googleapiclient import discovery
from googleapiclient.errors import HttpError

from rayfleet_provider.cloud import Config
from rayfleet_provider.clouds.rented import RentedCloud
from rayfleet_provider.errors import (
    BadConfig,
    CloudError,
    Denied,
    InstanceNotFound,
    NoCapacity,
    QuotaExceeded,
    Throttled,
    Unreachable,
)
from rayfleet_provider.retry import Retry


class AlreadyExists(CloudError):
    """Something has that name."""


class Stale(CloudError):
    """The fingerprint is not the latest; read again."""


VERSIONS = {"compute": "v1", "tpu": "v2", "iam": "v1", "cloudresourcemanager": "v1"}
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_SOCKET_SECONDS = 30
_BUILD_LOCK = threading.Lock()
# Compute's reasons and operation codes, and the other APIs' statuses, in capitals without underscores.
_REASONS: dict[str, type[CloudError]] = {
    reason: kind
    for kind, reasons in (
        (Throttled, "RATELIMITEXCEEDED USERRATELIMITEXCEEDED RESOURCEOPERATIONRATEEXCEEDED"),
        (Throttled, "RESOURCENOTREADY ABORTED"),  # another operation is under way on it
        (NoCapacity, "ZONERESOURCEPOOLEXHAUSTED ZONERESOURCEPOOLEXHAUSTEDWITHDETAILS RESOURCEPOOLEXHAUSTED"),
        (NoCapacity, "IPSPACEEXHAUSTED IPSPACEEXHAUSTEDWITHDETAILS"),
        (QuotaExceeded, "QUOTAEXCEEDED"),
        (AlreadyExists, "ALREADYEXISTS RESOURCEALREADYEXISTS"),
        (Stale, "CONDITIONNOTMET"),
    )
    for reason in reasons.split()
}
_STATUSES: dict[int, type[CloudError]] = {
    401: Denied,
    403: Denied,
    404: InstanceNotFound,
    408: Unreachable,
    409: Throttled,
    412: Stale,
    429: Throttled,
}
_RPC_STATUSES = {3: 400, 5: 404, 7: 403, 8: 429, 9: 400, 10: 409, 16: 401}  # a TPU operation's code in HTTP
_FIXES = {
    Denied: " Check your Google credentials, and the APIs and roles in docs/reference/gcp.md.",
    QuotaExceeded: " Ask for more on the project's Quotas page.",
}
_LOG_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
GOOGLE_ERRORS = (
    HttpError,
    httplib2.HttpLib2Error,
    http.client.HTTPException,
    google.auth.exceptions.GoogleAuthError,
    json.JSONDecodeError,
    OSError,
)


def translate(error: Exception) -> CloudError:
    if isinstance(error, HttpError):
        try:
            answer = dict(json.loads(error.content)["error"])
        except (ValueError, KeyError, TypeError):  # such as a proxy's page
            answer = {"message": f"HTTP {error.resp.status}"}
        return _refusal(error.resp.status, answer)
    passing = isinstance(error, google.auth.exceptions.TransportError) or getattr(error, "retryable", False)
    if isinstance(error, google.auth.exceptions.GoogleAuthError) and not passing:
        return Denied(f"{error} {_LOG_IN}")
    return Unreachable(f"Google gave no clear answer: {error!r}")


def operation_error(operation: Config) -> CloudError | None:
    """Say why a finished operation failed, if it did."""
    answer = operation.get("error")
    if not answer:
        return None
    status = operation.get("httpErrorStatusCode") or _RPC_STATUSES.get(answer.get("code"), 500)
    error = _refusal(status, answer)
    # The outcome is known, and asking again under the same request id would only repeat it.
    return CloudError(str(error)) if isinstance(error, Unreachable) else error


def _refusal(status: int, answer: Config) -> CloudError:
    parts = [*answer.get("errors", ()), *answer.get("details", ())]
    given = [part.get("reason") or part.get("code") for part in parts]
    reasons = [str(reason) for reason in given if reason]
    if "status" in answer:
        reasons.append(answer["status"])
    message = answer.get("message") or " ".join(part.get("message", "") for part in parts)
    kind = _kind(status, reasons, message)
    return kind(": ".join([*reasons[:1], message]) + _FIXES.get(kind, ""))


def _kind(status: int, reasons: list[str], message: str) -> type[CloudError]:
    for reason in reasons:
        if known := _REASONS.get(reason.upper().replace("_", "")):
            return known
    if status == 429:  # the TPU API has one code for three causes
        text = message.lower()
        if "capacity" in text or "stockout" in text:
            return NoCapacity
        if "quota" in text and "minute" not in text:
            return QuotaExceeded
    return _STATUSES.get(status, Unreachable if status >= 500 else BadConfig)


def base_url(api: str) -> str:
    return f"https://{api}.googleapis.com/" + ("compute/v1/" if api == "compute" else "")


def endpoint(api: str) -> str:
    """Give an API's address. As with gcloud, a variable may name a private endpoint."""
    override = os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api.upper()}")
    return override.rstrip("/") + "/" if override else base_url(api)


def credentials_of(provider: Config) -> Any:
    given = provider.get("gcp_credentials")
    if not given:
        return google.auth.default(scopes=_SCOPES)[0]
    if given["type"] == "credentials_token":
        return token_credentials.Credentials(given["credentials"])
    try:
        return service_account.Credentials.from_service_account_info(
            json.loads(given["credentials"]), scopes=_SCOPES
        )
    except (ValueError, AttributeError):
        raise Denied(
            "provider.gcp_credentials is not a service account's key; paste its whole JSON file."
        ) from None


class _Connections:
    """Stands in for an `httplib2.Http`, which two threads must never use at once."""

    def __init__(self, provider: Config) -> None:
        self._provider = provider
        self._lock = threading.Lock()
        self._credentials = None
        self._idle: list[Any] = []

    def request(self, uri: str, *arguments: Any, **options: Any) -> Any:
        with self._lock:
            self._credentials = self._credentials or credentials_of(self._provider)
            connection = self._idle.pop() if self._idle else None
        connection = connection or google_auth_httplib2.AuthorizedHttp(
            self._credentials, httplib2.Http(timeout=_SOCKET_SECONDS)
        )
        try:
            reply = connection.request(uri, *arguments, **options)
        except Exception:
            with self._lock:  # the idle ones may be broken too
                broken = [connection, *self._idle]
                self._idle = []
            for each in broken:
                each.close()
            raise
        with self._lock:
            self._idle.append(connection)
        return reply


def _service(api: str, url: str, connections: object) -> Any:
    options = {"api_endpoint": url}
    return discovery.build(
        api, VERSIONS[api], http=connections, static_discovery=True, client_options=options
    )


@cache
def _collection(path: tuple[str, ...]) -> Any:
    """Build the object that makes a collection's requests. It has no connection, so all may share it."""
    if len(path) == 1:
        return _service(path[0], base_url(path[0]), object())
    return getattr(_collection(path[:-1]), path[-1])()


class Api:
    def __init__(self, cloud: RentedCloud) -> None:
        self.cloud = cloud
        self._connections = _Connections(cloud.provider)

    def service(self, api: str) -> Any:
        """Make a plain client, for Ray's bootstrap."""
        return _service(api, endpoint(api), self._connections)

    def call(self, method: str, retry: Retry | None = None, /, **parameters: Any) -> Config:
        """Call a method by Google's name for it, such as `compute.instances.get`."""
        *path, name = method.split(".")
        with _BUILD_LOCK:
            make_request = getattr(_collection(tuple(path)), name)

        def attempt() -> Config:
            try:
                request = make_request(**parameters)
            except TypeError as error:  # a parameter does not match the API's pattern
                raise BadConfig(f"{error}; correct the cluster file.") from error
            request.uri = endpoint(path[0]) + request.uri.removeprefix(base_url(path[0]))
            try:
                reply: Config = request.execute(http=self._connections)
            except GOOGLE_ERRORS as error:
                raise translate(error) from error
            if not isinstance(reply, dict):
                raise Unreachable(f"Google's answer to {method} was not JSON.")
            return reply

        return self.cloud.send(f"{path[-1]}.{name}", attempt, retry)

    def find(self, method: str, /, **parameters: Any) -> Config | None:
        try:
            return self.call(method, **parameters)
        except InstanceNotFound:
            return None

    def pages(self, method: str, retry: Retry | None = None, /, **parameters: Any) -> Iterator[Config]:
        while True:
            page = self.call(method, retry, **parameters)
            yield page
            if not page.get("nextPageToken"):
                return
            parameters["pageToken"] = page["nextPageToken"]

    def finish(self, operation: Config, what: str, deadline: float) -> None:
        """Wait for an operation to finish, and raise if it failed."""

        def latest() -> Config | None:
            nonlocal operation
            if not _is_done(operation):
                operation = self._look_again(operation)
            return operation if _is_done(operation) else None

        if error := operation_error(self.cloud.retry.poll(latest, what, deadline)):
            raise self.cloud.counted(error)

    def _look_again(self, operation: Config) -> Config:
        try:
            if "zone" not in operation:
                return self.call("tpu.projects.locations.operations.get", name=operation["name"])
            where = {"project": self.cloud.provider["project_id"], "zone": last_part(operation["zone"])}
            return self.call("compute.zoneOperations.get", operation=operation["name"], **where)
        except CloudError as error:
            raise Unreachable(f"The outcome of {operation['name']} is unknown. {error}") from error


def _is_done(operation: Config) -> bool:
    return bool(operation.get("done") or operation.get("status") == "DONE")


def last_part(url: str) -> str:
    return url.rpartition("/")[2]
