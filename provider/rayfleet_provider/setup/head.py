"""The head as the user's machine sees it: its record, and its store between one head and the next."""

import yaml

from rayfleet.errors import FleetError
from rayfleet.formats import connection
from rayfleet.formats.connection import Connection
from rayfleet.specs.kubernetes import leftovers_advice
from rayfleet.specs.settings import FleetSettings
from rayfleet.storage.files import replace_file
from rayfleet_provider.cloud import Config
from rayfleet_provider.errors import CloudError
from rayfleet_provider.node.shell import NodeShell
from rayfleet_provider.notices import Progress, note, warn
from rayfleet_provider.setup import backups, steps, transfer

START_COMMAND = 'RAY_ADDRESS="${RAY_ADDRESS:-auto}" python -m rayfleet_actors.start'
STORE = '"$RAYFLEET_STATE_DIR/head/fleet.db"'  # as shell text
_HAS_STORE = f"echo; [ -e {STORE} ] && echo true || echo false"
_BEGIN = "rayfleet-begin"  # a login script may print before it


def remember_file(name: str, source: Config) -> None:
    for backup in backups.existing(name):
        backup.note()  # one of the first release is judged by when this file was last written
    replace_file(connection.cluster_file(name), yaml.safe_dump(source, sort_keys=False).encode())


def record(name: str, cloud: str, shell: NodeShell) -> Connection:
    """Save the way to the head. The token is read from the head, as a teammate has never seen it."""
    token = shell.run(f"echo {_BEGIN}; cat ~/.ray/auth_token").rpartition(_BEGIN)[2].strip()
    ports = shell.ports
    found = Connection(name, cloud, ports.api, ports.gateway, ports.dashboard, token, shell.ssh)
    found.save()
    return found


def empty_pool(name: str, provider: Config, heads: list[NodeShell]) -> None:
    """Delete the cluster's work on Kubernetes, which only its head has the credentials for."""
    settings = FleetSettings.of({"provider": provider}).kubernetes
    if settings is None:
        return
    cause = "The head is not running."
    for shell in heads:
        try:
            shell.run("python -m rayfleet_actors.scheduler.kubernetes.teardown", timeout=120)
        except CloudError as error:
            cause = str(error)
        else:
            return
    warn(f"{cause}\n{leftovers_advice(name, settings)}")


def restore_store(name: str, provider: Config, shell: NodeShell) -> None:
    """Give a new head the newest backup on this machine, and say how old it is."""
    backup = next(iter(backups.existing(name)), None)
    if backup is None or steps.run_on(shell, _HAS_STORE):
        return
    has_bucket = FleetSettings.of({"provider": provider}).storage is not None
    unless = ", unless the bucket's copy is newer" if has_bucket else ""
    note(f"Restoring the backup of {backup.age} ago{unless}: {backup.path}")
    is_trusted = backup.give_to(shell.instance.id)  # first, as the head may serve however `up` ends
    try:
        dropped = transfer.send(shell, backup, keep_tokens=is_trusted)
    except (CloudError, OSError) as error:
        raise FleetError(
            f"Could not restore the backup: {error}\nIf the head lacks room, give it a larger disk."
        ) from None
    Progress().show("Starting the scheduler")
    if not is_trusted:
        warn(f"A head has run since this backup was saved, and what it did is not restored{unless}.")
    if dropped:
        warn(
            f"The backup's tokens ({dropped}) are dropped{unless}, as one may have been revoked since. "
            "Make them again with `rayfleet token create`."
        )
