"""Keys to buckets: an action's own, and the file of `fleet.storage.credentials`. No message quotes them."""

import configparser
import json
import os
from collections.abc import Mapping
from pathlib import Path

from rayfleet.errors import InvalidInput

S3_KEY_NAMES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_VARIABLES = {
    "s3": (*S3_KEY_NAMES, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION"),
    "gs": ("GOOGLE_SERVICE_ACCOUNT_KEY",),
}
_MOST_BYTES = 2**20


def own_variables(url: str, env: Mapping[str, str]) -> dict[str, str]:
    """Pick those of an action's variables that say how to reach this URL's bucket."""
    return {name: env[name] for name in _VARIABLES.get(url[:2].lower(), ()) if env.get(name)}


def sent_keys(cluster: str) -> str:
    """Give the name, in the head's state folder, of the keys that `up` sends."""
    return f"storage-keys-{cluster}"


def keys_file(named: str, cluster: str) -> Path:
    """Give the keys that `up` sent, if this is the head, and else the user's own file."""
    sent = Path(os.environ.get("RAYFLEET_STATE_DIR") or "~/.rayfleet/node").expanduser() / sent_keys(cluster)
    return sent if sent.exists() else Path(named).expanduser()


def read_s3_keys(path: Path) -> dict[str, str]:
    """Read AWS's credentials format: the `default` profile or the only one. Lines alone need no heading."""
    profiles = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
    try:
        profiles.read_string(f"[default]\n{_text_of(path)}")
    except configparser.Error:
        profiles.clear()
    filled = [name for name in profiles.sections() if profiles.options(name)]
    chosen = profiles[filled[0]] if len(filled) == 1 or "default" in filled else {}
    keys = {name.upper(): value.strip("\"'") for name, value in chosen.items()}
    if not (keys.get("AWS_ACCESS_KEY_ID") and keys.get("AWS_SECRET_ACCESS_KEY")):
        raise InvalidInput(
            f"{path} (fleet.storage.credentials) must have the lines `aws_access_key_id = ...` and "
            "`aws_secret_access_key = ...`: alone, in its only profile, or under [default]."
        )
    return {name: keys[name] for name in S3_KEY_NAMES if name in keys}


def read_google_key(path: Path) -> str:
    text = _text_of(path)
    try:
        key = json.loads(text)
    except (ValueError, RecursionError):
        key = None
    if not isinstance(key, dict) or not {"private_key", "client_email"} <= key.keys():
        raise InvalidInput(f"{path} (fleet.storage.credentials) must be a service account's key, in JSON.")
    return text


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES).decode("utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidInput(f"Cannot read {path} (fleet.storage.credentials): {error.strerror}.") from None
