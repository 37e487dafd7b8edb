"""The record that `ray up` leaves on the user's machine, by which clients find a cluster."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from rayfleet.errors import InvalidInput, NotFound
from rayfleet.specs.spelling import CLUSTER_NAME
from rayfleet.storage.files import replace_file

_FORMAT = 1
_RECORD = "connection.json"
HISTORY_FILE = "backup.tar"  # from `down`: nothing in it is live


@dataclass(frozen=True)
class SshAccess:
    host: str
    user: str
    key: str | None = None  # the private key's path
    proxy_command: str | None = None

    def command(self, *options: str) -> list[str]:
        """The `ssh` command line, with such options as `-N -L ...`. A remote command may be appended."""
        # As in Ray's own connections, host keys are not checked: clouds hand addresses out again.
        settings = [
            "StrictHostKeyChecking=no",
            f"UserKnownHostsFile={os.devnull}",
            "LogLevel=ERROR",
            "BatchMode=yes",
            "ExitOnForwardFailure=yes",
            "ConnectTimeout=20",
            "ServerAliveInterval=5",
            "ServerAliveCountMax=6",
            *([f"ProxyCommand={self.proxy_command}"] if self.proxy_command else []),
            *(["IdentitiesOnly=yes"] if self.key else []),
        ]
        key = ["-i", self.key] if self.key else []
        flags = [part for setting in settings for part in ("-o", setting)]
        return ["ssh", *key, *options, *flags, "-l", self.user, "--", self.host]


@dataclass(frozen=True)
class Connection:
    """The ports are on the head's loopback: this machine's if `ssh` is None, else behind a tunnel."""

    name: str
    cloud: str
    api_port: int
    gateway_port: int
    dashboard_port: int  # Ray's
    token: str | None  # Ray's
    ssh: SshAccess | None = None

    @property
    def url(self) -> str | None:
        """The API's, where it needs no tunnel."""
        return None if self.ssh else f"http://127.0.0.1:{self.api_port}"

    def save(self) -> None:
        record = json.dumps({"format": _FORMAT, **asdict(self)}, indent=1)
        replace_file(cluster_folder(self.name) / _RECORD, record.encode())

    def __repr__(self) -> str:
        return f"Connection({self.name!r}, cloud={self.cloud!r})"  # without the token


def cluster_folder(name: str) -> Path:
    """Holds the record, and what outlasts the cluster, such as its history."""
    if not CLUSTER_NAME.fullmatch(name):
        raise InvalidInput(f"{name[:80]!r} is not a cluster's name; use up to 63 letters, digits, _ . and -")
    return clusters_folder() / name


def cluster_file(name: str) -> Path:
    """A copy of the cluster file as it was last brought up, which `ray down` accepts."""
    return cluster_folder(name) / "cluster.yaml"


def by_name(name: str) -> Connection:
    path = cluster_folder(name) / _RECORD
    try:
        record = json.loads(path.read_bytes())
        if record.pop("format") != _FORMAT:
            raise InvalidInput(f"{path} was written by a newer rayfleet; upgrade this one")
        return Connection(**{**record, "ssh": record["ssh"] and SshAccess(**record["ssh"])})
    except FileNotFoundError:
        raise NotFound(f"Cluster {name!r} is not up. Start it with: rayfleet up FILE") from None
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
        raise NotFound(f"{path} is damaged. Write it anew with: rayfleet up FILE") from None


def name_in_file(file: str | os.PathLike[str]) -> str:
    from rayfleet.formats.documents import read_document  # slow to import, and most commands name no file

    cluster = read_document(file, cluster=True).data
    if not isinstance(cluster, dict) or "cluster_name" not in cluster:
        raise InvalidInput(f"{file} has no cluster_name; give a cluster file, such as `rayfleet init` writes")
    return str(cluster["cluster_name"])


def by_file(file: str | os.PathLike[str]) -> Connection:
    """Raises NotFound without a record; `python -m rayfleet_provider.locate FILE` then asks the cloud."""
    return by_name(name_in_file(file))


def last() -> Connection:
    """Of the clusters that are up, the one last brought up."""
    names = [
        (
            file.stat().st_mtime_ns if (file := record.with_name("cluster.yaml")).exists() else 0,
            record.parent.name,
        )
        for record in clusters_folder().glob(f"*/{_RECORD}")
    ]
    if not names:
        raise NotFound("No cluster is up. Start one with `rayfleet up`, or name one with --cluster.")
    return by_name(max(names)[1])


def forget(name: str) -> None:
    (cluster_folder(name) / _RECORD).unlink(missing_ok=True)


def clusters_folder() -> Path:
    return Path(os.environ.get("RAYFLEET_HOME") or "~/.rayfleet").expanduser() / "clusters"
