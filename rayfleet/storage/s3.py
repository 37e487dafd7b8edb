"""Finds the endpoint, the region and the keys of a bucket in S3 or a service like it."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from obstore.store import S3Store

from rayfleet.errors import Unavailable
from rayfleet.storage.connections import (
    Access,
    Connection,
    NoCredentials,
    asking,
    check_text,
    clients,
    library,
)
from rayfleet.storage.keys import S3_KEY_NAMES, read_s3_keys

if TYPE_CHECKING:
    from obstore.store import S3Credential

_DEFAULT_REGION = "us-east-1"
# obstore asks again five minutes before this ends. botocore renews a role's keys ten minutes before they do.
_KEYS_LAST = timedelta(minutes=6)

_Keys = Callable[[], "S3Credential"]


def connect(bucket: str, access: Access) -> Connection:
    env = access.env
    endpoint = access.endpoint or env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL")
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    keys = None if access.anonymous else _given_keys(access)
    if keys is None and not access.anonymous:
        keys, profile = _usual_keys()
        endpoint = endpoint or profile.get("endpoint_url")
        region = region or profile.get("region")
    check_text(endpoint=endpoint, region=access.region or region)
    region = access.region or _region_of(bucket, endpoint, region or _DEFAULT_REGION, access.patience)
    endpoint = (endpoint or _aws_endpoint(region)).rstrip("/")
    # The second name outranks the first, and obstore would take it from the environment.
    endpoints: Any = {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
    make = partial(
        S3Store,
        bucket,
        config=endpoints,
        region=region,
        virtual_hosted_style_request=False,
        skip_signature=keys is None,
        credential_provider=keys or _no_keys,
    )
    return Connection(*clients(make, access), public_url=None if keys else f"{endpoint}/{bucket}")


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
        given = {name: given.get(name, "").strip() for name in S3_KEY_NAMES}
        check_text(**given)
        return {
            "access_key_id": given["AWS_ACCESS_KEY_ID"],
            "secret_access_key": given["AWS_SECRET_ACCESS_KEY"],
            "token": given["AWS_SESSION_TOKEN"] or None,
            "expires_at": datetime.now(UTC) + _KEYS_LAST,  # so that new keys in the file are noticed
        }

    keys = current()
    return current if keys["access_key_id"] and keys["secret_access_key"] else None


def _usual_keys() -> tuple[_Keys, Mapping[str, Any]]:
    """Follow boto3's chain of profiles, single sign-on and roles. Also give the profile's settings."""
    session = library("botocore.session", "aws").get_session()
    with asking("AWS"):
        found = session.get_credentials()
        profile = session.get_scoped_config()
    if found is None:
        raise NoCredentials(
            "No AWS credentials were found. Name a file of keys in fleet.storage.credentials, "
            "or give this machine a role."
        )

    def current() -> "S3Credential":
        with asking("AWS"):
            frozen = found.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + _KEYS_LAST,
        }

    current()
    return current, profile
