"""The head as the user's machine sees it: its record, and its store between one head and the next."""

import os
import shutil
import tempfile
from pathlib import Path

import yaml

from rayfleet.formats import connection
from rayfleet.formats.connection import HISTORY_FILE, Connection, cluster_folder
from rayfleet.specs.kubernetes import leftovers_advice
from rayfleet.specs.settings import FleetSettings
from rayfleet.storage.files import private_folder, replace_file
from rayfleet_provider.cloud import Config
from rayfleet_provider.errors import CloudError
from rayfleet_provider.node.shell import NodeShell
from rayfleet_provider.notices import warn

START_COMMAND = 'RAY_ADDRESS="${RAY_ADDRESS:-auto}" python -m rayfleet_actors.start'
_HANDOVER = "handover.tar"  # from a replaced head: good for the next head only, or it would rerun old work
_TRANSFER_SECONDS = 3600
_BEGIN = "rayfleet-begin"  # a login script may print before it


def remember_file(name: str, source: Config) -> None:
    replace_file(connection.cluster_file(name), yaml.safe_dump(source, sort_keys=False).encode())


def record(name: str, cloud: str, shell: NodeShell) -> Connection:
    """Save the way to the head. The token is read from the head, as a teammate has never seen it."""
    token = shell.run(f"echo {_BEGIN}; cat ~/.ray/auth_token").rpartition(_BEGIN)[2].strip()
    ports = shell.ports
    found = Connection(name, cloud, ports.api, ports.gateway, ports.dashboard, token, shell.ssh)
    found.save()
    return found


def save_store(name: str, shell: NodeShell, *, final: bool) -> None:
    """Copy the head's store to this machine. Ray is stopped first, so that no later action is accepted."""
    script = (
        'ray stop >&2 && file="$RAYFLEET_STATE_DIR/backup.tar" && rm -f "$file" && '
        f'python -m rayfleet_actors.backup "$file" {"--final" if final else ""} >&2 && '
        f'echo {_BEGIN} && cat "$file" && rm "$file"'
    )
    folder = private_folder(cluster_folder(name))
    with tempfile.TemporaryFile(dir=folder) as reply:
        shell.run(script, stdout=reply, timeout=_TRANSFER_SECONDS)
        reply.seek(0)
        if not any(line.endswith(f"{_BEGIN}\n".encode()) for line in reply):
            raise CloudError("the head sent no archive")
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            shutil.copyfileobj(reply, draft)
            draft.flush()
            os.fsync(draft.fileno())
    os.replace(draft.name, folder / (HISTORY_FILE if final else _HANDOVER))
    if final:
        drop_handover(name)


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


def restore_store(name: str, shell: NodeShell) -> None:
    if archive := _archive(name):
        script = (
            'umask 077 && mkdir -p "$RAYFLEET_STATE_DIR" && cd "$RAYFLEET_STATE_DIR" && '
            "cat > restore.part && mv restore.part restore.tar"
        )
        with archive.open("rb") as stream:
            shell.run(script, stdin=stream, timeout=_TRANSFER_SECONDS)


def drop_handover(name: str) -> None:
    (cluster_folder(name) / _HANDOVER).unlink(missing_ok=True)


def _archive(name: str) -> Path | None:
    paths = (cluster_folder(name) / file for file in (_HANDOVER, HISTORY_FILE))
    return next((path for path in paths if path.exists()), None)
