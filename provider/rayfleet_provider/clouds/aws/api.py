"""Calls to AWS, with its error codes translated."""

import threading
from collections.abc import Iterator
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config as ClientSettings
from botocore.parsers import ResponseParserError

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


class WrongState(CloudError):
    """The instance is between states, or terminated."""


# botocore must not retry: it would repeat a shortage, which comes as HTTP 500.
_SETTINGS = ClientSettings(
    retries={"mode": "standard", "total_max_attempts": 1},
    connect_timeout=10,
    read_timeout=30,
    max_pool_connections=32,
)
_PRICE_LIST_REGION = "us-east-1"  # it is served from few regions, and covers all
_SESSION_LOCK = threading.Lock()  # boto3's clients are thread-safe, but making one is not
_CODES: dict[str, type[CloudError]] = {
    code: kind
    for kind, codes in (
        (NoCapacity, "Unsupported SpotMaxPriceTooLow ReservationCapacityExceeded UnfulfillableCapacity"),
        (QuotaExceeded, "MaxSpotInstanceCountExceeded MaxIOPSLimitExceeded"),
        (Throttled, "RequestLimitExceeded RequestResourceCountExceeded Throttling ThrottlingException"),
        (InstanceNotFound, "InvalidInstanceID.NotFound"),
        (WrongState, "IncorrectInstanceState IncorrectState"),
        (Denied, "AuthFailure UnauthorizedOperation OptInRequired PendingVerification Blocked"),
        (Denied, "AccessDenied AccessDeniedException ExpiredToken ExpiredTokenException RequestExpired"),
        (Denied, "InvalidClientTokenId UnrecognizedClientException SignatureDoesNotMatch"),
    )
    for code in codes.split()
}
_FIXES = {
    Denied: " Check your AWS credentials, and the permissions in docs/reference/aws.md.",
    QuotaExceeded: " Ask for more in AWS's Service Quotas.",
}
BOTO_ERRORS = (exceptions.ClientError, exceptions.BotoCoreError, ResponseParserError)


def translate(error: Exception) -> CloudError:
    if isinstance(error, exceptions.ClientError):
        answer = error.response.get("Error", {})
        code = answer.get("Code", "")
        status = error.response["ResponseMetadata"].get("HTTPStatusCode", 500)
        kind = _CODES.get(code) or _kind(code, status)
        return kind(f"{code}: {answer.get('Message', '')}{_FIXES.get(kind, '')}")
    if isinstance(error, exceptions.ParamValidationError | exceptions.InvalidRegionError):
        return BadConfig(str(error))
    broken = exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
    if isinstance(error, broken | ResponseParserError):
        return Unreachable(f"AWS gave no clear answer: {error}")
    return Denied(f"{error}. Run `aws configure` or `aws sso login`, or set AWS_PROFILE.")


def _kind(code: str, status: int) -> type[CloudError]:
    if code.startswith("Insufficient"):
        return NoCapacity
    if code.endswith("LimitExceeded"):
        return QuotaExceeded
    if status >= 500 or status == 408:
        return Unreachable
    return {401: Denied, 403: Denied, 429: Throttled}.get(status, BadConfig)


class Api:
    def __init__(self, cloud: RentedCloud) -> None:
        self._cloud = cloud
        self._clients: dict[str, Any] = {}

    def call(self, service: str, operation: str, retry: Retry | None = None, /, **parameters: Any) -> Config:
        def attempt() -> Config:
            try:
                reply: Config = getattr(self._client(service), operation)(**parameters)
            except BOTO_ERRORS as error:
                if not isinstance(error, exceptions.ClientError):
                    self._clients.pop(service, None)  # its other connections may be broken too
                raise translate(error) from error
            return reply

        return self._cloud.send(operation, attempt, retry)

    def items(
        self, service: str, operation: str, field: str, retry: Retry | None = None, /, **parameters: Any
    ) -> Iterator[Any]:
        """Yield the items under `field` in every page of the reply."""
        while True:
            page = self.call(service, operation, retry, **parameters)
            yield from page.get(field, ())
            if not page.get("NextToken"):
                return
            parameters["NextToken"] = page["NextToken"]

    def _client(self, service: str) -> Any:
        provider = self._cloud.provider
        with _SESSION_LOCK:
            client = self._clients.get(service)
            if client is None:
                region = _PRICE_LIST_REGION if service == "pricing" else provider["region"]
                options = {**provider.get("aws_credentials", {}), "config": _SETTINGS}
                client = boto3.client(service, region, **options)
                self._clients[service] = client
            return client
