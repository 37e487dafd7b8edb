"""Finds the endpoint and the credentials of a bucket in GCS."""

import json
import os
from datetime import UTC
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from obstore.store import GCSStore

from rayfleet.errors import InvalidInput
from rayfleet.storage.connections import (
    Access,
    Connection,
    NoCredentials,
    asking,
    check_text,
    clients,
    library,
)
from rayfleet.storage.keys import read_google_key

if TYPE_CHECKING:
    from obstore.store import GCSCredential

_GCS = "https://storage.googleapis.com"
_GCS_SCOPE = "https://www.googleapis.com/auth/cloud-platform"  # signBlob takes no narrower one
# A key that keeps obstore from looking for any other.
_NOBODY = json.dumps({"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""})
_LOCAL_CLOUD = "RAYFLEET_USER_HOME"  # set on its nodes alone


def connect(bucket: str, access: Access) -> Connection:
    emulator = access.env.get("STORAGE_EMULATOR_HOST")  # as in Google's own storage library
    if emulator and "://" not in emulator:
        emulator = f"http://{emulator}"
    endpoint = (access.endpoint or emulator or _GCS).rstrip("/")
    check_text(endpoint=endpoint)

    def with_login(**login: Any) -> Connection:
        return Connection(*clients(partial(GCSStore, bucket, base_url=endpoint, **login), access))

    key = None if access.anonymous else _service_account_key(access)
    if key:
        try:
            return with_login(service_account_key=key)
        except Exception:  # obstore's text may quote the key
            raise InvalidInput(
                "The key of the Google service account cannot be read. Make a new one."
            ) from None
    if access.anonymous or emulator:
        connection = with_login(service_account_key=_NOBODY, skip_signature=True)
        return connection._replace(public_url=f"{endpoint}/{bucket}")
    tokens, is_of_this_vm = _usual_tokens()
    if is_of_this_vm and _LOCAL_CLOUD not in os.environ:
        # To sign, obstore asks the metadata server for the account's name, and then IAM's signBlob.
        return with_login(credential_provider=tokens)._replace(signer="service")
    return with_login(credential_provider=tokens, service_account_key=_NOBODY)._replace(signer=None)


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
    auth = library("google.auth", "gcp")
    transport = library("google.auth.transport.requests", "gcp")
    try:
        found = auth.default(scopes=[_GCS_SCOPE])[0]
    except auth.exceptions.DefaultCredentialsError:
        raise NoCredentials(
            "No Google credentials were found. Name a service account's key in fleet.storage.credentials, "
            "or run `gcloud auth application-default login`."
        ) from None

    def current() -> "GCSCredential":
        with asking("Google"):
            if not found.valid:
                found.refresh(transport.Request())
        return {"token": found.token, "expires_at": found.expiry and found.expiry.replace(tzinfo=UTC)}

    current()
    return current, isinstance(found, library("google.auth.compute_engine", "gcp").Credentials)
