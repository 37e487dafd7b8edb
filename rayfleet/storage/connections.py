"""Finds a bucket's endpoint, region and credentials, and makes obstore's client for it.

Left to find credentials, obstore asks the cloud's metadata address, and no variable stops it. So the clouds'
own libraries find them, and obstore is always either handed some or told to use none.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from obstore.store import GCSStore, S3Store

from rayfleet.errors import FleetError, InvalidInput, Unavailable, require_extra
from rayfleet.storage.keys import read_google_key, read_s3_keys

if TYPE_CHECKING:
    from obstore.store import ClientConfig, GCSCredential, RetryConfig, S3Credential

_GCS = "https://storage.googleapis.com"
_GCS_SCOPE = "https://www.googleapis.com/auth/cloud-platform"  # signBlob takes no narrower one
# A key that keeps obstore from looking for any other.
_NOBODY = json.dumps({"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""})
_LOCAL_CLOUD = "RAYFLEET_USER_HOME"  # set on its nodes alone
_DEFAULT_REGION = "us-east-1"
# obstore asks again five minutes before this ends. botocore renews a role's keys ten minutes before they do.
_KEYS_LAST = timedelta(minutes=6)

_Keys = Callable[[], "S3Credential"]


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
    store: S3Store | GCSStore
    signer: Literal["key", "service"] | None = "key"  # a service takes a request for each link
    public_url: str | None = None  # of the bucket, if it is used without credentials


def connect(scheme: str, bucket: str, access: Access) -> Connection:
    return _connect_s3(bucket, access) if scheme == "s3" else _connect_gcs(bucket, access)


def _client_options(access: Access) -> "ClientConfig":
    options: ClientConfig = {
        "allow_http": True,
        "timeout": timedelta(seconds=30 * access.patience),
        "read_timeout": timedelta(seconds=3 * access.patience),
    }
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        options["root_certificate"] = Path(bundle).read_bytes()
    return options


def _retries(access: Access) -> "RetryConfig":
    return {"max_retries": 3, "retry_timeout": timedelta(seconds=access.patience)}


def _connect_s3(bucket: str, access: Access) -> Connection:
    env = access.env
    endpoint = access.endpoint or env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    keys = None if access.anonymous else _given_keys(access)
    if keys is None and not access.anonymous:
        keys, profile = _usual_keys()
        endpoint = endpoint or profile.get("endpoint_url")
        region = region or profile.get("region")
    region = access.region or _region_of(bucket, endpoint, region or _DEFAULT_REGION, access.patience)
    endpoint = (endpoint or _aws_endpoint(region)).rstrip("/")
    # The second name outranks the first, and obstore would take it from the environment.
    endpoints: Any = {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    store = S3Store(
        bucket,
        config=endpoints,
        region=region,
        virtual_hosted_style_request=False,
        skip_signature=keys is None,
        credential_provider=keys or _no_keys,
        client_options=_client_options(access),
        retry_config=_retries(access),
    )
    return Connection(store, public_url=None if keys else f"{endpoint}/{bucket}")


def _aws_endpoint(region: str) -> str:
    return f"https://s3.{region}.amazonaws.com{'.cn' if region.startswith('cn-') else ''}"


def _region_of(bucket: str, endpoint: str | None, guess: str, seconds: float) -> str:
    """Ask where a bucket is. S3 says so even in a refusal, and obstore follows no redirect."""
    import httpx

    from rayfleet.storage.web import new_client

    url = f"{(endpoint or _aws_endpoint(guess)).rstrip('/')}/{bucket}"
    try:
        with new_client(seconds) as client:
            answer = client.head(url, follow_redirects=False)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Unavailable(f"Cannot reach {url}: {error}. Check the endpoint and the network.") from None
    if answer.is_server_error and answer.status_code != 501:
        raise Unavailable(f"Cannot reach {url}: it answers {answer.status_code}.")
    return str(answer.headers.get("x-amz-bucket-region") or guess)


def _no_keys() -> "S3Credential":
    raise NoCredentials("This bucket is used without credentials.")


def _given_keys(access: Access) -> _Keys | None:
    def current() -> "S3Credential":
        given = read_s3_keys(access.keys_file()) if access.keys_file else access.env
        return {
            "access_key_id": given.get("AWS_ACCESS_KEY_ID", ""),
            "secret_access_key": given.get("AWS_SECRET_ACCESS_KEY", ""),
            "token": given.get("AWS_SESSION_TOKEN") or None,
            "expires_at": datetime.now(UTC) + _KEYS_LAST,  # so that new keys in the file are noticed
        }

    keys = current()
    return current if keys["access_key_id"] and keys["secret_access_key"] else None


def _usual_keys() -> tuple[_Keys, Mapping[str, Any]]:
    """Follow boto3's chain of profiles, single sign-on and roles. Also give the profile's settings."""
    session = _library("botocore.session", "aws").get_session()
    with _asking("AWS"):
        found = session.get_credentials()
        profile = session.get_scoped_config()
    if found is None:
        raise NoCredentials(
            "No AWS credentials were found. Name a file of keys in fleet.storage.credentials, "
            "or give this machine a role."
        )

    def current() -> "S3Credential":
        with _asking("AWS"):
            frozen = found.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + _KEYS_LAST,
        }

    current()
    return current, profile


def _connect_gcs(bucket: str, access: Access) -> Connection:
    emulator = access.env.get("STORAGE_EMULATOR_HOST")  # as in Google's own storage library
    if emulator and "://" not in emulator:
        emulator = f"http://{emulator}"
    endpoint = (access.endpoint or emulator or _GCS).rstrip("/")
    options: dict[str, Any] = {
        "base_url": endpoint,
        "client_options": _client_options(access),
        "retry_config": _retries(access),
    }
    key = None if access.anonymous else _service_account_key(access)
    if key:
        try:
            return Connection(GCSStore(bucket, service_account_key=key, **options))
        except Exception:  # obstore's text may quote the key
            raise InvalidInput(
                "The key of the Google service account cannot be read. Make a new one."
            ) from None
    if access.anonymous or emulator:
        store = GCSStore(bucket, service_account_key=_NOBODY, skip_signature=True, **options)
        return Connection(store, public_url=f"{endpoint}/{bucket}")
    tokens, is_of_this_vm = _usual_tokens()
    if is_of_this_vm and _LOCAL_CLOUD not in os.environ:
        # To sign, obstore asks the metadata server for the account's name, and then IAM's signBlob.
        return Connection(GCSStore(bucket, credential_provider=tokens, **options), signer="service")
    store = GCSStore(bucket, credential_provider=tokens, service_account_key=_NOBODY, **options)
    return Connection(store, signer=None)


def _service_account_key(access: Access) -> str | None:
    if access.keys_file:
        return read_google_key(access.keys_file())
    if key := access.env.get("GOOGLE_SERVICE_ACCOUNT_KEY"):
        return key
    if path := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        try:
            return read_google_key(Path(path))
        except InvalidInput:
            return None  # another kind of login, which google-auth reads
    return None


def _usual_tokens() -> tuple[Any, bool]:
    auth = _library("google.auth", "gcp")
    transport = _library("google.auth.transport.requests", "gcp")
    try:
        found = auth.default(scopes=[_GCS_SCOPE])[0]
    except auth.exceptions.DefaultCredentialsError:
        raise NoCredentials(
            "No Google credentials were found. Name a service account's key in fleet.storage.credentials, "
            "or run `gcloud auth application-default login`."
        ) from None

    def current() -> "GCSCredential":
        with _asking("Google"):
            if not found.valid:
                found.refresh(transport.Request())
        return {"token": found.token, "expires_at": found.expiry and found.expiry.replace(tzinfo=UTC)}

    current()
    return current, isinstance(found, _library("google.auth.compute_engine", "gcp").Credentials)


def _library(module: str, extra: str) -> Any:
    try:
        return require_extra(module, extra)
    except InvalidInput as error:
        raise NoCredentials(f"No keys were given, and no others can be looked for. {error}") from None


@contextmanager
def _asking(cloud: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries' errors share no base
        raise Unavailable(f"Cannot get {cloud} credentials: {error}") from None
