"""The record that `ray up` leaves on the user's machine, by which clients find a cluster."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path

from rayfleet.errors import InvalidInput, NewerFormat, NotFound
from rayfleet.specs.spelling import CLUSTER_NAME
from rayfleet.storage.versions import Format, from_known_fields

CONNECTION = Format("connection file")
_RECORD = "connection.json"
CLUSTER_FILE = "cluster.yaml"
HISTORY_FILE = "backup.tar"  # from `down`: nothing in it is live
BUCKET_HISTORY_FILE = "from-bucket.tar"  # from a `down` that could not save the head; it is only read


@dataclass(frozen=True)
class SshAccess:
    host: str
    user: str
    key: str | None = None  # the private key's path
    proxy_command: str | None = None

    def command(self, *options: str) -> list[str]:
        """Build the `ssh` command line, with such options as `-N -L`. A remote command may be appended."""
        # As in Ray's own connections, host keys are not checked: clouds hand addresses out again.
        settings = [
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",  # Windows' OpenSSH knows this name too
            "LogLevel=ERROR",
            "BatchMode=yes",
            "ExitOnForwardFailure=yes",
            "ConnectTimeout=20",
            "ServerAliveInterval=5",
            "ServerAliveCountMax=6",
        ]
        if self.proxy_command:
            settings.append(f"ProxyCommand={self.proxy_command}")
        if self.key:
            settings.append("IdentitiesOnly=yes")
        key = ["-i", self.key] if self.key else []
        flags = [part for setting in settings for part in ("-o", setting)]
        return ["ssh", *key, *options, *flags, "-l", self.user, "--", self.host]


@dataclass(frozen=True)
class Connection:
    """How to reach a cluster. The ports are on the head's loopback, which is ours if `ssh` is None."""

    name: str
    cloud: str
    api_port: int
    gateway_port: int
    dashboard_port: int  # Ray's
    token: str | None  # Ray's
    ssh: SshAccess | None = None

    @property
    def url(self) -> str | None:
        """The API's address, or None if it needs a tunnel."""
        return None if self.ssh else f"http://127.0.0.1:{self.api_port}"

    def save(self) -> None:
        CONNECTION.write(cluster_folder(self.name) / _RECORD, asdict(self))

    def __repr__(self) -> str:
        return f"Connection({self.name!r}, cloud={self.cloud!r})"  # without the token


def cluster_folder(name: str) -> Path:
    """Give the folder of a cluster's record, and of what outlasts the cluster, such as its history."""
    if not CLUSTER_NAME.fullmatch(name):
        raise InvalidInput(f"{name[:80]!r} is not a cluster's name; use up to 63 letters, digits, _ . and -")
    return clusters_folder() / name


def cluster_file(name: str) -> Path:
    """Give the path of the cluster file as it was last brought up, a copy that `ray down` accepts."""
    return cluster_folder(name) / CLUSTER_FILE


def by_name(name: str) -> Connection:
    path = cluster_folder(name) / _RECORD
    try:
        record = CONNECTION.read(path)
        ssh = record["ssh"] and from_known_fields(SshAccess, record["ssh"])
        return from_known_fields(Connection, record | {"ssh": ssh})
    except NewerFormat:
        raise
    except FileNotFoundError:
        raise NotFound(f"Cluster {name!r} is not up. Start it with: rayfleet up FILE") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise NotFound(f"{path} is damaged. Write it anew with: rayfleet up FILE") from None


def name_in_file(file: str | os.PathLike[str]) -> str:
    from rayfleet.formats.documents import read_document  # slow to import, and most commands name no file

    cluster = read_document(file, cluster=True).data
    if not isinstance(cluster, dict) or "cluster_name" not in cluster:
        raise InvalidInput(f"{file} has no cluster_name; give a cluster file, such as `rayfleet init` writes")
    return str(cluster["cluster_name"])


def by_file(file: str | os.PathLike[str]) -> Connection:
    """Find the cluster that a file describes. Raises NotFound if this machine has no record of it."""
    return by_name(name_in_file(file))


def last() -> Connection:
    """Find, of the clusters that are up, the one last brought up."""
    names = [record.parent.name for record in clusters_folder().glob(f"*/{_RECORD}")]
    if not names:
        raise NotFound("No cluster is up. Start one with `rayfleet up`, or name one with --cluster.")
    return by_name(max(names, key=lambda name: (_brought_up_at(name), name)))


def _brought_up_at(name: str) -> int:
    file = clusters_folder() / name / CLUSTER_FILE
    return file.stat().st_mtime_ns if file.exists() else 0


def forget(name: str) -> None:
    (cluster_folder(name) / _RECORD).unlink(missing_ok=True)


def clusters_folder() -> Path:
    return Path(os.environ.get("RAYFLEET_HOME") or "~/.rayfleet").expanduser() / "clusters"
