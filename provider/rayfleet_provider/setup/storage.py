"""`fleet.storage` as the user's computer sees it: a check before anything is rented, and the head's keys."""

import secrets
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from rayfleet.errors import Conflict, FleetError, InvalidInput, Unavailable
from rayfleet.specs.fields import InvalidFields
from rayfleet.specs.settings import FleetSettings
from rayfleet.specs.storage import StorageSettings
from rayfleet.storage import keys
from rayfleet_provider.cloud import Config
from rayfleet_provider.node.shell import NodeShell
from rayfleet_provider.notices import warn

if TYPE_CHECKING:
    from rayfleet.storage.bucket_objects import BucketObjects

_PATIENCE = 10
_PROBES = "probes"
_HOME_CLOUD = {"s3": "aws", "gs": "gcp"}
_UNFENCED = (
    "{} lets a second writer create an object that exists, so it cannot keep a replaced head out. "
    "Before you bring up a new head, make sure that the old one is off."
)


class Finding(NamedTuple):
    status: Literal["ok", "skip", "warn", "fail"]
    detail: str


def refuse_if_wrong(cluster: Config) -> None:
    """Try the bucket for `up`. What this computer cannot know about the head is only a warning."""
    for status, detail in examine(cluster, may_write=True):
        if status == "fail":
            raise InvalidFields([(("provider", "fleet", "storage"), detail)])
        if status == "warn":
            warn(f"provider.fleet.storage: {detail}")


def examine(cluster: Config, *, may_write: bool) -> list[Finding]:
    storage = FleetSettings.of(cluster).storage
    if storage is None:
        return []
    cloud = cluster["provider"]["cloud"]
    try:
        _keys_to_send(storage)
    except InvalidInput as error:
        return [Finding("fail", str(error))]
    if not storage.direct and cloud != "local":
        return [Finding("skip", f"only the head can reach {storage.url}")]
    findings = [_try_bucket(storage, cluster["cluster_name"], cloud, may_write)]
    has_no_role = cloud in _HOME_CLOUD.values() and cloud != _HOME_CLOUD[storage.url[:2]]
    if has_no_role and not storage.credentials:
        problem = f"a head on {cloud} has no role for {storage.url}; name a file of keys in `credentials`"
        findings.append(Finding("warn", problem))
    return findings


def _try_bucket(storage: StorageSettings, name: str, cloud: str, may_write: bool) -> Finding:
    # Imported late, as they load obstore.
    from rayfleet.storage.bucket_objects import NoSuchBucket
    from rayfleet.storage.connections import NoCredentials
    from rayfleet.storage.opening import open_storage

    head_has_the_same_keys = bool(storage.credentials) or cloud == "local"
    objects = open_storage(storage, name, patience=_PATIENCE)
    try:
        next(objects.listing(_PROBES), None)
        if may_write and head_has_the_same_keys and not _creates_only_once(objects):
            return Finding("warn", _UNFENCED.format(storage.url))
    except NoSuchBucket:
        return Finding("fail", f"the bucket of {storage.url} does not exist; create it, or correct its name")
    except Unavailable as error:
        advice = "" if cloud == "local" else " If only the head can reach it, set `direct: false`."
        return Finding("fail" if head_has_the_same_keys else "warn", f"{error}{advice}")
    except FleetError as error:
        if head_has_the_same_keys:
            return Finding("fail", str(error))
        cause = "has no credentials for it" if isinstance(error, NoCredentials) else "may not list it"
        problem = f"{storage.url} was not checked, as this computer {cause}"
        return Finding(
            "warn", f"{problem}; the head will use its own, but `get` after `down` needs some here"
        )
    return Finding("ok", f"{objects} can be listed from here")


def _creates_only_once(objects: "BucketObjects") -> bool:
    """Write, read and delete one small object, as the head must be able to."""
    name = f"{_PROBES}/{secrets.token_hex(8)}"
    objects.write(name, b"probe")
    try:
        objects.read(name)
        objects.create(name, b"probe")
    except Conflict:
        return True
    finally:
        objects.delete([name])
    return False


def send_keys(provider: Config, cluster_name: str, head: NodeShell) -> None:
    """Give the head the keys that `credentials` names, or take away earlier ones. They travel on stdin."""
    storage = FleetSettings.of({"provider": provider}).storage
    if storage is None:
        return
    file = f'"$RAYFLEET_STATE_DIR"/{shlex.quote(keys.sent_keys(cluster_name))}'
    content = _keys_to_send(storage)
    if content is None:
        head.run(f"rm -f {file}")
        return
    script = f'umask 077 && mkdir -p "$RAYFLEET_STATE_DIR" && cat > {file}.part && mv {file}.part {file}'
    list(head.stream(script, silence=60, feed=[content.encode()]))


def _keys_to_send(storage: StorageSettings) -> str | None:
    """Take from the user's file only the keys in use, and none of its other profiles."""
    if not storage.credentials:
        return None
    path = Path(storage.credentials).expanduser()
    if storage.url.startswith("gs://"):
        return keys.read_google_key(path)
    return "".join(f"{name} = {value}\n" for name, value in keys.read_s3_keys(path).items())
